//! What each held shard or claim entitles its container to.

use std::collections::HashMap;

use shardgate_core::status::EnforcedBy;

use crate::model::{Assignment, Claims, Device, Enforcement, Quota, ShardKind};
use crate::plan::ledger::{Ledger, Listed};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Holding {
    /// The device's [`key`](Device::key).
    pub(crate) device: String,
    /// The pod's UID.
    pub(crate) pod: String,
    /// The shard's ID, or the claim's UID.
    pub(crate) id: String,
    pub(crate) user: User,
    /// Absent for a replica, which has no limit.
    pub(crate) limit_mib: Option<u64>,
    /// The part of the device that nobody else can be given, from 0 to 1.
    pub(crate) fraction: Option<f64>,
    /// Present for a slice: what holds it to its memory, unless the driver does.
    pub(crate) enforcer: Option<EnforcedBy>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum User {
    Container(String),
    /// The containers that use the claim of this name.
    Claim(String),
}

pub(super) fn all(assignments: &[Assignment], claims: &Claims, ledger: &Ledger) -> Vec<Holding> {
    let shards = ledger.devices().flat_map(|device| {
        let listed = ledger.listed(device);
        let replicas = Listed::count_replicas(listed);
        listed.iter().map(move |it| (it.shard.key(), (device, &it.shard.terms.kind, replicas)))
    });
    let shards: HashMap<_, _> = shards.collect();
    let mut holdings = Vec::new();
    for Assignment { pod, container, resource, id } in assignments {
        // The ID of a vNPU does not say which chip it is on.
        let found =
            shards.get(&(resource, id)).filter(|it| !matches!(it.1, ShardKind::Scheduled(_)));
        if let Some((device, kind, replicas)) = found {
            holdings.push(holding(
                device,
                kind,
                *replicas,
                (pod, id, User::Container(container.clone())),
            ));
        }
    }
    for device in ledger.devices() {
        for (uid, claim, part) in claims.on(&device.key()) {
            let is_part = |quota: &Quota| {
                Some(quota.memory_mib) < device.usable_mib() || !matches!(quota.cores, 0 | 100)
            };
            let kind =
                part.quota.clone().filter(is_part).map_or(ShardKind::Whole, ShardKind::Slice);
            let of_pod = |pod: &String| {
                let held = holding(device, &kind, 1, (pod, uid, User::Claim(claim.name.clone())));
                Holding { fraction: held.fraction.map(|it| it / claim.pods.len() as f64), ..held }
            };
            holdings.extend(claim.pods.iter().map(of_pod));
        }
    }
    holdings
}

fn holding(
    device: &Device,
    kind: &ShardKind,
    replicas: u64,
    (pod, id, user): (&str, &str, User),
) -> Holding {
    let mib = kind.memory_mib(device, replicas);
    let share = |(mib, all): (u64, u64)| (mib as f64 / all.max(1) as f64).min(1.0);
    let of_memory = mib.zip(device.usable_mib()).map(share);
    let (limit_mib, fraction, enforcer) = match kind {
        ShardKind::Whole => (mib, Some(1.0), None),
        ShardKind::Replica => (None, Some(1.0 / replicas.max(1) as f64), None),
        ShardKind::Slice(Quota { cores, enforcement, .. }) => {
            let has_library = matches!(
                enforcement,
                Enforcement::Hami { library: Some(_) } | Enforcement::Vcann { .. }
            );
            let fraction = of_memory.map(|part| part.max(f64::from(*cores) / 100.0));
            (
                mib,
                fraction,
                Some(if has_library { EnforcedBy::Library } else { EnforcedBy::Nobody }),
            )
        }
        _ => (mib, of_memory, None),
    };
    Holding {
        device: device.key(),
        pod: pod.to_owned(),
        id: id.to_owned(),
        user,
        limit_mib,
        fraction,
        enforcer,
    }
}
