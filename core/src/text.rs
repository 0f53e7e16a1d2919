//! Decodes files as editors save them, and makes other people's text safe to show in messages.

use std::collections::BTreeSet;
use std::fmt;
use std::hash::Hasher as _;

/// A text of which a process keeps one copy, however many objects have it. Cloning, hashing and
/// testing for equality use only its address.
pub type Interned = internment::ArcIntern<String>;

/// A fault in a file, located for the person who must fix it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct FileError {
    /// From 1; absent when the fault is in the file as a whole.
    pub line: Option<u64>,
    pub cause: String,
}

impl FileError {
    pub fn at(line: u64, cause: impl Into<String>) -> Self {
        Self { line: (line > 0).then_some(line), cause: cause.into() }
    }

    /// `file:line: cause`, the form that editors and terminals turn into a link.
    pub fn in_file(&self, file: impl fmt::Display) -> String {
        match self.line {
            Some(line) => format!("{file}:{line}: {}", self.cause),
            None => format!("{file}: {}", self.cause),
        }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        f.write_str(&self.cause)
    }
}

/// Decodes a file of ours as [`unicode`] does, and drops a terminal's escape codes.
pub fn decode(bytes: &[u8]) -> Result<String, FileError> {
    unicode(bytes).map(|text| without_escapes(&text))
}

/// Decodes UTF-8, or the UTF-16 that PowerShell writes, and drops a byte-order mark.
pub fn unicode(bytes: &[u8]) -> Result<String, FileError> {
    let (text, _, is_broken) = encoding_rs::UTF_8.decode(bytes);
    if is_broken {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = before.matches('\n').count() as u64 + 1;
        return Err(FileError::at(line, "this is not UTF-8; save the file as UTF-8"));
    }
    Ok(text.into_owned())
}

/// Quotes someone else's text: bounded, on one line, and free of control characters.
pub fn quoted(text: &str) -> String {
    let kept = clipped(text, 80);
    let more = if kept.len() < text.len() { "..." } else { "" };
    format!("{kept:?}{more}")
}

/// The first `limit` characters.
pub fn clipped(text: &str, limit: usize) -> &str {
    text.char_indices().nth(limit).map_or(text, |(end, _)| &text[..end])
}

/// Replaces what a terminal would act on, for text that is shown without quotes.
pub fn printable(text: &str) -> String {
    // These characters break a line or reverse its direction.
    let is_layout = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if c.is_control() || is_layout(c) { ' ' } else { c }).collect()
}

/// Lists the first few names, and counts the rest.
pub fn some_of(names: &BTreeSet<impl AsRef<str>>) -> String {
    const MAX_NAMED: usize = 5;
    let first = Vec::from_iter(names.iter().take(MAX_NAMED).map(AsRef::as_ref)).join(", ");
    let rest = names.len().saturating_sub(MAX_NAMED);
    if rest == 0 { first } else { format!("{first} and {rest} more") }
}

/// Returns `3 nodes` or `1 node`, for example.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Up to 16 hex digits that stand for `text`. They end up in stored names, so they never change.
pub fn short_hash(text: &str, digits: usize) -> String {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(text.as_bytes());
    // FNV mixes the last byte into the low bits only, so those are the ones to keep.
    format!("{:016x}", hasher.finish()).split_off(16 - digits.min(16))
}

/// `gpustack-runtime detect` clears the screen before it prints, even into a file.
fn without_escapes(text: &str) -> String {
    let mut parts = text.split("\x1b[");
    let first = parts.next().into_iter();
    let rest = parts.map(|it| {
        let after = it.trim_start_matches(|c: char| c.is_ascii_digit() || ";?".contains(c));
        after.strip_prefix(|c: char| c.is_ascii_alphabetic()).unwrap_or(it)
    });
    first.chain(rest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_what_windows_saves() {
        let utf16: Vec<u8> = "\u{feff}a: é".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(&utf16).unwrap(), "a: é");
        assert_eq!(decode("\u{feff}a: é".as_bytes()).unwrap(), "a: é");
        assert_eq!(decode(b"a: 1\nb: \xe9").unwrap_err().line, Some(2));
    }

    #[test]
    fn quoted_text_is_one_short_line() {
        assert_eq!(quoted("a\n\x1b[2J"), r#""a\n\u{1b}[2J""#);
        assert_eq!(quoted(&"x".repeat(9000)).len(), 85);
    }
}
