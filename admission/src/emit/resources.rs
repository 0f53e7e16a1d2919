//! Makes each container's `resources` ask for its targets and its charge.

use std::collections::BTreeMap;
use std::mem;

use serde_json::{Map, Value, json};
use shardgate_core::resource::MEMORY_COUNTER;
use shardgate_core::vendor::Vendor;

use super::limit_range;
use crate::charge;
use crate::claim::ClaimOrigin;
use crate::context::Context;
use crate::corrections::{Corrections, Patch};
use crate::denial::Denial;
use crate::parse::{change_of_resources, defaulted};
use crate::pod::{PodContainer, ReviewedPod};
use crate::route::RoutedPod;

/// Holds a JSON object with each container's original request, before it became a size.
const REQUESTED_SLICES: &str = "shardgate.dev/requested-slices";

/// The GPU Operator's driver upgrade evicts the pods in which an ordinary container has a limit whose
/// name starts with `nvidia.com/gpu`. No plugin may serve this one: while a plugin is down, the
/// kubelet fails even a pod that asks for none of its resource.
const CLAIM_MARK: &str = "nvidia.com/gpu.claimed";

/// How a container's `resources` change.
#[derive(Default)]
struct ResourceEdits<'a> {
    set: BTreeMap<&'a str, String>,
    removed: Vec<&'a str>,
    new_claims: Vec<Value>,
}

pub(super) fn write(
    context: &Context<'_>,
    routed: &RoutedPod<'_>,
    corrections: &mut Corrections,
) -> Result<(), Denial> {
    let charges = charge::of_each(context, &routed.recipients);
    let mut needs_mark = routed.claims.0.iter().any(|claim| claim.vendor == Vendor::Nvidia)
        && context.pod.containers().all(|container| container.count_of(CLAIM_MARK).is_none());
    for ((recipient, origin), mib) in routed.recipients.iter().zip(&routed.origins).zip(charges) {
        let container = recipient.container;
        let mut edits = ResourceEdits::default();
        let wanted = BTreeMap::from_iter(recipient.resources().map(|it| (&*it.name, it.count)));
        let defaulted = defaulted(context.pod, container);
        for (&name, &count) in &origin.as_written {
            if wanted.contains_key(name) {
                continue;
            }
            let is_bounded =
                limit_range::check_removal(context, name, count, &mut corrections.remarks)
                    .map_err(|flaw| flaw.of_container(&container.name))?;
            // A 0 keeps the LimitRanger from adding its default again, or finding the name missing.
            // It also shows a second pass that a name with a default came of a `rewrite`.
            let served = context.rules.rewrite.get(name).map_or(name, String::as_str);
            if is_bounded || defaulted.contains(&name) || defaulted.contains(&served) {
                edits.set.insert(name, "0".to_owned());
            } else {
                edits.removed.push(name);
            }
        }
        for (name, count) in wanted {
            if origin.as_written.get(name) != Some(&count) {
                edits.set.insert(name, count.to_string());
            }
        }
        corrections.changes.extend_from_slice(&origin.changes);
        if mib > 0 && container.count_of(MEMORY_COUNTER) != Some(mib) {
            edits.set.insert(MEMORY_COUNTER, mib.to_string());
            corrections.record(charge::change(container, mib));
        }
        // The ordinary containers come first.
        if mem::take(&mut needs_mark) {
            edits.set.insert(CLAIM_MARK, "0".to_owned());
            let reason = format!("{CLAIM_MARK} lets the GPU Operator find the pod");
            corrections.record(change_of_resources(container, reason));
        }
        let new = recipient.claims().filter(|claim| claim.origin == ClaimOrigin::New);
        edits.new_claims.extend(new.map(|claim| json!({"name": claim.name})));
        edits.write(container, &mut corrections.patch);
    }
    corrections.annotations.extend(requested_slices(context.pod, routed));
    Ok(())
}

impl ResourceEdits<'_> {
    /// Requests and limits of an extended resource must be equal, so both get every edit.
    fn write(self, container: PodContainer<'_>, patch: &mut Patch) {
        let Self { set, removed, new_claims } = self;
        if let Some(resources) = &container.resources {
            for (map, amounts) in [("limits", &resources.limits), ("requests", &resources.requests)]
            {
                for name in removed.iter().filter(|name| amounts.contains_key(**name)) {
                    patch.remove(container.field(&["resources", map, name]));
                }
                if amounts.is_empty() && !set.is_empty() {
                    patch.add(container.field(&["resources", map]), json!(set));
                } else {
                    for (name, amount) in &set {
                        patch.add(container.field(&["resources", map, name]), amount.as_str());
                    }
                }
            }
        } else if !set.is_empty() || !new_claims.is_empty() {
            patch.add(container.field(&["resources"]), json!({"limits": set, "requests": set}));
        }
        let has_claims = !container.claims().is_empty();
        patch.append(&container.field(&["resources", "claims"]), has_claims, new_claims);
    }
}

fn requested_slices(pod: &ReviewedPod, routed: &RoutedPod<'_>) -> Option<(&'static str, String)> {
    let containers = routed.recipients.iter().zip(&routed.origins);
    let mut sized = containers.filter(|(_, origin)| !origin.sized.is_empty()).peekable();
    sized.peek()?;
    // Another webhook may have added a container since our first pass, so we keep its entries.
    let earlier = pod.annotation(REQUESTED_SLICES).unwrap_or_default();
    let mut all: Map<String, Value> = serde_json::from_str(earlier).unwrap_or_default();
    for (recipient, origin) in sized {
        all.insert(recipient.container.name.clone(), json!(origin.sized));
    }
    Some((REQUESTED_SLICES, Value::from(all).to_string()))
}
