//! Serves requests by the slices and partitions that the rules cut in advance.

use shardgate_core::config::Size;
use shardgate_core::resource::{self, Kind};
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use crate::corrections::Remarks;
use crate::denial::Flaw;
use crate::offered::OfferedShards;
use crate::pod::PodContainer;
use crate::request::{Amounts, Demand, DeviceRequest, Resource};

/// The smallest size that has the requested memory and cores.
pub(super) fn smallest<'a>(
    offered: &OfferedShards<'a>,
    count: u64,
    amounts: Amounts,
) -> Result<&'a Size, Flaw> {
    if count != 1 {
        return Err(offered.listed_in(Flaw::several_shards()));
    }
    let mut sizes = offered.sizes.iter().copied();
    sizes.find(|size| amounts.fit_into(size.memory, size.cores.into())).ok_or_else(|| {
        let hint = "MiB are compared with MiB, and percent with percent";
        let cause = format!("needs {amounts}, which no size covers ({hint})");
        offered.listed_in(Flaw::new(cause, "ask for less"))
    })
}

pub(super) fn resource(vendor: Vendor, size: &Size) -> Resource<'_> {
    let name = resource::sliced(vendor.profile().base, &size.name);
    Resource::new(vendor, name, Kind::Size(&size.name), 1)
}

pub(super) fn warn_if_rounded(
    container: PodContainer<'_>,
    amounts: Amounts,
    size: &Size,
    remarks: &mut Remarks,
) {
    let has_more_cores = amounts.cores.is_some_and(|cores| cores != u32::from(size.cores));
    if size.memory != amounts.memory || has_more_cores {
        let name = quoted(&container.name);
        remarks.warn(format!("container {name} needs {amounts}; rounded up to {size}"));
    }
}

/// Refuses the name of a size or profile that no node could serve.
pub(super) fn check_offered(
    offered: &OfferedShards<'_>,
    request: &DeviceRequest<'_>,
) -> Result<(), Flaw> {
    let Demand::Named(resources) = &request.demand else { return Ok(()) };
    let Some(unknown) = resources.iter().find(|resource| !offered.allows(resource.kind)) else {
        return Ok(());
    };
    let cause = format!("asks for {}, which no rule offers", quoted(&unknown.name));
    Err(offered.listed_in(Flaw::new(cause, "ask for another")))
}
