//! Writes the claims on `dynamic` devices, so that nobody else has to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;

use shardgate_core::config::MemoryAmount;
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::dra::capacity::{ALL_SHARES, CORES, MEMORY, SHARES};
use shardgate_core::vendor::Vendor;

use super::neighbours::Neighbour;
use crate::claim::{
    Alternative, ClaimOrigin, ClaimSpec, DeviceSelector, HeldClaim, MAX_ALTERNATIVES, MAX_DEVICES,
    PodClaims,
};
use crate::cluster::{Nodes, UNKNOWN_DEVICE_MIB};
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::Flaw;
use crate::pod::{PodContainer, ReviewedPod};
use crate::request::{Amounts, DeviceRequest};

/// Names the claims that a pod gains.
pub(super) struct NewClaims<'a> {
    pub(super) all: PodClaims,
    taken: BTreeSet<&'a str>,
    next_number: usize,
    /// Those that are idle while an init container runs.
    idle: Vec<(ClaimRequest, Rc<HeldClaim>)>,
}

/// What a container asks of one vendor's dynamic devices.
#[derive(Clone)]
pub(super) struct ClaimRequest {
    vendor: Vendor,
    count: usize,
    amounts: Amounts,
    selectors: Vec<DeviceSelector>,
    /// A part of each of several devices must be the same amount, since the work is split evenly.
    needs_one_size: bool,
}

impl<'a> NewClaims<'a> {
    pub(super) fn new(pod: &'a ReviewedPod, all: PodClaims) -> Self {
        let taken = pod.spec.resource_claims.iter().map(|claim| claim.name.as_str()).collect();
        Self { all, taken, next_number: 0, idle: Vec::new() }
    }

    /// A claim is held for the pod's whole life, so an init container borrows one if it can.
    pub(super) fn hold_for(
        &mut self,
        context: &Context<'_>,
        container: PodContainer<'_>,
        request: &ClaimRequest,
    ) -> Result<Rc<HeldClaim>, Flaw> {
        if container.runs_alone()
            && let Some((_, lent)) = self.idle.iter().find(|(other, _)| other.covers(request))
        {
            return Ok(lent.clone());
        }
        let name = self.free_name();
        let claim = self.all.hold(name, request.spec(context)?, ClaimOrigin::New)?;
        if !container.is_sidecar() {
            self.idle.push((request.clone(), claim.clone()));
        }
        Ok(claim)
    }

    fn free_name(&mut self) -> String {
        loop {
            let name = format!("{CLAIM_PREFIX}{}", self.next_number);
            self.next_number += 1;
            if !self.taken.contains(name.as_str()) {
                return name;
            }
        }
    }
}

impl ClaimRequest {
    pub(super) fn new(
        request: &DeviceRequest<'_>,
        count: u64,
        amounts: Amounts,
    ) -> Result<Self, Flaw> {
        if count > MAX_DEVICES as u64 {
            return Err(Flaw::new(
                format!("asks for {count} devices, but a claim takes from 1 to {MAX_DEVICES}"),
                "spread the work over several pods",
            ));
        }
        let vendor = request.vendor;
        let picks = request.picks.iter().map(|pick| DeviceSelector::clone(&pick.selector));
        let selectors = [DeviceSelector::vendor(vendor)].into_iter().chain(picks).collect();
        let needs_one_size = count > 1
            && amounts != Amounts::WHOLE
            && matches!(amounts.memory, MemoryAmount::Part(_))
            && !request.picks.iter().any(|pick| pick.names_devices);
        Ok(Self { vendor, count: count as usize, amounts, selectors, needs_one_size })
    }

    pub(super) fn warn(&self, context: &Context<'_>, remarks: &mut Remarks) {
        if let MemoryAmount::Mib(mib) = self.amounts.memory
            && let Some(size) = self.size_that_is_short(context, mib.into())
        {
            let usable = context.cluster.usable_mib(self.vendor, size);
            remarks.warn(format!(
                "on a device of {size} MiB, the request for {mib} MiB gets {usable}, because the \
                 driver reserves the rest"
            ));
        }
        if let Some(neighbour) = Neighbour::of(context.pod) {
            remarks.warn(neighbour.to_string());
        }
    }

    /// Whether a container that asks for `other` can make do with this.
    fn covers(&self, other: &Self) -> bool {
        let Amounts { memory, cores } = self.amounts;
        let is_enough =
            self.amounts == Amounts::WHOLE || other.amounts.fit_into(memory, cores.unwrap_or(0));
        self.count == other.count && self.selectors == other.selectors && is_enough
    }

    fn spec(&self, context: &Context<'_>) -> Result<ClaimSpec, Flaw> {
        let alternatives = match self.amounts.memory {
            Amounts::ALL_MEMORY => vec![self.alternative(None, None)],
            MemoryAmount::Mib(mib) => self.in_mib(context, mib.into()),
            part => self.for_each_size(context, part),
        };
        let obstacle = match alternatives.len() {
            1..=MAX_ALTERNATIVES => {
                let spec = ClaimSpec::new(self.count, alternatives);
                return Ok(if self.needs_one_size { spec.of_one_size() } else { spec });
            }
            0 => "no node has ever had a device that can be sliced".to_owned(),
            _ => format!("the devices have over {MAX_ALTERNATIVES} sizes"),
        };
        Err(Flaw::new(format!("asks for a percentage, but {obstacle}"), "ask in MiB"))
    }

    /// On a device that is short of the amount by its reserve, the amount means all that it has.
    fn in_mib(&self, context: &Context<'_>, mib: u64) -> Vec<Alternative> {
        let exact = self.alternative(Some(mib), None);
        let Some(size) = self.size_that_is_short(context, mib) else { return vec![exact] };
        vec![
            exact,
            self.alternative(
                Some(context.cluster.usable_mib(self.vendor, size).max(1)),
                Some(size),
            ),
        ]
    }

    /// A claim has no percentages, so each size of device gets an alternative in MiB.
    fn for_each_size(&self, context: &Context<'_>, part: MemoryAmount) -> Vec<Alternative> {
        let mut sizes = match context.cluster.nodes {
            // `explain --offline` has no nodes to ask, and must not refuse the pod for that.
            Nodes::NoCluster => [UNKNOWN_DEVICE_MIB].into(),
            _ => context.dynamic_sizes(self.vendor).unwrap_or_default(),
        };
        // An autoscaler may add a node of a size that none has now.
        for size in context.cluster.earlier_vendors.sizes(self.vendor) {
            if sizes.len() < MAX_ALTERNATIVES {
                sizes.insert(size);
            }
        }
        let alternative = |size| {
            let mib = part.mib_of(context.cluster.usable_mib(self.vendor, size)).max(1);
            self.alternative(Some(mib), Some(size))
        };
        sizes.into_iter().map(alternative).collect()
    }

    fn alternative(&self, memory_mib: Option<u64>, device_mib: Option<u64>) -> Alternative {
        let mut capacity = BTreeMap::new();
        // With no capacity at all, it also matches the devices that cannot be sliced.
        if self.amounts != Amounts::WHOLE {
            capacity.extend(memory_mib.map(|mib| (MEMORY.to_owned(), format!("{mib}Mi"))));
            capacity.extend(self.amounts.cores.map(|cores| (CORES.to_owned(), cores.to_string())));
            // All of the cores also keeps out the slices that reserve none.
            if self.amounts.cores == Some(100) {
                capacity.insert(SHARES.to_owned(), ALL_SHARES.to_string());
            }
        }
        let of_size = device_mib.map(DeviceSelector::memory);
        Alternative::new(self.selectors.iter().cloned().chain(of_size).collect(), capacity)
    }

    /// The size of device that has this amount only with what its driver reserves.
    fn size_that_is_short(&self, context: &Context<'_>, mib: u64) -> Option<u64> {
        let size = *context.dynamic_sizes(self.vendor)?.range(mib..).next()?;
        (context.cluster.usable_mib(self.vendor, size) < mib).then_some(size)
    }
}

impl fmt::Display for ClaimRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vendor, count, amounts, .. } = self;
        let devices = if *count == 1 { "device" } else { "devices" };
        match *amounts {
            Amounts::WHOLE => write!(f, "the request for {count} whole {vendor} {devices}"),
            _ => write!(f, "the request for {amounts} on {count} {vendor} {devices}"),
        }
    }
}
