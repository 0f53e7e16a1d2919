//! The kubelet's plugin directory: names our sockets in it, and watches it for changes.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt as _;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use futures_util::StreamExt as _;
use inotify::{EventMask, Inotify, WatchMask};
use shardgate_core::text::short_hash;
use shardgate_proto::KUBELET_SOCKET;
use tokio::sync::watch;

const MAX_SOCKET_PATH: usize = 107;
const PREFIX: &str = "shardgate-";
/// We poll only while there is no watch: the directory is missing, or the host is out of watches.
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Directory {
    path: PathBuf,
    changes: watch::Receiver<()>,
}

/// Tells a socket from a later one of the same name, which may well reuse the inode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Identity(u64, i64, i64);

impl Directory {
    pub(crate) fn watch(path: &Path) -> anyhow::Result<Self> {
        let (sender, changes) = watch::channel(());
        let directory = Self { path: path.to_owned(), changes };
        let sample = directory.socket_of("");
        ensure!(
            sample.as_os_str().len() <= MAX_SOCKET_PATH,
            "a socket such as {} would pass the limit of {MAX_SOCKET_PATH} bytes; \
             use a shorter --plugin-dir",
            sample.display()
        );
        let path = path.to_owned();
        tokio::spawn(async move {
            while !sender.is_closed() {
                if let Err(error) = forward(&path, &sender).await {
                    tracing::debug!(%error, "cannot watch the plugin directory; polling it");
                }
                tokio::time::sleep(POLL).await;
                sender.send_replace(());
            }
        });
        Ok(directory)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Resource names can be longer than a socket's path, so the name is a hash.
    pub(super) fn socket_of(&self, resource: &str) -> PathBuf {
        self.path.join(format!("{PREFIX}{}.sock", short_hash(resource, 12)))
    }

    pub(crate) fn kubelet_socket(&self) -> PathBuf {
        self.path.join(KUBELET_SOCKET)
    }

    /// Resolves when a socket may have come or gone since the last call.
    pub(super) async fn changed(&mut self) {
        if self.changes.changed().await.is_err() {
            tokio::time::sleep(POLL).await;
        }
    }

    /// Removes the sockets that a killed instance left behind.
    pub(super) fn remove_stale_sockets(&self) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let name = entry.file_name().into_string().unwrap_or_default();
            let ours = name.starts_with(PREFIX) && name.ends_with(".sock");
            let refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
            if ours && UnixStream::connect(entry.path()).is_err_and(refused) {
                drop(fs::remove_file(entry.path()));
            }
        }
    }
}

impl Identity {
    pub(super) fn of(socket: &Path) -> Option<Self> {
        let file = fs::metadata(socket).ok()?;
        Some(Self(file.ino(), file.mtime(), file.mtime_nsec()))
    }
}

/// Signals each change to a socket, until the directory is removed.
async fn forward(path: &Path, changes: &watch::Sender<()>) -> io::Result<()> {
    let inotify = Inotify::init()?;
    inotify.watches().add(path, WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE)?;
    let mut events = inotify.into_event_stream([0; 1024])?;
    changes.send_replace(());
    while let Some(event) = events.next().await.transpose()? {
        if event.mask.contains(EventMask::IGNORED) {
            break;
        }
        // The kubelet also writes its checkpoint here, at every allocation.
        if event.name.is_none_or(|name| name.as_encoded_bytes().ends_with(b".sock")) {
            changes.send_replace(());
        }
    }
    Ok(())
}
