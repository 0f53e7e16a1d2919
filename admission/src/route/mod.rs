//! Chooses the target of each request, by the configuration and the cluster.

mod claims;
mod destination;
mod indexes;
mod neighbours;
mod sharing;
mod sizes;
mod standing;

use shardgate_core::text::quoted;

use self::claims::{ClaimRequest, NewClaims};
pub(crate) use self::destination::{Destination, destination};
pub(crate) use self::indexes::all_indexes;
pub(crate) use self::standing::{Standing, standing};
use crate::claim::{Pick, PodClaims};
use crate::context::Context;
use crate::corrections::{Change, Remarks};
use crate::denial::{Denial, Flaw};
use crate::offered::OfferedShards;
use crate::parse::{ContainerRequests, PodRequests, change_of_resources};
use crate::pod::PodContainer;
use crate::request::{AsWritten, DeviceRequest};
use crate::target::{Recipient, Target};

pub(crate) struct RoutedPod<'a> {
    pub(crate) recipients: Vec<Recipient<'a>>,
    /// One for each recipient.
    pub(crate) origins: Vec<TargetOrigin<'a>>,
    pub(crate) claims: PodClaims,
    /// Those of the pod's annotations.
    pub(crate) picks: Vec<Pick>,
    pub(crate) selected_container: Option<&'a str>,
}

/// How a container's targets came from what its author wrote.
pub(crate) struct TargetOrigin<'a> {
    pub(crate) as_written: AsWritten<'a>,
    /// The part of that which became pre-cut sizes.
    pub(crate) sized: AsWritten<'a>,
    pub(crate) changes: Vec<Change>,
}

pub(crate) fn pod<'a>(
    context: &Context<'a>,
    mut pod: PodRequests<'a>,
    remarks: &mut Remarks,
) -> Result<RoutedPod<'a>, Denial> {
    for container in &mut pod.containers {
        indexes::resolve(context, container, remarks)?;
    }
    sharing::raise_lenders(context, &mut pod.containers, remarks);
    let mut router = Router { context, claims: NewClaims::new(context.pod, pod.claims), remarks };
    let mut recipients = Vec::new();
    let mut origins = Vec::new();
    for parsed in pod.containers {
        let ContainerRequests { container, requests, foreign, as_written, translations } = parsed;
        let mut origin =
            TargetOrigin { as_written, sized: AsWritten::new(), changes: translations };
        let mut targets = Vec::new();
        for request in requests {
            let routed = router.route(container, request, &mut origin);
            targets.extend(routed.map_err(|flaw| flaw.of_container(&container.name))?);
        }
        targets.extend(foreign.into_iter().map(Target::Resource));
        recipients.push(Recipient::new(container, targets));
        origins.push(origin);
    }
    let claims = router.claims.all;
    let PodRequests { picks, selected_container, .. } = pod;
    Ok(RoutedPod { recipients, origins, claims, picks, selected_container })
}

struct Router<'r, 'a> {
    context: &'r Context<'a>,
    claims: NewClaims<'a>,
    remarks: &'r mut Remarks,
}

impl<'a> Router<'_, 'a> {
    fn route(
        &mut self,
        container: PodContainer<'a>,
        request: DeviceRequest<'a>,
        origin: &mut TargetOrigin<'a>,
    ) -> Result<Vec<Target<'a>>, Flaw> {
        let context = self.context;
        let destination = destination(context, &request)?;
        if destination != Destination::Claim {
            self.warn_of_picks(container, &request);
        }
        let offered = OfferedShards::of(context, request.vendor);
        match (destination, request.demand.size(), offered) {
            (Destination::Claim, Some((count, amounts)), _) => {
                let wanted = ClaimRequest::new(&request, count, amounts)?;
                let claim = self.claims.hold_for(context, container, &wanted)?;
                wanted.warn(context, self.remarks);
                let place = "which goes to nodes with dynamic devices";
                let reason = format!("{wanted} is the claim {}, {place}", claim.name);
                origin.changes.push(change_of_resources(container, reason));
                Ok(vec![Target::Claim(claim)])
            }
            (Destination::Size, Some((count, amounts)), Some(offered)) => {
                let size = sizes::smallest(&offered, count, amounts)?;
                sizes::warn_if_rounded(container, amounts, size, self.remarks);
                let resource = sizes::resource(request.vendor, size);
                let reason =
                    format!("{} is the smallest size that covers the request", resource.name);
                origin.changes.push(change_of_resources(container, reason));
                origin.sized.extend(request.as_written);
                Ok(vec![Target::Resource(resource)])
            }
            (_, _, offered) => {
                offered.map(|offered| sizes::check_offered(&offered, &request)).transpose()?;
                Ok(standing::targets(request))
            }
        }
    }

    fn warn_of_picks(&mut self, container: PodContainer<'_>, request: &DeviceRequest<'_>) {
        for pick in &request.picks {
            self.remarks.warn(format!(
                "{} does not pick the devices of container {}, because that works only on dynamic \
                 ones; select nodes by label instead",
                pick.source,
                quoted(&container.name)
            ));
        }
    }
}
