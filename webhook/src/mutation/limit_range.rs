//! Makes a namespace's LimitRanges hold for the requests that we rename.
//!
//! The API server's LimitRanger runs three times around us. Before us it fills in defaults. After
//! our patch it fills them in again, for any name that we removed. Last, it checks the bounds.

use serde_json::json;
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use crate::admission::{ContainerDraft, Context, Denial, Draft};
use crate::limit_ranges::Limit;
use crate::pod::{Pod, amount, at_once};

/// The LimitRanger lists the defaults that it has filled in here.
const ANNOTATION: &str = "kubernetes.io/limit-ranger";
/// No real namespace has this many. The limit bounds the work that a forged annotation causes.
const MAX_DEFAULTS: usize = 16;

/// Drops a default that the container's own request replaces. For example, a container that asks
/// for `nvidia.com/gpu.shared` must not also get a default of one `nvidia.com/gpu`.
pub(super) fn drop_needless_defaults(context: &Context<'_>, draft: &mut Draft<'_>) {
    let rewrite = &context.rules.rewrite;
    for container in &mut draft.containers {
        let defaulted = defaulted(context.pod, container);
        let replaces = |name: &str, default: &str| {
            let is_same_vendor = Vendor::of_resource(name) == Vendor::of_resource(default)
                && context.counts_devices(name)
                && context.counts_devices(default);
            let is_stated = !defaulted.contains(&name);
            rewrite.get(default).is_some_and(|to| to == name)
                || is_stated
                    && (is_same_vendor || rewrite.get(name).is_some_and(|to| to == default))
        };
        let is_needless = |default: &&str| {
            container.asks_for(default) && container.names().any(|name| replaces(name, default))
        };
        for default in Vec::from_iter(defaulted.iter().copied().filter(is_needless)) {
            container.resources.insert(default.to_owned(), json!("0"));
            let reason =
                format!("dropped the default for {default}, since another request stands for it");
            draft.edits.record(container.place.field(&["resources"]), reason);
        }
    }
}

/// Checks each renamed request against the bounds of its old name. That name stays in the pod
/// with an amount of 0, or else the LimitRanger would add its default again or find it missing.
pub(super) fn account_for_renames(
    context: &Context<'_>,
    draft: &mut Draft<'_>,
) -> Result<(), Denial> {
    let nodes = context.nodes().into_iter();
    let limits =
        Vec::from_iter(nodes.flat_map(|it| it.limit_ranges.in_namespace(context.namespace)));
    for container in &mut draft.containers {
        let defaulted = defaulted(context.pod, container);
        for (name, quantity) in container.original.resources() {
            if container.asks_for(&name) || amount(&quantity) == Some(0.0) {
                continue;
            }
            let own = Vec::from_iter(limits.iter().filter(|limit| limit.resource == name));
            own.iter()
                .try_for_each(|limit| check(limit, context.pod, amount(&quantity)))
                .map_err(|problem| Denial::request(&container.original.name, problem))?;
            if !own.is_empty() || defaulted.contains(&name.as_str()) {
                container.resources.insert(name, json!("0"));
            }
        }
    }
    Ok(())
}

fn check(limit: &Limit, pod: &Pod, of_container: Option<f64>) -> Result<(), String> {
    let Limit { range, resource, .. } = limit;
    let (asked, scope) = match limit.is_per_pod {
        true => (total(pod, resource), "pod"),
        false => (of_container.unwrap_or(0.0), "container"),
    };
    let problem = match limit.max.filter(|max| asked > *max) {
        Some(max) => format!("allows a {scope} {max} of {resource}, not {asked}; ask for less"),
        None if limit.refuses_zero => format!(
            "has a minimum or a ratio for {resource}, which this pod gets under another \
             name; an administrator must move that to the new name"
        ),
        None => return Ok(()),
    };
    Err(format!("breaks the LimitRange {}, which {problem}", quoted(range)))
}

fn total(pod: &Pod, resource: &str) -> f64 {
    at_once(pod.containers().map(|(place, container)| {
        (place, container, container.resources().get(resource).and_then(amount).unwrap_or(0.0))
    }))
}

/// Reads `LimitRanger plugin set: cpu, a.io/b request for container c; cpu limit for ...`.
/// A pod's author can forge this annotation, but would only get less than they ask for.
fn defaulted<'a>(pod: &'a Pod, container: &ContainerDraft<'_>) -> Vec<&'a str> {
    let text = pod.annotation(ANNOTATION).unwrap_or_default();
    let Some(text) = text.strip_prefix("LimitRanger plugin set: ") else { return Vec::new() };
    let kind = if container.place.is_init() { "init container" } else { "container" };
    let suffix = format!(" request for {kind} {}", container.original.name);
    let names = text.split("; ").find_map(|entry| entry.strip_suffix(&suffix));
    let names = names.into_iter().flat_map(|names| names.split(", "));
    names.filter(|name| name.contains('/')).take(MAX_DEFAULTS).collect()
}
