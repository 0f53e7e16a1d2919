//! Decides whether a request becomes a claim.
//!
//! Kubernetes has no request that means "a claim or a resource, whichever is free", so we choose:
//!
//! | Request | Becomes a claim | Otherwise |
//! |---|---|---|
//! | An amount | If a healthy device is large enough, or no rule cuts slices | The smallest pre-cut size |
//! | Whole devices | If the pod picks devices, or the plain name means a replica | The plain name |
//! | Any other name | Never | That name |

use shardgate_core::config::Mode;
use shardgate_core::resource::Kind;
use shardgate_core::vendor::Vendor;

use super::neighbours::Neighbour;
use super::sizes;
use crate::context::Context;
use crate::denial::Flaw;
use crate::offered::OfferedShards;
use crate::request::{Amounts, Demand, DeviceRequest};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Destination {
    Claim,
    /// A slice that a rule cuts in advance.
    Size,
    /// It stays under our names for it.
    Names,
}

pub(crate) fn destination(
    context: &Context<'_>,
    request: &DeviceRequest<'_>,
) -> Result<Destination, Flaw> {
    let vendor = request.vendor;
    match request.demand {
        Demand::Whole { .. } => of_whole(context, vendor, !request.picks.is_empty()),
        Demand::Slice { count, amounts } => of_slice(context, vendor, count, amounts),
        Demand::Claimed(_) => Ok(Destination::Claim),
        Demand::Named(_) | Demand::Listed => Ok(Destination::Names),
    }
}

/// `rewrite` or a rule's `resource` can make the plain name mean a replica.
pub(super) fn plain_name_is_whole(context: &Context<'_>, vendor: Vendor) -> bool {
    let base = vendor.profile().base;
    !context.rules.rewrite.contains_key(base) && context.resource(base, 1).kind == Some(Kind::Whole)
}

fn of_whole(context: &Context<'_>, vendor: Vendor, has_picks: bool) -> Result<Destination, Flaw> {
    let base = vendor.profile().base;
    match (plain_name_is_whole(context, vendor), context.can_claim(vendor)) {
        (true, true) if has_picks => {
            let otherwise = has_other_whole_devices(context, vendor).then_some(Destination::Names);
            claim_or(context, context.published_sizes(vendor).is_some(), otherwise)
        }
        (true, _) => Ok(Destination::Names),
        (false, true) => claim_or(context, true, None),
        (false, false) => Err(Flaw::new(
            format!("asks for all of a device, but here {base} is not a whole one"),
            format!("ask for less, or for {base} alone"),
        )),
    }
}

/// Whether a rule or another plugin offers devices under the plain name that are not `dynamic`.
fn has_other_whole_devices(context: &Context<'_>, vendor: Vendor) -> bool {
    let base = vendor.profile().base;
    let is_configured = context.rules_of(vendor).any(|rule| {
        rule.mode == Mode::Whole && rule.resource.as_deref().is_none_or(|name| name == base)
    });
    is_configured || context.dynamic_sizes(vendor).is_none() && context.is_allocatable(base)
}

fn of_slice(
    context: &Context<'_>,
    vendor: Vendor,
    count: u64,
    amounts: Amounts,
) -> Result<Destination, Flaw> {
    let offered = OfferedShards::of(context, vendor);
    if !context.can_claim(vendor) {
        return Ok(if offered.is_some() { Destination::Size } else { Destination::Names });
    }
    let cut = offered.filter(|offered| !offered.sizes.is_empty());
    let is_claim_awkward =
        Neighbour::of(context.pod).is_some() || context.uncovered_limit(vendor).is_some();
    if is_claim_awkward && cut.iter().any(|cut| sizes::smallest(cut, count, amounts).is_ok()) {
        return Ok(Destination::Size);
    }
    let mut sizes = context.published_sizes(vendor).into_iter().flatten();
    let fits = sizes.any(|mib| amounts.memory.mib_of(mib) <= mib);
    claim_or(context, fits, cut.map(|_| Destination::Size))
}

fn claim_or(
    context: &Context<'_>,
    prefers_claim: bool,
    otherwise: Option<Destination>,
) -> Result<Destination, Flaw> {
    match (otherwise, &context.cluster.dra_problem) {
        (Some(other), Some(_)) => Ok(other),
        (Some(other), None) if !prefers_claim => Ok(other),
        (_, None) => Ok(Destination::Claim),
        (None, Some(problem)) => {
            let cause = format!("needs a claim, as a slice or a pick does, but {}", problem.cause);
            Err(Flaw::new(cause, &problem.remedy))
        }
    }
}
