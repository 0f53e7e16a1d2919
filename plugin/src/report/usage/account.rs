//! Splits one sample of a device among the containers that hold or use it. Nothing here does I/O.

use std::collections::BTreeMap;

use shardgate_core::status::{ContainerUsage, DeviceUsage, EnforcedBy};
use shardgate_core::view::View;

use crate::model::{Device, DriverLimit, Process, UsageSample};
use crate::observe::cluster::{LiveContainer, LivePod, find_pod};
use crate::plan::{Entitlement, Holding, User};

/// By the pod's UID and the container's name.
pub(super) type ContainerRows<'a> =
    BTreeMap<(&'a str, &'a str), (&'a LiveContainer, ContainerUsage)>;

/// What each container holds of a device. An init container and its successor hold the same shard,
/// so that counts for whichever runs, or else for the first.
pub(super) fn holders<'a>(
    holdings: impl Iterator<Item = &'a Holding>,
    pods: &'a View<LivePod>,
) -> ContainerRows<'a> {
    let mut by_pod_and_id = BTreeMap::<_, Vec<&Holding>>::new();
    for holding in holdings {
        for uid in &holding.pods {
            by_pod_and_id.entry((uid, &holding.id)).or_default().push(holding);
        }
    }
    let mut holders = ContainerRows::new();
    for ((uid, id), holdings) in by_pod_and_id {
        let Some((uid, pod)) = find_pod(pods, uid) else { continue };
        let is_user = |container: &&LiveContainer| {
            holdings.iter().any(|holding| match &holding.user {
                User::Container(name) => container.name == *name,
                User::Claim { name, .. } => container.claims.contains(name),
            })
        };
        let all = pod.containers.iter().filter(is_user);
        let mut sharing = Vec::from_iter(all.clone().filter(|container| container.id.is_some()));
        sharing.extend(all.take(usize::from(sharing.is_empty())));
        let Entitlement { limit_mib, fraction, enforcer, .. } = holdings[0].entitlement;
        let sharers = holdings[0].pods.len() * sharing.len();
        for container in &sharing {
            let new = || (*container, row(uid, pod, container));
            let (_, row) = holders.entry((uid, &container.name)).or_insert_with(new);
            row.ids.push(id.clone());
            row.enforcer = enforcer;
            if let Some(mib) = limit_mib {
                *row.memory_limit_bytes.get_or_insert(0) += mib << 20;
            }
            if let Some(fraction) = fraction {
                *row.fraction.get_or_insert(0.0) += fraction / sharers as f64;
            }
        }
    }
    holders
}

/// What the device's driver should hold its running slices to.
pub(super) fn limits(device: &Device, holders: &ContainerRows<'_>) -> Vec<DriverLimit> {
    let slices = holders.values().filter(|(_, row)| device.limits_memory && row.enforcer.is_some());
    let limit = |(container, row): &(&LiveContainer, ContainerUsage)| {
        Some(DriverLimit {
            device: device.key(),
            container: container.id.clone()?,
            bytes: row.memory_limit_bytes?,
        })
    };
    slices.filter_map(limit).collect()
}

pub(super) fn usage<'a>(
    mut holders: ContainerRows<'a>,
    pods: &'a View<LivePod>,
    sample: Option<&UsageSample>,
) -> DeviceUsage {
    let unknown = UsageSample::default();
    let sample = sample.unwrap_or(&unknown);
    let mut processes = BTreeMap::<&str, Vec<&Process>>::new();
    for process in sample.processes.iter().flatten() {
        processes
            .entry(process.container.as_deref().unwrap_or_default())
            .or_default()
            .push(process);
    }
    let of = |container: &LiveContainer| container.id.as_deref().and_then(|id| processes.get(id));
    // A privileged container, or a vNPU, uses a device that it is not known to hold.
    for (uid, pod) in pods.iter() {
        for container in pod.containers.iter().filter(|container| of(container).is_some()) {
            holders
                .entry((uid, &container.name))
                .or_insert_with(|| (container, row(uid, pod, container)));
        }
    }
    let fill = |(container, mut row): (&LiveContainer, ContainerUsage)| {
        // A container that has only just started has no ID yet, so its processes could be anyone's.
        let is_known = container.id.is_some() || processes.is_empty();
        if sample.processes.is_some() && is_known {
            let own = of(container).into_iter().flatten();
            row.memory_used_bytes =
                own.clone().try_fold(0u64, |sum, it| sum.checked_add(it.memory_bytes?));
            let percent: u32 = own.filter_map(|process| process.busy_percent).sum();
            let is_timed = sample.times_processes || of(container).is_none();
            row.utilization = is_timed.then(|| ratio(percent));
        }
        match container.id.as_ref().and_then(|id| sample.limits.get(id)) {
            Some(Ok(())) => row.enforcer = Some(EnforcedBy::Driver),
            Some(Err(error)) => row.limit_error = Some(error.clone()),
            None => {}
        }
        row
    };
    let containers = Vec::from_iter(holders.into_values().map(fill));
    let attributed =
        containers.iter().filter_map(|it| it.memory_used_bytes).fold(0, u64::saturating_add);
    DeviceUsage {
        memory_used_bytes: sample.memory_bytes,
        unattributed_bytes: sample.memory_bytes.map(|used| used.saturating_sub(attributed)),
        utilization: sample.busy_percent.map(ratio),
        containers,
    }
}

fn row(uid: &str, pod: &LivePod, container: &LiveContainer) -> ContainerUsage {
    ContainerUsage {
        uid: uid.to_owned(),
        namespace: pod.namespace.clone(),
        pod: pod.name.clone(),
        container: container.name.clone(),
        ..ContainerUsage::default()
    }
}

fn ratio(percent: u32) -> f64 {
    f64::from(percent.min(100)) / 100.0
}
