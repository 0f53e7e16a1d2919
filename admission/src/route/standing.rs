//! The targets that a pod has as it stands, with nothing routed.

use super::destination::plain_name_is_whole;
use super::indexes::{self, SelectionMethod};
use crate::claim::OWN_SELECTOR;
use crate::context::Context;
use crate::corrections::{Change, ChangeKind, Remarks};
use crate::denial::Denial;
use crate::mutation::WrittenTemplates;
use crate::parse::{self, change_of_resources};
use crate::request::{Demand, DeviceRequest};
use crate::target::{Recipient, Target};

pub(crate) struct Standing<'a> {
    pub(crate) recipients: Vec<Recipient<'a>>,
    /// The requests that no mutation leaves in a pod.
    pub(crate) unrouted: Vec<Change>,
}

pub(crate) fn standing<'a>(context: &Context<'a>) -> Result<Standing<'a>, Denial> {
    let pod = parse::pod(context, &WrittenTemplates::new(), &mut Remarks::default())?;
    let mut standing = Standing { recipients: Vec::new(), unrouted: Vec::new() };
    if !pod.claims.honour_holds(context) {
        standing.unrouted.push(ChangeKind::Claim.at("/spec/resourceClaims", OWN_SELECTOR));
    }
    for parsed in pod.containers {
        let container = parsed.container;
        let mut all = Vec::new();
        standing.unrouted.extend(parsed.translations);
        for request in parsed.requests {
            if !can_stand(context, &request) {
                let reason = format!("served the request for {}", request.spelling());
                standing.unrouted.push(change_of_resources(container, reason));
                // Without that route, an annotation gets the container nothing.
                if matches!(request.demand, Demand::Listed) {
                    continue;
                }
            }
            all.extend(targets(request));
        }
        all.extend(parsed.foreign.into_iter().map(Target::Resource));
        standing.recipients.push(Recipient::new(container, all));
    }
    Ok(standing)
}

/// The targets of a request that is served as it was read.
pub(super) fn targets(request: DeviceRequest<'_>) -> Vec<Target<'_>> {
    let DeviceRequest { vendor, demand, listed, .. } = request;
    match demand {
        Demand::Claimed(claim) => vec![Target::Claim(claim)],
        Demand::Listed => Vec::from_iter(listed.map(|listed| Target::Variable(vendor, listed))),
        _ => demand.into_resources(vendor).into_iter().map(Target::Resource).collect(),
    }
}

fn can_stand(context: &Context<'_>, request: &DeviceRequest<'_>) -> bool {
    let vendor = request.vendor;
    match request.demand {
        Demand::Named(_) | Demand::Claimed(_) => true,
        Demand::Whole { .. } => !context.can_claim(vendor) || plain_name_is_whole(context, vendor),
        // Amounts that only another plugin could serve are `Named`.
        Demand::Slice { .. } => false,
        Demand::Listed => indexes::method(context, vendor) == SelectionMethod::Variable,
    }
}
