//! Decides whether a container's request becomes a claim, and writes that claim.
//!
//! A pod cannot ask for either a claim or a resource, so we choose for it:
//!
//! | Request | Goes to dynamic devices | Otherwise |
//! |---|---|---|
//! | An amount | If one is large enough, or no rule cuts slices | The smallest pre-cut size |
//! | A count | If the pod picks devices or has another claim, or nothing else serves the name | The nodes that list the name |

use std::collections::BTreeMap;
use std::fmt;

use shardgate_core::config::{MemoryAmount, Mode};
use shardgate_core::dra::capacity::{ALL_SHARES, CORES, MEMORY, SHARES};
use shardgate_core::resource::Kind;
use shardgate_core::vendor::Vendor;

use crate::admission::claim::{Choice, Claim, MAX_ALTERNATIVES, MAX_DEVICES, Selector};
use crate::admission::{Amounts, ContainerDraft, Context, Pick, whole_number};
use crate::cluster::Nodes;

const ASSUMED_MIB: u64 = 81_920;

/// What a container asks of one vendor's dynamic devices.
#[derive(Clone)]
pub(super) struct Request {
    vendor: Vendor,
    count: u32,
    amounts: Amounts,
    selectors: Vec<Selector>,
}

impl Request {
    /// The container's request, if it is to be a claim. `has_claim` is whether its pod has another
    /// one on this vendor's devices.
    pub(super) fn read(
        context: &Context<'_>,
        container: &ContainerDraft<'_>,
        vendor: Vendor,
        picks: &[Pick],
        has_claim: bool,
    ) -> Result<Option<Self>, String> {
        if !context.config.is_dynamic_for(vendor) || context.is_for_hami_scheduler() {
            return Ok(None);
        }
        let base = vendor.profile().base;
        let names = Vec::from_iter(container.names_of(vendor).map(str::to_owned));
        let is_amount =
            |name: &String| matches!(Kind::of(base, name), Some(Kind::AnySlice | Kind::Need(_)));
        let sizes = context.dynamic_sizes(vendor);
        let (counted, amounts, has_other_way, is_preferred) = if names == [base] {
            let is_listed = context.nodes().is_some_and(|nodes| nodes.allocatable.contains(base));
            let is_configured = context.rules_of(vendor).any(|rule| match &rule.resource {
                Some(name) => name == base,
                None => rule.mode == Mode::Whole,
            });
            let is_preferred = has_claim || sizes.is_some() && (!picks.is_empty() || !is_listed);
            (base.to_owned(), Amounts::WHOLE, is_listed || is_configured, is_preferred)
        } else if names.iter().all(is_amount) {
            let amounts = Amounts::read(container, base)?;
            let is_cut = context.rules_of(vendor).any(|it| matches!(it.mode, Mode::Sliced { .. }));
            let fits = sizes.into_iter().flatten().any(|mib| amounts.memory.mib_of(mib) <= mib);
            (format!("{base}.sliced"), amounts, is_cut, fits)
        } else {
            return Ok(None);
        };
        let problem = context.nodes().and_then(|nodes| nodes.dra_problem.as_ref());
        match problem {
            _ if has_other_way && (problem.is_some() || !is_preferred) => return Ok(None),
            Some(problem) => return Err(format!("needs a dynamic device, but {problem}")),
            None => {}
        }
        let count = whole_number(container, &counted, MAX_DEVICES as u32)?.unwrap_or(1);
        let picks = picks.iter().map(|pick| pick.selector.clone());
        let selectors = [Selector::vendor(vendor)].into_iter().chain(picks).collect();
        Ok(Some(Self { vendor, count, amounts, selectors }))
    }

    /// Whether a container that asks for `other` can make do with this.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let Amounts { memory, cores } = self.amounts;
        (self.count, &self.selectors) == (other.count, &other.selectors)
            && (self.amounts == Amounts::WHOLE
                || other.amounts.fit_into(memory, cores.unwrap_or(0)))
    }

    pub(super) fn claim(&self, context: &Context<'_>) -> Result<Claim, String> {
        let choices = match self.amounts.memory {
            Amounts::ALL_MEMORY => vec![self.choice(None, None)],
            MemoryAmount::Mib(mib) => self.choices_in_mib(context, mib.into()),
            // A claim has no percentages, so each size of device gets an alternative in MiB.
            part => {
                // `explain --offline` has no nodes to ask, and must not refuse the pod for that.
                let assumed =
                    matches!(context.cluster.nodes, Nodes::NoCluster).then(|| [ASSUMED_MIB].into());
                let sizes = context.dynamic_sizes(self.vendor).or(assumed).unwrap_or_default();
                let choice = |size| {
                    let mib = part.mib_of(self.usable_mib(context, size)).max(1);
                    self.choice(Some(mib), Some(Selector::memory(size)))
                };
                sizes.into_iter().map(choice).collect()
            }
        };
        match choices.len() {
            1..=MAX_ALTERNATIVES => Ok(Claim::new(self.count as usize, choices)),
            0 => Err("asks for a percentage, but no node has a device that can be sliced yet; ask in MiB".into()),
            _ => Err(format!(
                "asks for a percentage, but the devices have over {MAX_ALTERNATIVES} sizes; ask in MiB"
            )),
        }
    }

    /// What slices can have of every device of this size.
    fn usable_mib(&self, context: &Context<'_>, size: u64) -> u64 {
        let reports = context.nodes().into_iter().flat_map(|nodes| nodes.reports());
        let reserved =
            reports.filter_map(|report| report.reserved_mib.get(&self.vendor)?.get(&size));
        size.saturating_sub(reserved.max().copied().unwrap_or(0))
    }

    /// The size of device that has this amount only with what its driver reserves.
    fn size_that_is_short(&self, context: &Context<'_>, mib: u64) -> Option<u64> {
        let size = *context.dynamic_sizes(self.vendor)?.range(mib..).next()?;
        (self.usable_mib(context, size) < mib).then_some(size)
    }

    /// On a device that is short of the amount by its reserve, the amount means all that it has.
    fn choices_in_mib(&self, context: &Context<'_>, mib: u64) -> Vec<Choice> {
        let exact = self.choice(Some(mib), None);
        let Some(size) = self.size_that_is_short(context, mib) else { return vec![exact] };
        let usable = self.usable_mib(context, size).max(1);
        vec![exact, self.choice(Some(usable), Some(Selector::memory(size)))]
    }

    /// Warns that the container may get less memory than it asked for.
    pub(super) fn shortfall(&self, context: &Context<'_>) -> Option<String> {
        let MemoryAmount::Mib(mib) = self.amounts.memory else { return None };
        let size = self.size_that_is_short(context, mib.into())?;
        let usable = self.usable_mib(context, size);
        Some(format!(
            "on a device of {size} MiB, the request for {mib} MiB gets {usable}, because the driver \
             reserves the rest"
        ))
    }

    fn choice(&self, memory_mib: Option<u64>, size: Option<Selector>) -> Choice {
        // With no capacity at all, it also matches the devices that cannot be sliced.
        let cores = self.amounts.cores.filter(|_| self.amounts != Amounts::WHOLE);
        let capacity = [
            (MEMORY, memory_mib.map(|mib| format!("{mib}Mi"))),
            (CORES, cores.map(|cores| cores.to_string())),
            // All of the cores also keeps out the slices that reserve none.
            (SHARES, (cores == Some(100)).then(|| ALL_SHARES.to_string())),
        ];
        let capacity = capacity.into_iter().filter_map(|(name, it)| Some((name.to_owned(), it?)));
        let selectors = self.selectors.iter().cloned().chain(size).collect();
        Choice::new(selectors, BTreeMap::from_iter(capacity))
    }

    /// This is only a warning, because an autoscaler may yet add a node that has such a device.
    pub(super) fn shortage(&self, context: &Context<'_>) -> Option<String> {
        context.nodes()?;
        let (vendor, outcome) = (self.vendor, "so the pod will stay Pending for now");
        let Some(sizes) = context.dynamic_sizes(vendor) else {
            return Some(format!("no node has a dynamic {vendor} device, {outcome}"));
        };
        match (sizes.last(), self.amounts.memory) {
            _ if self.amounts == Amounts::WHOLE => None,
            (None, _) => Some(format!(
                "no {vendor} device can be sliced, {outcome}; ask for {}, or ask an administrator \
                 for the enforcer",
                vendor.profile().base
            )),
            (Some(most), MemoryAmount::Mib(mib)) if u64::from(mib) > *most => Some(format!(
                "no {vendor} device has more than {most} MiB, {outcome}; ask for less"
            )),
            _ => None,
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { vendor, count, amounts, .. } = self;
        let devices = if *count == 1 { "device" } else { "devices" };
        match *amounts {
            Amounts::WHOLE => write!(f, "the request for {count} whole {vendor} {devices}"),
            _ => write!(f, "the request for {amounts} on {count} {vendor} {devices}"),
        }
    }
}
