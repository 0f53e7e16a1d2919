//! Works out the injection of each listed shard, and what those injections need of the host.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use shardgate_core::config::MemoryAmount;
use shardgate_core::node::InjectionReport;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::{InjectionMethod, Vendor};

use super::device::ListedShard;
use super::inject::enforcer::{self, Provision, Site};
use super::inject::spec::{self, Spec};
use super::inject::{Injection, Injector, Method, RequiredFiles};
use super::ledger::{Ledger, Listed};
use crate::model::{Device, Edits, Layout, NamedSpecs, Shard, ShardKind, Stage, Terms};
use crate::observe::host::HostFacts;

pub(super) struct ShardPlanner<'a> {
    host: &'a HostFacts,
    pub(super) injector: Injector<'a>,
    may_write_specs: bool,
    named_specs: &'a mut NamedSpecs,
    files: RequiredFiles,
    /// The edits of every listed slice, by CDI name.
    slices: BTreeMap<Vendor, BTreeMap<String, Edits>>,
    report: InjectionReport,
    /// The resources and IDs whose holders a restarted kubelet is about to admit again.
    pub(super) readmitted: HashSet<(&'a str, &'a str)>,
}

impl<'a> ShardPlanner<'a> {
    pub(super) fn new(
        host: &'a HostFacts,
        layouts: &[Layout],
        may_write_specs: bool,
        named_specs: &'a mut NamedSpecs,
    ) -> Self {
        let injector = Injector::new(host, layouts, may_write_specs);
        let report =
            InjectionReport { nvidia_names: injector.nvidia_names(), ..Default::default() };
        let (files, slices, readmitted) = Default::default();
        Self { host, injector, may_write_specs, named_specs, files, slices, report, readmitted }
    }

    pub(super) fn shards(&mut self, layout: &Layout, listed: &[Listed]) -> Vec<ListedShard> {
        report_memory(&mut self.report, &layout.device, listed);
        let mut shards: Vec<ListedShard> = Vec::new();
        for Listed { shard, stage, .. } in listed {
            // A device may have a thousand replicas, in two resources that alternate.
            let mut recent = shards.iter().rev().take(2);
            let is_alike = shard.terms.kind == ShardKind::Replica || shard.is_dynamic();
            let twin = recent.find(|it| is_alike && it.shard.terms == shard.terms);
            let injection = match twin {
                Some(twin) => twin.injection.clone(),
                None => Arc::new(self.inject(layout, shard)),
            };
            shards.push(ListedShard {
                shard: shard.clone(),
                stage: *stage,
                injection,
                awaits_readmission: self.readmitted.contains(&shard.key()),
            });
        }
        shards
    }

    fn inject(&mut self, layout: &Layout, shard: &Shard) -> Result<Injection, Problem> {
        let (device, terms) = (&layout.device, &*shard.terms);
        if let Some(off) = self.host.cdi_off.as_ref().filter(|_| shard.is_dynamic()) {
            return Err(Problem::new(
                Code::SpecUnusable,
                format!("DRA injects by CDI, but {off}"),
                "turn CDI on",
            ));
        }
        let choice = self.injector.choose(terms.policy.allocation, device.vendor);
        let unread = self.host.own_specs_unread.as_ref();
        if let Some(problem) = unread
            && (shard.is_dynamic() || choice.method == Method::OwnSpec)
        {
            return Err(problem.clone());
        }
        let site = Site {
            name: &format!("{} {}", terms.resource, shard.id),
            directory: &self.host.slices_dir,
            enforcers: &self.host.enforcers,
            method: choice.method,
        };
        let Provision { edits, files, limits, accounting } =
            enforcer::provision(&terms.kind, device, site);
        self.files.of_slices.extend(files);
        self.files.limits.extend(limits);
        let mut quota = Injection::from(edits);
        quota.accounting = accounting.map(|name| self.host.limits_dir.join(name));
        if matches!(terms.kind, ShardKind::Slice(_)) && quota.edits != Edits::default() {
            let name = spec::slice_name(shard);
            // The plain edits stay beside the CDI name, so that the quota holds where the container
            // runtime drops it.
            if choice.allocation() == Some(InjectionMethod::Cdi)
                && self.may_write_specs
                && unread.is_none()
            {
                self.named_specs.slices.insert(device.vendor);
                quota.cdi_devices.insert(spec::qualified(device.vendor, &name));
            }
            self.slices.entry(device.vendor).or_default().insert(name, quota.edits.clone());
        }
        match choice.method {
            Method::Runtime(syntax) => {
                self.report.by_runtime.insert(terms.resource.clone());
                self.report
                    .by_variable
                    .extend(syntax.reads_variable().then(|| terms.resource.clone()));
            }
            Method::DerivedSpec => self.named_specs.derived = true,
            Method::OwnSpec | Method::OpaqueAndSpec if self.may_write_specs => {
                _ = self.named_specs.devices.insert(device.vendor)
            }
            Method::OwnSpec => {
                return Err(Problem::new(
                    Code::SpecUnusable,
                    "no CDI spec names it, and `node.generateCdi` is false",
                    "write such a spec, or allow ours",
                ));
            }
            _ => {}
        }
        let mut injection = self.injector.inject(&choice, layout, &terms.kind)?;
        // A MIG instance also needs files in /proc, which only NVIDIA's runtime mounts.
        let has_nodes =
            !injection.edits.nodes.is_empty() && !matches!(terms.kind, ShardKind::Mig(_));
        if matches!(choice.method, Method::Runtime(syntax) if syntax.reads_variable()) && !has_nodes
        {
            self.report.by_variable_alone.insert(terms.resource.clone());
        }
        injection.merge(&quota);
        Ok(injection)
    }

    /// The files that the injections refer to, and what the webhook must know of them.
    pub(super) fn finish<'l>(
        self,
        layouts: impl Iterator<Item = &'l Layout> + Clone,
        ledger: &Ledger,
    ) -> (RequiredFiles, InjectionReport) {
        let named = &*self.named_specs;
        let with_files = |layout: &'l Layout| (&layout.device, &layout.files);
        let own = layouts.clone().filter(|layout| named.devices.contains(&layout.device.vendor));
        let listed =
            layouts.filter(|layout| named.derived && !ledger.listed(&layout.device).is_empty());
        let derived = Spec::derived(&self.host.specs, listed.map(with_files));
        let slices = self.slices.iter().filter(|(vendor, _)| named.slices.contains(vendor));

        let unsliced = Vendor::ALL.iter().filter(|vendor| !self.slices.contains_key(vendor));
        let mut obsolete_specs = Vec::from_iter(unsliced.map(|vendor| spec::slices_file(*vendor)));
        // A derived spec is as stale as its source. It returns when that is fresh again.
        obsolete_specs.extend(derived.is_none().then(|| spec::DERIVED_FILE.to_owned()));
        let specs = Spec::per_vendor(own.map(with_files))
            .into_values()
            .chain(slices.map(|(vendor, edits)| Spec::of_slices(*vendor, edits)))
            .chain(derived);
        let specs = specs.filter(|_| self.may_write_specs).collect();
        (RequiredFiles { specs, obsolete_specs, ..self.files }, self.report)
    }
}

/// Tells the webhook what to charge for a shard. A replica has no limit, and costs an equal share.
fn report_memory(report: &mut InjectionReport, device: &Device, listed: &[Listed]) {
    let first_active = listed.iter().find(|it| it.stage == Stage::Active);
    if let Some(ShardKind::Dynamic(whole)) = first_active.map(|it| &it.shard.terms.kind) {
        let sizes = report.dynamic_mib.entry(device.vendor).or_default();
        sizes.extend(whole.as_ref().map(|quota| quota.memory_mib));
        if let Some((whole, reserved)) = whole.as_ref().zip(device.reserved_mib) {
            let by_size = report.reserved_mib.entry(device.vendor).or_default();
            let most = by_size.entry(whole.memory_mib).or_default();
            *most = reserved.max(*most);
        }
    }
    let Some(device_mib) = device.memory_mib.filter(|_| !listed.is_empty()) else { return };
    let raise = |most: &mut u64, mib: u64| *most = mib.max(*most);
    raise(report.device_mib.entry(device.vendor).or_default(), device_mib);
    let replicas = Listed::count_replicas(listed);
    for Terms { resource, kind, .. } in listed.iter().map(|it| &*it.shard.terms) {
        let of_cores = match kind {
            ShardKind::Slice(quota) => {
                MemoryAmount::Part(u32::from(quota.cores) * 100).mib_of(device_mib)
            }
            _ => 0,
        };
        if let Some(mib) = kind.memory_mib(device, replicas) {
            raise(report.shard_mib.entry(resource.clone()).or_default(), mib.max(of_cores));
        }
    }
}
