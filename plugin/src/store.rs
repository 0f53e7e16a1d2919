//! The state directory. Every later release must read what is written here.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardgate_daemon::config::{Document, Loaded};
use shardgate_daemon::file;

use crate::model::{NamedSpecs, NodeFacts, PreparedClaims};

/// Added to the path of a directory of slices' files, this gives the directory of their limits.
pub(crate) const LIMITS_SUFFIX: &str = "-limits";
const LOCK_POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(crate) struct StateDir(PathBuf);

/// A value with a file of its own, so that damage to one file loses no other.
pub(crate) trait Stored: Default + Serialize + DeserializeOwned {
    const FILE: &str;
}

/// What a start after a reboot needs, since we register before the API server has answered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StoredNode {
    pub(crate) node: Option<NodeFacts>,
    #[serde(flatten)]
    pub(crate) specs: NamedSpecs,
}

impl Stored for StoredNode {
    const FILE: &str = "memory.json";
}

impl Stored for PreparedClaims {
    const FILE: &str = "claims.json";
}

/// The latest configuration that suited this node.
impl Stored for Option<Document> {
    const FILE: &str = "config.json";
}

/// The directory's format. 0.1.0 left it unmarked, which reads as version 0.
///
/// Version 1 only adds files and keys whose absence means "not known yet". So the migration from
/// version 0 is the first pass, which writes them.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StateFormat {
    version: u32,
    /// The oldest version whose programs still read the directory correctly.
    readable_by: u32,
}

impl StateFormat {
    pub(crate) const CURRENT: Self = Self { version: 1, readable_by: 1 };
}

impl Stored for StateFormat {
    const FILE: &str = "format.json";
}

impl StateDir {
    pub(crate) fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    /// Where the files that slices mount are kept.
    pub(crate) fn slices(&self) -> PathBuf {
        self.0.join("slices")
    }

    /// Where the files that claims mount are kept.
    pub(crate) fn claims(&self) -> PathBuf {
        self.0.join("claims")
    }

    /// Where the files of scheduled pods are kept.
    pub(crate) fn pods(&self) -> PathBuf {
        self.0.join("pods")
    }

    /// Fails if a later release has stored what this one would misread.
    pub(crate) fn check_format(&self) -> anyhow::Result<()> {
        let StateFormat { version, readable_by } = self.load();
        ensure!(
            readable_by <= StateFormat::CURRENT.version,
            "{} has format {version}, which this release cannot read; \
             run the later release again, or drain the node and empty the directory",
            self.0.display()
        );
        Ok(())
    }

    /// Tells the instance that holds the lock that another is ready, for as long as the file is open.
    ///
    /// If this fails, that instance leaves as if it had no successor, which only takes longer.
    pub(crate) fn stand_by(&self) -> Option<File> {
        let path = self.standby();
        let file = fs::create_dir_all(&path).and_then(|()| File::open(&path));
        let locked = file.and_then(|file| file.lock_shared().map(|()| file));
        locked.inspect_err(|error| tracing::warn!(%error, "cannot lock {}", path.display())).ok()
    }

    pub(crate) fn has_standby(&self) -> bool {
        let is_locked = |file: File| matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        File::open(self.standby()).is_ok_and(is_locked)
    }

    fn standby(&self) -> PathBuf {
        self.0.join("standby")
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

    pub(crate) fn last_good_config(&self) -> Option<Loaded> {
        self.load::<Option<Document>>().and_then(Loaded::restore)
    }

    pub(crate) fn has<T: Stored>(&self) -> bool {
        self.0.join(T::FILE).exists()
    }

    pub(crate) fn save<T: Stored>(&self, value: &T) -> anyhow::Result<()> {
        file::write_json(&self.0.join(T::FILE), value).map(drop)
    }
}

pub(crate) fn limits_dir(slices_dir: &Path) -> PathBuf {
    let mut path = slices_dir.as_os_str().to_owned();
    path.push(LIMITS_SUFFIX);
    path.into()
}
