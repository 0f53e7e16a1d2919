//! Names the resources and annotations that nothing reads, and that look like ones which we do.

use shardgate_core::dra::{DRIVER, MODELS, UUIDS};
use shardgate_core::problem::Problem;
use shardgate_core::text::quoted;
use shardgate_core::{hami, keyword};

use super::{hami_annotations, indexes};
use crate::claim::SPREAD;
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::Flaw;
use crate::pod::PodContainer;
use crate::settings::GRACE_PERIOD;

/// From 1.36, Kubernetes makes a claim for a resource that is this and the name of a DeviceClass.
const CLASS_PREFIX: &str = "deviceclass.resource.kubernetes.io/";
/// A pod can have thousands of names, and each one is compared with all that we know.
const MAX_NAMES: usize = 64;

pub(super) fn check_resources(
    context: &Context<'_>,
    container: PodContainer<'_>,
    remarks: &mut Remarks,
) -> Result<(), Flaw> {
    let mut amounts = container.amounts();
    amounts.retain(|name, amount| !amount.is_zero() && !context.reads(name));
    if amounts.keys().any(|name| name.strip_prefix(CLASS_PREFIX) == Some(DRIVER)) {
        let cause = format!("asks for {CLASS_PREFIX}{DRIVER}, which cannot be guarded or charged");
        return Err(Flaw::new(cause, "ask for a vendor's resource, such as nvidia.com/gpu"));
    }
    let is_listed = |name: &str| context.nodes().is_some_and(|it| it.listed.contains(name));
    for name in amounts.into_keys().take(MAX_NAMES).filter(|name| !is_listed(name)) {
        if let Some(meant) = hami::meant_by(name) {
            let (container, name) = (quoted(&container.name), quoted(name));
            remarks.warn_of_shortage(Problem::new(
                (),
                format!("container {container} asks for {name}, which no node offers"),
                format!("did you mean {meant}? An administrator can map it in `admission.rewrite`"),
            ));
        }
    }
    Ok(())
}

pub(super) fn check_annotations(context: &Context<'_>, remarks: &mut Remarks) {
    let known = || {
        let ours = [MODELS, UUIDS, SPREAD, GRACE_PERIOD];
        hami_annotations::keys().chain(ours).chain(indexes::keys().map(|(key, _)| key))
    };
    let written = context.pod.annotations().map(|(key, _)| key.as_str()).take(MAX_NAMES);
    for key in written.filter(|key| key.contains('/') && !key.contains("kubernetes.io/")) {
        if known().any(|it| it == key) || hami_annotations::of_chip(key).is_some() {
            continue;
        }
        let advice = match keyword::misspelt(key, known()) {
            Some(meant) => format!("did you mean {meant}?"),
            None if key.starts_with("hami.io/") && key.ends_with("-uuid") => {
                format!("write it like hami.io/no-use-Ascend910B3-uuid, or use {UUIDS}")
            }
            None => continue,
        };
        remarks.warn(format!("the annotation {} is ignored; {advice}", quoted(key)));
    }
}
