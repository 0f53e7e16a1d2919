//! Steers reservations to `dynamic` devices, and other pods away from them.

use crate::model::{Device, Reservation};
use crate::plan::{PlannedDevice, ServedResource};

/// The best part of `available` that has `size` IDs, for a `reservation` or else for another pod.
pub(crate) fn shortlist(
    resource: &ServedResource,
    available: &[String],
    size: usize,
    reservation: Option<&Reservation>,
    is_claimed: impl Fn(&Device) -> bool,
) -> Vec<String> {
    let rank = |planned: &PlannedDevice| {
        let device = &planned.layout.device;
        match (&planned.offer.capacity, reservation) {
            (None, _) => Rank::NotDynamic,
            _ if is_claimed(device) => Rank::Claimed,
            (_, Some(it)) if it.wanted == Some(device.published_name()) => Rank::Wanted,
            (_, Some(_)) => Rank::Acceptable,
            (_, None) => Rank::Dynamic,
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
