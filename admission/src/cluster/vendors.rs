//! Which vendors' devices the Nodes have shown.
//!
//! A pod that is admitted while a pool has no node must still be guarded when one joins, so the
//! webhook keeps a record in a ConfigMap.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::Serialize;
use shardgate_core::keywords;
use shardgate_core::vendor::Vendor;

/// As JSON, it is the `data` of that ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct SeenVendors(BTreeMap<Vendor, Sighting>);

keywords! {
    pub enum Sighting {
        /// A Node listed them, which may be another plugin's work.
        Listed = "listed",
        /// Our plugin reported them.
        Served = "served",
    }
}

impl SeenVendors {
    /// The chart creates it empty, so that an uninstall deletes it.
    pub const CONFIG_MAP: &str = "shardgate-vendors";

    /// What must be assumed if the record cannot be read.
    pub fn all() -> Self {
        Self(Vendor::ALL.iter().map(|vendor| (*vendor, Sighting::Served)).collect())
    }

    /// What `self` has that `record` lacks, if anything.
    pub fn beyond(&self, record: &Self) -> Option<Self> {
        let mut new = self.0.clone();
        new.retain(|vendor, sighting| record.get(*vendor) < Some(*sighting));
        (!new.is_empty()).then_some(Self(new))
    }

    pub(crate) fn get(&self, vendor: Vendor) -> Option<Sighting> {
        self.0.get(&vendor).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Vendor, Sighting)> {
        self.0.iter().map(|(vendor, sighting)| (*vendor, *sighting))
    }
}

impl Extend<(Vendor, Sighting)> for SeenVendors {
    fn extend<I: IntoIterator<Item = (Vendor, Sighting)>>(&mut self, sightings: I) {
        for (vendor, sighting) in sightings {
            let known = self.0.entry(vendor).or_insert(sighting);
            *known = sighting.max(*known);
        }
    }
}

impl From<ConfigMap> for SeenVendors {
    fn from(config_map: ConfigMap) -> Self {
        let data = config_map.data.unwrap_or_default();
        let entry = |vendor: &Vendor| {
            let is_served = data.get(vendor.as_str())? == Sighting::Served.as_str();
            Some((*vendor, if is_served { Sighting::Served } else { Sighting::Listed }))
        };
        Self(Vendor::ALL.iter().filter_map(entry).collect())
    }
}
