//! Keeps a namespace's LimitRanges true of the requests that we rename.
//!
//! The API server's LimitRanger runs three times around us. Before us it fills in defaults. After
//! our patch it fills them in again, for any name that we removed. Last, it checks the bounds.

use serde_json::json;
use shardgate_core::vendor::Vendor;

use super::draft::ContainerDraft;
use super::{Context, Denial, Draft};
use crate::limit_ranges::Limit;
use crate::pod::{Pod, amount};

/// Where the LimitRanger lists what it has filled in.
const ANNOTATION: &str = "kubernetes.io/limit-ranger";
/// Far more than any namespace has. It bounds the work that a forged annotation can cause.
const MAX_DEFAULTS: usize = 16;

/// A default is for a container that does not say what it needs. One that says so under another
/// of the vendor's names must not get the default on top.
pub(super) fn drop_needless_defaults(context: &Context<'_>, draft: &mut Draft<'_>) {
    let rewrite = &context.rules.rewrite;
    for container in &mut draft.containers {
        let defaulted = defaulted(context.pod, container);
        let replaces = |name: &str, default: &str| {
            let is_kin = Vendor::of_resource(name) == Vendor::of_resource(default)
                && context.names_devices(name)
                && context.names_devices(default);
            let is_stated = !defaulted.contains(&name);
            rewrite.get(default).is_some_and(|to| to == name)
                || is_stated && (is_kin || rewrite.get(name).is_some_and(|to| to == default))
        };
        let is_needless = |default: &&str| {
            let mut names = container.requests().map(|(name, _)| name);
            names.clone().any(|name| name == *default) && names.any(|name| replaces(name, default))
        };
        for default in Vec::from_iter(defaulted.iter().copied().filter(is_needless)) {
            container.resources.insert(default.to_owned(), json!("0"));
            let reason =
                format!("dropped the default for {default}, since another request stands for it");
            draft.mutation.record(container.place.field(&["resources"]), reason);
        }
    }
}

/// Holds each request that we renamed to the bounds of its old name, and leaves that name at 0
/// where a LimitRange would otherwise bring it back or miss it.
pub(super) fn account_for_renames(
    context: &Context<'_>,
    draft: &mut Draft<'_>,
) -> Result<(), Denial> {
    let ranges = context.cluster.nodes.offers().map(|offers| &offers.limit_ranges);
    let limits =
        Vec::from_iter(ranges.into_iter().flat_map(|it| it.in_namespace(context.namespace)));
    if limits.is_empty() && context.pod.annotation(ANNOTATION).is_none() {
        return Ok(());
    }
    for container in &mut draft.containers {
        let defaulted = defaulted(context.pod, container);
        for (name, quantity) in container.original.resources() {
            let is_gone = container.resources.get(&name).is_none_or(|it| amount(it) == Some(0.0));
            if !is_gone || amount(&quantity) == Some(0.0) {
                continue;
            }
            let own = Vec::from_iter(limits.iter().filter(|limit| limit.resource == name));
            own.iter().try_for_each(|limit| check(limit, context.pod, amount(&quantity)))?;
            if !own.is_empty() || defaulted.contains(&name.as_str()) {
                container.resources.insert(name, json!("0"));
            }
        }
    }
    Ok(())
}

fn check(limit: &Limit, pod: &Pod, of_container: Option<f64>) -> Result<(), Denial> {
    let Limit { range, resource, .. } = limit;
    let (asked, whole) = match limit.is_per_pod {
        true => (total(pod, resource), "pod"),
        false => (of_container.unwrap_or(0.0), "container"),
    };
    let problem = match limit.max.filter(|max| asked > *max) {
        Some(max) => format!("allows a {whole} {max} of {resource}, not {asked}; ask for less"),
        None if limit.refuses_zero => format!(
            "has a minimum or a ratio for {resource}, which this pod gets under another \
             name; an administrator must move that to the new name"
        ),
        None => return Ok(()),
    };
    Err(Denial::LimitRange { name: range.clone(), problem })
}

/// Init containers run one at a time. Sidecars run beside all that come after them.
fn total(pod: &Pod, resource: &str) -> f64 {
    let (mut ordinary, mut sidecars, mut peak) = (0.0, 0.0, 0.0_f64);
    for (place, container) in pod.containers() {
        let asked = container.resources().get(resource).and_then(amount).unwrap_or(0.0);
        match (place.is_init(), container.is_sidecar()) {
            (false, _) => ordinary += asked,
            (true, true) => sidecars += asked,
            (true, false) => peak = peak.max(sidecars + asked),
        }
    }
    peak.max(ordinary + sidecars)
}

/// Reads `LimitRanger plugin set: cpu, a.io/b request for container c; cpu limit for ...`.
/// A pod's author could write this too, and would only get less than they ask for.
fn defaulted<'a>(pod: &'a Pod, container: &ContainerDraft<'_>) -> Vec<&'a str> {
    let text =
        pod.annotation(ANNOTATION).and_then(|it| it.strip_prefix("LimitRanger plugin set: "));
    let Some(text) = text else { return Vec::new() };
    let kind = if container.place.is_init() { "init container" } else { "container" };
    let suffix = format!(" request for {kind} {}", container.original.name);
    let names = text.split("; ").find_map(|entry| entry.strip_suffix(&suffix));
    let names = names.into_iter().flat_map(|names| names.split(", "));
    names.filter(|name| name.contains('/')).take(MAX_DEFAULTS).collect()
}
