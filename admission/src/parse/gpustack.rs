//! Reads GPUStack's annotations, which list devices without naming their vendor.

use std::collections::BTreeSet;

use shardgate_core::resource;
use shardgate_core::vendor::Vendor;

use super::{PodRequests, SELECTED_CONTAINER, indexes};
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::Flaw;
use crate::request::{Demand, DeviceRequest};

const PREFERRED: &str = "device.gpustack.ai/accelerator.preferred-index";

/// The vendor that `gpustack.ai/devices` means.
pub(super) fn only_vendor(context: &Context<'_>) -> Result<Vendor, Flaw> {
    let offered = context.nodes().into_iter().flat_map(|nodes| &nodes.listed);
    let vendors = BTreeSet::from_iter(offered.filter_map(|name| Vendor::of_resource(name)));
    match Vec::from_iter(vendors)[..] {
        [vendor] => Ok(vendor),
        [] => Err(Flaw::new(
            "no node is known to have accelerators",
            "use the vendor's own key, such as nvidia.com/devices",
        )),
        ref several => {
            let keys = Vec::from_iter(several.iter().map(|vendor| vendor.profile().devices_key));
            let remedy = format!("use {}", keys.join(" or "));
            Err(Flaw::new("the nodes have several vendors' devices", remedy))
        }
    }
}

/// GPUStack asks for N replicas from the pool, and its annotation says which N devices it means.
pub(super) fn read_preference<'a>(
    context: &Context<'a>,
    pod: &mut PodRequests<'a>,
    remarks: &mut Remarks,
) {
    let Some(value) = context.pod.annotation(PREFERRED) else { return };
    let mut requests = pod.containers.iter().flat_map(|container| &container.requests);
    if requests.any(asks_for_pool)
        && let Err(flaw) = prefer(context, pod, value)
    {
        remarks.warn(flaw.of_preference(PREFERRED));
    }
}

fn prefer<'a>(context: &Context<'a>, pod: &mut PodRequests<'a>, value: &str) -> Result<(), Flaw> {
    let requests = &mut indexes::selected_container(context.pod, pod)?.requests;
    match &mut Vec::from_iter(requests.iter_mut().filter(|request| asks_for_pool(request)))[..] {
        [only] => only.preferred = Some(indexes::parse(PREFERRED, value)?),
        // An earlier pass has honoured it.
        [] if context.pod.annotation(SELECTED_CONTAINER).is_some() => {}
        _ => {
            let cause = "it applies to one `.shared` request of the default container";
            return Err(Flaw::new(cause, "put the request there"));
        }
    }
    Ok(())
}

fn asks_for_pool(request: &DeviceRequest<'_>) -> bool {
    let pool = resource::pooled(request.vendor.profile().base);
    matches!(&request.demand, Demand::Named(all) if all.iter().any(|it| it.name == pool))
}
