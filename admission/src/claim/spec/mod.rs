//! The devices that one of our ResourceClaimTemplates asks for.
//!
//! A template is named by a hash of this, and its pod carries a copy in [`ANNOTATION`]. So any
//! replica can tell from the pod alone what it will get, and no author can forge that.

mod widening;

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::resource::v1::DeviceClaim;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shardgate_core::dra::attribute::{MEMORY_MIB, UUID, VENDOR};
use shardgate_core::dra::capacity::{ALL_SHARES, CORES, MEMORY, SHARES};
use shardgate_core::dra::{self, CLAIM_PREFIX, DRIVER, HoldSelector, Selector};
use shardgate_core::quantity;
use shardgate_core::text::quoted;
use shardgate_core::vendor::{Slicer, Vendor};

use super::hold::sha256_digits;
use crate::denial::Flaw;

/// Holds a JSON object with the [`ClaimSpec`] of each of our templates that the pod names.
pub const ANNOTATION: &str = "shardgate.dev/claims";
/// When one device too few has room, the scheduler tries every order of the others. For 16
/// requests that takes it ten seconds.
pub(crate) const MAX_DEVICES: usize = 8;
/// A quarter of what the API server allows all of a pod's annotations.
pub(crate) const MAX_DESCRIPTION_BYTES: usize = 64 << 10;
/// The API server's limit.
pub(crate) const MAX_ALTERNATIVES: usize = 8;

/// The `devices` of a claim's spec. A field that is not here could change what it costs, so this
/// refuses what k8s-openapi's type would drop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClaimSpec {
    requests: Vec<OneDevice>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    constraints: Vec<DeviceConstraint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct OneDevice {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    exactly: Option<Alternative>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    first_available: Vec<Alternative>,
}

/// One way to fill a request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Alternative {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    device_class_name: String,
    selectors: Vec<DeviceSelector>,
    #[serde(skip_serializing_if = "Option::is_none")]
    capacity: Option<CapacityRequests>,
    /// The API server fills in these two. We take only their defaults, and write neither.
    #[serde(skip_serializing)]
    allocation_mode: Option<String>,
    #[serde(skip_serializing)]
    count: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct CapacityRequests {
    requests: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) enum DeviceSelector {
    Cel { expression: String },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct DeviceConstraint {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    requests: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    match_attribute: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    distinct_attribute: Option<String>,
}

impl ClaimSpec {
    /// `count` different devices, each by the first of these alternatives that has room.
    pub(crate) fn new(count: usize, alternatives: Vec<Alternative>) -> Self {
        // Before 1.36, one request with a `count` can get one device several times.
        let request = |number| OneDevice::new(format!("device-{number}"), alternatives.clone());
        Self { requests: (0..count).map(request).collect(), constraints: Vec::new() }.distinct()
    }

    /// The templates of ours that must exist for a pod, given its [`ANNOTATION`] and all the
    /// templates that it names.
    pub fn needed<'p>(
        annotation: Option<&str>,
        named: impl Iterator<Item = &'p str>,
    ) -> BTreeMap<String, Self> {
        let named = BTreeSet::from_iter(named);
        let mut described = Self::described_by(annotation);
        described.retain(|name, spec| named.contains(name.as_str()) && spec.check().is_ok());
        described
    }

    /// What a value of [`ANNOTATION`] truly describes, by the names of the templates.
    pub(crate) fn described_by(annotation: Option<&str>) -> BTreeMap<String, Self> {
        let text = annotation.filter(|text| text.len() <= MAX_DESCRIPTION_BYTES);
        let mut all: BTreeMap<String, Self> =
            serde_json::from_str(text.unwrap_or_default()).unwrap_or_default();
        all.retain(|name, spec| *name == spec.template_name());
        all
    }

    pub(crate) fn template_name(&self) -> String {
        format!("{CLAIM_PREFIX}{}", sha256_digits(&json!(self).to_string(), 32))
    }

    /// Makes all of its devices have the same memory.
    pub(crate) fn of_one_size(mut self) -> Self {
        let match_attribute = Some(format!("{DRIVER}/{MEMORY_MIB}"));
        self.constraints.push(DeviceConstraint { match_attribute, ..Default::default() });
        self
    }

    /// Replaces the one that it has, if any.
    pub(super) fn with_hold_selector(mut self, selector: Option<&HoldSelector>) -> Self {
        let new = selector.map(|it| DeviceSelector::Cel { expression: it.to_string() });
        for Alternative { selectors, .. } in self.alternatives_mut() {
            selectors.retain(|DeviceSelector::Cel { expression }| {
                HoldSelector::parse(expression).is_none()
            });
            selectors.extend(new.clone());
        }
        self
    }

    /// Makes a hand-written claim ask for different devices, and of `vendor` if it names none.
    pub(crate) fn narrowed(mut self, vendor: Option<Vendor>) -> Self {
        for alternative in
            self.alternatives_mut().filter(|alternative| alternative.vendor().is_none())
        {
            alternative.selectors.extend(vendor.map(DeviceSelector::vendor));
        }
        self.distinct()
    }

    fn distinct(mut self) -> Self {
        if self.may_repeat_device() {
            self.constraints.push(DeviceConstraint::distinct());
        }
        self
    }

    /// Returns the vendor of its devices, or why we could not guard and charge it.
    pub(crate) fn check(&self) -> Result<Vendor, Flaw> {
        if self.requests.len() > MAX_DEVICES {
            let cause = format!("has over {MAX_DEVICES} requests");
            return Err(Flaw::new(cause, "spread the work over several pods"));
        }
        if json!(self).to_string().len() > MAX_DESCRIPTION_BYTES {
            return Err(Flaw::new("is too large", "ask in MiB, or pick fewer devices by name"));
        }
        self.alternatives().try_for_each(Alternative::check)?;
        let vendors = BTreeSet::from_iter(self.alternatives().map(Alternative::vendor));
        let [Some(vendor)] = Vec::from_iter(vendors)[..] else {
            let DeviceSelector::Cel { expression } = DeviceSelector::vendor(Vendor::Nvidia);
            let remedy = format!("give each request a selector like `{expression}`");
            return Err(Flaw::new("must be for one vendor", remedy));
        };
        if self.may_repeat_device() {
            let remedy = format!("add `distinctAttribute: {DRIVER}/{UUID}`");
            return Err(Flaw::new("may get one device twice", remedy));
        }
        let limits_only_one = vendor.profile().slicer == Some(Slicer::Vcann);
        if self.requests.len() > 1 && self.is_slice() && limits_only_one {
            let cause = "asks for slices of several NPUs, and vCANN-RT limits only one";
            return Err(Flaw::new(cause, "ask for 1"));
        }
        Ok(vendor)
    }

    fn may_repeat_device(&self) -> bool {
        self.requests.len() > 1 && !self.constraints.contains(&DeviceConstraint::distinct())
    }

    /// As a ResourceClaim has it.
    pub fn to_api(&self) -> DeviceClaim {
        serde_json::from_value(json!(self)).unwrap_or_default()
    }

    pub fn devices(&self) -> usize {
        self.requests.len()
    }

    pub fn is_slice(&self) -> bool {
        self.alternatives().any(|alternative| alternative.capacity.is_some())
    }

    /// The most that it could cost, if a whole device has `device_mib`.
    pub(crate) fn cost_mib(&self, device_mib: f64) -> f64 {
        let of_request = |request: &OneDevice| {
            request
                .alternatives()
                .map(|alternative| alternative.cost_mib(device_mib))
                .fold(0.0, f64::max)
        };
        self.requests.iter().map(of_request).sum()
    }

    fn alternatives(&self) -> impl Iterator<Item = &Alternative> {
        self.requests.iter().flat_map(OneDevice::alternatives)
    }

    fn alternatives_mut(&mut self) -> impl Iterator<Item = &mut Alternative> {
        let requests = self.requests.iter_mut();
        requests.flat_map(|request| request.exactly.iter_mut().chain(&mut request.first_available))
    }
}

impl OneDevice {
    fn new(name: String, mut alternatives: Vec<Alternative>) -> Self {
        let exactly = (alternatives.len() == 1).then(|| alternatives.remove(0));
        for (number, alternative) in alternatives.iter_mut().enumerate() {
            alternative.name = Some(format!("size-{number}"));
        }
        Self { name, exactly, first_available: alternatives }
    }

    fn alternatives(&self) -> impl Iterator<Item = &Alternative> {
        self.exactly.iter().chain(&self.first_available)
    }
}

impl Alternative {
    /// Without `capacity`, it is a whole device.
    pub(crate) fn new(selectors: Vec<DeviceSelector>, capacity: BTreeMap<String, String>) -> Self {
        let capacity = (!capacity.is_empty()).then_some(CapacityRequests { requests: capacity });
        Self { device_class_name: DRIVER.to_owned(), selectors, capacity, ..Self::default() }
    }

    fn check(&self) -> Result<(), Flaw> {
        if self.device_class_name != DRIVER {
            let cause = format!("also asks for the class {}", quoted(&self.device_class_name));
            return Err(Flaw::new(cause, "give that a template of its own"));
        }
        if self.allocation_mode.as_deref() == Some("All") || self.count > Some(1) {
            let cause = "asks for several devices in one request";
            return Err(Flaw::new(cause, "write one request for each"));
        }
        let mut names = self.capacity.iter().flat_map(|capacity| capacity.requests.keys());
        if let Some(name) = names.find(|name| ![MEMORY, CORES, SHARES].contains(&name.as_str())) {
            let cause = format!("asks for the capacity {}", quoted(name));
            return Err(Flaw::new(cause, format!("write {MEMORY} or {CORES}")));
        }
        Ok(())
    }

    fn vendor(&self) -> Option<Vendor> {
        Vendor::ALL
            .iter()
            .copied()
            .find(|vendor| self.selectors.contains(&DeviceSelector::vendor(*vendor)))
    }

    /// A slice keeps others from as much of the device as its largest share.
    fn cost_mib(&self, device_mib: f64) -> f64 {
        let amount = |name| self.capacity.as_ref()?.requests.get(name).map(String::as_str);
        let of_memory =
            amount(MEMORY).and_then(dra::mib).map_or(device_mib, |mib| mib.max(1) as f64);
        let of_share = |name, all: f64| {
            let part = amount(name).and_then(quantity::parse).unwrap_or(0.0).ceil();
            (device_mib * part.min(all) / all).floor()
        };
        of_memory.max(of_share(CORES, 100.0)).max(of_share(SHARES, ALL_SHARES as f64))
    }
}

impl DeviceSelector {
    pub(crate) fn vendor(vendor: Vendor) -> Self {
        Selector::Equals(VENDOR, vendor.as_str().into()).into()
    }

    pub(crate) fn memory(device_mib: u64) -> Self {
        Selector::Equals(MEMORY_MIB, device_mib.into()).into()
    }
}

impl From<Selector> for DeviceSelector {
    fn from(selector: Selector) -> Self {
        Self::Cel { expression: selector.to_string() }
    }
}

impl DeviceConstraint {
    fn distinct() -> Self {
        Self { distinct_attribute: Some(format!("{DRIVER}/{UUID}")), ..Self::default() }
    }
}
