//! Extends the claim for a percentage to sizes of device that the cluster has gained since.

use std::collections::BTreeMap;

use shardgate_core::config::MemoryAmount;
use shardgate_core::dra::attribute::MEMORY_MIB;
use shardgate_core::dra::capacity::MEMORY;
use shardgate_core::dra::{self, Selector};

use super::{Alternative, ClaimSpec, DeviceSelector, MAX_ALTERNATIVES, OneDevice};
use crate::cluster::Cluster;

impl ClaimSpec {
    /// The same percentage of these `sizes` too. If the pod `is_charged`, no size is added of which
    /// it would get more than it has paid for. Returns `None` if nothing is added.
    pub fn widened(&self, cluster: &Cluster, sizes: &[u64], is_charged: bool) -> Option<Self> {
        let widen = |request: &OneDevice| request.widened(cluster, sizes, is_charged);
        let requests = self.requests.iter().map(widen).collect::<Option<_>>()?;
        Some(Self { requests, constraints: self.constraints.clone() })
    }
}

impl OneDevice {
    fn widened(&self, cluster: &Cluster, sizes: &[u64], is_charged: bool) -> Option<Self> {
        let listed = self.alternatives().map(|it| Some((it.device_mib()?, it.clone())));
        let mut by_size: BTreeMap<u64, Alternative> = listed.collect::<Option<_>>()?;
        let count = by_size.len();
        let (largest, model) = by_size.last_key_value().map(|(size, it)| (*size, it.clone()))?;
        let vendor = model.vendor()?;
        let paid_mib = model.memory_mib()?;
        // A pod can ask only for a whole percentage, so rounding finds it again.
        let percent = paid_mib as f64 * 100.0 / cluster.usable_mib(vendor, largest).max(1) as f64;
        let part = MemoryAmount::Part(percent.round().clamp(1.0, 100.0) as u32 * 100);
        for size in sizes.iter().copied() {
            let is_paid_for = !is_charged || size < largest;
            if is_paid_for && by_size.len() < MAX_ALTERNATIVES {
                let mib = part.mib_of(cluster.usable_mib(vendor, size)).max(1);
                let mib = if is_charged { mib.min(paid_mib) } else { mib };
                by_size.entry(size).or_insert_with(|| model.moved(largest, size, mib));
            }
        }
        (by_size.len() > count)
            .then(|| Self::new(self.name.clone(), by_size.into_values().collect()))
    }
}

impl Alternative {
    fn device_mib(&self) -> Option<u64> {
        self.selectors.iter().find_map(|DeviceSelector::Cel { expression }| match Selector::parse(
            expression,
        )? {
            Selector::Equals(MEMORY_MIB, size) => size.as_u64(),
            _ => None,
        })
    }

    fn memory_mib(&self) -> Option<u64> {
        dra::mib(self.capacity.as_ref()?.requests.get(MEMORY)?)
    }

    /// One for `mib` of a device of another size.
    fn moved(&self, from_size: u64, to_size: u64, mib: u64) -> Self {
        let mut moved = self.clone();
        moved.selectors.retain(|selector| *selector != DeviceSelector::memory(from_size));
        moved.selectors.push(DeviceSelector::memory(to_size));
        if let Some(capacity) = &mut moved.capacity {
            capacity.requests.insert(MEMORY.to_owned(), format!("{mib}Mi"));
        }
        moved
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use shardgate_core::vendor::Vendor;

    use super::*;

    /// Two devices, each by one of these sizes and amounts.
    fn spec(amounts: &[(u64, u64)]) -> ClaimSpec {
        let alternative = |(size, mib): &(u64, u64)| {
            let selectors =
                vec![DeviceSelector::vendor(Vendor::Nvidia), DeviceSelector::memory(*size)];
            let capacity = [(MEMORY.into(), format!("{mib}Mi")), ("cores".into(), "10".into())];
            Alternative::new(selectors, capacity.into())
        };
        ClaimSpec::new(2, amounts.iter().map(alternative).collect()).of_one_size()
    }

    #[test]
    fn the_percentage_is_kept_and_a_budget_is_not_exceeded() {
        let reserves = [("nvidia.size.16000", "500"), ("nvidia.size.40000", "1000")];
        let data = Some(reserves.map(|(key, value)| (key.to_owned(), value.to_owned())).into());
        let earlier_vendors = ConfigMap { data, ..ConfigMap::default() }.into();
        let cluster = Cluster { earlier_vendors, ..Cluster::of(Vec::new(), &[]) };
        let ninety = spec(&[(16000, 13950)]);
        let widened = |sizes: &[u64], is_charged| ninety.widened(&cluster, sizes, is_charged);
        let all = [(8000, 7200), (16000, 13950), (40000, 35100)];
        assert_eq!(widened(&[40000, 8000], false), Some(spec(&all)));
        assert_eq!(widened(&[40000, 8000], true), Some(spec(&all[..2])));
        assert_eq!(widened(&[40000], true), None);
        assert_eq!(widened(&[16000], false), None);
        let many = widened(&Vec::from_iter(1000..1020), false).unwrap();
        assert_eq!(many.alternatives().count(), 2 * MAX_ALTERNATIVES);
    }
}
