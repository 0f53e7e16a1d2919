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
    let missing = vendor_tolerations(context, all);
    for key in missing.iter().flat_map(|toleration| &toleration.key) {
        let reason = format!("accelerator nodes may have the taint {key}");
        corrections.record(ChangeKind::Toleration.at(PATH, reason));
    }
    let items = missing.iter().map(|toleration| json!(toleration)).collect();
    corrections.patch.append(PATH, !context.pod.spec.tolerations.is_empty(), items);
}

/// Those that the pod lacks, and gets.
pub(crate) fn vendor_tolerations(context: &Context<'_>, all: &[Recipient<'_>]) -> Vec<Toleration> {
    if !context.config.admission.tolerates_vendor_taints() {
        return Vec::new();
    }
    let requested = all.iter().flat_map(Recipient::resources).filter_map(|it| it.vendor);
    let claimed = all.iter().flat_map(Recipient::claims).map(|claim| claim.vendor);
    let keys =
        BTreeSet::from_iter(requested.chain(claimed)).into_iter().map(|it| it.profile().base);
    let present = &context.pod.spec.tolerations;
    let missing = keys.filter(|key| !present.iter().any(|toleration| covers(toleration, key)));
    let toleration = |key: &str| Toleration {
        key: Some(key.into()),
        operator: Some("Exists".into()),
        effect: Some(EFFECT.into()),
        ..Toleration::default()
    };
    missing.map(toleration).collect()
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
