//! Steers reservations to `dynamic` devices, and other pods away from them.
//!
//! The kubelet does not say which pod it is asking for. So a request for one ID is taken for a
//! reservation's while one waits, and the planner checks which device that got.

use crate::model::{Device, Reservation};
use crate::plan::{PlannedDevice, ServedResource};

/// The best part of `available` that has `size` IDs.
///
/// `waiting` are the reservations that the kubelet may be admitting.
pub(crate) fn shortlist(
    resource: &ServedResource,
    available: &[String],
    size: usize,
    waiting: &[Reservation],
    is_claimed: impl Fn(&Device) -> bool,
) -> Vec<String> {
    let rank = |planned: &PlannedDevice| {
        let device = &planned.layout.device;
        let name = Some(device.published_name());
        let is_wanted = waiting.iter().any(|reservation| reservation.wanted == name);
        let is_any_wanted = waiting.iter().any(|reservation| reservation.wanted.is_none());
        match &planned.offer.capacity {
            None => Rank::NotDynamic,
            Some(_) if is_claimed(device) => Rank::Claimed,
            Some(_) if size == 1 && is_wanted => Rank::Wanted,
            Some(_) if size == 1 && is_any_wanted => Rank::Acceptable,
            Some(_) => Rank::Dynamic,
        }
    };
    let ranks = Vec::from_iter(resource.members.iter().map(|member| rank(&member.device)));
    let ranked = available.iter().filter_map(|id| Some((ranks[resource.place(id)?.member], id)));
    let mut ranked = Vec::from_iter(ranked);
    ranked.sort();
    ranked.dedup();
    let last = ranked.get(size.saturating_sub(1)).map_or(Rank::Claimed, |(rank, _)| *rank);
    ranked.into_iter().filter(|(rank, _)| *rank <= last).map(|(_, id)| id.clone()).collect()
}

/// The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Wanted,
    Acceptable,
    NotDynamic,
    Dynamic,
    /// Allocate would refuse it.
    Claimed,
}
