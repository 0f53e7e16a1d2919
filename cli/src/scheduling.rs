//! What a pod asks of the scheduler, and what the scheduler has answered.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt as _;
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::pod::SHORTAGE;
use shardgate_core::problem::Problem;
use shardgate_core::quantity;

/// How much a pod needs of each resource.
pub(crate) type Requests<'a> = BTreeMap<&'a str, u64>;

/// Counts as the scheduler does: sidecars add to the containers, while init containers run in turn.
pub(crate) fn requests(spec: &PodSpec) -> Requests<'_> {
    let mut running = Requests::new();
    let mut peak = Requests::new();
    let init = spec.init_containers.iter().flatten();
    let init = init.map(|container| (container, container.restart_policy.is_some()));
    for (container, stays) in init.chain(spec.containers.iter().map(|it| (it, true))) {
        for (name, quantity) in container.resources.iter().flat_map(|it| &it.limits).flatten() {
            let held = running.entry(name).or_default();
            let total = held.saturating_add(amount(quantity));
            let most = peak.entry(name).or_default();
            *most = total.max(*most);
            if stays {
                *held = total;
            }
        }
    }
    peak
}

/// Why the scheduler has not placed the pod. Absent until it has tried.
pub(crate) fn message(pod: &Pod) -> Option<&str> {
    let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
    let message = &conditions.find(|it| it.type_ == "PodScheduled")?.message;
    let message = message.as_deref().unwrap_or_default();
    message.split(" preemption:").next()?.split(" no new claims").next()
}

/// Whether the webhook has given the pod claims on `dynamic` devices.
pub(crate) fn has_our_claims(pod: &Pod) -> bool {
    let claims = pod.spec.iter().flat_map(|spec| &spec.resource_claims).flatten();
    claims.flat_map(|it| &it.resource_claim_template_name).any(|it| it.starts_with(CLAIM_PREFIX))
}

/// Says why, if the scheduler found no room for the pod's claims.
pub(crate) fn why_claims_wait(pod: &Pod) -> Option<Problem<()>> {
    let message = message(pod).filter(|_| has_our_claims(pod))?;
    if message.contains("DRAConsumableCapacity feature is disabled") {
        let cause = "its scheduler lacks the feature gate DRAConsumableCapacity";
        return Some(Problem::new((), cause, "turn the gate on there, or remove `schedulerName`"));
    }
    if !message.contains("cannot allocate all claims") {
        return None;
    }
    Some(shortage(pod).unwrap_or_else(|| {
        let cause = "its claim goes only to dynamic devices, and none that it may use has that much \
                     free, or is free to be reserved";
        Problem::new((), cause, "wait for other pods to end, or ask for less")
    }))
}

/// Says why, if no node could have taken the pod when it was created.
pub(crate) fn shortage(pod: &Pod) -> Option<Problem<()>> {
    let shortage = pod.annotations().get(SHORTAGE)?;
    let remedy = "create it again with a request that fits, or ask an administrator";
    Some(Problem::new((), format!("when it was created, {shortage}"), remedy))
}

/// How many nodes the scheduler's message says have too little of a resource.
pub(crate) fn insufficient(message: &str, resource: &str) -> Option<usize> {
    let suffix = format!(" Insufficient {resource}");
    let mut reasons = message.split([',', ':']).flat_map(|it| it.split(". "));
    reasons.find_map(|part| part.trim().trim_end_matches('.').strip_suffix(&suffix))?.parse().ok()
}

pub(crate) fn amount(quantity: &Quantity) -> u64 {
    quantity::parse(&quantity.0).unwrap_or_default() as u64
}
