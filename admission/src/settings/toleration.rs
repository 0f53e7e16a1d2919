//! Lets a pod onto the nodes that are tainted with its vendor's plain resource name.
//!
//! Platforms taint GPU nodes with `nvidia.com/gpu`, and add the toleration only to pods that ask
//! for exactly that name. A pod that asks for `nvidia.com/gpu.shared` would stay Pending.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Toleration;
use serde_json::json;

use crate::context::Context;
use crate::corrections::{ChangeKind, Corrections};
use crate::target::Recipient;

const PATH: &str = "/spec/tolerations";
const EFFECT: &str = "NoSchedule";

pub(super) fn add(context: &Context<'_>, all: &[Recipient<'_>], corrections: &mut Corrections) {
    if !context.config.admission.tolerates_vendor_taints() {
        return;
    }
    let requested = all.iter().flat_map(Recipient::resources).filter_map(|it| it.vendor);
    let claimed = all.iter().flat_map(Recipient::claims).map(|claim| claim.vendor);
    let present = &context.pod.spec.tolerations;
    let mut missing = Vec::new();
    for vendor in BTreeSet::from_iter(requested.chain(claimed)) {
        let key = vendor.profile().base;
        if !present.iter().any(|toleration| covers(toleration, key)) {
            missing.push(json!({"key": key, "operator": "Exists", "effect": EFFECT}));
            let reason = format!("accelerator nodes may have the taint {key}");
            corrections.record(ChangeKind::Toleration.at(PATH, reason));
        }
    }
    corrections.patch.append(PATH, !present.is_empty(), missing);
}

/// Whether it tolerates a taint with this key, whatever the taint's value.
fn covers(toleration: &Toleration, key: &str) -> bool {
    let allows = |field: &Option<String>, value| {
        field.as_ref().is_none_or(|it| it.is_empty() || it == value)
    };
    toleration.operator.as_deref() == Some("Exists")
        && allows(&toleration.key, key)
        && allows(&toleration.effect, EFFECT)
}
