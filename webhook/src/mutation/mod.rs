//! What happens to a pod.
//!
//! A patch touches only the paths that we own, never makes a valid pod invalid, and leaves
//! nothing for a second pass to change.

mod grace_period;
mod privilege;
mod runtime_class;
mod shards;
mod slices;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, PatchOperation, RemoveOperation};
use serde_json::{Value, json};
use shardgate_core::config::Config;
use shardgate_core::text::quoted;
use shardgate_daemon::cluster::View;

use crate::pod::{Container, Place, Pod};

/// What is known of the cluster.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub runtime_classes: View<()>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Mutation {
    pub patch: Vec<PatchOperation>,
    pub warnings: Vec<String>,
    annotations: BTreeMap<&'static str, String>,
    variables: BTreeSet<(Place, usize)>,
}

/// Why a pod cannot be admitted, and what its author can write instead.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error(
        "container {} cannot be privileged, because it would see every device of the node, but \
         its Bidirectional mount {} needs privilege; use `mountPropagation: HostToContainer`, or \
         move the mount to a container that asks for no accelerator",
        quoted(.container), quoted(.mount)
    )]
    BidirectionalMount { container: String, mount: String },

    #[error(
        "the annotation {} is {}; write a whole number of seconds, 0 or more, such as \"120\"",
        grace_period::ANNOTATION, quoted(.0)
    )]
    GraceAnnotation(String),

    #[error(
        "container {} sleeps {seconds} s in its {hook} hook, but accelerator pods get a grace \
         period of at most {max} s; shorten the sleep",
        quoted(.container)
    )]
    SleepBeyondGrace { container: String, hook: &'static str, seconds: i64, max: i64 },

    #[error("container {} {problem}. On offer: {on_offer}", quoted(.container))]
    Request { container: String, problem: String, on_offer: String },
}

/// Decides about one pod. A pod that asks for no accelerator is left alone.
pub fn mutate(config: &Config, cluster: &Cluster, pod: &Pod) -> Result<Mutation, Denial> {
    let policy = &config.admission;
    let mut mutation = Mutation::default();
    let holders = holders(config, pod);
    if !holders.is_empty() {
        runtime_class::choose(&policy.runtime_class, cluster, pod, &holders, &mut mutation);
        privilege::drop(&holders, &mut mutation)?;
        grace_period::set(&policy.grace_period, pod, &mut mutation)?;
        slices::resolve(config, pod, &holders, &mut mutation)?;
        shards::warn(&config.devices, &holders, &mut mutation);
        mutation.finish(pod);
    }
    Ok(mutation)
}

/// A container that asks for at least one accelerator.
struct Holder<'a> {
    place: Place,
    container: &'a Container,
    requests: Vec<Request<'a>>,
}

struct Request<'a> {
    resource: &'a str,
    /// The base name of the resource's family.
    family: &'a str,
    amount: Option<f64>,
}

fn holders<'a>(config: &'a Config, pod: &'a Pod) -> Vec<Holder<'a>> {
    let request = |(resource, amount)| {
        let family = config.admission.runtime_class.family_of(resource)?;
        Some(Request { resource, family, amount })
    };
    let holder = |(place, container): (Place, &'a Container)| {
        let requests: Vec<_> = container.requests().filter_map(request).collect();
        (!requests.is_empty()).then_some(Holder { place, container, requests })
    };
    pod.containers().filter_map(holder).collect()
}

impl Mutation {
    /// Sets a field, whether or not it exists. Its parent must.
    fn set(&mut self, path: &[&str], value: impl Into<Value>) {
        self.add(PointerBuf::from_tokens(path.iter().copied()), value);
    }

    fn add(&mut self, path: PointerBuf, value: impl Into<Value>) {
        self.patch.push(PatchOperation::Add(AddOperation { path, value: value.into() }));
    }

    fn remove(&mut self, path: PointerBuf) {
        self.patch.push(PatchOperation::Remove(RemoveOperation { path }));
    }

    /// `index` is the variable's place in the pod as it came.
    fn remove_variable(&mut self, container: Place, index: usize) {
        self.variables.insert((container, index));
    }

    fn annotate(&mut self, key: &'static str, value: String) {
        self.annotations.insert(key, value);
    }

    fn warn(&mut self, warning: String) {
        self.warnings.push(format!("shardgate: {warning}"));
    }

    /// Emits the operations that depend on each other.
    fn finish(&mut self, pod: &Pod) {
        // From the back, so that no removal moves a later one's target.
        for (container, index) in std::mem::take(&mut self.variables).into_iter().rev() {
            self.remove(container.field(&["env", &index.to_string()]));
        }
        let annotations = std::mem::take(&mut self.annotations);
        match pod.metadata.as_ref().map(|metadata| &metadata.annotations) {
            _ if annotations.is_empty() => {}
            None => self.set(&["metadata"], json!({"annotations": annotations})),
            Some(None) => self.set(&["metadata", "annotations"], json!(annotations)),
            Some(Some(_)) => {
                annotations
                    .into_iter()
                    .for_each(|(key, it)| self.set(&["metadata", "annotations", key], it));
            }
        }
    }
}
