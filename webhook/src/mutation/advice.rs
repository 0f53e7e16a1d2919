//! Warns about requests that are valid, but may not give what their author expects.

use shardgate_core::config::{Mode, Rule};
use shardgate_core::text::quoted;
use shardgate_core::{keyword, resource};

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
            if let Some(warning) = not_offered(context, family, name) {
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
fn not_offered(context: &Context<'_>, family: &str, name: &str) -> Option<String> {
    let offered = &context.nodes()?.resources;
    // Only Volcano's scheduler reads these two names, so no node ever offers them.
    if offered.contains(name) || [resource::VNPU_CORES, resource::VNPU_MEMORY].contains(&name) {
        return None;
    }
    let accelerators = offered.iter().filter(|it| context.family_of(it).is_some());
    let (same_family, others): (Vec<_>, _) =
        accelerators.partition(|it| context.family_of(it) == Some(family));
    let candidates = if same_family.is_empty() { others } else { same_family };
    let nearest = keyword::nearest(name, candidates.iter().map(|it| it.as_str()));
    let hint = nearest.map(|(_, it)| format!("; the nearest on offer is {it}")).unwrap_or_default();
    Some(format!("no node offers {}, so the pod will stay Pending for now{hint}", quoted(name)))
}
