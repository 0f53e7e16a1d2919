//! Lets a pod onto the nodes that are tainted with its vendor's plain resource name.
//!
//! Platforms taint GPU nodes with `nvidia.com/gpu`, and add the toleration only to pods that ask
//! for exactly that name.

use std::collections::BTreeSet;

use serde_json::json;
use shardgate_core::vendor::Vendor;

use super::{Context, Draft, pointer};

const EFFECT: &str = "NoSchedule";

pub(super) fn add(context: &Context<'_>, draft: &mut Draft<'_>) {
    if !context.config.admission.tolerates_vendor_taints() {
        return;
    }
    let requests = draft.containers.iter().flat_map(|container| container.requests());
    let vendors = BTreeSet::from_iter(requests.filter_map(|(name, _)| Vendor::of_resource(name)));
    let present = &context.pod.spec.tolerations;
    let keys = vendors.into_iter().map(|vendor| vendor.profile().base);
    let missing = keys.filter(|key| !present.iter().any(|it| it.covers(key, EFFECT)));

    let path = pointer(["spec", "tolerations"]);
    for (position, key) in missing.enumerate() {
        let toleration = json!({"key": key, "operator": "Exists", "effect": EFFECT});
        if present.is_empty() && position == 0 {
            draft.mutation.patch.add(&path, [toleration]);
        } else {
            draft.mutation.patch.add(&format!("{path}/-"), toleration);
        }
        draft.mutation.record(path.clone(), format!("accelerator nodes may have the taint {key}"));
    }
}
