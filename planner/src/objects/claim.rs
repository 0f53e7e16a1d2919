//! What a ResourceClaim needs of our devices, or has got of them.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::resource::v1::{
    CapacityRequirements, DeviceClaim, DeviceRequest, DeviceSelector, ResourceClaim,
    ResourceClaimTemplate,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardgate_core::dra::attribute::{MEMORY_MIB, UUID, VENDOR};
use shardgate_core::dra::capacity::{ALL_SHARES, CORES, MEMORY, SHARES};
use shardgate_core::dra::{self, CLAIM_PREFIX, DRIVER, HoldSelector, Selector};
use shardgate_core::footprint::footprint;
use shardgate_core::quantity;
use shardgate_core::reservation::DynamicDevice;
use shardgate_core::text::Interned;
use shardgate_core::vendor::Vendor;

/// The most devices that the API server lets one claim have.
const MAX_DEVICES: usize = 32;
/// On a claim that was made from a template: the name of its entry in the pod.
const POD_CLAIM_NAME: &str = "resource.kubernetes.io/pod-claim-name";

/// Another driver's claim has no demand and no allocations.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    /// Present until it is allocated.
    pub(crate) demand: Option<Box<Demand>>,
    pub(crate) allocations: Box<[Allocation]>,
    /// The UID of its pod, unless several share it.
    pub(crate) user: Option<Interned>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Demand {
    /// One for each device. They must be different ones.
    pub(crate) needs: Vec<Need>,
    /// Whether the devices must have the same memory.
    pub(crate) needs_one_size: bool,
    /// Whether the scheduler also tests something that we do not.
    has_unread_parts: bool,
    /// Whether the webhook wrote it for a request, and did not copy it from a template.
    is_generated: bool,
}

/// The alternatives for one device, of which the first that fits is taken.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Need(Vec<Alternative>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Alternative {
    /// `None` stands for CEL that only the scheduler can judge.
    selectors: Vec<Option<Selector>>,
    /// The claims of 0.2.0, and those of exempt namespaces, have none and ignore holds.
    hold: Option<HoldSelector>,
    memory_mib: Option<u64>,
    cores: Option<u64>,
    shares: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Allocation {
    pub(crate) node: Interned,
    pub(crate) device: Interned,
    pub(crate) amounts: Amounts,
}

/// Of one device. One that cannot be sliced has nothing but shares, and a claim takes them all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Amounts {
    pub(crate) memory_mib: u64,
    pub(crate) cores: u64,
    pub(crate) shares: u64,
}

impl From<ResourceClaim> for Claim {
    fn from(claim: ResourceClaim) -> Self {
        let status = claim.status.unwrap_or_default();
        let Some(allocation) = status.allocation else {
            let entry = claim.metadata.annotations.unwrap_or_default().remove(POD_CLAIM_NAME);
            let is_generated = entry.is_some_and(|name| name.starts_with(CLAIM_PREFIX));
            let demand = claim.spec.devices.and_then(Demand::of);
            let demand = demand.map(|demand| Box::new(Demand { is_generated, ..demand }));
            return Self { demand, ..Self::default() };
        };
        let user = match status.reserved_for.as_deref() {
            Some([only]) => Some(Interned::from_ref(&only.uid)),
            _ => None,
        };
        let results = allocation.devices.and_then(|it| it.results).unwrap_or_default();
        let allocations = results.into_iter().filter(|it| it.driver == DRIVER).map(|result| {
            let consumed = Alternative::of_capacity(result.consumed_capacity);
            let amounts = Amounts {
                memory_mib: consumed.memory_mib.unwrap_or(0),
                cores: consumed.cores.unwrap_or(0),
                shares: consumed.shares.unwrap_or(ALL_SHARES),
            };
            Allocation { node: result.pool.into(), device: result.device.into(), amounts }
        });
        Self { demand: None, allocations: allocations.collect(), user }
    }
}

impl Claim {
    /// Whether claims that are made from this template ask for devices of ours.
    pub fn is_asked_by(template: ResourceClaimTemplate) -> bool {
        template.spec.spec.devices.and_then(Demand::of).is_some()
    }

    /// What it counts against its namespace's allowance. The devices limit how many are allocated.
    pub fn cost(&self) -> usize {
        self.demand.as_ref().map_or(0, footprint)
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.demand.is_some() || !self.allocations.is_empty()
    }
}

impl Demand {
    pub(crate) fn hold_selector(&self) -> Option<&HoldSelector> {
        self.needs.first()?.0.first()?.hold.as_ref()
    }

    /// Whether the scheduler may refuse devices that seem to suit it.
    pub(crate) fn is_opaque(&self) -> bool {
        self.has_unread_parts || self.needs.iter().any(Need::is_opaque)
    }

    /// If it stands for a percentage: its vendor, and the sizes of device that it was written for.
    pub(crate) fn percentage_sizes(&self) -> Option<(Vendor, Vec<u64>)> {
        if !self.is_generated {
            return None;
        }
        let need = self.needs.first()?;
        let size = |alternative: &Alternative| {
            alternative.selectors.iter().find_map(|selector| match selector {
                Some(Selector::Equals(MEMORY_MIB, size)) => size.as_u64(),
                _ => None,
            })
        };
        Some((need.vendor()?, need.0.iter().map(size).collect::<Option<_>>()?))
    }

    pub(crate) fn of(DeviceClaim { requests, constraints, .. }: DeviceClaim) -> Option<Self> {
        let requests = requests.unwrap_or_default();
        let count = requests.len();
        let needs = Vec::from_iter(requests.into_iter().flat_map(Need::of).take(MAX_DEVICES));
        let has_unread_parts = needs.len() != count;
        let mut demand =
            Self { needs_one_size: false, has_unread_parts, is_generated: false, needs };
        for constraint in constraints.into_iter().flatten() {
            let is_for_all = constraint.requests.is_none_or(|names| names.is_empty());
            if is_for_all && constraint.match_attribute == Some(format!("{DRIVER}/{MEMORY_MIB}")) {
                demand.needs_one_size = true;
            } else if constraint.distinct_attribute != Some(format!("{DRIVER}/{UUID}")) {
                demand.has_unread_parts = true;
            }
        }
        (!demand.needs.is_empty()).then_some(demand)
    }
}

impl Need {
    /// What it would take of a device of which `used` is taken, if it fits.
    pub(crate) fn on(&self, device: &DynamicDevice, used: Amounts) -> Option<Amounts> {
        self.0.iter().find_map(|alternative| {
            let amounts = alternative.amounts_on(device)?;
            let fits =
                used.plus(amounts).fit_into(device) && alternative.refusing(device).is_none();
            fits.then_some(amounts)
        })
    }

    pub(crate) fn alternatives(&self) -> &[Alternative] {
        &self.0
    }

    /// No device with less free memory has room for it.
    pub(crate) fn least_mib(&self) -> u64 {
        self.0.iter().map(|alternative| alternative.memory_mib.unwrap_or(0)).min().unwrap_or(0)
    }

    pub(crate) fn vendor(&self) -> Option<Vendor> {
        self.0.first()?.selectors().find_map(|selector| match selector {
            Selector::Equals(VENDOR, name) => {
                Vendor::ALL.iter().copied().find(|vendor| name == vendor.as_str())
            }
            _ => None,
        })
    }

    /// Whether it lists UUIDs, so that no other device would do.
    pub(crate) fn names_devices(&self) -> bool {
        let lists = |selector: &Option<Selector>| matches!(selector, Some(Selector::Uuids(_)));
        self.0.iter().all(|alternative| alternative.selectors.iter().any(lists))
    }

    /// Whether the scheduler may refuse a device that seems to suit it.
    pub(crate) fn is_opaque(&self) -> bool {
        self.0.iter().any(|alternative| alternative.selectors.contains(&None))
    }

    fn of(request: DeviceRequest) -> impl Iterator<Item = Self> {
        let mut count = 1;
        let mut alternatives = Vec::new();
        if let Some(exactly) = request.exactly.filter(|it| it.device_class_name == DRIVER) {
            count = exactly.count.unwrap_or(1);
            alternatives.push(Alternative::new(exactly.selectors, exactly.capacity));
        }
        let listed = request.first_available.into_iter().flatten();
        let ours = listed.filter(|it| it.device_class_name == DRIVER);
        alternatives.extend(ours.map(|it| Alternative::new(it.selectors, it.capacity)));
        let count = if alternatives.is_empty() { 0 } else { count.try_into().unwrap_or(0) };
        std::iter::repeat_n(Self(alternatives), count)
    }
}

/// Its first alternative, such as `3000 MiB with 30% cores`.
impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Alternative { memory_mib, cores, .. }) = self.0.first() else { return Ok(()) };
        match memory_mib {
            Some(mib) => write!(f, "{mib} MiB")?,
            None => f.write_str("all memory")?,
        }
        cores.map_or(Ok(()), |cores| write!(f, " with {cores}% cores"))
    }
}

impl Alternative {
    /// Those that we can read.
    pub(crate) fn selectors(&self) -> impl Iterator<Item = &Selector> {
        self.selectors.iter().flatten()
    }

    /// The first selector that the device does not match.
    pub(crate) fn refusing(&self, device: &DynamicDevice) -> Option<&Selector> {
        self.selectors().find(|selector| !selector.matches(device))
    }

    fn new(selectors: Option<Vec<DeviceSelector>>, capacity: Option<CapacityRequirements>) -> Self {
        let mut alternative = Self::of_capacity(capacity.and_then(|it| it.requests));
        for selector in selectors.into_iter().flatten() {
            let cel = selector.cel.unwrap_or_default().expression;
            match HoldSelector::parse(&cel) {
                Some(hold) => alternative.hold = Some(hold),
                None => alternative.selectors.push(Selector::parse(&cel)),
            }
        }
        alternative
    }

    fn of_capacity(capacity: Option<BTreeMap<String, Quantity>>) -> Self {
        let text = |name| Some(capacity.as_ref()?.get(name)?.0.as_str());
        let number = |name| Some(quantity::parse(text(name)?)?.ceil() as u64);
        Self {
            selectors: Vec::new(),
            hold: None,
            memory_mib: text(MEMORY).and_then(dra::mib),
            cores: number(CORES),
            shares: number(SHARES),
        }
    }

    /// Fills in the defaults that the plugin publishes.
    pub(crate) fn amounts_on(&self, device: &DynamicDevice) -> Option<Amounts> {
        let Some(room) = device.slices else {
            let is_whole = self.memory_mib.or(self.cores).or(self.shares).is_none();
            return is_whole.then_some(Amounts::WHOLE);
        };
        Some(Amounts {
            memory_mib: self.memory_mib.unwrap_or(room.memory_mib).max(1),
            cores: self.cores.unwrap_or(0),
            shares: self.shares.unwrap_or(0).max(ALL_SHARES.checked_div(room.holders.into())?),
        })
    }
}

impl Amounts {
    /// Every claim takes some shares, so this leaves room for none.
    pub(crate) const WHOLE: Self = Self { memory_mib: 0, cores: 0, shares: ALL_SHARES };

    /// Whether one holder has all of the device, or all of its cores.
    pub(crate) fn are_exclusive(self) -> bool {
        self == Self::WHOLE || self.shares >= ALL_SHARES && self.cores >= 100
    }

    pub(crate) fn minus(self, other: Self) -> Self {
        Self {
            memory_mib: self.memory_mib.saturating_sub(other.memory_mib),
            cores: self.cores.saturating_sub(other.cores),
            shares: self.shares.saturating_sub(other.shares),
        }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            memory_mib: self.memory_mib.saturating_add(other.memory_mib),
            cores: self.cores.saturating_add(other.cores),
            shares: self.shares.saturating_add(other.shares),
        }
    }

    /// The largest of its parts of the device, from 0 to 1.
    pub(crate) fn fraction_of(self, device: &DynamicDevice) -> f64 {
        let memory_mib = device.slices.map_or(0, |room| room.memory_mib);
        let parts = [(self.memory_mib, memory_mib), (self.cores, 100), (self.shares, ALL_SHARES)];
        let parts = parts.map(|(part, all)| part as f64 / all.max(1) as f64);
        parts.into_iter().fold(0.0, f64::max).min(1.0)
    }

    pub(crate) fn fit_into(self, device: &DynamicDevice) -> bool {
        self.memory_mib <= device.slices.map_or(0, |room| room.memory_mib)
            && self.cores <= 100
            && self.shares <= ALL_SHARES
    }
}
