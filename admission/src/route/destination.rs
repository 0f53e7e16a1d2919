//! Decides whether a request becomes a claim.
//!
//! Kubernetes has no request that means "a claim or a resource, whichever is free", so we choose:
//!
//! | Request | Becomes a claim | Otherwise |
//! |---|---|---|
//! | An amount | If a published device is large enough, or no rule cuts slices | The smallest pre-cut size |
//! | Whole devices | If the pod picks devices or has another claim, or nothing else serves the name | The plain name |
//! | Any other name | Never | That name |

use shardgate_core::config::Mode;
use shardgate_core::resource::Kind;
use shardgate_core::vendor::Vendor;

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

/// `has_claim` is whether the pod has another claim on this vendor's devices.
pub(crate) fn destination(
    context: &Context<'_>,
    request: &DeviceRequest<'_>,
    has_claim: bool,
) -> Result<Destination, Flaw> {
    let vendor = request.vendor;
    match request.demand {
        Demand::Whole { .. } => of_whole(context, vendor, has_claim, !request.picks.is_empty()),
        Demand::Slice { amounts, .. } => of_slice(context, vendor, amounts),
        Demand::Claimed(_) => Ok(Destination::Claim),
        Demand::Named(_) | Demand::Listed => Ok(Destination::Names),
    }
}

/// Whether a node or a rule offers whole devices under the vendor's plain name.
pub(super) fn serves_whole(context: &Context<'_>, vendor: Vendor) -> bool {
    let base = vendor.profile().base;
    let is_configured = context.rules_of(vendor).any(|rule| {
        rule.mode == Mode::Whole && rule.resource.as_deref().is_none_or(|name| name == base)
    });
    plain_name_is_whole(context, vendor) && (is_configured || context.is_allocatable(base))
}

/// `rewrite` or a rule's `resource` can make the plain name mean a replica.
fn plain_name_is_whole(context: &Context<'_>, vendor: Vendor) -> bool {
    let base = vendor.profile().base;
    !context.rules.rewrite.contains_key(base) && context.resource(base, 1).kind == Some(Kind::Whole)
}

fn of_whole(
    context: &Context<'_>,
    vendor: Vendor,
    has_claim: bool,
    has_picks: bool,
) -> Result<Destination, Flaw> {
    let base = vendor.profile().base;
    if context.can_claim(vendor) {
        let has_devices = context.published_sizes(vendor).is_some();
        let prefers_claim =
            has_claim || has_devices && (has_picks || !context.is_allocatable(base));
        let otherwise = serves_whole(context, vendor).then_some(Destination::Names);
        claim_or(context, prefers_claim, otherwise)
    } else if plain_name_is_whole(context, vendor) {
        Ok(Destination::Names)
    } else {
        Err(Flaw::new(
            format!("asks for all of a device, but here {base} is not a whole one"),
            format!("ask for less, or for {base} alone"),
        ))
    }
}

fn of_slice(context: &Context<'_>, vendor: Vendor, amounts: Amounts) -> Result<Destination, Flaw> {
    let offered = OfferedShards::of(context, vendor);
    if !context.can_claim(vendor) {
        return Ok(if offered.is_some() { Destination::Size } else { Destination::Names });
    }
    let mut sizes = context.published_sizes(vendor).into_iter().flatten();
    let fits = sizes.any(|mib| amounts.memory.mib_of(mib) <= mib);
    let is_cut = offered.is_some_and(|offered| !offered.sizes.is_empty());
    claim_or(context, fits, is_cut.then_some(Destination::Size))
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
            let cause = format!("needs a dynamic device, but {}", problem.cause);
            Err(Flaw::new(cause, &problem.remedy))
        }
    }
}
