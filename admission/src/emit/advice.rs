//! Warns about requests that are valid, but may not give what their author expects.

use shardgate_core::resource::{self, Kind};
use shardgate_core::text::quoted;

use crate::context::Context;
use crate::corrections::Remarks;
use crate::request::Resource;
use crate::target::Recipient;

pub(super) fn give(context: &Context<'_>, recipients: &[Recipient<'_>], remarks: &mut Remarks) {
    for recipient in recipients {
        for resource in recipient.resources() {
            let Some(family) = context.family_of(&resource.name) else { continue };
            if let Some(risk) = several_replicas(family, resource) {
                remarks.warn(format!(
                    "container {} asks for {} of {}: {risk}",
                    quoted(&recipient.container.name),
                    resource.count,
                    quoted(&resource.name)
                ));
            }
        }
    }
}

fn several_replicas(family: &str, resource: &Resource<'_>) -> Option<&'static str> {
    if resource.count <= 1 || resource.kind != Some(Kind::Shared) {
        None
    } else if resource::device_index(family, &resource.name).is_some() {
        Some("all are shards of one device, and give no more than one does")
    } else {
        Some("on a busy node several can be shards of the same device")
    }
}
