//! How a watcher has ended.

use kube::core::Status;
use kube::runtime::watcher;

pub(super) struct Failure {
    pub(super) progress: Progress,
    pub(super) error: watcher::Error,
}

/// How far a watcher has come.
#[derive(PartialEq)]
pub(super) enum Progress {
    Listing,
    Listed,
    Watching,
}

impl Failure {
    pub(super) fn is_outage(&self) -> bool {
        self.code().is_none_or(|code| code >= 500)
    }

    /// Kubernetes streams lists by default only in 1.32 and from 1.34, and needs a recent etcd.
    pub(super) fn may_lack_streaming(&self) -> bool {
        self.progress == Progress::Listing && self.code().is_some_and(|code| code != 403)
    }

    pub(super) fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    pub(super) fn status(&self) -> Option<&Status> {
        use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
        match &self.error {
            InitialListFailed(kube::Error::Api(status))
            | WatchStartFailed(kube::Error::Api(status))
            | WatchFailed(kube::Error::Api(status))
            | WatchError(status) => Some(status),
            _ => None,
        }
    }
}
