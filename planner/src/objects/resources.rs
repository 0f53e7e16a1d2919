//! Amounts of the resources that the scheduler counts.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use shardgate_core::quantity;
use shardgate_core::text::Interned;

use crate::request::OWN_MEMORY;

pub(crate) const CPU: &str = "cpu";
pub(crate) const MEMORY: &str = "memory";
pub(crate) const PODS: &str = "pods";
/// A pod can name tens of thousands, and each one is compared with the rest.
const MAX_OTHERS: usize = 256;

/// Processors are counted in thousandths, and all else in whole units.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Resources {
    millicores: i64,
    memory_bytes: i64,
    pods: i64,
    /// A list, because it has few entries.
    others: Vec<(Interned, i64)>,
}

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
        total
    }

    /// What a reservation takes of its node, once it carries nothing.
    pub(crate) fn of_reservation(resource: &Interned) -> Self {
        let others = vec![(resource.clone(), 1)];
        Self { millicores: 0, memory_bytes: OWN_MEMORY, pods: 1, others }
    }

    pub(crate) fn get(&self, name: &str) -> i64 {
        match name {
            CPU => self.millicores,
            MEMORY => self.memory_bytes,
            PODS => self.pods,
            _ => self.others.iter().find(|(other, _)| **other == name).map_or(0, |it| it.1),
        }
    }

    pub(crate) fn set(&mut self, name: &str, amount: i64) {
        match name {
            CPU => self.millicores = amount,
            MEMORY => self.memory_bytes = amount,
            PODS => self.pods = amount,
            _ => match self.others.iter().position(|(other, _)| **other == name) {
                Some(position) => self.others[position].1 = amount,
                None if amount == 0 || self.others.len() == MAX_OTHERS => {}
                None => self.others.push((Interned::from_ref(name), amount)),
            },
        }
    }

    /// Those that are not 0.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        let usual = [(CPU, self.millicores), (MEMORY, self.memory_bytes), (PODS, self.pods)];
        let others = self.others.iter().map(|(name, amount)| (name.as_str(), *amount));
        usual.into_iter().chain(others).filter(|(_, amount)| *amount != 0)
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
        self.millicores = operation(self.millicores, other.millicores);
        self.memory_bytes = operation(self.memory_bytes, other.memory_bytes);
        self.pods = operation(self.pods, other.pods);
        for (name, amount) in &other.others {
            let is_full = self.others.len() == MAX_OTHERS;
            match self.others.iter_mut().find(|(own, _)| own == name) {
                Some((_, own)) => *own = operation(*own, *amount),
                None if is_full => {}
                None => self.others.push((name.clone(), operation(0, *amount))),
            }
        }
    }
}
