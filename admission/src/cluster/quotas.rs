//! The ResourceQuotas on devices. None of them can count a claim, except a budget of memory.

use k8s_openapi::api::core::v1::{ResourceQuota, ResourceQuotaSpec};
use shardgate_core::config::Config;
use shardgate_core::hami::HamiNames;
use shardgate_core::resource::{Kind, MEMORY_COUNTER};
use shardgate_core::vendor::Vendor;
use shardgate_core::view::View;

/// By namespace and name. Those that are not about devices are `None`.
#[derive(Clone, Debug)]
pub struct Quotas(pub View<Option<DeviceQuota>>);

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceQuota {
    name: String,
    /// Its keys that a claim could get round, each with its vendor.
    limits: Vec<(String, Vendor)>,
    is_budget: bool,
    /// Without its limits, so that it says only which pods count.
    scope: ResourceQuotaSpec,
}

/// A limit that a claim would get round.
pub struct UncoveredLimit<'a> {
    pub quota: &'a str,
    pub key: &'a str,
    pub vendor: Vendor,
}

impl Quotas {
    pub fn of(quotas: Vec<ResourceQuota>) -> Self {
        Self(quotas.into_iter().map(|quota| (Self::key(&quota), DeviceQuota::of(quota))).collect())
    }

    pub fn key(quota: &ResourceQuota) -> String {
        super::namespaced_key(&quota.metadata)
    }

    /// The limits of a namespace whose pods no budget of memory counts.
    pub fn uncovered(&self, config: &Config, namespace: &str) -> Vec<UncoveredLimit<'_>> {
        let quotas = Vec::from_iter(self.0.in_namespace(namespace).flatten());
        let is_covered = |quota: &DeviceQuota| {
            let scopes = [&quota.scope, &ResourceQuotaSpec::default()];
            config.admission.charges_memory()
                && quotas.iter().any(|other| other.is_budget && scopes.contains(&&other.scope))
        };
        let mut uncovered = Vec::new();
        for quota in quotas.iter().filter(|quota| !is_covered(quota)) {
            for (key, vendor) in &quota.limits {
                uncovered.push(UncoveredLimit { quota: &quota.name, key, vendor: *vendor });
            }
        }
        uncovered
    }
}

impl DeviceQuota {
    pub fn of(quota: ResourceQuota) -> Option<Self> {
        let mut scope = quota.spec?;
        let keys = Vec::from_iter(scope.hard.take()?.into_keys());
        let is_budget = keys.contains(&format!("requests.{MEMORY_COUNTER}"));
        let limits = keys.into_iter().filter_map(|key| vendor_of(&key).map(|vendor| (key, vendor)));
        let limits = Vec::from_iter(limits);
        let name = quota.metadata.name?;
        (is_budget || !limits.is_empty()).then_some(Self { name, limits, is_budget, scope })
    }
}

/// Kubernetes reads only keys that start with `requests.`, but HAMi reads those with `limits.`.
fn vendor_of(key: &str) -> Option<Vendor> {
    let name = key.strip_prefix("requests.").or(key.strip_prefix("limits."))?;
    if let Some(names) = HamiNames::with(name) {
        return Some(names.vendor);
    }
    let vendor = Vendor::of_resource(name)?;
    let kind = Kind::of(vendor.profile().base, name)?;
    matches!(kind, Kind::Whole | Kind::AnySlice | Kind::Need(_) | Kind::Size(_)).then_some(vendor)
}
