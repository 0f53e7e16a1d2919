//! Who holds what of each device, whether the kubelet assigned it or a claim did.

use std::collections::{BTreeSet, HashMap, HashSet};

use shardgate_core::dra::DRIVER;
use shardgate_core::resource::VNPU_NUMBER;
use shardgate_core::status::{Claimed, EnforcedBy};

use super::ledger::{ForeignHolds, Ledger, ListedShard};
use crate::model::{Assignment, Device, Enforcement, Part, PreparedClaim, Quota, ShardKind};
use crate::observe::Observed;

/// One ID, or one claim's part of one device. Its pods may have ended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Holding {
    /// The device's [`key`](Device::key). Absent for a vNPU, whose ID does not name its chip.
    pub(crate) device: Option<String>,
    pub(crate) resource: String,
    /// The shard's ID, or the claim's UID.
    pub(crate) id: String,
    /// Their UIDs. Only a claim can have several pods, or none.
    pub(crate) pods: BTreeSet<String>,
    pub(crate) user: User,
    pub(crate) entitlement: Entitlement,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum User {
    Container(String),
    /// The containers that use the claim of this name.
    Claim {
        name: String,
        size: Claimed,
    },
}

/// Nothing of this is known for a vNPU, or for an ID that we do not list.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Entitlement {
    /// Absent for a replica, which has no limit.
    pub(crate) limit_mib: Option<u64>,
    /// The part of the device that nobody else can be given, from 0 to 1.
    pub(crate) fraction: Option<f64>,
    /// The parts of its memory and of its compute that make up that fraction.
    pub(crate) memory: Option<f64>,
    pub(crate) cores: Option<f64>,
    /// Present for a slice: what holds it to its memory, unless the driver does.
    pub(crate) enforcer: Option<EnforcedBy>,
}

/// The resources under which the kubelet has another plugin's IDs. One ID of ours is enough,
/// because the kubelet may not have written our latest list yet.
pub(super) fn contested(observed: &Observed, ledger: &Ledger) -> BTreeSet<String> {
    let ours: HashSet<_> = ledger.shards().map(|listed| listed.shard.key()).collect();
    let mut contested = BTreeSet::new();
    for (resource, ids) in observed.checkpoint.iter().flat_map(|it| &it.registered) {
        if !ids.is_empty() && !ids.iter().any(|id| ours.contains(&(resource, id))) {
            contested.insert(resource.clone());
        }
    }
    contested
}

pub(super) fn holdings(
    observed: &Observed,
    ledger: &Ledger,
    foreign: &ForeignHolds,
) -> Vec<Holding> {
    let mut listed = HashMap::new();
    // A reservation is no holder. The ledger knows those that the watch does not show.
    let seen = observed.pods.iter().filter(|(_, pod)| pod.reservation.is_some());
    let mut reservations: HashSet<_> = seen.map(|(uid, _)| uid).collect();
    for device in ledger.devices() {
        let listing = ledger.listing(device);
        reservations.extend(listing.capacity.iter().flat_map(|it| &it.custody.reservation));
        let replicas = listing.replicas();
        for ListedShard { shard, .. } in &listing.shards {
            listed.insert(shard.key(), (device, entitlement(device, &shard.terms.kind, replicas)));
        }
    }
    let mut holdings = Vec::new();
    for Assignment { pod, container, resource, id } in observed.assignments() {
        if reservations.contains(pod) {
            continue;
        }
        let ours = listed.get(&(resource, id));
        let device = ours.map(|(device, _)| device.key());
        let Some(device) = device.or_else(|| foreign.device_of(resource, id)) else { continue };
        let is_placed = resource != VNPU_NUMBER;
        holdings.push(Holding {
            device: is_placed.then_some(device),
            resource: resource.clone(),
            id: id.clone(),
            pods: [pod.clone()].into(),
            user: User::Container(container.clone()),
            entitlement: match ours {
                Some((_, entitlement)) if is_placed => *entitlement,
                _ => Entitlement::default(),
            },
        });
    }
    let devices: HashMap<_, _> = ledger.devices().map(|device| (device.key(), device)).collect();
    for (uid, claim) in &observed.dra.claims.0 {
        for part in &claim.parts {
            holdings.extend(devices.get(&part.device).map(|it| of_claim(uid, claim, part, it)));
        }
    }
    holdings
}

fn of_claim(uid: &str, claim: &PreparedClaim, part: &Part, device: &Device) -> Holding {
    let size = match &part.quota {
        Some(quota) => Claimed { memory_mib: Some(quota.memory_mib), cores: quota.cores },
        None => Claimed { memory_mib: device.memory_mib, cores: 0 },
    };
    let slice = part.quota.clone().filter(|it| !device.is_taken_whole_by(it.memory_mib, it.cores));
    Holding {
        device: Some(part.device.clone()),
        resource: DRIVER.to_owned(),
        id: uid.to_owned(),
        pods: claim.pods.clone(),
        user: User::Claim { name: claim.name.clone(), size },
        entitlement: entitlement(device, &slice.map_or(ShardKind::Whole, ShardKind::Slice), 1),
    }
}

fn entitlement(device: &Device, kind: &ShardKind, replicas: u64) -> Entitlement {
    let limit_mib = kind.memory_mib(device, replicas);
    let sizes = limit_mib.zip(device.usable_mib());
    let of_memory = sizes.map(|(mib, usable)| (mib as f64 / usable.max(1) as f64).min(1.0));
    let (memory, cores) = match kind {
        ShardKind::Whole => (Some(1.0), Some(1.0)),
        ShardKind::Replica => {
            let share = Some(1.0 / replicas.max(1) as f64);
            (share, share)
        }
        ShardKind::Slice(quota) => (of_memory, Some(f64::from(quota.cores) / 100.0)),
        _ => (of_memory, of_memory),
    };
    let enforcer = |quota: &Quota| match quota.enforcement {
        Enforcement::Hami { library: Some(_) } | Enforcement::Vcann { .. } => EnforcedBy::Library,
        _ => EnforcedBy::Nobody,
    };
    Entitlement {
        limit_mib: if *kind == ShardKind::Replica { None } else { limit_mib },
        fraction: memory.zip(cores).map(|(memory, cores)| memory.max(cores)),
        memory,
        cores,
        enforcer: if let ShardKind::Slice(quota) = kind { Some(enforcer(quota)) } else { None },
    }
}
