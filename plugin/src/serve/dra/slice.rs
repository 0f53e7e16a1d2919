//! What the node's ResourceSlices say of each device.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::resource::v1::{
    self as api, CapacityRequestPolicy, CapacityRequestPolicyRange, DeviceAttribute, DeviceCapacity,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardgate_core::dra::attribute;
use shardgate_core::dra::capacity::{ALL_SHARES, CORES, MEMORY, SHARES};
use shardgate_core::hold::HoldAttributes;

use crate::plan::PlannedDevice;

/// The devices that new claims may have. The scheduler takes the first that fits, so the small ones
/// come first and the large ones stay free for longer.
pub(super) fn entries(planned: &[Arc<PlannedDevice>]) -> Vec<api::Device> {
    let mut planned = Vec::from_iter(planned);
    planned.sort_by_key(|it| (it.layout.device.memory_mib, it.layout.device.index));
    planned.into_iter().filter_map(|device| entry(device)).collect()
}

/// The hold that a stored device shows.
pub(super) fn hold_on(device: &api::Device) -> Option<HoldAttributes> {
    let attributes = device.attributes.as_ref()?;
    Some(HoldAttributes {
        min_priority: attributes.get(attribute::MIN_PRIORITY)?.int?,
        held_for: attributes.get(attribute::HELD_FOR)?.string.clone()?,
    })
}

fn entry(planned: &PlannedDevice) -> Option<api::Device> {
    let device = &planned.layout.device;
    let capacity = planned.sound_capacity().filter(|capacity| capacity.is_open)?;
    let terms = &capacity.terms;
    let share = ALL_SHARES.checked_div(terms.holders.into())?;
    let text = |text: &str| {
        let string = Some(attribute::clip(text).to_owned());
        DeviceAttribute { string, ..DeviceAttribute::default() }
    };
    let number = |number: i64| DeviceAttribute { int: Some(number), ..Default::default() };
    let mut attributes = by_name([
        (attribute::VENDOR, text(device.vendor.as_str())),
        (attribute::MODEL, text(&device.model)),
        (attribute::UUID, text(&device.compact_uuid())),
        (attribute::INDEX, number(device.index.into())),
        (attribute::MEMORY_MIB, number(device.memory_mib.unwrap_or(0) as i64)),
    ]);
    if let Some(HoldAttributes { min_priority, held_for }) = &capacity.hold {
        attributes.get_or_insert_default().extend([
            (attribute::MIN_PRIORITY.to_owned(), number(*min_priority)),
            (attribute::HELD_FOR.to_owned(), text(held_for)),
        ]);
    }
    let entry = api::Device { name: device.published_name(), attributes, ..api::Device::default() };
    Some(match &terms.whole {
        Some(whole) => sliceable(entry, device.usable_mib().unwrap_or(whole.memory_mib), share),
        // With a capacity, a claim for 10 MiB would match it, and take all of it.
        None => entry,
    })
}

fn sliceable(entry: api::Device, memory_mib: u64, share: u64) -> api::Device {
    let memory = Countable { total: memory_mib, default: memory_mib, least: 1, unit: "Mi" };
    let cores = Countable { total: 100, default: 0, least: 0, unit: "" };
    let shares = Countable { total: ALL_SHARES, default: share, least: share, unit: "" };
    let capacity =
        by_name([(MEMORY, memory.into()), (CORES, cores.into()), (SHARES, shares.into())]);
    api::Device { capacity, allow_multiple_allocations: Some(true), ..entry }
}

fn by_name<T, const N: usize>(entries: [(&str, T); N]) -> Option<BTreeMap<String, T>> {
    Some(entries.map(|(name, value)| (name.to_owned(), value)).into())
}

/// Something that a device hands out in whole units.
struct Countable {
    total: u64,
    default: u64,
    least: u64,
    unit: &'static str,
}

impl From<Countable> for DeviceCapacity {
    /// The API server refuses the whole slice if a range's start, or its first step, exceeds the total.
    fn from(Countable { total, default, least, unit }: Countable) -> Self {
        let quantity = |amount: u64| Quantity(format!("{amount}{unit}"));
        let range = CapacityRequestPolicyRange {
            min: quantity(least.min(total)),
            step: (least < total).then(|| quantity(1)),
            max: None,
        };
        let policy = CapacityRequestPolicy {
            default: Some(quantity(default)),
            valid_range: Some(range),
            valid_values: None,
        };
        Self { value: quantity(total), request_policy: Some(policy) }
    }
}

/// The scheduler of 1.34 also tests each request against a slice's first device, and uses no other
/// once that is full. This one is never full, because the DeviceClass excludes it.
pub(super) fn placeholder(name: &str) -> api::Device {
    let mark = DeviceAttribute { bool: Some(true), ..DeviceAttribute::default() };
    let attributes = by_name([(attribute::PLACEHOLDER, mark)]);
    sliceable(api::Device { name: name.into(), attributes, ..api::Device::default() }, 1 << 30, 1)
}
