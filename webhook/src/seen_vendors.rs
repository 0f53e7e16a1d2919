//! The record of the vendors that a Node has ever shown.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use shardgate_core::keywords;
use shardgate_core::vendor::Vendor;

/// The chart creates it empty, so that an uninstall deletes it.
pub const CONFIG_MAP: &str = "shardgate-vendors";

/// How far each vendor's devices were ever known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seen(pub(crate) BTreeMap<Vendor, Sighting>);

keywords! {
    pub(crate) enum Sighting {
        /// A Node listed them, which may be another plugin's work.
        Listed = "listed",
        /// Our plugin reported them.
        Served = "served",
    }
}

impl Seen {
    pub fn of(config_map: ConfigMap) -> Self {
        let data = config_map.data.unwrap_or_default();
        let entry = |vendor: &Vendor| {
            let is_served = data.get(vendor.as_str())? == Sighting::Served.as_str();
            Some((*vendor, if is_served { Sighting::Served } else { Sighting::Listed }))
        };
        Self(Vendor::ALL.iter().filter_map(entry).collect())
    }

    pub(crate) fn add(&mut self, vendors: impl IntoIterator<Item = Vendor>, sighting: Sighting) {
        for vendor in vendors {
            let known = self.0.entry(vendor).or_insert(sighting);
            *known = sighting.max(*known);
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(vendor, sighting)| self.add([*vendor], *sighting));
    }

    pub(crate) fn vendors(&self) -> impl Iterator<Item = Vendor> {
        self.0.keys().copied()
    }

    pub(crate) fn is_only_another_plugins(&self, vendor: Vendor) -> bool {
        self.0.get(&vendor) == Some(&Sighting::Listed)
    }
}
