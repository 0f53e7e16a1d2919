//! A device with its layout and injection: what it lists, and what each holder would get.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_core::dra::DRIVER;
use shardgate_core::hold::HoldAttributes;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::status::ContainerFiles;

use super::inject::{Injection, Method, MethodChoice};
use crate::model::{CapacityTerms, Layout, Offer, Shard, ShardKind, Stage, Terms};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PlannedDevice {
    pub(crate) layout: Layout,
    /// How the wanted layout is injected.
    pub(crate) choice: MethodChoice,
    pub(crate) offer: Offer<PlannedShard, PlannedCapacity>,
    /// Present while pods hold it under IDs that we do not list.
    pub(crate) foreign: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PlannedCapacity {
    pub(crate) terms: CapacityTerms,
    pub(crate) is_retired: bool,
    /// Whether it is retired, and the scheduler may still see it.
    pub(crate) is_leaving: bool,
    /// Whether claims may have it, because no pod can get the device whole.
    pub(crate) is_open: bool,
    /// How far the device's ID is retired for their sake.
    pub(crate) id: Stage,
    /// The name of the reservation that holds that ID.
    pub(crate) reservation: Option<String>,
    /// The UID of the pod that has the device whole.
    pub(crate) whole_holder: Option<String>,
    pub(crate) hold: Option<HoldAttributes>,
    /// The error says why it cannot be injected at present.
    pub(crate) injection: Result<Injection, Problem>,
    /// Why the scheduler cannot learn of it.
    pub(crate) unpublished: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PlannedShard {
    pub(crate) shard: Shard,
    pub(crate) stage: Stage,
    /// The error says why it cannot be injected at present.
    pub(crate) injection: Arc<Result<Injection, Problem>>,
    /// Whether a restarted kubelet is about to admit its holder again.
    pub(crate) awaits_readmission: bool,
}

#[derive(Default)]
pub(crate) struct Room {
    pub(crate) active: usize,
    pub(crate) retiring: usize,
}

impl PlannedDevice {
    pub(crate) fn is_healthy(&self, listed: &PlannedShard) -> bool {
        self.own_fault().is_none()
            && listed.stage != Stage::Retired
            && self.id_stage() != Stage::Retired
            && self.shard_fault(listed).is_none()
    }

    /// Its capacity, if that is published whenever the device is reserved.
    pub(crate) fn sound_capacity(&self) -> Option<&PlannedCapacity> {
        let capacity = self.offer.capacity.as_ref()?;
        let is_healthy = self.own_fault().is_none() && capacity.injection.is_ok();
        (is_healthy && !capacity.is_retired).then_some(capacity)
    }

    /// Whether a reservation would make it available to claims.
    pub(crate) fn can_serve_claims(&self) -> bool {
        self.sound_capacity().is_some_and(|capacity| capacity.unpublished.is_none())
    }

    /// Why it can serve no claim, though pods may still have it whole.
    pub(crate) fn claim_problem(&self) -> Option<&Problem> {
        let capacity = self.offer.capacity.as_ref()?;
        capacity.injection.as_ref().err().or(capacity.unpublished.as_ref())
    }

    /// Whether it is `dynamic`, and kept for claims.
    pub(crate) fn is_reserved(&self) -> bool {
        let is_held = |it: &PlannedCapacity| it.is_open || it.reservation.is_some();
        self.offer.capacity.as_ref().is_some_and(is_held) || self.id_stage() != Stage::Active
    }

    fn id_stage(&self) -> Stage {
        self.offer.capacity.as_ref().map_or(Stage::Active, |capacity| capacity.id)
    }

    /// Whether the kubelet is told that an unhealthy shard is healthy. It would otherwise fail the
    /// shard's holder, even a running one whose init container has finished.
    pub(crate) fn is_spared(&self, listed: &PlannedShard) -> bool {
        listed.awaits_readmission && !self.is_healthy(listed)
    }

    /// Whether the kubelet could give out a shard that new pods should not get.
    pub(crate) fn needs_taint(&self) -> bool {
        let is_unwanted = |it: &PlannedShard| it.stage == Stage::Leaving || self.is_spared(it);
        self.offer.shards.iter().any(is_unwanted) || self.id_stage() == Stage::Leaving
    }

    /// Whether new pods could still get some of an earlier layout.
    pub(crate) fn is_leaving(&self) -> bool {
        self.offer.shards.iter().any(|listed| listed.stage == Stage::Leaving)
            || self.offer.capacity.as_ref().is_some_and(|capacity| capacity.is_leaving)
    }

    /// A fault that may spare the device's other shards.
    fn shard_fault(&self, listed: &PlannedShard) -> Option<Problem> {
        let uninjectable = (*listed.injection).as_ref().err().cloned();
        let ShardKind::Mig(uuid) = &listed.shard.terms.kind else { return uninjectable };
        let instance = self.layout.device.mig.iter().flatten().find(|it| it.uuid == *uuid);
        let fault = instance.and_then(|instance| instance.fault.as_ref());
        let Some(fault) = fault else { return uninjectable };
        Some(Problem { cause: format!("{} on its instance {uuid}", fault.cause), ..fault.clone() })
    }

    /// A fault of the device as a whole.
    pub(crate) fn own_fault(&self) -> Option<&Problem> {
        self.layout.device.fault.as_ref().or(self.foreign.as_ref())
    }

    /// Why new pods cannot have it, or some of its shards.
    pub(crate) fn fault(&self) -> Option<Problem> {
        let of_shards = || self.offer.shards.iter().find_map(|listed| self.shard_fault(listed));
        self.own_fault().cloned().or_else(of_shards)
    }

    /// How many holders it has room for in each resource, and how many of those places retire. A
    /// reserved device counts under the DRA driver's name.
    pub(crate) fn room(&self) -> BTreeMap<&str, Room> {
        let mut by_resource = BTreeMap::<&str, Room>::new();
        let mut add = |resource, is_active, holders| {
            let room = by_resource.entry(resource).or_default();
            *(if is_active { &mut room.active } else { &mut room.retiring }) += holders;
        };
        match &self.offer.capacity {
            Some(capacity) if self.is_reserved() => {
                add(DRIVER, !capacity.is_retired, usize::from(capacity.terms.holders));
            }
            _ => {
                for PlannedShard { shard, stage, .. } in &self.offer.shards {
                    add(shard.terms.resource.as_str(), *stage == Stage::Active, 1);
                }
            }
        }
        by_resource
    }

    /// The part of [`room`](Self::room) that is on offer.
    pub(crate) fn resources(&self) -> BTreeMap<String, usize> {
        let offered = self.room().into_iter().filter(|(_, room)| room.active > 0);
        offered.map(|(resource, room)| (resource.to_owned(), room.active)).collect()
    }

    /// What a container should find, for each resource that is on offer and healthy.
    pub(crate) fn files(&self) -> BTreeMap<String, ContainerFiles> {
        let mut by_resource = BTreeMap::new();
        if let Some(PlannedCapacity { injection: Ok(injection), .. }) = self.sound_capacity() {
            by_resource.insert(DRIVER.to_owned(), self.files_of(injection, false));
        }
        for listed in &self.offer.shards {
            let Terms { resource, kind, .. } = &*listed.shard.terms;
            let is_offered = listed.stage == Stage::Active && self.is_healthy(listed);
            if let Ok(injection) = &*listed.injection
                && is_offered
                && !by_resource.contains_key(resource)
            {
                let is_vnpu = matches!(kind, ShardKind::Template(_) | ShardKind::Scheduled(_));
                by_resource.insert(resource.clone(), self.files_of(injection, is_vnpu));
            }
        }
        by_resource
    }

    fn files_of(&self, injection: &Injection, is_vnpu: bool) -> ContainerFiles {
        let mut files = ContainerFiles {
            mounts: injection.edits.mounts.keys().cloned().collect(),
            ..ContainerFiles::default()
        };
        // Ascend's runtime makes a vNPU's node when the container starts.
        let known = match &self.layout.files {
            Ok(known) if !is_vnpu => known,
            _ => return files,
        };
        let profile = self.layout.device.vendor.profile();
        let required = profile.device_nodes.iter().filter(|node| node.required).map(|it| it.prefix);
        let main = profile.control_nodes.first().map(|node| node.path);
        let nodes =
            known.own.nodes.keys().filter(|path| required.clone().any(|it| path.starts_with(it)));
        let main = known.common.nodes.keys().filter(|path| Some(path.as_str()) == main);
        files.nodes = nodes.chain(main).cloned().collect();
        if self.choice.method == Method::OwnSpec {
            files.mounts.extend(known.common.mounts.keys().cloned());
        }
        files
    }

    /// The part of [`room`](Self::room) that belongs to an earlier layout.
    pub(crate) fn retiring(&self) -> usize {
        self.room().values().map(|room| room.retiring).sum()
    }

    /// Why it offers nothing. After a mistake in its rule it still offers its earlier layout.
    pub(crate) fn withheld(&self) -> Option<Problem> {
        if self.resources().is_empty() { self.layout.withheld() } else { None }
    }

    /// What an administrator should know or put right.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = Problem> {
        let device = &self.layout.device;
        let withheld = self.layout.withheld().map(|why| Problem {
            code: Code::NotOffered,
            ..why.context(format!("{device} is not offered as its rule says"))
        });
        let advice =
            self.advice().into_iter().map(|problem| Problem { code: Code::Advice, ..problem });
        advice.chain(withheld)
    }

    fn advice(&self) -> BTreeSet<Problem> {
        let Layout { device, files, .. } = &self.layout;
        let vendor = device.vendor;
        let mut of_vendor = Vec::new();
        if !self.offer.is_empty() {
            of_vendor.extend(self.choice.warnings.clone());
            match (self.choice.method, files) {
                (Method::OwnSpec | Method::Opaque, Ok(files)) => {
                    of_vendor.extend(files.advice(vendor))
                }
                (Method::Borrowed, _) => of_vendor.push(Problem::advice(
                    "`opaque` cannot run the spec's hooks, so images must search the host's \
                     library directory or run ldconfig",
                    "`allocation: cdi` needs neither",
                )),
                _ => {}
            }
        }
        let terms = self.offer.capacity.as_ref().map(|capacity| &capacity.terms);
        of_vendor.extend(terms.and_then(|terms| terms.whole.as_ref()?.caveat()));
        let mut sharers = terms.map_or(0, |terms| usize::from(terms.holders));
        for kind in self.offer.shards.iter().map(|listed| &listed.shard.terms.kind) {
            if matches!(kind, ShardKind::Replica | ShardKind::Slice(_) | ShardKind::Scheduled(_)) {
                sharers += 1;
            }
            if let ShardKind::Slice(quota) = kind {
                of_vendor.extend(quota.caveat());
            }
        }
        let mut advice = BTreeSet::from_iter(of_vendor.into_iter().map(|it| it.context(vendor)));
        if terms.is_some_and(|terms| terms.whole.is_none()) && vendor.profile().slicer.is_some() {
            let cause = format!(
                "{device} is served only whole, because its enforcer is missing or its size is \
                 unknown"
            );
            let remedy = "install the enforcer, or set `enforcer: {required: false}`";
            advice.insert(Problem::advice(cause, remedy));
        }
        if let Some(command) = &device.share_command
            && sharers > 1
        {
            let cause = format!("{device} refuses a second container");
            let remedy = format!(
                "run `{command}` and answer Y, then `npu-smi set -t device-share-cfg-recover -d 1` \
                 to keep that over a reboot"
            );
            advice.insert(Problem::advice(cause, remedy));
        }
        if let Some(index) = device.driver_index {
            let cause = format!("{device} keeps its index, though its driver now calls it {index}");
            advice.insert(Problem::advice(cause, "name it by its UUID"));
        }
        advice
    }
}
