//! What the planner of reservations is told of this node's `dynamic` devices.

use std::collections::BTreeMap;

use shardgate_core::dra::attribute;
use shardgate_core::hold::HoldAttributes;
use shardgate_core::reservation::{DeviceState, DynamicDevice, SliceRoom};
use shardgate_core::text::Interned;

use super::device::PlannedDevice;
use super::holdings::Holding;
use super::ledger::Listing;
use crate::model::Device;
use crate::observe::Observed;
use crate::observe::cluster::find_pod;

/// Absent unless the device is `dynamic`.
pub(super) fn describe(
    planned: &PlannedDevice,
    listing: &Listing,
    resource: String,
    holdings: &[Holding],
    observed: &Observed,
) -> Option<DynamicDevice> {
    let device = &planned.layout.device;
    let capacity = planned.offer.capacity.as_ref();
    let terms = capacity.map(|it| &it.terms).or(planned.layout.cordoned_capacity())?;
    let state = listing.capacity.as_ref().map_or(DeviceState::Withdrawn, |listed| {
        listed.custody.state(device, listing.id_holder(observed), observed)
    });
    let slices = terms.whole.as_ref().map(|whole| SliceRoom {
        memory_mib: device.usable_mib().unwrap_or(whole.memory_mib),
        holders: terms.holders,
    });
    // The kubelet knows a static pod by another UID than the API server does.
    let holder = capacity.and_then(|it| find_pod(&observed.pods, it.whole_holder.as_ref()?));
    let hold = capacity.and_then(|it| it.hold.as_ref());
    let is_held = hold.is_some_and(|hold| is_in_force(hold, device, observed));
    Some(DynamicDevice {
        name: device.published_name().into(),
        resource: resource.into(),
        vendor: device.vendor,
        model: Interned::from_ref(attribute::clip(&device.model)),
        uuid: attribute::clip(&device.compact_uuid()).to_owned(),
        index: device.index,
        memory_mib: device.memory_mib.unwrap_or(0),
        slices,
        is_usable: planned.can_serve_claims(),
        has_failed: device.fault.is_some(),
        is_unlisted: capacity.is_none() && planned.offer.shards.is_empty(),
        state,
        reservation: capacity.and_then(|it| it.reservation.as_ref()).map(Interned::from_ref),
        holder: holder.map(|(uid, _)| Interned::from_ref(uid)),
        confirmed_holds: is_held.then_some(observed.holds.version),
        idle_seconds: idle_seconds(device, holdings, observed),
    })
}

/// A device that is not published gets its hold with the same write that publishes it.
fn is_in_force(hold: &HoldAttributes, device: &Device, observed: &Observed) -> bool {
    let Some(published) = &observed.dra.published else { return false };
    published.get(&device.published_name()).is_none_or(|shown| shown.as_ref() == Some(hold))
}

fn idle_seconds(
    device: &Device,
    holdings: &[Holding],
    observed: &Observed,
) -> BTreeMap<Interned, u64> {
    let key = Some(device.key());
    let holders = holdings.iter().filter(|holding| holding.device == key).flat_map(|it| &it.pods);
    let rounded = |uid: &String| {
        let idle = observed.idle.get(uid)?;
        let times = observed.config.admission.reclaim_times().flat_map(|it| [it.warning(), it.0]);
        Some((Interned::from_ref(uid), times.filter(|time| time <= idle).max()?.as_secs()))
    };
    holders.filter_map(rounded).collect()
}
