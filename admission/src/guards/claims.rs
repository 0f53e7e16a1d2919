//! Refuses the uses of a claim that would get no device, or escape its limits or a quota.

use std::collections::BTreeMap;

use shardgate_core::resource::MEMORY_COUNTER;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use crate::cluster::UncoveredLimit;
use crate::context::Context;
use crate::denial::{Denial, Flaw, Refusal};
use crate::pod::PodContainer;
use crate::target::Recipient;

pub(super) fn check(context: &Context<'_>, recipients: &[Recipient<'_>]) -> Result<(), Denial> {
    let mut users = BTreeMap::<&str, Vec<PodContainer<'_>>>::new();
    for recipient in recipients {
        let container = recipient.container;
        for claim in recipient.claims() {
            if context.named_node().is_some() {
                let cause = "gets its devices by a claim, which only the scheduler fills";
                let remedy = "replace `nodeName` with a `nodeSelector` on kubernetes.io/hostname";
                return Err(Flaw::new(cause, remedy).of_container(&container.name));
            }
            if !context.is_stored {
                check_quotas(context, container, claim.vendor)?;
            }
            // An enforcer holds each container to the claim's limits, and knows nothing of the others.
            let others = users.entry(&claim.name).or_default();
            if claim.spec.is_slice() && others.iter().any(|other| run_together(container, *other)) {
                let cause = format!(
                    "shares the slice {} with another container, and each could use all of it",
                    quoted(&claim.name)
                );
                let flaw = Flaw::new(cause, "give each a claim of its own");
                return Err(flaw.of_container(&container.name));
            }
            others.push(container);
        }
    }
    Ok(())
}

fn check_quotas(
    context: &Context<'_>,
    container: PodContainer<'_>,
    vendor: Vendor,
) -> Result<(), Denial> {
    let name = quoted(&container.name);
    let needs = format!("container {name} needs a claim, as a slice or a pick does");
    // Stale quotas will do: the pod's template must then be written, which takes the API server.
    if context.cluster.quotas.0.last_seen().is_none() {
        let cause = format!("{needs}, and the webhook cannot list the ResourceQuotas");
        let remedy = "try again, or ask an administrator to run `kubectl shardgate doctor`";
        return Err(Refusal::UncountedClaim.with(cause, remedy));
    }
    let Some(UncoveredLimit { quota, key, .. }) = context.uncovered_limit(vendor) else {
        return Ok(());
    };
    Err(Refusal::UncountedClaim.with(
        format!("{needs}, and the ResourceQuota {quota} cannot count one against {key}"),
        format!(
            "ask for {} and pick no device, or ask an administrator to add \
             requests.{MEMORY_COUNTER} to the quota, with `admission.memoryQuota: true`",
            vendor.profile().base
        ),
    ))
}

fn run_together(a: PodContainer<'_>, b: PodContainer<'_>) -> bool {
    a.is_sidecar() || b.is_sidecar() || !a.is_init() && !b.is_init()
}
