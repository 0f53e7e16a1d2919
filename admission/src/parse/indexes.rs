//! Reads the annotations that list devices by index, such as `nvidia.com/devices: "0,1"`.

use std::collections::BTreeSet;

use shardgate_core::pod::GPUSTACK_DEVICES;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use super::{ContainerRequests, PodRequests, gpustack};
use crate::claim::Pick;
use crate::context::Context;
use crate::denial::{Denial, Flaw};
use crate::pod::ReviewedPod;
use crate::request::{AsWritten, Demand, DeviceRequest, ListedDevices};

/// We record the container that we chose, because a later webhook may put another one first.
pub(crate) const SELECTED_CONTAINER: &str = "shardgate.dev/selected-container";
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
const MAX_INDEXES: usize = 256;

pub(crate) fn lists_devices(pod: &ReviewedPod) -> bool {
    keys().any(|(key, _)| pod.annotation(key).is_some())
}

pub(super) fn read<'a>(
    context: &Context<'a>,
    picks: &[Pick],
    pod: &mut PodRequests<'a>,
) -> Result<(), Denial> {
    for (key, vendor) in keys() {
        if let Some(value) = context.pod.annotation(key) {
            let attached = parse(key, value).and_then(|listed| {
                let vendor = vendor.map_or_else(|| gpustack::only_vendor(context), Ok)?;
                attach(selected_container(context.pod, pod)?, vendor, picks, listed)
            });
            attached.map_err(|flaw| flaw.of_annotation(key))?;
        }
    }
    Ok(())
}

pub(super) fn parse(annotation: &'static str, value: &str) -> Result<ListedDevices, Flaw> {
    if value.trim().eq_ignore_ascii_case("all") {
        return Ok(ListedDevices { annotation, indexes: None });
    }
    match value.split(',').map(|index| index.trim().parse()).collect::<Result<BTreeSet<_>, _>>() {
        Ok(indexes) if indexes.len() <= MAX_INDEXES => {
            Ok(ListedDevices { annotation, indexes: Some(indexes) })
        }
        _ => {
            let cause = format!("it is {}", quoted(value));
            Err(Flaw::new(cause, "write indexes like \"0,1\", or \"all\""))
        }
    }
}

/// Finds the container that gets the devices: kubectl's default container, or else the one that
/// an earlier pass chose, or else the first.
pub(super) fn selected_container<'p, 'a>(
    pod: &ReviewedPod,
    requests: &'p mut PodRequests<'a>,
) -> Result<&'p mut ContainerRequests<'a>, Flaw> {
    let exists = |name: &&str| pod.containers().any(|container| container.name == *name);
    let earlier = pod.annotation(SELECTED_CONTAINER).filter(exists);
    let name = pod.annotation(DEFAULT_CONTAINER).or(earlier);
    let mut all = requests.containers.iter_mut();
    let Some(found) = all.find(|it| name.is_none_or(|name| it.container.name == name)) else {
        let cause = format!("the pod has no container {}", quoted(name.unwrap_or_default()));
        return Err(Flaw::new(cause, format!("correct {DEFAULT_CONTAINER}")));
    };
    requests.selected_container = Some(&found.container.spec.name);
    Ok(found)
}

pub(super) fn keys() -> impl Iterator<Item = (&'static str, Option<Vendor>)> {
    let own = Vendor::ALL.iter().map(|vendor| (vendor.profile().devices_key, Some(*vendor)));
    own.chain([(GPUSTACK_DEVICES, None)])
}

fn attach(
    container: &mut ContainerRequests<'_>,
    vendor: Vendor,
    picks: &[Pick],
    listed: ListedDevices,
) -> Result<(), Flaw> {
    let Some(request) = container.requests.iter_mut().find(|it| it.vendor == vendor) else {
        return container.add(DeviceRequest {
            picks: Pick::for_vendor(picks, vendor),
            listed: Some(listed),
            ..DeviceRequest::new(vendor, Demand::Listed, AsWritten::new())
        });
    };
    match request.listed.replace(listed) {
        None => Ok(()),
        Some(ListedDevices { annotation, .. }) => {
            Err(Flaw::new(format!("{annotation} picks the same vendor's devices"), "keep one"))
        }
    }
}
