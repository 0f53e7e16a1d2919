//! Lets an init container share the claim of a container that runs after it.
//!
//! A claim is held for the pod's whole life, so one of its own would waste that room for good.

use std::mem::discriminant;

use shardgate_core::text::quoted;

use super::destination::{Destination, destination};
use crate::context::Context;
use crate::corrections::Remarks;
use crate::parse::ContainerRequests;
use crate::request::{Amounts, Demand, DeviceRequest};

/// Raises a slice to what an init container needs, where no slice has that much. The init container
/// then borrows its claim.
pub(super) fn raise_lenders(
    context: &Context<'_>,
    containers: &mut [ContainerRequests<'_>],
    remarks: &mut Remarks,
) {
    let is_claim = |request: &DeviceRequest<'_>| {
        destination(context, request).is_ok_and(|it| it == Destination::Claim)
    };
    for position in 0..containers.len() {
        let (earlier, [init, ..]) = containers.split_at_mut(position) else { continue };
        if !init.container.runs_alone() {
            continue;
        }
        for borrower in init.requests.iter().filter(|request| is_claim(request)) {
            let lenders = earlier.iter_mut().filter(|it| !it.container.is_sidecar());
            let lenders =
                lenders.filter_map(|ContainerRequests { container, requests, .. }| {
                    let lender = requests.iter_mut().find(|it| it.vendor == borrower.vendor)?;
                    let raised = covering(lender, borrower).filter(|_| is_claim(lender))?;
                    let Demand::Slice { amounts, .. } = &mut lender.demand else { return None };
                    Some((*container, amounts, raised))
                });
            // One that has enough already, or else the largest, which grows the least.
            let best =
                lenders.max_by_key(|(_, amounts, raised)| (**amounts == *raised, amounts.memory));
            if let Some((container, amounts, raised)) = best
                && *amounts != raised
            {
                remarks.warn(format!(
                    "container {} gets {raised}, since it shares a claim with init container {}",
                    quoted(&container.name),
                    quoted(&init.container.name)
                ));
                *amounts = raised;
            }
        }
    }
}

/// The least that would serve both. Absent if they cannot share a claim.
fn covering(lender: &DeviceRequest<'_>, borrower: &DeviceRequest<'_>) -> Option<Amounts> {
    let (count, lent) = lender.demand.size()?;
    let (other_count, borrowed) = borrower.demand.size()?;
    let selectors = |request: &DeviceRequest<'_>| {
        Vec::from_iter(request.picks.iter().map(|pick| pick.selector.clone()))
    };
    // Cores that are stated also throttle, which the lender's author has not asked for.
    let would_throttle = lent.cores.is_none() && borrowed.cores.is_some_and(|cores| cores < 100);
    let can_share = count == other_count
        && discriminant(&lent.memory) == discriminant(&borrowed.memory)
        && !would_throttle
        && selectors(lender) == selectors(borrower);
    can_share.then(|| Amounts {
        memory: lent.memory.max(borrowed.memory),
        cores: lent.cores.max(borrowed.cores),
    })
}
