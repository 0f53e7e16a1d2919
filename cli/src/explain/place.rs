//! From a place in an object to a line of its file.

use std::collections::BTreeMap;
use std::fmt;

use json_patch::jsonptr::Pointer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use shardgate_core::text::FileError;
use shardgate_core::yaml::Spanned;

pub(super) struct Fault {
    pointer: String,
    cause: String,
}

/// The line of each key or item of a value. It is only read when there is a fault to place.
#[derive(Default)]
pub(super) struct Outline(BTreeMap<String, (u64, Outline)>);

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
            let Some(inner) = outline.0.get(&*token.decoded()) else { break };
            (line, outline) = (inner.0, &inner.1);
        }
        FileError::at(line, self.cause)
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($visit:ident($($value:ty)?)),*) => {
        $(fn $visit<E>(self, $(_: $value)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<Spanned<String>, Self>()? {
            self.0.insert(key.value, (key.referenced.line(), value));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.insert(self.0.len().to_string(), (item.referenced.line(), item.value));
        }
        Ok(self)
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_str(&str));
    scalars!(visit_i64(i64), visit_u64(u64), visit_f64(f64));
}
