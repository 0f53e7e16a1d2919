//! Lets a pod onto the nodes that are tainted with its vendor's plain resource name.
//!
//! Platforms taint GPU nodes with `nvidia.com/gpu`, and add the toleration only to pods that ask
//! for exactly that name. A pod that asks for `nvidia.com/gpu.shared` would stay Pending.

use std::collections::BTreeSet;

use serde_json::json;
use shardgate_core::vendor::Vendor;

use crate::admission::{Context, Draft};

const PATH: &str = "/spec/tolerations";
const EFFECT: &str = "NoSchedule";

pub(super) fn add(context: &Context<'_>, draft: &mut Draft<'_>) {
    if !context.config.admission.tolerates_vendor_taints() {
        return;
    }
    let names = draft.containers.iter().flat_map(|container| container.names());
    let claimed = draft.containers.iter().flat_map(|container| container.claimed_vendors());
    let vendors = BTreeSet::from_iter(names.filter_map(Vendor::of_resource).chain(claimed));
    let (present, mut missing) = (&context.pod.spec.tolerations, Vec::new());
    for key in vendors.into_iter().map(|vendor| vendor.profile().base) {
        if !present.iter().any(|toleration| toleration.covers(key, EFFECT)) {
            missing.push(json!({"key": key, "operator": "Exists", "effect": EFFECT}));
            draft.edits.record(PATH, format!("accelerator nodes may have the taint {key}"));
        }
    }
    draft.edits.append(PATH, !present.is_empty(), missing);
}
