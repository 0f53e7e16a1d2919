//! Files that an administrator writes, and may rewrite while we run.

use std::fs::File;
use std::io::Read as _;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow, ensure};
use shardgate_core::config::Config;
use shardgate_core::text::FileError;

/// Also the most that a ConfigMap can hold.
const MAX_BYTES: u64 = 1 << 20;

type Parser<T> = fn(&[u8]) -> Result<T, FileError>;

/// A file that is parsed again when its content changes.
///
/// It is compared by content, because volumes change by swapping a symbolic link, which
/// a watch on the file misses.
pub struct Reloading<T> {
    path: PathBuf,
    parse: Parser<T>,
    /// The last content, or the reason why there was none.
    seen: Result<Vec<u8>, String>,
}

impl<T> Reloading<T> {
    pub fn open(path: &Path, parse: Parser<T>) -> anyhow::Result<(Self, T)> {
        let bytes = read(path)?;
        let value = parse(&bytes).map_err(|error| anyhow!(error.in_file(path.display())))?;
        Ok((Self { path: path.to_owned(), parse, seen: Ok(bytes) }, value))
    }

    /// The new value, or what is wrong with it. Each change is reported once.
    pub fn poll(&mut self) -> Option<Result<T, String>> {
        let now = read(&self.path).map_err(|error| format!("{error:#}"));
        if now == self.seen {
            return None;
        }
        self.seen = now;
        Some(match &self.seen {
            Ok(bytes) => (self.parse)(bytes).map_err(|error| error.in_file(self.path.display())),
            Err(cause) => Err(cause.clone()),
        })
    }
}

/// The configuration in `path`, or the defaults without one.
pub fn load_config(path: Option<&Path>) -> anyhow::Result<Config> {
    path.map_or_else(|| Ok(Config::default()), |path| Ok(Reloading::open(path, Config::parse)?.1))
}

/// Reads a file of at most 1 MiB.
pub fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let fits = bytes.len() as u64 <= MAX_BYTES;
    ensure!(fits, "{} is over the limit of 1 MiB; is it the right file?", path.display());
    Ok(bytes)
}
