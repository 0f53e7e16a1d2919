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

use super::ContainerRequests;
use crate::claim::{ANNOTATION, ClaimOrigin, ClaimSpec, PodClaims};
use crate::context::Context;
use crate::denial::{Denial, Flaw};
use crate::mutation::WrittenTemplates;
use crate::request::{AsWritten, Demand, DeviceRequest};

/// The containers that use one claim.
#[derive(Default)]
struct ClaimUsers {
    positions: Vec<usize>,
    /// Whether one of them takes only one of the claim's requests.
    takes_a_part: bool,
}

pub(super) fn read(
    context: &Context<'_>,
    templates: &WrittenTemplates,
    containers: &mut [ContainerRequests<'_>],
) -> Result<PodClaims, Denial> {
    let mut claims = PodClaims::default();
    let entries = &context.pod.spec.resource_claims;
    if entries.is_empty() {
        return Ok(claims);
    }
    let described = ClaimSpec::described_by(context.pod.annotation(ANNOTATION));
    let mut users = users_by_claim(containers);
    for (index, entry) in entries.iter().enumerate() {
        let Some(template) = &entry.resource_claim_template_name else { continue };
        let users = users.remove(entry.name.as_str()).unwrap_or_default();
        let first = containers.get(users.positions.first().copied().unwrap_or(0));
        let first = first.map_or("", |parsed| &parsed.container.spec.name);
        let refuse = |flaw: Flaw| flaw.of_container(first);
        let of_template =
            |flaw: Flaw| refuse(flaw.after(&format!("uses the template {},", quoted(template))));

        let held = if template.starts_with(CLAIM_PREFIX) {
            let spec = described.get(template).ok_or_else(|| of_template(reserved_name()))?;
            let origin = ClaimOrigin::Kept { index, template: template.clone() };
            claims.hold(entry.name.clone(), spec.clone(), origin)
        } else if let Some(devices) = templates.get(template).filter(|it| names_our_class(it)) {
            let spec = copy(context, devices).map_err(of_template)?;
            let origin = ClaimOrigin::Copied { index, template: template.clone() };
            claims.hold(entry.name.clone(), spec, origin)
        } else {
            continue;
        };
        let held = held.map_err(refuse)?;
        if users.positions.is_empty() || users.takes_a_part {
            let name = quoted(&entry.name);
            return Err(refuse(Flaw::new(
                format!("must use all of the claim {name} or its pod must drop it"),
                "list it under `resources.claims`, without `request`",
            )));
        }
        for position in users.positions {
            let user = &mut containers[position];
            let demand = Demand::Claimed(held.clone());
            user.add(DeviceRequest::new(held.vendor, demand, AsWritten::new()))
                .map_err(|flaw| flaw.of_container(&user.container.name))?;
        }
    }
    Ok(claims)
}

fn users_by_claim<'a>(containers: &[ContainerRequests<'a>]) -> BTreeMap<&'a str, ClaimUsers> {
    let mut by_claim = BTreeMap::<&str, ClaimUsers>::new();
    for (position, parsed) in containers.iter().enumerate() {
        for used in parsed.container.spec.claims() {
            let users = by_claim.entry(&used.name).or_default();
            users.positions.push(position);
            users.takes_a_part |= used.request.is_some();
        }
    }
    by_claim
}

fn reserved_name() -> Flaw {
    Flaw::new(
        "whose name is reserved for those that Shardgate makes",
        format!(
            "ask for a resource instead, or keep the annotation {ANNOTATION} in a copy of a pod, as \
             `kubectl debug --copy-to` does with --keep-annotations"
        ),
    )
}

fn names_our_class(devices: &Value) -> bool {
    devices["requests"].as_array().into_iter().flatten().any(|request| {
        let alternatives = request["firstAvailable"].as_array().into_iter().flatten();
        alternatives.chain([&request["exactly"]]).any(|choice| choice["deviceClassName"] == DRIVER)
    })
}

fn copy(context: &Context<'_>, devices: &Value) -> Result<ClaimSpec, Flaw> {
    let spec = ClaimSpec::deserialize(devices).map_err(|error| {
        let error = printable(clipped(&error.to_string(), 200));
        Flaw::new(format!("which has what Shardgate does not take: {error}"), "remove that")
    })?;
    let dynamic = Vendor::ALL.iter().filter(|vendor| context.dynamic_sizes(**vendor).is_some());
    let only = if let [only] = Vec::from_iter(dynamic)[..] { Some(*only) } else { None };
    Ok(spec.narrowed(only))
}
