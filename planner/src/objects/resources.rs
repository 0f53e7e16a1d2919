//! Amounts of the resources that the scheduler counts.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardgate_core::quantity;

pub(crate) const CPU: &str = "cpu";
pub(crate) const MEMORY: &str = "memory";
pub(crate) const PODS: &str = "pods";

/// Processors are counted in thousandths, and all else in whole units. It is a list because a pod
/// has few entries, and a cluster has many pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Resources(Vec<(String, i64)>);

impl Resources {
    pub(crate) fn of(quantities: Option<&BTreeMap<String, Quantity>>) -> Self {
        let mut resources = Self::default();
        for (name, quantity) in quantities.into_iter().flatten() {
            let scale = if name == CPU { 1000.0 } else { 1.0 };
            let amount = quantity::parse(&quantity.0).unwrap_or(0.0) * scale;
            resources.set(name, amount.round() as i64);
        }
        resources
    }

    /// What the scheduler counts for a pod.
    pub(crate) fn of_pod(spec: &PodSpec) -> Self {
        let of = |container: &Container| {
            Self::of(container.resources.as_ref().and_then(|it| it.requests.as_ref()))
        };
        // Init containers run one by one, each beside the sidecars that came before it.
        let mut total = Self::default();
        let mut peak = Self::default();
        for container in spec.init_containers.iter().flatten() {
            let mut step = of(container);
            step.add(&total);
            if container.restart_policy.as_deref() == Some("Always") {
                total = step;
            } else {
                peak.raise_to(&step);
            }
        }
        spec.containers.iter().for_each(|container| total.add(&of(container)));
        total.raise_to(&peak);
        total.raise_to(&Self::of(spec.resources.as_ref().and_then(|it| it.requests.as_ref())));
        total.add(&Self::of(spec.overhead.as_ref()));
        total.set(PODS, 1);
        total.0.shrink_to_fit();
        total
    }

    pub(crate) fn get(&self, name: &str) -> i64 {
        self.iter().find(|(other, _)| *other == name).map_or(0, |(_, amount)| amount)
    }

    pub(crate) fn set(&mut self, name: &str, amount: i64) {
        match self.0.iter_mut().find(|(other, _)| other == name) {
            Some((_, old)) => *old = amount,
            None if amount == 0 => {}
            None => self.0.push((name.to_owned(), amount)),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.iter().all(|(name, amount)| amount <= self.get(name))
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.combine(other, i64::saturating_add);
    }

    pub(crate) fn subtract(&mut self, other: &Self) {
        self.combine(other, i64::saturating_sub);
    }

    fn raise_to(&mut self, other: &Self) {
        self.combine(other, i64::max);
    }

    fn combine(&mut self, other: &Self, operation: fn(i64, i64) -> i64) {
        for (name, amount) in other.iter() {
            self.set(name, operation(self.get(name), amount));
        }
    }
}
