//! Which vendors' devices the Nodes have shown, and the sizes of those that can be sliced.
//!
//! A pod that is admitted while a pool has no node must still be guarded when one joins, and a
//! percentage must still become MiB. So the webhook keeps a record in a ConfigMap.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use shardgate_core::keywords;
use shardgate_core::vendor::Vendor;

/// Between a vendor and a size in a key of the ConfigMap, as in `nvidia.size.40960`.
const SIZE: &str = ".size.";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SeenVendors {
    sightings: BTreeMap<Vendor, Sighting>,
    /// For each size in MiB, the most that a driver keeps for itself.
    sizes: BTreeMap<(Vendor, u64), u64>,
}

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
        let sightings = Vendor::ALL.iter().map(|vendor| (*vendor, Sighting::Served)).collect();
        Self { sightings, ..Self::default() }
    }

    /// The ConfigMap's entries for what `self` has and `record` lacks.
    pub fn beyond(&self, record: &Self) -> BTreeMap<String, String> {
        let mut entries = BTreeMap::new();
        for (vendor, sighting) in self.iter().filter(|(vendor, it)| record.get(*vendor) < Some(*it))
        {
            entries.insert(vendor.to_string(), sighting.to_string());
        }
        for (key @ (vendor, mib), reserved) in &self.sizes {
            if record.sizes.get(key) < Some(reserved) {
                entries.insert(format!("{vendor}{SIZE}{mib}"), reserved.to_string());
            }
        }
        entries
    }

    pub(crate) fn get(&self, vendor: Vendor) -> Option<Sighting> {
        self.sightings.get(&vendor).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Vendor, Sighting)> {
        self.sightings.iter().map(|(vendor, sighting)| (*vendor, *sighting))
    }

    pub(crate) fn sizes(&self, vendor: Vendor) -> impl Iterator<Item = u64> {
        self.sizes.keys().filter(move |(other, _)| *other == vendor).map(|(_, mib)| *mib)
    }

    pub(crate) fn reserved_mib(&self, vendor: Vendor, size: u64) -> Option<u64> {
        self.sizes.get(&(vendor, size)).copied()
    }

    pub(super) fn add_size(&mut self, vendor: Vendor, size: u64, reserved_mib: u64) {
        let most = self.sizes.entry((vendor, size)).or_default();
        *most = reserved_mib.max(*most);
    }
}

impl Extend<(Vendor, Sighting)> for SeenVendors {
    fn extend<I: IntoIterator<Item = (Vendor, Sighting)>>(&mut self, sightings: I) {
        for (vendor, sighting) in sightings {
            let known = self.sightings.entry(vendor).or_insert(sighting);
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
        let size = |(key, reserved): (&String, &String)| {
            let (vendor, mib) = key.split_once(SIZE)?;
            Some(((vendor.to_owned().try_into().ok()?, mib.parse().ok()?), reserved.parse().ok()?))
        };
        let sightings = Vendor::ALL.iter().filter_map(entry).collect();
        Self { sightings, sizes: data.iter().filter_map(size).collect() }
    }
}
