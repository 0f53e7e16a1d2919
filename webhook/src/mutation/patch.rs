//! A JSON Patch, written out as it grows.

use json_patch::jsonptr::Token;
use serde::Serialize;
use serde_json::Value;

/// Empty, or the whole array.
#[derive(Default, PartialEq)]
pub struct Patch(Vec<u8>);

#[derive(Serialize)]
struct Operation<'a, T> {
    op: &'static str,
    path: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<T>,
}

impl Patch {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn json(&self) -> &[u8] {
        if self.is_empty() { b"[]" } else { &self.0 }
    }

    /// As the API server would.
    pub fn apply(&self, pod: &mut Value) -> anyhow::Result<()> {
        let operations: json_patch::Patch = serde_json::from_slice(self.json())?;
        Ok(json_patch::patch(pod, &operations)?)
    }

    /// Sets a field, whether or not it exists. Its parent must.
    pub(super) fn add(&mut self, path: &str, value: impl Serialize) {
        self.push(&Operation { op: "add", path, value: Some(value) });
    }

    pub(super) fn remove(&mut self, path: &str) {
        self.push(&Operation { op: "remove", path, value: None::<()> });
    }

    fn push(&mut self, operation: &impl Serialize) {
        self.0.reserve(1024);
        let opening = self.0.pop().map_or(b'[', |_| b',');
        self.0.push(opening);
        serde_json::to_writer(&mut self.0, operation).expect("our maps have text for keys");
        self.0.push(b']');
    }
}

impl std::fmt::Debug for Patch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.json()))
    }
}

/// A JSON Pointer, with any `/` in a key escaped.
pub(crate) fn pointer<'a>(path: impl IntoIterator<Item = &'a str>) -> String {
    let mut pointer = String::with_capacity(64);
    path.into_iter().for_each(|key| pointer.extend(["/", Token::new(key).encoded()]));
    pointer
}
