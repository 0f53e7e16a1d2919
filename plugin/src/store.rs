//! The state directory. Every later release must read what is written here.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardgate_daemon::file;

use crate::model::{NamedSpecs, NodeFacts};

const LOCK_POLL: Duration = Duration::from_millis(20);

pub(crate) struct StateDir(PathBuf);

/// A value with a file of its own, so that damage to one file loses no other.
pub(crate) trait Stored: Default + Serialize + DeserializeOwned {
    const FILE: &str;
}

/// What a start after a reboot needs, since we register before the API server has answered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Memory {
    pub(crate) node: Option<NodeFacts>,
    #[serde(flatten)]
    pub(crate) specs: NamedSpecs,
}

impl Stored for Memory {
    const FILE: &str = "memory.json";
}

impl StateDir {
    pub(crate) fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    /// Where the files that slices mount are kept.
    pub(crate) fn slices(&self) -> PathBuf {
        self.0.join("slices")
    }

    /// Where the files of scheduled pods are kept.
    pub(crate) fn pods(&self) -> PathBuf {
        self.0.join("pods")
    }

    /// Waits for any other instance to end. The kernel releases the lock with the file.
    pub(crate) async fn lock(&self) -> anyhow::Result<File> {
        let name = &self.0;
        let fault = || format!("cannot lock {}; choose another --state-dir", name.display());
        // The lock is on the directory, so a disk that is full or read-only does not stop us.
        let lock = fs::create_dir_all(name).and_then(|()| File::open(name)).with_context(fault)?;
        let mut reported = false;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(error)) => return Err(error).with_context(fault),
                Err(TryLockError::WouldBlock) if reported => tokio::time::sleep(LOCK_POLL).await,
                Err(TryLockError::WouldBlock) => {
                    tracing::info!(lock = %name.display(), "waiting for another instance to end");
                    reported = true;
                }
            }
        }
    }

    pub(crate) fn load<T: Stored>(&self) -> T {
        let path = self.0.join(T::FILE);
        if !path.exists() {
            return T::default();
        }
        let value = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        value.unwrap_or_else(|error| {
            tracing::warn!(path = %path.display(), %error, "starting without a damaged state file");
            T::default()
        })
    }

    pub(crate) fn has<T: Stored>(&self) -> bool {
        self.0.join(T::FILE).exists()
    }

    pub(crate) fn save<T: Stored>(&self, value: &T) -> anyhow::Result<()> {
        file::write_json(&self.0.join(T::FILE), value).map(drop)
    }
}
