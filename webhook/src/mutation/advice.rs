//! Warns about requests that are valid, but may not give what their author expects.

use shardgate_core::config::{Mode, Rule};
use shardgate_core::pod::SHORTAGE;
use shardgate_core::resource;
use shardgate_core::text::quoted;

use crate::admission::{Context, Draft};

pub(super) fn give(context: &Context<'_>, draft: &mut Draft<'_>) {
    for container in &draft.containers {
        for (name, amount) in container.requests() {
            let Some(family) = context.family_of(name) else { continue };
            if let Some(count) = amount.filter(|count| *count > 1.0)
                && let Some(risk) = several_shards(context, family, name)
            {
                let (container, name) = (quoted(&container.original.name), quoted(name));
                draft
                    .edits
                    .warn(format!("container {container} asks for {count} of {name}: {risk}"));
            }
            if let Some(warning) = shortage(context, name, amount.unwrap_or(0.0)) {
                // `explain` reads this for tenants, who may not look at the nodes.
                draft.annotations.entry(SHORTAGE).or_insert(warning.clone());
                draft.edits.warn(warning);
            }
        }
    }
}

fn several_shards(context: &Context<'_>, family: &str, name: &str) -> Option<&'static str> {
    let renames_pool = |rule: &Rule| {
        matches!(rule.mode, Mode::Shared { .. }) && rule.resource.as_deref() == Some(name)
    };
    if resource::device_index(family, name).is_some() {
        return Some("all are shards of one device, and give no more than one does");
    }
    let is_pool =
        name == resource::pooled(family) || context.config.devices.iter().any(renames_pool);
    is_pool.then_some("on a busy node several can be shards of the same device")
}

/// This is only a warning, because an autoscaler may yet add a node that has the resource.
fn shortage(context: &Context<'_>, name: &str, count: f64) -> Option<String> {
    let nodes = context.nodes()?;
    // Only Volcano's scheduler reads these two names, so no node ever offers them.
    if [resource::VNPU_CORES, resource::VNPU_MEMORY].contains(&name) {
        return None;
    }
    let outcome = "so the pod will stay Pending for now";
    if let Some(most) = nodes.largest.get(name) {
        let advice = format!("ask for {most} or fewer, or spread the work over several pods");
        let warning = || format!("no node has more than {most} of {name}, {outcome}; {advice}");
        return (count > f64::from(*most)).then(warning);
    }
    let on_offer = nodes.allocatable.iter().filter(|it| context.family_of(it).is_some());
    let closest = resource::closest(name, on_offer.map(String::as_str));
    let hint = closest.map(|it| format!("; the nearest on offer is {it}")).unwrap_or_default();
    Some(format!("no node offers {}, {outcome}{hint}", quoted(name)))
}
