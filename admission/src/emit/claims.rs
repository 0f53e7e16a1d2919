//! Makes the pod's `resourceClaims` name our templates, and describes those in an annotation.

use std::collections::BTreeMap;

use serde_json::json;
use shardgate_core::text::quoted;

use crate::claim::{ANNOTATION, ClaimOrigin, MAX_DESCRIPTION_BYTES};
use crate::context::Context;
use crate::corrections::{ChangeKind, Corrections};
use crate::denial::{Denial, Flaw};
use crate::route::RoutedPod;

const PATH: &str = "/spec/resourceClaims";

pub(super) fn write(
    context: &Context<'_>,
    routed: &RoutedPod<'_>,
    corrections: &mut Corrections,
) -> Result<(), Denial> {
    let Some(first) = routed.recipients.iter().find(|it| it.claims().next().is_some()) else {
        return Ok(());
    };
    let claims = &routed.claims.0;
    let described = BTreeMap::from_iter(claims.iter().map(|claim| (&claim.template, &claim.spec)));
    let description = json!(described).to_string();
    if description.len() > MAX_DESCRIPTION_BYTES {
        let remedy = "ask in MiB, or pick fewer devices by name";
        let flaw = Flaw::new("is in a pod whose claims are too large", remedy);
        return Err(flaw.of_container(&first.container.name));
    }
    corrections.annotations.insert(ANNOTATION, description);

    let mut entries = Vec::new();
    for claim in claims {
        match &claim.origin {
            ClaimOrigin::Kept => {}
            ClaimOrigin::Copied { index, template } => {
                let path = format!("{PATH}/{index}/resourceClaimTemplateName");
                corrections.patch.add(&path, claim.template.as_str());
                let reason = format!("a copy of {} that cannot be swapped", quoted(template));
                corrections.record(ChangeKind::Claim.at(path, reason));
            }
            ClaimOrigin::New => {
                entries
                    .push(json!({"name": claim.name, "resourceClaimTemplateName": claim.template}));
            }
        }
    }
    if !entries.is_empty() {
        corrections
            .record(ChangeKind::Claim.at(PATH, "the scheduler fits each claim into a device"));
    }
    corrections.patch.append(PATH, !context.pod.spec.resource_claims.is_empty(), entries);
    Ok(())
}
