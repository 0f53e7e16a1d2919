//! Warns about requests that are valid, but may not give what their author expects.

use shardgate_core::resource::{self, Kind, VNPU_CORES, VNPU_MEMORY};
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
            if let Some(warning) = shortage(context, resource) {
                remarks.warn_of_shortage(warning);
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

fn shortage(context: &Context<'_>, resource: &Resource<'_>) -> Option<String> {
    let nodes = context.nodes()?;
    let name = resource.name.as_str();
    // Only Volcano's scheduler reads these two names, so no node ever offers them.
    if [VNPU_CORES, VNPU_MEMORY].contains(&name) {
        return None;
    }
    let outcome = "so the pod will stay Pending for now";
    if let Some(&most) = nodes.largest.get(name) {
        let advice = format!("ask for {most} or fewer, or spread the work over several pods");
        let warning = || format!("no node has more than {most} of {name}, {outcome}; {advice}");
        return (resource.count > most.into()).then(warning);
    }
    let on_offer = nodes.allocatable.iter().filter(|it| context.family_of(it).is_some());
    let closest = resource::closest(name, on_offer.map(String::as_str));
    let hint = closest.map(|it| format!("; the nearest on offer is {it}")).unwrap_or_default();
    Some(format!("no node offers {}, {outcome}{hint}", quoted(name)))
}
