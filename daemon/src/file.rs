//! Reads small files that an administrator may edit while we run, and writes ours atomically.

use std::fs::{self, File, Permissions};
use std::io::{Read as _, Write as _};
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow, ensure};
use serde::Serialize;
use shardgate_core::text::FileError;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::block_in_place;

/// A ConfigMap can hold no more than this either.
pub(crate) const MAX_BYTES: u64 = 1 << 20;

const DRAFT_PREFIX: &str = ".shardgate-";

type Parser<T> = fn(&[u8]) -> Result<T, FileError>;

/// A file that is parsed again when its content changes.
///
/// We compare contents because the kubelet updates a volume by swapping a symbolic link, which
/// a watch on the file would miss.
pub struct Reloading<T> {
    path: PathBuf,
    parse: Parser<T>,
    /// The last content, or the reason why there was none.
    seen: Result<Vec<u8>, String>,
}

impl<T> Reloading<T> {
    /// Reads nothing yet, so the first [`poll`](Self::poll) returns the file's value or error.
    pub fn new(path: &Path, parse: Parser<T>) -> Self {
        Self { path: path.to_owned(), parse, seen: Err(String::new()) }
    }

    pub fn open(path: &Path, parse: Parser<T>) -> anyhow::Result<(Self, T)> {
        let bytes = read(path)?;
        let value = parse(&bytes).map_err(|error| anyhow!(error.in_file(path.display())))?;
        Ok((Self { path: path.to_owned(), parse, seen: Ok(bytes) }, value))
    }

    /// Returns the new value or its error if the file has changed since the last call.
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

/// Makes `path` hold `content`, and returns whether that changed the file.
///
/// A reader sees the old file or the new one, never a part, even after a power cut.
pub fn write(path: &Path, content: &[u8]) -> anyhow::Result<bool> {
    // A sync can take seconds, in which the runtime must go on answering the kubelet and the probes.
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => block_in_place(|| write_blocking(path, content)),
        _ => write_blocking(path, content),
    }
}

fn write_blocking(path: &Path, content: &[u8]) -> anyhow::Result<bool> {
    if fs::read(path).is_ok_and(|old| old == content) {
        return Ok(false);
    }
    let replace = || {
        let directory = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(directory)?;
        // The draft has no extension, because container runtimes read every `.json` file here.
        let mut draft = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(directory)?;
        draft.write_all(content)?;
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.as_file().sync_all()?;
        draft.persist(path).map_err(|failure| failure.error)
    };
    // The message omits the draft's random name, which would make each failure look new.
    replace().map_err(|error| anyhow!("cannot write {}: {}", path.display(), error.kind()))?;
    Ok(true)
}

/// Removes the drafts of a [`write`] that was killed. No other process may be writing there.
pub fn remove_drafts(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX) {
            drop(fs::remove_file(entry.path()));
        }
    }
}

/// Writes `value` as indented JSON, with the guarantees of [`write`].
pub fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<bool> {
    write(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes())
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    /// Nobody writes to the pipe, so comparing its content blocks as a slow disk does.
    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_slow_write_leaves_the_only_worker_to_other_tasks() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("slow");
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        let slow = path.clone();
        let writing = tokio::spawn(async move { write(&slow, b"new") });
        let pipe = File::options().write(true).open(&path).unwrap();
        let (answer, answered) = mpsc::channel();
        tokio::spawn(async move { answer.send(()) });
        let outcome = answered.recv_timeout(Duration::from_secs(10));
        drop(pipe);
        assert!(writing.await.unwrap().unwrap());
        assert_eq!(outcome, Ok(()));
    }
}
