//! Why a pod has no node, by what we can judge and by what the scheduler has answered.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt as _;
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::pod::SHORTAGE;
use shardgate_core::problem::Problem;
use shardgate_core::resource::is_meant_as_accelerator;
use shardgate_core::text::quoted;
use shardgate_core::{quantity, reservation};
use shardgate_planner::fit::{Candidate, Fit, Verdict};
use shardgate_planner::{Impasse, Snapshot, objects};

/// Judges each of these waiting pods against the cluster. Those that are alike are judged once.
pub(crate) fn verdicts(snapshot: &Snapshot, pods: &[&Pod]) -> Vec<Verdict> {
    let stored = |pod: &Pod| Candidate::stored(objects::Pod::new(pod.clone()), snapshot);
    let candidates = Vec::from_iter(pods.iter().copied().map(stored));
    let fit = Fit::new(snapshot);
    let mut verdicts = Vec::<Verdict>::new();
    for (position, candidate) in candidates.iter().enumerate() {
        let alike = candidates[..position].iter().rposition(|other| other.is_like(candidate));
        verdicts.push(alike.map_or_else(|| fit.verdict(candidate), |it| verdicts[it].clone()));
    }
    verdicts
}

/// Says why, if the pod cannot start although there may be room.
pub(crate) fn lost_claim(pod: &Pod) -> Option<Problem<()>> {
    objects::Pod::new(pod.clone()).has_lost_claim().then(|| Impasse::ClaimLost.describe().uncoded())
}

/// Says why, if no scheduler has tried to place the pod.
pub(crate) fn why_untried(pod: &Pod) -> Option<Problem<()>> {
    let spec = pod.spec.as_ref()?;
    if let Some(gate) = spec.scheduling_gates.iter().flatten().next() {
        let cause = format!("the scheduling gate {} holds it, as a queue does", gate.name);
        return Some(Problem::new((), cause, "wait, or end other pods of the same queue"));
    }
    if message(pod).is_some() {
        return None;
    }
    Some(match other_scheduler(pod) {
        Some(name) => Problem::new(
            (),
            format!("it is for the scheduler {}, which has not looked at it", quoted(name)),
            "unless that scheduler should run here, remove `schedulerName` and create it again",
        ),
        None => Problem::new((), "the scheduler has not looked at it yet", "wait a moment"),
    })
}

/// For a pod that a scheduler has tried. `misfit` is what we have found, if anything.
pub(crate) fn why_unschedulable(pod: &Pod, misfit: Option<Problem<()>>) -> Problem<()> {
    let message = message(pod).unwrap_or_default();
    if message.contains("DRAConsumableCapacity feature is disabled") {
        let cause = "its scheduler lacks the feature gate DRAConsumableCapacity";
        return Problem::new((), cause, "turn the gate on there, or remove `schedulerName`");
    }
    misfit.unwrap_or_else(|| {
        let remedy = if message.to_lowercase().contains("persistentvolumeclaim") {
            "create that PersistentVolumeClaim, or see why it is not bound"
        } else if message.contains("Insufficient") || message.contains("cannot allocate all claims")
        {
            "wait for other pods to end, or ask for less"
        } else {
            "change what the message names"
        };
        Problem::new((), format!("the scheduler says: {message}"), remedy)
    })
}

/// Says why, if no node could have taken the pod when it was created.
pub(crate) fn shortage(pod: &Pod) -> Option<Problem<()>> {
    Some(Problem::parse(pod.annotations().get(SHORTAGE)?)?.context("when it was created"))
}

/// Why the scheduler has not placed the pod. Absent until it has tried.
pub(crate) fn message(pod: &Pod) -> Option<&str> {
    let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
    let message = &conditions.find(|it| it.type_ == "PodScheduled")?.message;
    let message = message.as_deref().unwrap_or_default();
    message.split(" preemption:").next()?.split(" no new claims").next()
}

/// The name of the pod's scheduler, unless that is the stock one.
pub(crate) fn other_scheduler(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.scheduler_name.as_deref().filter(|name| *name != "default-scheduler")
}

pub(crate) fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// Whether the webhook has given the pod claims on `dynamic` devices.
pub(crate) fn has_our_claims(pod: &Pod) -> bool {
    let claims = pod.spec.iter().flat_map(|spec| &spec.resource_claims).flatten();
    claims.flat_map(|it| &it.resource_claim_template_name).any(|it| it.starts_with(CLAIM_PREFIX))
}

/// The names of which some container has a limit above 0.
pub(crate) fn limits(pod: &Pod) -> impl Iterator<Item = (&str, u64)> {
    let spec = pod.spec.iter();
    let containers = spec.flat_map(|it| it.init_containers.iter().flatten().chain(&it.containers));
    let all = containers.flat_map(|it| &it.resources).flat_map(|it| &it.limits).flatten();
    all.map(|(name, limit)| (name.as_str(), amount(limit))).filter(|(_, amount)| *amount > 0)
}

/// A reservation does not count, since it stands for other pods.
pub(crate) fn asks_for_devices(pod: &Pod) -> bool {
    let asks = has_our_claims(pod) || limits(pod).any(|(name, _)| is_meant_as_accelerator(name));
    asks && !is_reservation(pod)
}

pub(crate) fn is_reservation(pod: &Pod) -> bool {
    reservation::is_reservation(pod.spec.as_ref().and_then(|it| it.priority_class_name.as_deref()))
}

pub(crate) fn amount(quantity: &Quantity) -> u64 {
    quantity::parse(&quantity.0).unwrap_or_default() as u64
}
