//! Turns a mistake at a JSON Pointer into an error at a line of the file.

use json_patch::jsonptr::Pointer;
use shardgate_core::outline::Outline;
use shardgate_core::text::FileError;
use shardgate_core::yaml::Spanned;

pub(super) struct Fault {
    pointer: String,
    cause: String,
}

impl Fault {
    pub(super) fn new(cause: impl Into<String>) -> Self {
        Self { pointer: String::new(), cause: cause.into() }
    }

    /// Prefixes the pointer: a fault at `/spec` under `/items/0` is at `/items/0/spec`.
    pub(super) fn under(self, pointer: &str) -> Self {
        Self { pointer: format!("{pointer}{}", self.pointer), ..self }
    }

    pub(super) fn locate(self, documents: &[Spanned<Outline>], index: usize) -> FileError {
        let Some(document) = documents.get(index) else { return FileError::at(0, self.cause) };
        let mut line = document.referenced.line();
        let mut outline = &document.value;
        for token in Pointer::parse(&self.pointer).into_iter().flat_map(Pointer::tokens) {
            let Some(inner) = outline.get(&token.decoded()) else { break };
            (line, outline) = inner;
        }
        FileError::at(line, self.cause)
    }
}
