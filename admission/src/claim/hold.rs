//! Makes a pod's claims honour the planner's holds.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;
use shardgate_core::config::Spread;
use shardgate_core::dra::HoldSelector;
use shardgate_core::hold::KEY_DIGITS;

use super::{ClaimSpec, PodClaims};
use crate::context::Context;
use crate::corrections::Corrections;
use crate::denial::{Denial, Flaw};

/// The pod annotation that overrides the setting `spread`.
pub(crate) const SPREAD: &str = "shardgate.dev/spread";
/// Tells a replica from its siblings, which are otherwise alike and have no name yet. An author who
/// sets it only loses their own spreading.
pub(crate) const REPLICA: &str = "shardgate.dev/replica";

/// Why a claim is changed.
pub(crate) const OWN_SELECTOR: &str = "made each claim state its own pod's namespace and priority";

impl PodClaims {
    /// Their specs, each with the selector of this pod in place of any other.
    pub(crate) fn honouring_holds(
        &self,
        context: &Context<'_>,
        corrections: &mut Corrections,
    ) -> Result<Vec<ClaimSpec>, Denial> {
        let is_spread = spread(context)? == Spread::Replicas
            && context.pod.controller().is_some()
            && self.0.iter().any(|claim| claim.spec.is_slice());
        let replica = is_spread.then(|| context.pod.annotation(REPLICA).unwrap_or(context.review));
        corrections.annotations.extend(replica.map(|replica| (REPLICA, replica.to_owned())));
        Ok(self.with_selector(context, replica))
    }

    /// Whether they can get no room that is held for others. Spreading is the author's own concern.
    pub(crate) fn honour_holds(&self, context: &Context<'_>) -> bool {
        if self.0.is_empty() {
            return true;
        }
        [None, context.pod.annotation(REPLICA)].into_iter().any(|replica| {
            self.0.iter().map(|claim| &claim.spec).eq(&self.with_selector(context, replica))
        })
    }

    fn with_selector(&self, context: &Context<'_>, replica: Option<&str>) -> Vec<ClaimSpec> {
        let specs =
            Vec::from_iter(self.0.iter().map(|it| it.spec.clone().with_hold_selector(None)));
        let priority = context.pod.spec.priority.unwrap_or(0);
        let identity = json!([context.namespace, priority, specs, replica]);
        let selector = HoldSelector {
            key: sha256_digits(&identity.to_string(), KEY_DIGITS),
            priority: replica.is_none().then_some(priority),
        };
        specs.into_iter().map(|spec| spec.with_hold_selector(Some(&selector))).collect()
    }
}

/// Authors choose the text, so this is a hash that they can only match by trying.
pub(super) fn sha256_digits(text: &str, count: usize) -> String {
    let hash = digest(&SHA256, text.as_bytes());
    hash.as_ref()[..count / 2].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn spread(context: &Context<'_>) -> Result<Spread, Denial> {
    let Some(text) = context.pod.annotation(SPREAD) else { return Ok(context.rules.spread) };
    let remedy = "correct it, or remove it";
    Spread::try_from(text.to_owned())
        .map_err(|cause| Flaw::new(cause, remedy).of_annotation(SPREAD))
}
