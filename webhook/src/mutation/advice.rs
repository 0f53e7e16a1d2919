//! Warnings about requests that are valid, and may still not give what their author expects.

use shardgate_core::config::{Mode, Rule};
use shardgate_core::text::quoted;
use shardgate_core::{keyword, resource};

use super::{Context, Draft};

pub(super) fn give(context: &Context<'_>, draft: &mut Draft<'_>) {
    for container in &draft.containers {
        for (name, amount) in container.requests() {
            let Some(family) = context.rules.runtime_class.family_of(name) else { continue };
            let several =
                amount.filter(|count| *count > 1.0).zip(several_shards(context, family, name));
            if let Some((count, outcome)) = several {
                let (container, name) = (quoted(&container.original.name), quoted(name));
                draft
                    .mutation
                    .warn(format!("container {container} asks for {count} of {name}: {outcome}"));
            }
            if let Some(warning) = not_offered(context, family, name) {
                draft.mutation.warn(warning);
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

/// No refusal, since an autoscaler may add the node.
fn not_offered(context: &Context<'_>, family: &str, name: &str) -> Option<String> {
    let is_for_scheduler = [resource::VNPU_CORES, resource::VNPU_MEMORY].contains(&name);
    let offers = context
        .cluster
        .nodes
        .offers()
        .filter(|offers| !offers.all.contains(name) && !is_for_scheduler)?;
    let family_of = |offered: &&String| context.rules.runtime_class.family_of(offered);
    let (kin, others): (Vec<_>, _) = offers
        .all
        .iter()
        .filter(|it| family_of(it).is_some())
        .partition(|it| family_of(it) == Some(family));
    let candidates = if kin.is_empty() { others } else { kin };
    let nearest = keyword::nearest(name, candidates.iter().map(|it| it.as_str()));
    let hint = nearest.map(|(_, it)| format!("; the nearest on offer is {it}")).unwrap_or_default();
    Some(format!("no node offers {}, so the pod will stay Pending for now{hint}", quoted(name)))
}
