//! Where the devices come from: a file, or the drivers.

use std::path::Path;
use std::time::Duration;

use shardgate_daemon::file::Reloading;

use crate::detect::{Detector, Known};
use crate::device::Device;
use crate::inventory;

const TICK: Duration = Duration::from_secs(1);

pub(crate) enum Source {
    Inventory(Reloading<Vec<Device>>, Vec<Device>),
    Detection(Detector),
}

impl Source {
    pub(crate) fn inventory(path: &Path) -> anyhow::Result<Self> {
        Reloading::open(path, inventory::parse)
            .map(|(file, devices)| Self::Inventory(file, devices))
    }

    /// Resolves when it is time to look at the node again.
    pub(crate) async fn tick(&mut self) {
        match self {
            Self::Detection(detector) => drop(tokio::time::timeout(TICK, detector.changed()).await),
            Self::Inventory(file, devices) => {
                tokio::time::sleep(TICK).await;
                match file.poll() {
                    Some(Ok(edited)) => *devices = edited,
                    Some(Err(error)) => tracing::error!(%error, "keeping the last good inventory"),
                    None => {}
                }
            }
        }
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        match self {
            Self::Inventory(_, devices) => devices.clone(),
            Self::Detection(detector) => detector.devices(),
        }
    }

    /// Whether the first look at the node is complete.
    pub(crate) fn is_settled(&self) -> bool {
        self.detector().is_none_or(Detector::is_settled)
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        self.detector().map(Detector::problems).unwrap_or_default()
    }

    pub(crate) fn known(&self) -> Known {
        self.detector().map(Detector::known).unwrap_or_default()
    }

    fn detector(&self) -> Option<&Detector> {
        match self {
            Self::Inventory(..) => None,
            Self::Detection(detector) => Some(detector),
        }
    }
}
