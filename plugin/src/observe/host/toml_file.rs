//! Reads the TOML files that configure other programs on the host.

use serde::de::DeserializeOwned;
use shardgate_core::text::{self, FileError};
use shardgate_daemon::file;

use super::Host;

/// `None` if the host has no such file. An error names the file and the line.
pub(super) fn read<T: DeserializeOwned>(host: &Host, path: &str) -> Option<Result<T, String>> {
    let located = Some(host.locate(path)).filter(|located| located.is_file())?;
    let bytes = file::read(&located).map_err(|error| format!("{error:#}"));
    Some(bytes.and_then(|bytes| parse(&bytes).map_err(|error| error.in_file(path))))
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FileError> {
    let text = str::from_utf8(bytes)
        .map_err(|_| FileError::at(0, "this is not UTF-8, which TOML must be"))?;
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.map_or(0, |before| before.matches('\n').count() + 1);
        FileError::at(line as u64, text::printable(text::clipped(error.message(), 200)))
    })
}
