//! From a place in an object to a line of its file.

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

    /// The same fault, as seen from the value in which `pointer` leads to it.
    pub(super) fn under(self, pointer: &str) -> Self {
        Self { pointer: format!("{pointer}{}", self.pointer), ..self }
    }

    pub(super) fn locate(self, documents: &[Spanned<Outline>], index: usize) -> FileError {
        let Some(document) = documents.get(index) else { return FileError::at(0, self.cause) };
        let (mut line, mut outline) = (document.referenced.line(), &document.value);
        for token in Pointer::parse(&self.pointer).into_iter().flat_map(Pointer::tokens) {
            let Some(inner) = outline.get(&token.decoded()) else { break };
            (line, outline) = inner;
        }
        FileError::at(line, self.cause)
    }
}
