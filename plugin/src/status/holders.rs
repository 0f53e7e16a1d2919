//! Which pod holds what, for people to read.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shardgate_core::resource::VNPU_NUMBER;
use shardgate_core::status::Holder;

use crate::cluster::PodNames;
use crate::model::{Assignment, Device};
use crate::relayout::{Assignments, Ledger};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Holders {
    by_device: BTreeMap<String, Vec<Holder>>,
    /// The holders of vNPUs, whose IDs do not say which chip they are on.
    pub(super) unplaced: Vec<Holder>,
    /// The resources under which the kubelet has another plugin's IDs.
    pub(crate) contested: BTreeSet<String>,
}

impl Holders {
    pub(crate) fn new(assignments: &Assignments, ledger: &Ledger, names: &PodNames) -> Self {
        let listed = |device| ledger.listed(device).iter().map(move |it| (it.shard.key(), device));
        let devices: HashMap<_, _> = ledger.devices().flat_map(listed).collect();
        let mut held = BTreeMap::<_, BTreeSet<String>>::new();
        for Assignment { pod, resource, id } in assignments.current().unwrap_or_default() {
            if let Some(device) = devices.get(&(resource, id)) {
                let device = (resource != VNPU_NUMBER).then(|| device.key());
                held.entry((device, pod, resource)).or_default().insert(id.clone());
            }
        }
        let mut holders = Self::default();
        for ((device, pod, resource), ids) in held {
            let (resource, ids) = (resource.clone(), Vec::from_iter(ids));
            let holder = names.holder(pod).map(|named| Holder { resource, ids, ..named });
            match device {
                Some(device) => holders.by_device.entry(device).or_default().extend(holder),
                None => holders.unplaced.extend(holder),
            }
        }
        // One ID of ours is enough, because the kubelet may not have written our latest list yet.
        let is_theirs = |(resource, ids): &(&String, &Vec<String>)| {
            !ids.is_empty() && !ids.iter().any(|id| devices.contains_key(&(resource, id)))
        };
        let theirs = assignments.registered().into_iter().flatten().filter(is_theirs);
        holders.contested.extend(theirs.map(|(resource, _)| resource.clone()));
        holders
    }

    pub(super) fn of(&self, device: &Device) -> &[Holder] {
        self.by_device.get(&device.key()).map_or(&[], Vec::as_slice)
    }
}
