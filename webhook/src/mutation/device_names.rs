//! Spells the devices in a variable that we write, as the nodes' container runtimes take them.

use shardgate_core::config::DeviceNames;
use shardgate_core::node::{InjectionReport, Names, QUALIFIER};
use shardgate_core::vendor::Vendor;

use super::Context;

/// Spells `list`, which is indexes or `all`, for the nodes that made these reports.
pub(super) fn spell<'a>(
    context: &Context<'_>,
    vendor: Vendor,
    reports: impl Iterator<Item = &'a InjectionReport>,
    list: &str,
) -> Result<String, String> {
    let qualify = match context.config.admission.device_names() {
        _ if vendor != Vendor::Nvidia => false,
        DeviceNames::Plain => false,
        DeviceNames::Qualified => true,
        DeviceNames::Auto => {
            let taken = Vec::from_iter(reports.filter_map(|report| report.nvidia_names));
            if taken.contains(&Names::Plain) && taken.contains(&Names::Qualified) {
                return Err(
                    "NVIDIA's runtime is in mode cdi on some nodes and not on others, so no \
                            one value suits all; an administrator can set `admission.deviceNames`"
                        .to_owned(),
                );
            }
            taken.contains(&Names::Qualified)
        }
    };
    let prefix = if qualify { QUALIFIER } else { "" };
    Ok(Vec::from_iter(list.split(',').map(|name| format!("{prefix}{name}"))).join(","))
}
