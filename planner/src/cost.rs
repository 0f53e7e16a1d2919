//! What it costs the cluster to put a slice on a node. Among equals, the cheapest node is chosen.

use crate::objects::{CPU, MEMORY, Pod};
use crate::placement::Placement;
use crate::room::{Access, NodeRoom};

/// Packing is about the same with any weight from 4 to 16.
const STRAIN_WEIGHT: f64 = 4.0;
/// Keeps a plan's time in proportion to the queue.
const MAX_RIVALS: usize = 8;

/// The different requests of the waiting slices. The scheduler may give any of them a device that
/// was reserved for another.
pub(crate) struct Rivals<'a>(Vec<&'a Pod>);

impl<'a> Rivals<'a> {
    pub(crate) fn among(slices: impl Iterator<Item = &'a Pod>) -> Self {
        let size = |pod: &Pod| [CPU, MEMORY].map(|name| pod.requests.get(name));
        let mut rivals = Vec::<&Pod>::new();
        for pod in slices {
            if rivals.len() < MAX_RIVALS && rivals.iter().all(|it| size(it) != size(pod)) {
                rivals.push(pod);
            }
        }
        Self(rivals)
    }
}

pub(crate) fn cost(
    room: &NodeRoom<'_>,
    pod: &Pod,
    placement: &Placement<'_>,
    rivals: &Rivals<'_>,
) -> f64 {
    mismatch(room, pod, placement) + STRAIN_WEIGHT * strain(room, pod, rivals) + opening(room)
}

/// A node wastes its devices if it runs out of processors or memory first, and the other way round.
/// So this compares how many such pods it could take by each of the two.
fn mismatch(room: &NodeRoom<'_>, pod: &Pod, placement: &Placement<'_>) -> f64 {
    let available = room.devices.iter().filter(|it| it.access <= Access::Free);
    let devices: f64 = available.map(|it| 1.0 - it.used.fraction_of(it.device)).sum();
    (pods_by_host(room, pod) / (devices / placement.fraction)).ln().abs()
}

/// The largest part of the node's free processors or memory that the device's first slice could
/// take. With too little left, no second slice can use the rest of the device.
fn strain(room: &NodeRoom<'_>, pod: &Pod, rivals: &Rivals<'_>) -> f64 {
    let parts = rivals.0.iter().chain([&pod]).map(|pod| pods_by_host(room, pod).recip());
    parts.filter(|part| *part <= 1.0).fold(0.0, f64::max)
}

/// Only a node whose devices are all free can take a pod that needs them all.
fn opening(room: &NodeRoom<'_>) -> f64 {
    let is_untouched = room.devices.iter().all(|it| it.access == Access::Free && it.is_empty());
    if is_untouched { (room.devices.len() as f64).ln() } else { 0.0 }
}

/// How many such pods the node's free processors and memory would hold.
fn pods_by_host(room: &NodeRoom<'_>, pod: &Pod) -> f64 {
    let pods_by = |name, unit: i64| {
        (room.free.get(name) / unit + 1) as f64 / (pod.requests.get(name) / unit + 1) as f64
    };
    pods_by(CPU, 1).min(pods_by(MEMORY, 1 << 20))
}
