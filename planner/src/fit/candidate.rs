//! A pod to be judged, which need not exist.

use std::fmt;

use k8s_openapi::api::core::v1 as api;
use k8s_openapi::api::resource::v1::DeviceClaim;
use shardgate_core::resource::{VNPU_CORES, VNPU_MEMORY, is_extended};
use shardgate_core::text::count;
use shardgate_core::vendor::Vendor;

use super::MAX_CONSTRAINT_BYTES;
use super::misfit::{Misfit, contradiction};
use crate::Snapshot;
use crate::objects::{Demand, Pod, Resources};
use crate::status::Doubt;
use crate::waiting::Waiting;

/// It displays as what it asks of devices.
pub struct Candidate {
    pub(crate) pod: Pod,
    pub(crate) demands: Vec<Demand>,
}

impl Candidate {
    /// A pod as admission leaves it, with what each of its claims of ours will ask for. Its
    /// scheduling gates and its `nodeName` are ignored.
    pub fn new(mut pod: api::Pod, claims: Vec<DeviceClaim>) -> Self {
        let spec = pod.spec.get_or_insert_default();
        spec.node_name = None;
        spec.scheduling_gates = None;
        let entries = spec.resource_claims.take().unwrap_or_default();
        let demands = Vec::from_iter(claims.into_iter().filter_map(Demand::of));
        let mut pod = Pod::new(api::Pod { status: None, ..pod });
        if let Some(unscheduled) = &mut pod.unscheduled
            && demands.len() < entries.len()
        {
            unscheduled.doubt = Some(Doubt::Claim);
        }
        Self::of(pod, demands)
    }

    /// A pod that waits, with its claims as the snapshot has them.
    pub fn stored(pod: Pod, snapshot: &Snapshot) -> Self {
        let demands = snapshot.claims_of(&pod).flat_map(|claim| claim.demand.as_deref());
        let demands = demands.cloned().collect();
        Self::of(pod, demands)
    }

    /// Says why, if no node could ever take it, not even one that has yet to join.
    pub fn contradiction(&self) -> Option<Misfit> {
        self.demands.iter().find_map(contradiction)
    }

    /// Whether both get the same verdict.
    pub fn is_like(&self, other: &Self) -> bool {
        self.pod.is_like(&other.pod) && self.demands == other.demands
    }

    /// The extended resources that it requests.
    pub fn resources(&self) -> impl Iterator<Item = (&str, i64)> {
        self.pod.requests.iter().filter(|(name, _)| is_extended(name))
    }

    pub(super) fn waiting(&self) -> Option<Waiting<'_>> {
        let waiting = Waiting::alone(&self.pod, self.demands.iter().collect())?;
        (waiting.unscheduled.bytes <= MAX_CONSTRAINT_BYTES).then_some(waiting)
    }

    fn of(mut pod: Pod, demands: Vec<Demand>) -> Self {
        // Other schedulers read names that no node offers, such as the size of a vNPU.
        if pod.unscheduled.as_ref().is_some_and(|it| it.doubt == Some(Doubt::Scheduler)) {
            let mut requests = Resources::clone(&pod.requests);
            for (name, _) in pod.requests.iter().filter(|(name, _)| is_extended(name)) {
                if Vendor::of_resource(name).is_none() || [VNPU_CORES, VNPU_MEMORY].contains(&name)
                {
                    requests.set(name, 0);
                }
            }
            pod.requests = requests.into();
        }
        Self { pod, demands }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of_claims = self.demands.iter().map(|demand| {
            let need = &demand.needs[0];
            let vendor = need.vendor().map_or("dynamic", Vendor::as_str);
            format!("{need} of {}", count(demand.needs.len(), &format!("{vendor} device")))
        });
        let of_resources = self.resources().map(|(name, amount)| format!("{amount} of {name}"));
        let all = Vec::from_iter(of_claims.chain(of_resources)).join(", and ");
        f.write_str(if all.is_empty() { "an unknown amount" } else { &all })
    }
}
