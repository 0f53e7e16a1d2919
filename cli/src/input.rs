//! The file that `-f` names.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context as _, ensure};

const MAX_BYTES: u64 = 8 << 20;

/// Returns the file's name for messages, and its content. `-` is standard input.
pub(crate) fn read(path: &Path) -> anyhow::Result<(String, Vec<u8>)> {
    let is_input = path == Path::new("-");
    let name = if is_input { "<stdin>".to_owned() } else { path.display().to_string() };
    let mut bytes = Vec::new();
    let mut take = |source: &mut dyn Read| source.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    let read = if is_input {
        take(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| take(&mut file))
    };
    read.with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is over the limit of 8 MiB; split it");
    Ok((name, bytes))
}
