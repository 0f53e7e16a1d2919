//! Where the devices come from: a file, or the drivers.

use std::path::Path;
use std::time::Duration;

use shardgate_core::reason::Reason;
use shardgate_daemon::file::Reloading;

use super::detector::{Detector, StoredDevices};
use super::inventory;
use crate::model::Device;

const TICK: Duration = Duration::from_secs(1);

pub(crate) enum Source {
    Inventory { file: Reloading<Vec<Device>>, devices: Vec<Device>, rejected: Option<String> },
    Detection(Detector),
}

impl Source {
    pub(crate) fn inventory(path: &Path) -> anyhow::Result<Self> {
        Reloading::open(path, inventory::parse).map(|(file, devices)| Self::Inventory {
            file,
            devices,
            rejected: None,
        })
    }

    /// Resolves when it is time to look at the node again.
    pub(crate) async fn tick(&mut self) {
        match self {
            Self::Detection(detector) => drop(tokio::time::timeout(TICK, detector.changed()).await),
            Self::Inventory { file, devices, rejected } => {
                tokio::time::sleep(TICK).await;
                match file.poll() {
                    Some(Ok(edited)) => (*devices, *rejected) = (edited, None),
                    Some(Err(error)) => {
                        tracing::error!(%error, "keeping the last good inventory");
                        *rejected = Some(error);
                    }
                    None => {}
                }
            }
        }
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        match self {
            Self::Inventory { devices, .. } => devices.clone(),
            Self::Detection(detector) => detector.devices(),
        }
    }

    /// Whether the first look at the node is complete.
    pub(crate) fn is_settled(&self) -> bool {
        self.detector().is_none_or(Detector::is_settled)
    }

    pub(crate) fn problems(&self) -> Vec<Reason> {
        self.detector().map(Detector::problems).unwrap_or_default()
    }

    /// What is wrong with the latest edit of the inventory.
    pub(crate) fn rejected(&self) -> Option<String> {
        if let Self::Inventory { rejected, .. } = self { rejected.clone() } else { None }
    }

    pub(crate) fn known(&self) -> StoredDevices {
        self.detector().map(Detector::known).unwrap_or_default()
    }

    fn detector(&self) -> Option<&Detector> {
        match self {
            Self::Inventory { .. } => None,
            Self::Detection(detector) => Some(detector),
        }
    }
}
