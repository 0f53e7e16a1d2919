//! Warns of a pod that would fit no node even if nothing else ran, and refuses one that never could.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, Container, Pod, PodSpec, ResourceRequirements, Toleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardgate_core::problem::Problem;
use shardgate_core::text::quoted;
use shardgate_planner::fit::{self, Candidate, Misfit, Subject, Verdict};

use crate::claim::DeviceSelector;
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::{Denial, Refusal};
use crate::pod::at_once;
use crate::route::RoutedPod;
use crate::settings::vendor_tolerations;
use crate::target::Recipient;

pub(super) fn check(
    context: &Context<'_>,
    routed: &RoutedPod<'_>,
    remarks: &mut Remarks,
) -> Result<(), Denial> {
    let claims = &routed.claims.0;
    if claims.is_empty() && routed.recipients.iter().all(|it| it.resources().next().is_none()) {
        return Ok(());
    }
    let specs = claims.iter().map(|claim| claim.spec.to_api()).collect();
    let candidate = Candidate::new(as_scheduled(context, &routed.recipients), specs);
    if let Some(misfit) = candidate.contradiction() {
        let Problem { cause, remedy, .. } = as_written(context, routed, misfit);
        return Err(Refusal::InvalidSelection.with(cause, remedy));
    }
    let Some(nodes) = context.nodes() else { return Ok(()) };
    let are_devices_known = claims.is_empty() || nodes.are_devices_reported;
    if remarks.shortage.is_none()
        && are_devices_known
        && let Verdict::Misfit(misfit) = fit::when_empty(nodes.vacant(), &candidate)
    {
        remarks.warn_of_shortage(as_written(context, routed, misfit));
    }
    Ok(())
}

/// Says which of the author's words have led to the misfit.
fn as_written(context: &Context<'_>, routed: &RoutedPod<'_>, misfit: Misfit) -> Problem<()> {
    let words = match misfit.subject {
        Some(Subject::Pick(selector)) => {
            let selector = DeviceSelector::from(selector);
            let pick = routed.picks.iter().find(|pick| *pick.selector == selector);
            pick.and_then(|pick| {
                Some(format!(
                    "{} is {}",
                    pick.source,
                    quoted(context.pod.annotation(&pick.source)?)
                ))
            })
        }
        Some(Subject::Resource(name)) => {
            let rewritten = context.rules.rewrite.iter().find(|(_, to)| **to == name);
            rewritten.map(|(from, _)| format!("{from} is served as {name} here"))
        }
        None => None,
    };
    let Problem { cause, remedy, .. } = misfit.problem;
    let words = words.map(|words| format!("{words}, and ")).unwrap_or_default();
    Problem::new((), words + &cause, remedy)
}

/// What the scheduler will read of the pod, with one container that stands for all.
fn as_scheduled(context: &Context<'_>, recipients: &[Recipient<'_>]) -> Pod {
    let mut amounts = BTreeMap::<&str, Vec<_>>::new();
    for recipient @ Recipient { container, .. } in recipients {
        let own = ["cpu", "memory"].map(|name| (name, container.request_of(name)));
        let served = recipient.resources().map(|it| (it.name.as_str(), it.count as f64));
        for (name, amount) in own.into_iter().chain(served) {
            amounts.entry(name).or_default().push((*container, amount));
        }
    }
    let total = |(name, each): (&str, _)| (name.to_owned(), Quantity(at_once(each).to_string()));
    let requests = Some(amounts.into_iter().map(total).collect());
    let resources = Some(ResourceRequirements { requests, ..ResourceRequirements::default() });

    let written = &context.pod.spec;
    let node_affinity = written.affinity.as_ref().and_then(|it| it.node_affinity.clone());
    let spec = PodSpec {
        containers: vec![Container { resources, ..Container::default() }],
        node_selector: Some(written.node_selector.clone()),
        affinity: Some(Affinity { node_affinity, ..Affinity::default() }),
        tolerations: Some(tolerations(context, recipients)),
        scheduler_name: written.scheduler_name.clone().filter(|name| !name.is_empty()),
        ..PodSpec::default()
    };
    Pod { spec: Some(spec), ..Pod::default() }
}

/// All that the pod may have in the end, so that no taint draws a false warning.
fn tolerations(context: &Context<'_>, recipients: &[Recipient<'_>]) -> Vec<Toleration> {
    // A queue may add any when it lifts its gate, and a pod that names its node needs none.
    if !context.pod.spec.scheduling_gates.is_empty() || context.named_node().is_some() {
        return vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }];
    }
    let of_classes = context.cluster.runtime_classes.iter().flat_map(|(_, it)| &it.tolerations);
    let own = context.pod.spec.tolerations.iter().chain(of_classes).cloned();
    own.chain(vendor_tolerations(context, recipients)).collect()
}
