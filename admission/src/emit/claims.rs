//! Makes the pod's `resourceClaims` name our templates, and describes those in an annotation.

use std::collections::BTreeMap;

use serde_json::json;
use shardgate_core::text::quoted;

use crate::claim::{ANNOTATION, ClaimOrigin, ClaimSpec, MAX_DESCRIPTION_BYTES, OWN_SELECTOR};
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
    let specs = routed.claims.honouring_holds(context, corrections)?;
    let names = Vec::from_iter(specs.iter().map(ClaimSpec::template_name));
    let description = json!(BTreeMap::from_iter(names.iter().zip(&specs))).to_string();
    if description.len() > MAX_DESCRIPTION_BYTES {
        let remedy = "ask in MiB, or pick fewer devices by name";
        let flaw = Flaw::new("is in a pod whose claims are too large", remedy);
        return Err(flaw.of_container(&first.container.name));
    }
    corrections.annotations.insert(ANNOTATION, description);

    let mut entries = Vec::new();
    for (claim, name) in claims.iter().zip(&names) {
        let (index, reason) = match &claim.origin {
            ClaimOrigin::Kept { template, .. } if template == name => continue,
            ClaimOrigin::Kept { index, .. } => (index, OWN_SELECTOR.to_owned()),
            ClaimOrigin::Copied { index, template } => {
                (index, format!("a copy of {} that cannot be swapped", quoted(template)))
            }
            ClaimOrigin::New => {
                entries.push(json!({"name": claim.name, "resourceClaimTemplateName": name}));
                continue;
            }
        };
        let path = format!("{PATH}/{index}/resourceClaimTemplateName");
        corrections.patch.add(&path, name.as_str());
        corrections.record(ChangeKind::Claim.at(path, reason));
    }
    if !entries.is_empty() {
        corrections
            .record(ChangeKind::Claim.at(PATH, "the scheduler fits each claim into a device"));
    }
    corrections.patch.append(PATH, !context.pod.spec.resource_claims.is_empty(), entries);
    Ok(())
}
