//! Which devices pods still hold under IDs that we do not list: another plugin's, as after a
//! migration, or our own if the ledger was lost.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardgate_core::config::Mode;
use shardgate_core::hami;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::resource::VNPU_NUMBER;
use shardgate_core::vendor::Vendor;

use super::{Conditions, Ledger};
use crate::model::{Assignment, Device, Layout, Stage};
use crate::store::Stored;

/// By [`Device::key`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForeignHolds(BTreeMap<String, Hold>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
struct Hold {
    resource: String,
    #[serde(skip)]
    last_seen: Option<Duration>,
    /// The resources and IDs that are known to be of this very device.
    #[serde(skip)]
    ids: BTreeSet<(String, String)>,
}

/// What a start needs if the API server is away or the checkpoint is damaged.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StoredHolders {
    pub(crate) dead: BTreeSet<String>,
    pub(crate) foreign: ForeignHolds,
}

impl Stored for StoredHolders {
    const FILE: &str = "holders.json";
}

impl ForeignHolds {
    /// Notes the assignments that are not of our shards. A hold ends after the settle period.
    ///
    /// Returns the pods that a device is waiting for: these holders, and those of retired shards.
    pub(crate) fn update(
        &mut self,
        ledger: &Ledger,
        layouts: &[Layout],
        conditions: &Conditions<'_>,
    ) -> BTreeSet<String> {
        let mut awaited = BTreeSet::new();
        let now = conditions.observed.now;
        let Some(checkpoint) = &conditions.observed.checkpoint else { return awaited };
        self.0
            .retain(|_, hold| now - *hold.last_seen.get_or_insert(now) < conditions.settle_period);

        let wanted = layouts.iter().flat_map(Layout::wanted).flat_map(|offer| &offer.shards);
        let wanted = wanted.map(|shard| (shard.key(), Stage::Active));
        let ours: HashMap<_, _> =
            wanted.chain(ledger.shards().map(|it| (it.shard.key(), it.stage))).collect();
        let mut retired = ledger.shards().filter(|it| it.stage == Stage::Retired);
        let vnpus_retire = retired.any(|it| it.shard.terms.resource == VNPU_NUMBER);
        for assignment @ Assignment { pod, resource, id, .. } in &checkpoint.assignments {
            let is_awaited = match ours.get(&(resource, id)) {
                Some(stage) => *stage == Stage::Retired || vnpus_retire && resource == VNPU_NUMBER,
                None => {
                    let named = attribute(assignment, layouts);
                    let is_certain = named.len() == 1;
                    // Hiding a device is how an administrator leaves it to another plugin.
                    let held =
                        Vec::from_iter(named.iter().filter(|it| it.rule.mode != Mode::Hidden));
                    for layout in &held {
                        let hold = self.0.entry(layout.device.key()).or_default();
                        hold.resource.clone_from(resource);
                        hold.last_seen = Some(now);
                        hold.ids.extend(is_certain.then(|| (resource.clone(), id.clone())));
                    }
                    !held.is_empty()
                }
            };
            awaited.extend(is_awaited.then(|| pod.clone()));
        }
        awaited
    }

    /// Why no new pod may have this device yet.
    pub(crate) fn of(&self, device: &Device) -> Option<Problem> {
        let Hold { resource, ids, .. } = self.0.get(&device.key())?;
        let prefix = format!("{}::", device.name());
        let is_ours =
            |(_, id): &(String, String)| id.strip_prefix(&prefix).is_some_and(|it| it != "0");
        let (code, source) = if !ids.is_empty() && ids.iter().all(is_ours) {
            (Code::HeldByEarlierLayout, "an earlier layout")
        } else {
            (Code::HeldByOtherPlugin, "another plugin")
        };
        Some(Problem::usual(code, format!("pods hold it as {resource}, from {source}")))
    }

    /// The [`Device::key`] of the device that an ID names.
    pub(crate) fn device_of(&self, resource: &str, id: &str) -> Option<String> {
        let id = (resource.to_owned(), id.to_owned());
        self.0.iter().find(|(_, hold)| hold.ids.contains(&id)).map(|(key, _)| key.clone())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The device that another plugin's ID names. If it names none, it could be any of the vendor's.
fn attribute<'a>(
    Assignment { resource, id, .. }: &Assignment,
    layouts: &'a [Layout],
) -> Vec<&'a Layout> {
    let vendor = Vendor::of_resource(resource).or_else(|| hami::vendor_of(resource));
    let domain = vendor.map_or(resource.as_str(), |vendor| vendor.profile().base).split('/').next();
    let devices =
        layouts.iter().filter(|it| it.device.vendor.profile().base.split('/').next() == domain);
    // Huawei's own plugin shares some names with HAMi, and has IDs like Ascend910-3.
    let is_huaweis = id.starts_with("Ascend");
    // Under HAMi's own names, its scheduler picks the device, whichever ID the kubelet took.
    let is_base = vendor.is_some_and(|vendor| vendor.profile().base == resource);
    if hami::vendor_of(resource).is_some() && !is_base && !is_huaweis {
        return devices.collect();
    }
    // A vendor's domain also has its network cards.
    let is_accelerator = vendor.is_some() || is_huaweis;
    let numbered =
        id.strip_prefix("Ascend").and_then(|it| it.split('-').nth(1)).or(id.split(':').next());
    let names = |Layout { device, .. }: &&Layout| {
        let instances = device.mig.iter().flatten().map(|it| it.uuid.clone());
        let mut names = instances.chain([device.compact_uuid()]).chain(device.pci_address.clone());
        // HAMi's IDs are like `GPU-5c88-3`, and its scheduler ignores them when it picks a device.
        let is_hamis =
            |rest: &str| rest.strip_prefix('-').is_some_and(|it| it.parse::<u16>().is_ok());
        names.any(|name| {
            id.strip_prefix(&name)
                .is_some_and(|it| !it.starts_with(char::is_alphanumeric) && !is_hamis(it))
        }) || is_accelerator && numbered == Some(&device.driver_index().to_string())
    };
    let named = Vec::from_iter(devices.clone().filter(names));
    if named.is_empty() && is_accelerator || resource == VNPU_NUMBER {
        devices.collect()
    } else {
        named
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_that_are_held_under_hamis_names_are_withheld() {
        let cases = [
            (Vendor::Iluvatar, "iluvatar.ai/BI-V150-vgpu", "GPU-0-3", 2),
            (Vendor::Iluvatar, "iluvatar.ai/MR-V50.vMem", "1", 2),
            (Vendor::Mthreads, "mthreads.com/vgpu", "GPU-0-3", 2),
            (Vendor::Mthreads, "mthreads.com/sgpu-core", "GPU-0::3", 2),
            (Vendor::Hygon, "hygon.com/dcunum", "DCU-0-fake-1", 2),
            (Vendor::Cambricon, "cambricon.com/vmlu", "MLU-0-_-1", 2),
            (Vendor::Metax, "metax-tech.com/sgpu", "GPU-0::1", 2),
            (Vendor::Ascend, "huawei.com/Ascend910B3", "GPU-0-3", 2),
            (Vendor::Ascend, "huawei.com/Ascend310P", "Ascend310P-1", 1),
            (Vendor::Nvidia, "volcano.sh/vgpu-number", "GPU-0-3", 2),
            (Vendor::Nvidia, "nvidia.com/gpu", "GPU-0", 1),
            (Vendor::Nvidia, "nvidia.com/hostdev", "0", 0),
            (Vendor::Nvidia, "mthreads.com/vgpu", "GPU-0-3", 0),
        ];
        for (vendor, resource, id, held) in cases {
            let layouts = [0, 1]
                .map(|index| Layout::gone(Device::new(vendor, index, format!("GPU-{index}"))));
            let assignment =
                Assignment { resource: resource.into(), id: id.into(), ..Default::default() };
            assert_eq!(attribute(&assignment, &layouts).len(), held, "{resource} {id}");
        }
    }
}
