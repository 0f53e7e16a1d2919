//! The plugin's status with the keys of 0.1.0, for programs that were written against it.
//!
//! Such a program may name every field, so these types never gain one. They read any later status.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Holder, Resource};
use crate::vendor::Vendor;

/// A part of [`PluginStatus`](super::PluginStatus).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Plugin {
    pub version: String,
    pub waiting_for: Option<String>,
    pub config_error: Option<String>,
    pub inventory_error: Option<String>,
    pub warnings: Vec<String>,
    pub devices: Vec<Device>,
    pub resources: BTreeMap<String, Resource>,
    pub unplaced: Vec<Holder>,
}

/// A part of [`DeviceStatus`](super::DeviceStatus).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    pub vendor: String,
    pub index: u32,
    pub device: String,
    pub uuid: String,
    pub model: String,
    pub mode: String,
    pub resources: BTreeMap<String, usize>,
    pub retiring: usize,
    pub cordoned: bool,
    pub withheld: Option<String>,
    pub allocation: Option<String>,
    pub allocation_reason: Option<String>,
    pub placement: Option<String>,
    pub healthy: bool,
    pub fault: Option<String>,
    pub holders: Vec<Holder>,
}

impl Device {
    pub fn known_vendor(&self) -> Option<Vendor> {
        Vendor::try_from(self.vendor.clone()).ok()
    }

    pub fn is_offered(&self) -> bool {
        self.healthy && !self.resources.is_empty()
    }

    pub fn shards(&self) -> usize {
        self.resources.values().fold(self.retiring, |sum, count| sum.saturating_add(*count))
    }
}
