//! What the planner and the plugins tell each other about reservations.
//!
//! A reservation is a pod of ours that holds one whole `dynamic` device, so that slices may use it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::text::Interned;
use crate::vendor::Vendor;

/// The name of the reservations' PriorityClass and PodTemplate, and the start of their own names.
pub const NAME: &str = "shardgate-reservation";

/// The name of a reservation's only container.
pub const CONTAINER: &str = "reservation";

/// On a reservation: the [name](DynamicDevice::name) of the device that it should get.
pub const WANTED_DEVICE: &str = "shardgate.dev/wanted-device";

/// On a reservation: asks the plugin to withdraw the device, so that the reservation can end.
pub const RELEASED: &str = "shardgate.dev/released";

/// On a Node: its [`DynamicDevice`]s, as JSON.
pub const DYNAMIC_DEVICES: &str = "shardgate.dev/dynamic-devices";

/// A pod's class cannot be changed, and the chart's policy refuses this one to every other pod.
pub fn is_reservation(priority_class: Option<&str>) -> bool {
    priority_class == Some(NAME)
}

/// The devices that a Node with these annotations reports.
pub fn reported_devices(annotations: Option<&BTreeMap<String, String>>) -> Vec<DynamicDevice> {
    let text = annotations.and_then(|all| all.get(DYNAMIC_DEVICES));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DynamicDevice {
    /// Its name in the ResourceSlice.
    pub name: Interned,
    /// What a pod asks for to get all of it.
    pub resource: Interned,
    pub vendor: Vendor,
    pub model: Interned,
    pub uuid: String,
    pub index: u32,
    /// 0 where it is unknown.
    pub memory_mib: u64,
    /// Absent if it cannot be sliced, so that one claim takes it whole.
    pub slices: Option<SliceRoom>,
    /// Whether it would be published once it is reserved.
    #[serde(rename = "usable")]
    pub is_usable: bool,
    /// Whether it is unusable through a fault, so that even a prepared claim is of no use.
    #[serde(rename = "failed", default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// Whether the node's count of its resource lacks it, as when it is cordoned and has no holder.
    #[serde(rename = "unlisted", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unlisted: bool,
    pub state: DeviceState,
    /// The name of the reservation that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<Interned>,
    /// The UID of the pod that has all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Interned>,
    /// While it is held: the version of the [holds](crate::hold) by which it is published.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirmed_holds: Option<u64>,
    /// For at least how long each of its idle pods has been so, by UID. The figures are rounded down
    /// to those that matter to `reclaimIdle`, so that they seldom change.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub idle_seconds: BTreeMap<Interned, u64>,
}

/// What the slices of one device can have together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceRoom {
    pub memory_mib: u64,
    pub holders: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DeviceState {
    Free,
    /// A pod holds all of it.
    Whole,
    /// Claims have it, or can get it.
    Reserved,
    /// No claim has it or can get it, and it is not free yet.
    Withdrawn,
}
