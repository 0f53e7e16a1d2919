//! Which devices pods still hold under another plugin's IDs, as after a migration.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardgate_core::resource::VNPU_NUMBER;
use shardgate_core::vendor::Vendor;

use super::ledger::{Conditions, Ledger};
use crate::model::{Assignment, Device, Layout, Stage};

/// By [`Device::key`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForeignHolds(BTreeMap<String, Hold>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
struct Hold {
    resource: String,
    #[serde(skip)]
    last_seen: Option<Duration>,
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
        let (mut awaited, now) = (BTreeSet::new(), conditions.now);
        let Some(assignments) = conditions.assignments else { return awaited };
        self.0
            .retain(|_, hold| now - *hold.last_seen.get_or_insert(now) < conditions.settle_period);

        let wanted =
            layouts.iter().flat_map(Layout::wanted).flatten().map(|it| (it.key(), Stage::Active));
        let ours: HashMap<_, _> =
            wanted.chain(ledger.all().map(|it| (it.shard.key(), it.stage))).collect();
        let mut retired = ledger.all().filter(|it| it.stage == Stage::Retired);
        let vnpus_retire = retired.any(|it| it.shard.terms.resource == VNPU_NUMBER);
        for assignment @ Assignment { pod, resource, id } in assignments {
            let is_awaited = match ours.get(&(resource, id)) {
                Some(stage) => *stage == Stage::Retired || vnpus_retire && resource == VNPU_NUMBER,
                None => {
                    let devices = attribute(assignment, layouts);
                    let hold = Hold { resource: resource.clone(), last_seen: Some(now) };
                    self.0.extend(devices.iter().map(|device| (device.key(), hold.clone())));
                    !devices.is_empty()
                }
            };
            awaited.extend(is_awaited.then(|| pod.clone()));
        }
        awaited
    }

    /// The resource under which another plugin gave this device away.
    pub(crate) fn of(&self, device: &Device) -> Option<&str> {
        self.0.get(&device.key()).map(|hold| hold.resource.as_str())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The device that another plugin's ID names. If it names none, it could be any of the vendor's.
fn attribute<'a>(
    Assignment { resource, id, .. }: &Assignment,
    layouts: &'a [Layout],
) -> Vec<&'a Device> {
    let domain = resource.split('/').next();
    let devices = layouts.iter().map(|layout| &layout.device);
    let devices = devices.filter(|it| it.vendor.profile().base.split('/').next() == domain);
    // A vendor's domain also has its network cards. Huawei's own plugin has IDs like Ascend910-3.
    let is_accelerator = Vendor::of_resource(resource).is_some() || id.starts_with("Ascend");
    let numbered =
        id.strip_prefix("Ascend").and_then(|it| it.split('-').nth(1)).or(id.split(':').next());
    let names = |device: &&Device| {
        let instances = device.mig.iter().flatten().map(|it| it.uuid.clone());
        let mut names = instances.chain([device.compact_uuid()]).chain(device.pci_address.clone());
        names.any(|name| {
            id.strip_prefix(&name).is_some_and(|it| !it.starts_with(char::is_alphanumeric))
        }) || is_accelerator && numbered == Some(&device.driver_index().to_string())
    };
    let named = Vec::from_iter(devices.clone().filter(names));
    if named.is_empty() && is_accelerator || resource == VNPU_NUMBER {
        devices.collect()
    } else {
        named
    }
}
