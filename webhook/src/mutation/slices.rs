//! Turns a request for memory and cores into a size that is on offer, and refuses the requests
//! for slices and partitions that no node could serve.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::{Map, Value, json};
use shardgate_core::config::{Mode, ModeName, Size};
use shardgate_core::resource::{self, Kind};
use shardgate_core::text::quoted;
use shardgate_core::vendor::{Partitions, Vendor};

use crate::admission::{Amounts, ContainerDraft, Context, Denial, Draft, Edits};
use crate::pod::amount;

/// Holds a JSON object with each container's original request, before it became a size.
const ANNOTATION: &str = "shardgate.dev/requested-slices";

pub(super) fn resolve(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let mut originals = Map::new();
    for container in &mut draft.containers {
        let name = &container.original.name;
        let vendors = BTreeSet::from_iter(container.names().filter_map(Vendor::of_resource));
        for offered in vendors.into_iter().filter_map(|it| OfferedShards::of(context, it)) {
            let replaced = resolve_vendor(context, &offered, container, &mut draft.edits);
            let replaced = replaced.map_err(|problem| Denial::Request {
                container: name.clone(),
                problem,
                on_offer: offered.to_string(),
            })?;
            for (resource, amount) in replaced {
                // A merge leaves out the amounts that could not be read.
                let original = originals.entry(name).or_insert(json!({}));
                json_patch::merge(original, &json!({resource: amount}));
            }
        }
    }
    if !originals.is_empty() {
        // Another webhook may have added a container since our first pass, so we keep its entries.
        let earlier =
            context.pod.annotation(ANNOTATION).and_then(|it| serde_json::from_str(it).ok());
        let mut all: Map<String, Value> = earlier.unwrap_or_default();
        all.extend(originals);
        draft.annotations.insert(ANNOTATION, Value::from(all).to_string());
    }
    Ok(())
}

/// The slices and partitions that the rules offer for one vendor.
struct OfferedShards<'a> {
    vendor: Vendor,
    sizes: BTreeSet<&'a Size>,
    templates: BTreeSet<&'a str>,
}

impl<'a> OfferedShards<'a> {
    /// Returns `None` if no rule divides this vendor's devices. Another plugin may then serve
    /// the same names, so we leave the requests alone.
    fn of(context: &Context<'a>, vendor: Vendor) -> Option<Self> {
        let mut offered = Self { vendor, sizes: BTreeSet::new(), templates: BTreeSet::new() };
        let mut is_divided = false;
        for rule in context.rules_of(vendor) {
            match (&rule.mode, vendor.profile().partitions) {
                (Mode::Sliced { slices, .. }, _) => offered.sizes.extend(slices),
                (Mode::Partitioned { templates, .. }, Some(Partitions::Templates)) => {
                    offered.templates.extend(templates.iter().map(String::as_str));
                }
                (Mode::Partitioned { .. }, Some(Partitions::Mig)) => {}
                _ => continue,
            }
            is_divided = true;
        }
        is_divided.then_some(offered)
    }

    /// Only the nodes know their MIG instances, so any MIG profile may exist.
    fn has_mig(&self) -> bool {
        self.vendor.profile().partitions == Some(Partitions::Mig)
    }

    fn includes(&self, kind: Kind<'_>) -> bool {
        match kind {
            Kind::Size(name) => self.sizes.iter().any(|size| size.name == name),
            Kind::Profile(name) => self.has_mig() || self.templates.contains(name),
            _ => false,
        }
    }
}

impl fmt::Display for OfferedShards<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let base = self.vendor.profile().base;
        let sizes = self.sizes.iter().map(|size| format!("{base}.sliced.{size}"));
        let mig = self.has_mig().then_some("mig-<profile>, where a node has one");
        let profiles = self.templates.iter().copied().chain(mig);
        let all = sizes.chain(profiles.map(|profile| resource::partitioned(base, profile)));
        f.write_str(&Vec::from_iter(all).join(", "))
    }
}

/// One resource that a container asks for.
struct Request<'a> {
    name: &'a str,
    kind: Kind<'a>,
    amount: Option<f64>,
}

impl Request<'_> {
    /// Whether it names one size or profile, as `nvidia.com/gpu.sliced.half` does.
    fn is_specific(&self) -> bool {
        matches!(self.kind, Kind::Size(_) | Kind::Profile(_))
    }
}

/// Rewrites what a container asks of one vendor. Returns the requests that a size replaced.
fn resolve_vendor(
    context: &Context<'_>,
    offered: &OfferedShards<'_>,
    container: &mut ContainerDraft<'_>,
    edits: &mut Edits,
) -> Result<Vec<(String, Option<i64>)>, String> {
    let (vendor, base) = (offered.vendor, offered.vendor.profile().base);
    let names = Vec::from_iter(container.names_of(vendor).map(str::to_owned));
    let requests = Vec::from_iter(names.iter().filter_map(|name| {
        let kind = context.kind_of(vendor, name)?;
        Some(Request { name, kind, amount: amount(&container.resources[name]) })
    }));
    check_combination(base, &requests)?;

    let specific = requests.iter().find(|request| request.is_specific());
    let size = match (specific, requests.first().map(|request| request.kind.mode())) {
        (Some(request), _) if offered.includes(request.kind) => None,
        (Some(Request { name, .. }), _) => {
            return Err(format!("asks for {}, which no rule offers", quoted(name)));
        }
        (None, Some(ModeName::Partitioned)) => {
            return Err("asks for a partition and names no profile".into());
        }
        (None, Some(ModeName::Sliced)) => Some(smallest_size(offered, container, edits)?),
        (None, _) => return Ok(Vec::new()),
    };

    // No node offers the keys that only describe a shard, so the pod could not run with them.
    let describing = requests.iter().filter(|request| !request.is_specific());
    if describing.filter_map(|request| container.resources.remove(request.name)).count() > 0 {
        let reason = match &size {
            Some(size) => format!("{size} is the smallest size that covers the request"),
            None => "dropped keys that no node offers".to_owned(),
        };
        edits.record(container.place.field(&["resources"]), reason);
    }
    let Some(size) = size else { return Ok(Vec::new()) };
    container.resources.insert(size, json!("1"));
    Ok(requests.iter().map(|it| (it.name.to_owned(), it.amount.map(|it| it as i64))).collect())
}

/// A container may use one mode of a vendor's devices, and only one slice or partition.
fn check_combination(base: &str, requests: &[Request<'_>]) -> Result<(), String> {
    let modes = BTreeSet::from_iter(requests.iter().map(|request| request.kind.mode().as_str()));
    if modes.len() > 1 {
        let modes = Vec::from_iter(modes).join(" and ");
        return Err(format!("mixes {modes} devices of one vendor; keep one kind"));
    }
    let states_amounts =
        requests.iter().any(|it| matches!(it.kind, Kind::Need(key) if key != "units"));
    let shards =
        requests.iter().filter(|it| it.is_specific()).count() + usize::from(states_amounts);
    let has_wrong_count = requests.iter().any(|request| match request.kind {
        Kind::Whole | Kind::Shared | Kind::Need(_) | Kind::AnyPartition("units") => false,
        _ => request.amount != Some(1.0),
    });
    // NVIDIA's own names for MIG, such as `nvidia.com/mig-1g.10gb`, have always allowed any number.
    let uses_our_names = requests.iter().any(|request| request.name.starts_with(base));
    if uses_our_names && (has_wrong_count || shards > 1) {
        return Err("must ask for exactly one slice or partition".to_owned());
    }
    Ok(())
}

/// Returns the resource of the smallest size that has the requested memory and cores.
fn smallest_size(
    offered: &OfferedShards<'_>,
    container: &ContainerDraft<'_>,
    edits: &mut Edits,
) -> Result<String, String> {
    let base = offered.vendor.profile().base;
    let request = Amounts::read(container, base)?;
    let Amounts { memory, cores } = request;
    let size = offered.sizes.iter().find(|size| request.fit_into(size.memory, size.cores.into()));
    let Some(size) = size else {
        let hint = "MiB are compared with MiB, and percent with percent";
        return Err(format!("needs {request}, which no size covers ({hint})"));
    };
    if size.memory != memory || cores.is_some_and(|cores| cores != u32::from(size.cores)) {
        let name = quoted(&container.original.name);
        edits.warn(format!("container {name} needs {request}; rounded up to {size}"));
    }
    Ok(resource::sliced(base, &size.name))
}
