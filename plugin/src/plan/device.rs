//! A device with its layout and injection: each listed shard, and what its holder would get.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_core::problem::{Code, Problem};
use shardgate_core::status::ContainerFiles;

use super::inject::{Choice, Injection, Method, WriteFailure};
use crate::model::{Layout, Quota, Shard, ShardKind, Stage};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PlannedDevice {
    pub(crate) layout: Layout,
    /// How the wanted layout is injected.
    pub(crate) choice: Choice,
    pub(crate) shards: Vec<ListedShard>,
    /// Present while pods hold it under IDs that we do not list.
    pub(crate) foreign: Option<Problem>,
    /// Why the scheduler cannot learn of this `dynamic` device.
    pub(crate) unpublished: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ListedShard {
    pub(crate) shard: Shard,
    pub(crate) stage: Stage,
    /// The error says why it cannot be injected at present.
    pub(crate) injection: Arc<Result<Injection, Problem>>,
    /// Whether a restarted kubelet is about to admit its holder again.
    pub(crate) awaits_readmission: bool,
}

impl PlannedDevice {
    pub(crate) fn is_healthy(&self, listed: &ListedShard) -> bool {
        let is_sound = self.layout.device.fault.is_none() && self.foreign.is_none();
        is_sound && listed.stage != Stage::Retired && self.shard_fault(listed).is_none()
    }

    /// If it is served through DRA: one of its shards, and its whole quota if it can be sliced.
    pub(crate) fn dynamic(&self) -> Option<(&ListedShard, Option<&Quota>)> {
        let first = self.shards.first()?;
        let ShardKind::Dynamic(whole) = &first.shard.terms.kind else { return None };
        Some((first, whole.as_ref()))
    }

    /// Whether the kubelet is told that an unhealthy shard is healthy. It would otherwise fail the
    /// shard's holder, even a running one whose init container has finished.
    pub(crate) fn is_spared(&self, listed: &ListedShard) -> bool {
        listed.awaits_readmission && !self.is_healthy(listed)
    }

    /// Whether the kubelet could give out a shard that new pods should not get.
    pub(crate) fn needs_taint(&self) -> bool {
        self.shards.iter().any(|listed| listed.stage == Stage::Leaving || self.is_spared(listed))
    }

    /// A fault that may spare the device's other shards.
    fn shard_fault(&self, listed: &ListedShard) -> Option<Problem> {
        let uninjectable = (*listed.injection).as_ref().err().cloned();
        let ShardKind::Mig(uuid) = &listed.shard.terms.kind else { return uninjectable };
        let instance = self.layout.device.mig.iter().flatten().find(|it| it.uuid == *uuid);
        let fault = instance.and_then(|instance| instance.fault.as_ref());
        let Some(fault) = fault else { return uninjectable };
        Some(Problem { cause: format!("{} on its instance {uuid}", fault.cause), ..fault.clone() })
    }

    /// Why new pods cannot have it, or some of its shards.
    pub(crate) fn fault(&self) -> Option<Problem> {
        let of_shard = || self.shards.iter().find_map(|listed| self.shard_fault(listed));
        let of_device = self.layout.device.fault.as_ref().or(self.foreign.as_ref());
        of_device.cloned().or_else(of_shard).or_else(|| self.unpublished.clone())
    }

    /// Makes the shards unhealthy whose injection needs a file that could not be written.
    pub(crate) fn note_failure(&mut self, WriteFailure { spec, problem }: &WriteFailure<'_>) {
        for ListedShard { shard, injection, .. } in &mut self.shards {
            let Ok(planned) = &**injection else { continue };
            let uses_file = match spec {
                Some(spec) => planned.cdi_devices.iter().any(|name| spec.defines(name)),
                None => matches!(shard.terms.kind, ShardKind::Slice(_)),
            };
            if uses_file && spec.is_some() && self.choice.method == Method::OpaqueAndSpec {
                *injection = Arc::new(Ok(planned.edits.clone().into()));
                let warning = problem.clone().context("only root may be able to open its nodes");
                self.choice.warnings.push(warning);
            } else if uses_file {
                *injection = Arc::new(Err(problem.clone()));
            }
        }
    }

    /// How many IDs it offers in each resource.
    pub(crate) fn resources(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for listed in self.shards.iter().filter(|it| it.stage == Stage::Active) {
            *counts.entry(listed.shard.terms.resource.as_str()).or_default() += 1;
        }
        counts
    }

    /// What a container should find, for each resource with a healthy shard on offer.
    pub(crate) fn files(&self) -> BTreeMap<String, ContainerFiles> {
        let mut by_resource = BTreeMap::new();
        for listed in
            self.shards.iter().filter(|it| it.stage == Stage::Active && self.is_healthy(it))
        {
            let (resource, _) = listed.shard.key();
            if let (Ok(injection), false) = (&*listed.injection, by_resource.contains_key(resource))
            {
                by_resource.insert(resource.to_owned(), self.files_of(&listed.shard, injection));
            }
        }
        by_resource
    }

    fn files_of(&self, shard: &Shard, injection: &Injection) -> ContainerFiles {
        let mut files = ContainerFiles {
            mounts: injection.edits.mounts.keys().cloned().collect(),
            ..ContainerFiles::default()
        };
        // Ascend's runtime makes a vNPU's node when the container starts.
        let is_virtual =
            matches!(shard.terms.kind, ShardKind::Template(_) | ShardKind::Scheduled(_));
        let (Ok(known), false) = (&self.layout.files, is_virtual) else { return files };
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

    /// How many IDs of an earlier layout it still lists.
    pub(crate) fn retiring(&self) -> usize {
        self.shards.iter().filter(|it| it.stage != Stage::Active).count()
    }

    /// Why it offers nothing. After a mistake in its rule it still offers its earlier layout.
    pub(crate) fn withheld(&self) -> Option<Problem> {
        self.layout.withheld().filter(|_| self.resources().is_empty())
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
        if !self.shards.is_empty() {
            of_vendor.extend(self.choice.warnings.clone());
            match (self.choice.method, files) {
                (Method::OwnSpec | Method::Opaque, Ok(files)) => {
                    of_vendor.extend(files.advice(vendor))
                }
                (Method::Borrowed, _) => of_vendor.push(Problem::new(
                    Code::Advice,
                    "`opaque` cannot run the spec's hooks, so images must search the host's \
                     library directory or run ldconfig",
                    "`allocation: cdi` needs neither",
                )),
                _ => {}
            }
        }
        let mut sharers = 0;
        for kind in self.shards.iter().map(|listed| &listed.shard.terms.kind) {
            sharers += usize::from(matches!(
                kind,
                ShardKind::Replica
                    | ShardKind::Slice(_)
                    | ShardKind::Scheduled(_)
                    | ShardKind::Dynamic(_)
            ));
            if let ShardKind::Slice(quota) | ShardKind::Dynamic(Some(quota)) = kind {
                of_vendor.extend(quota.caveat());
            }
        }
        let mut advice = BTreeSet::from_iter(of_vendor.into_iter().map(|it| it.context(vendor)));
        if matches!(self.dynamic(), Some((_, None))) && vendor.profile().slicer.is_some() {
            let cause = format!(
                "{device} is served only whole, because its enforcer is missing or its size is \
                 unknown"
            );
            let remedy = "install the enforcer, or set `enforcer: {required: false}`";
            advice.insert(Problem::new(Code::Advice, cause, remedy));
        }
        if let Some(command) = &device.share_command
            && sharers > 1
        {
            let cause = format!("{device} refuses a second container");
            let remedy = format!(
                "run `{command}` and answer Y, then `npu-smi set -t device-share-cfg-recover -d 1` \
                 to keep that over a reboot"
            );
            advice.insert(Problem::new(Code::Advice, cause, remedy));
        }
        if let Some(index) = device.driver_index {
            let cause = format!("{device} keeps its index, though its driver now calls it {index}");
            advice.insert(Problem::new(Code::Advice, cause, "name it by its UUID"));
        }
        advice
    }
}
