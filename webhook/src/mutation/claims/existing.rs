//! Reads the claims that a pod came with: ours from an earlier pass, and hand-written ones.
//!
//! An author could swap their template for another after admission. So the pod gets a copy under
//! one of our names, and the chart's policy lets no other template of a tenant become a claim.

use std::collections::BTreeMap;

use serde::Deserialize as _;
use serde_json::Value;
use shardgate_core::dra::{CLAIM_PREFIX, DRIVER};
use shardgate_core::text::{clipped, printable, quoted};
use shardgate_core::vendor::Vendor;

use super::{PATH, Tally};
use crate::admission::claim::{ANNOTATION, Claim};
use crate::admission::{Context, Denial, Draft};
use crate::pod::PodClaim;

pub(super) fn read(
    context: &Context<'_>,
    draft: &mut Draft<'_>,
    tally: &mut Tally,
) -> Result<(), Denial> {
    let entries = &context.pod.spec.resource_claims;
    if entries.is_empty() {
        return Ok(());
    }
    let described = Claim::described_by(context.pod.annotation(ANNOTATION));
    let mut users = BTreeMap::<&str, Vec<_>>::new();
    for (position, container) in draft.containers.iter().enumerate() {
        for used in container.original.claims() {
            users.entry(&used.name).or_default().push((position, used));
        }
    }
    for (index, PodClaim { name, resource_claim_template_name }) in entries.iter().enumerate() {
        let Some(template) = resource_claim_template_name else { continue };
        let users = users.remove(name.as_str()).unwrap_or_default();
        let first = draft.containers.get(users.first().map_or(0, |(position, _)| *position));
        let first = first.map_or("", |container| &container.original.name);
        let refuse = |problem| Denial::request(first, problem);
        let of_template =
            |problem| refuse(format!("uses the template {}, {problem}", quoted(template)));

        let claim = if template.starts_with(CLAIM_PREFIX) {
            described.get(template).cloned().ok_or_else(|| {
                of_template(format!(
                    "whose name is reserved for those that Shardgate makes; ask for a resource \
                     instead, or keep the annotation {ANNOTATION} in a copy of a pod"
                ))
            })?
        } else if let Some(devices) =
            context.written_template(template).filter(|it| names_our_class(it))
        {
            copy(context, devices).map_err(of_template)?
        } else {
            continue;
        };
        let held = tally.hold(name.clone(), claim).map_err(refuse)?;
        if users.is_empty() || users.iter().any(|(_, used)| used.request.is_some()) {
            let name = quoted(name);
            return Err(refuse(format!(
                "must use all of the claim {name} or its pod must drop it; list it under \
                 `resources.claims`, without `request`"
            )));
        }
        if held.template != *template {
            let path = format!("{PATH}/{index}/resourceClaimTemplateName");
            draft.edits.add(&path, held.template.as_str());
            draft
                .edits
                .record(path, format!("a copy of {} that cannot be swapped", quoted(template)));
        }
        users
            .iter()
            .for_each(|(position, _)| draft.containers[*position].claims.push(held.clone()));
    }
    Ok(())
}

fn names_our_class(devices: &Value) -> bool {
    let list = |value: &'_ Value| value.as_array().cloned().unwrap_or_default();
    list(&devices["requests"]).iter().any(|request| {
        let choices = list(&request["firstAvailable"]);
        choices.iter().chain([&request["exactly"]]).any(|it| it["deviceClassName"] == DRIVER)
    })
}

fn copy(context: &Context<'_>, devices: &Value) -> Result<Claim, String> {
    let claim = Claim::deserialize(devices).map_err(|error| {
        format!(
            "which has what Shardgate does not take: {}",
            printable(clipped(&error.to_string(), 200))
        )
    })?;
    let reported = Vendor::ALL.iter().filter(|vendor| context.dynamic_sizes(**vendor).is_some());
    let only = if let [only] = Vec::from_iter(reported)[..] { Some(*only) } else { None };
    Ok(claim.narrowed(only))
}
