//! What a ResourceClaim needs of our devices, or has got of them.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{
    CapacityRequirements, DeviceRequest, DeviceSelector, ResourceClaim,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardgate_core::dra::attribute::VENDOR;
use shardgate_core::dra::capacity::{ALL_SHARES, CORES, MEMORY, SHARES};
use shardgate_core::dra::{self, DRIVER, Selector};
use shardgate_core::quantity;
use shardgate_core::reservation::DynamicDevice;
use shardgate_core::vendor::Vendor;

/// The most devices that the API server lets one claim have.
const MAX_DEVICES: usize = 32;

/// Another driver's claim has neither.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    /// Until it is allocated, one for each device. They must be different ones.
    pub(crate) needs: Vec<Need>,
    pub(crate) allocations: Vec<Allocation>,
}

/// The alternatives for one device, of which the first that fits is taken.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Need(Vec<Alternative>);

#[derive(Clone, Debug, PartialEq)]
struct Alternative {
    /// `None` stands for CEL that only the scheduler can judge.
    selectors: Vec<Option<Selector>>,
    memory_mib: Option<u64>,
    cores: Option<u64>,
    shares: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Allocation {
    pub(crate) node: String,
    pub(crate) device: String,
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
        let Some(allocation) = claim.status.and_then(|status| status.allocation) else {
            let requests = claim.spec.devices.and_then(|it| it.requests).unwrap_or_default();
            let needs = requests.into_iter().flat_map(Need::of).take(MAX_DEVICES).collect();
            return Self { needs, allocations: Vec::new() };
        };
        let results = allocation.devices.and_then(|it| it.results).unwrap_or_default();
        let allocations = results.into_iter().filter(|it| it.driver == DRIVER).map(|result| {
            let consumed = Alternative::of_capacity(result.consumed_capacity);
            let amounts = Amounts {
                memory_mib: consumed.memory_mib.unwrap_or(0),
                cores: consumed.cores.unwrap_or(0),
                shares: consumed.shares.unwrap_or(ALL_SHARES),
            };
            Allocation { node: result.pool, device: result.device, amounts }
        });
        Self { needs: Vec::new(), allocations: allocations.collect() }
    }
}

impl Claim {
    pub(crate) fn is_ours(&self) -> bool {
        !self.needs.is_empty() || !self.allocations.is_empty()
    }
}

impl Need {
    /// What it would take of a device of which `used` is taken, if it fits.
    pub(crate) fn on(&self, device: &DynamicDevice, used: Amounts) -> Option<Amounts> {
        let mut amounts = self.0.iter().filter_map(|alternative| alternative.on(device));
        amounts.find(|amounts| used.plus(*amounts).fit_into(device))
    }

    pub(crate) fn vendor(&self) -> Option<Vendor> {
        let selectors = &self.0.first()?.selectors;
        let names = |vendor: &Vendor| Some(Selector::Equals(VENDOR, vendor.as_str().into()));
        Vendor::ALL.iter().copied().find(|vendor| selectors.contains(&names(vendor)))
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

impl Alternative {
    fn new(selectors: Option<Vec<DeviceSelector>>, capacity: Option<CapacityRequirements>) -> Self {
        let parse = |selector: DeviceSelector| Selector::parse(&selector.cel?.expression);
        let selectors = selectors.into_iter().flatten().map(parse).collect();
        Self { selectors, ..Self::of_capacity(capacity.and_then(|it| it.requests)) }
    }

    fn of_capacity(capacity: Option<BTreeMap<String, Quantity>>) -> Self {
        let text = |name| Some(capacity.as_ref()?.get(name)?.0.as_str());
        let number = |name| Some(quantity::parse(text(name)?)?.ceil() as u64);
        Self {
            selectors: Vec::new(),
            memory_mib: text(MEMORY).and_then(dra::mib),
            cores: number(CORES),
            shares: number(SHARES),
        }
    }

    /// Fills in the defaults that the plugin publishes.
    fn on(&self, device: &DynamicDevice) -> Option<Amounts> {
        if !self.selectors.iter().flatten().all(|selector| selector.matches(device)) {
            return None;
        }
        let Some(room) = device.slices else {
            let is_whole = self.memory_mib.or(self.cores).or(self.shares).is_none();
            return is_whole.then_some(Amounts { shares: ALL_SHARES, ..Amounts::default() });
        };
        Some(Amounts {
            memory_mib: self.memory_mib.unwrap_or(room.memory_mib).max(1),
            cores: self.cores.unwrap_or(0),
            shares: self.shares.unwrap_or(0).max(ALL_SHARES.checked_div(room.holders.into())?),
        })
    }
}

impl Amounts {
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

    fn fit_into(self, device: &DynamicDevice) -> bool {
        self.memory_mib <= device.slices.map_or(0, |room| room.memory_mib)
            && self.cores <= 100
            && self.shares <= ALL_SHARES
    }
}
