//! Which pod holds what, for people to read.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shardgate_core::dra::DRIVER;
use shardgate_core::resource::VNPU_NUMBER;
use shardgate_core::status::{Claimed, Holder};

use super::holdings::{self, Holding};
use crate::model::{Assignment, Claims, Device, Quota};
use crate::observe::assignments::Assignments;
use crate::observe::cluster::PodNames;
use crate::plan::History;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Holders {
    by_device: BTreeMap<String, Vec<Holder>>,
    claims: Claims,
    holdings: Vec<Holding>,
    /// The holders of vNPUs, whose IDs do not say which chip they are on.
    pub(super) unplaced: Vec<Holder>,
    /// The resources under which the kubelet has another plugin's IDs.
    pub(crate) contested: BTreeSet<String>,
}

impl Holders {
    pub(crate) fn new(
        assignments: &Assignments,
        claims: &Claims,
        history: &History,
        names: &PodNames,
    ) -> Self {
        let History { ledger, foreign, .. } = history;
        let listed = |device| ledger.listed(device).iter().map(move |it| (it.shard.key(), device));
        let devices: HashMap<_, _> = ledger.devices().flat_map(listed).collect();
        let mut held = BTreeMap::<_, BTreeSet<String>>::new();
        for Assignment { pod, resource, id, .. } in assignments.current().unwrap_or_default() {
            let listed = devices.get(&(resource, id)).map(|device| device.key());
            if let Some(device) = listed.or_else(|| foreign.device_of(resource, id).cloned()) {
                let device = (resource != VNPU_NUMBER).then_some(device);
                held.entry((device, pod, resource)).or_default().insert(id.clone());
            }
        }
        let driver = DRIVER.to_owned();
        for (uid, claim) in &claims.0 {
            for (part, pod) in
                claim.parts.iter().flat_map(|part| claim.pods.iter().map(move |pod| (part, pod)))
            {
                held.entry((Some(part.device.clone()), pod, &driver))
                    .or_default()
                    .insert(uid.clone());
            }
        }
        let holdings = holdings::all(assignments.current().unwrap_or_default(), claims, ledger);
        let mut holders = Self { claims: claims.clone(), holdings, ..Self::default() };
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
        let theirs = assignments.registered().iter().filter(is_theirs);
        holders.contested.extend(theirs.map(|(resource, _)| resource.clone()));
        holders
    }

    /// What each claim has of a device, by the claim's UID.
    pub(super) fn claims_on(&self, device: &Device) -> BTreeMap<String, Claimed> {
        let whole = Claimed { memory_mib: device.memory_mib, cores: 0 };
        let claimed = |it: &Quota| Claimed { memory_mib: Some(it.memory_mib), cores: it.cores };
        let key = device.key();
        let parts = self.claims.on(&key);
        parts
            .map(|(uid, _, part)| (uid.to_owned(), part.quota.as_ref().map_or(whole, claimed)))
            .collect()
    }

    /// Some may be of pods that have ended.
    pub(crate) fn holdings(&self) -> &[Holding] {
        &self.holdings
    }

    pub(super) fn of(&self, device: &Device) -> &[Holder] {
        self.by_device.get(&device.key()).map_or(&[], Vec::as_slice)
    }
}
