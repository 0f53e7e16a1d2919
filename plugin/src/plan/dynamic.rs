//! What the planner of reservations is told of this node's `dynamic` devices.

use shardgate_core::dra::attribute;
use shardgate_core::reservation::{DynamicDevice, SliceRoom};

use super::device::PlannedDevice;
use super::ledger::Listing;
use crate::observe::Observed;

/// Absent unless the device is `dynamic`.
pub(super) fn describe(
    planned: &PlannedDevice,
    listing: &Listing,
    resource: String,
    observed: &Observed,
) -> Option<DynamicDevice> {
    let device = &planned.layout.device;
    let capacity = planned.offer.capacity.as_ref()?;
    let custody = &listing.capacity.as_ref()?.custody;
    let slices = capacity.terms.whole.as_ref().map(|whole| SliceRoom {
        memory_mib: device.usable_mib().unwrap_or(whole.memory_mib),
        holders: capacity.terms.holders,
    });
    Some(DynamicDevice {
        name: device.published_name(),
        resource,
        vendor: device.vendor,
        model: attribute::clip(&device.model).to_owned(),
        uuid: attribute::clip(&device.compact_uuid()).to_owned(),
        index: device.index,
        memory_mib: device.memory_mib.unwrap_or(0),
        slices,
        is_usable: planned.can_serve_claims(),
        state: custody.state(device, listing.id_holder(observed), observed),
        reservation: capacity.reservation.clone(),
    })
}
