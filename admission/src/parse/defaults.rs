//! Tells a LimitRange's defaults from what the author wrote.

use super::{ContainerRequests, SELECTED_CONTAINER, Unread};
use crate::context::Context;
use crate::pod::{PodContainer, ReviewedPod};

/// The API server's LimitRanger lists the defaults that it has filled in here.
const ANNOTATION: &str = "kubernetes.io/limit-ranger";
/// No real namespace has this many. The limit bounds the work that a forged annotation causes.
const MAX_DEFAULTS: usize = 16;

/// Drops a default that the container's own request replaces. For example, a container that asks
/// for `nvidia.com/gpu.shared` must not also get a default of one `nvidia.com/gpu`.
pub(super) fn drop_needless<'a>(
    context: &Context<'a>,
    unread: &mut Unread<'a>,
    parsed: &mut ContainerRequests<'a>,
) {
    // An earlier pass has settled this container, and its names may be ours and not the author's.
    if context.pod.annotation(SELECTED_CONTAINER) == Some(&parsed.container.name) {
        return;
    }
    let defaulted = defaulted(context.pod, parsed.container);
    let requested = unread.requested();
    let is_served_as = |from: &str, to| context.rules.rewrite.get(from).is_some_and(|it| it == to);
    let counted_vendor = |name| {
        let resource = context.resource(name, 1);
        if resource.counts_devices() { resource.vendor } else { None }
    };
    for default in defaulted.iter().copied().filter(|default| requested.contains(default)) {
        let vendor = counted_vendor(default);
        let is_replaced = requested.iter().any(|&name| {
            let is_rival =
                is_served_as(name, default) || vendor.is_some() && counted_vendor(name) == vendor;
            is_served_as(default, name) || is_rival && !defaulted.contains(&name)
        });
        // An earlier pass may have renamed the author's request to this name.
        let is_rewritten =
            unread.counts().any(|(name, count)| count == 0 && is_served_as(name, default));
        if is_replaced && !is_rewritten {
            unread.take(default);
            let why = "since another request stands for it";
            parsed.translated(format!("dropped the default for {default}, {why}"));
        }
    }
}

/// Reads `LimitRanger plugin set: cpu, a.io/b request for container c; cpu limit for ...`.
/// A pod's author can forge this annotation, but would only get less than they ask for.
pub(crate) fn defaulted<'a>(pod: &'a ReviewedPod, container: PodContainer<'_>) -> Vec<&'a str> {
    let text = pod.annotation(ANNOTATION).unwrap_or_default();
    let Some(text) = text.strip_prefix("LimitRanger plugin set: ") else { return Vec::new() };
    let kind = if container.is_init() { "init container" } else { "container" };
    let suffix = format!(" request for {kind} {}", container.name);
    let names = text.split("; ").find_map(|entry| entry.strip_suffix(&suffix));
    let names = names.into_iter().flat_map(|names| names.split(", "));
    names.filter(|name| name.contains('/')).take(MAX_DEFAULTS).collect()
}
