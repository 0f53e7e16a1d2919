//! Refuses the uses of a claim that would get no device, or escape its limits.

use std::collections::BTreeMap;

use shardgate_core::text::quoted;

use crate::context::Context;
use crate::denial::{Denial, Flaw};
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

fn run_together(a: PodContainer<'_>, b: PodContainer<'_>) -> bool {
    a.is_sidecar() || b.is_sidecar() || !a.is_init() && !b.is_init()
}
