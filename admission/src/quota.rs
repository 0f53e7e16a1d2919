//! Whether a ResourceQuota on a name counts anything. A quota sees the pod only after the webhook.

use serde_json::{Value, json};
use shardgate_core::config::{Config, Namespace};
use shardgate_core::resource::{self, Kind, MEMORY_COUNTER};
use shardgate_core::vendor::Vendor;

use crate::cluster::Cluster;
use crate::context::Context;
use crate::corrections::Remarks;
use crate::mutation::WrittenTemplates;
use crate::parse;
use crate::request::{MEMORY_MIB, MEMORY_PERCENT, Resource};
use crate::route::{self, Destination};

/// What becomes of a request for a resource.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Kept,
    Renamed(String),
    Claim,
    Size,
}

/// Returns `None` if admission does not read this name in this namespace.
pub fn fate(
    config: &Config,
    cluster: &Cluster,
    namespace: Namespace<'_>,
    name: &str,
) -> Option<Fate> {
    let container = json!({"resources": {"limits": smallest_request(name)}});
    let pod = serde_json::from_value(json!({"spec": {"containers": [container]}})).ok()?;
    let context = Context::new(config, cluster, namespace, &pod);
    let context = context.filter(|context| context.reads(name) || name == MEMORY_COUNTER)?;
    let Ok(mut parsed) = parse::pod(&context, &WrittenTemplates::new(), &mut Remarks::default())
    else {
        // It means nothing without a size or a profile, which then takes its place.
        return Some(Fate::Size);
    };
    let mut container = parsed.containers.pop()?;
    let Some(request) = container.requests.pop() else {
        return Some(among(name, &container.foreign));
    };
    // A request is refused here only if nothing but a claim could serve it.
    Some(match route::destination(&context, &request).unwrap_or(Destination::Claim) {
        Destination::Claim => Fate::Claim,
        Destination::Size => Fate::Size,
        Destination::Names => among(name, &request.demand.into_resources(request.vendor)),
    })
}

/// The fate of a name whose request ends up as these resources, of which an amount comes last.
fn among(name: &str, resources: &[Resource<'_>]) -> Fate {
    match resources.last() {
        Some(other) if resources.iter().all(|it| it.name != name) => {
            Fate::Renamed(other.name.clone())
        }
        _ => Fate::Kept,
    }
}

/// One of the resource, with the other names that it needs beside it.
fn smallest_request(name: &str) -> Value {
    let base = Vendor::of_resource(name).map_or(name, |vendor| vendor.profile().base);
    let any_slice = format!("{base}.sliced");
    match Kind::of(base, name) {
        Some(Kind::Need(MEMORY_PERCENT)) => json!({name: 1, any_slice: 1}),
        Some(Kind::Need(_) | Kind::AnySlice) => {
            json!({name: 1, any_slice: 1, resource::sliced(base, MEMORY_MIB): 1})
        }
        _ => json!({name: 1}),
    }
}
