//! Works out how each listed offer is injected, and what that needs of the host.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use shardgate_core::dra::DRIVER;
use shardgate_core::node::InjectionReport;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::{InjectionMethod, Vendor};

use super::device::{PlannedCapacity, PlannedDevice, PlannedShard};
use super::inject::enforcer::{self, Provision, Site};
use super::inject::spec::{self, OwnSpec};
use super::inject::{Injection, Injector, Method, MethodChoice, RequiredFiles};
use super::ledger::{IdHolder, ListedCapacity, ListedShard, Listing};
use super::sizes::report_sizes;
use crate::model::{
    CapacityTerms, Edits, Layout, NamedSpecs, Offer, Shard, ShardKind, Stage, WriteFailure,
};
use crate::observe::Observed;

pub(super) struct Planner<'a> {
    observed: &'a Observed,
    injector: Injector<'a>,
    may_write_specs: bool,
    named_specs: &'a mut NamedSpecs,
    /// The resources and IDs whose holders a restarted kubelet is about to admit again.
    readmitted: HashSet<(&'a str, &'a str)>,
    files: RequiredFiles,
    /// The edits of every listed slice, by CDI name.
    slices: BTreeMap<Vendor, BTreeMap<String, Edits>>,
    report: InjectionReport,
    /// Those of the device that is being planned.
    warnings: Vec<Problem>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        observed: &'a Observed,
        layouts: &[Layout],
        may_write_specs: bool,
        named_specs: &'a mut NamedSpecs,
    ) -> Self {
        let injector = Injector::new(&observed.host, layouts, may_write_specs);
        let held = if observed.is_readmitting { observed.assignments() } else { &[] };
        Self {
            report: InjectionReport { nvidia_names: injector.nvidia_names(), ..Default::default() },
            readmitted: held.iter().map(|it| (&*it.resource, &*it.id)).collect(),
            observed,
            injector,
            may_write_specs,
            named_specs,
            files: RequiredFiles::default(),
            slices: BTreeMap::new(),
            warnings: Vec::new(),
        }
    }

    pub(super) fn device(
        &mut self,
        layout: Layout,
        listing: &Listing,
        foreign: Option<Problem>,
    ) -> PlannedDevice {
        let offer = Offer {
            shards: self.shards(&layout, &listing.shards),
            capacity: listing.capacity.as_ref().map(|it| self.capacity(&layout, listing, it)),
        };
        let wanted = layout.wanted().and_then(Offer::allocation);
        let allocation = wanted.unwrap_or(layout.rule.policy.allocation);
        let mut choice = self.injector.choose(allocation, layout.device.vendor);
        choice.warnings.append(&mut self.warnings);
        let planned = PlannedDevice { layout, choice, offer, foreign };
        report_sizes(&mut self.report, &planned, listing.replicas());
        planned
    }

    /// The files that the injections refer to, and what the webhook must know of them.
    pub(super) fn finish(self, devices: &[Arc<PlannedDevice>]) -> (RequiredFiles, InjectionReport) {
        let named = &*self.named_specs;
        let with_files = |is_wanted: fn(&PlannedDevice, &NamedSpecs) -> bool| {
            let wanted = devices.iter().filter(move |planned| is_wanted(planned, named));
            wanted.map(|planned| (&planned.layout.device, &planned.layout.files))
        };
        let own = with_files(|it, named| named.devices.contains(&it.layout.device.vendor));
        let listed = with_files(|it, named| named.derived && !it.offer.is_empty());
        let derived = OwnSpec::derived(&self.observed.host.specs, listed);
        let slices = self.slices.iter().filter(|(vendor, _)| named.slices.contains(vendor));

        let mut files = self.files;
        let unsliced = Vendor::ALL.iter().filter(|vendor| !self.slices.contains_key(vendor));
        files.obsolete_specs.extend(unsliced.map(|vendor| spec::slices_file(*vendor)));
        // A derived spec is as stale as its source. It returns when that is fresh again.
        if derived.is_none() {
            files.obsolete_specs.push(spec::DERIVED_FILE.to_owned());
        }
        if self.may_write_specs {
            files.specs.extend(OwnSpec::per_vendor(own).into_values());
            files.specs.extend(slices.map(|(vendor, edits)| OwnSpec::of_slices(*vendor, edits)));
            files.specs.extend(derived);
        }
        let mut report = self.report;
        let published = report.published_mib.take().unwrap_or_default();
        report.published_mib = (published != report.dynamic_mib).then_some(published);
        (files, report)
    }

    fn shards(&mut self, layout: &Layout, listed: &[ListedShard]) -> Vec<PlannedShard> {
        let mut shards: Vec<PlannedShard> = Vec::new();
        for ListedShard { shard, stage, .. } in listed {
            // A device may have a thousand replicas, in two resources that alternate.
            let mut recent = shards.iter().rev().take(2);
            let is_replica = shard.terms.kind == ShardKind::Replica;
            let injection = match recent.find(|it| is_replica && it.shard.terms == shard.terms) {
                Some(alike) => alike.injection.clone(),
                None => Arc::new(self.inject_shard(layout, shard)),
            };
            shards.push(PlannedShard {
                shard: shard.clone(),
                stage: *stage,
                injection,
                awaits_readmission: self.readmitted.contains(&shard.key()),
            });
        }
        shards
    }

    fn capacity(
        &mut self,
        layout: &Layout,
        listing: &Listing,
        ListedCapacity { terms, is_retired, custody, .. }: &ListedCapacity,
    ) -> PlannedCapacity {
        let dra = &self.observed.dra;
        let (reservation, whole_holder) = match listing.id_holder(self.observed) {
            IdHolder::Reservation { name, .. } if custody.id != Stage::Retired => {
                (Some(name), None)
            }
            IdHolder::Pod { uid, is_seen: true } => (None, Some(uid)),
            _ => (None, None),
        };
        PlannedCapacity {
            terms: terms.clone(),
            is_retired: *is_retired,
            is_leaving: *is_retired && dra.is_published(&layout.device) != Some(false),
            is_open: custody.is_open,
            id: custody.id,
            reservation: reservation.map(str::to_owned),
            whole_holder: whole_holder.map(str::to_owned),
            injection: self.inject_capacity(layout, terms),
            hold: self.observed.hold_on(&layout.device),
            unpublished: dra.problem.clone(),
        }
    }

    /// A claim's limits are added when it is prepared.
    fn inject_capacity(
        &mut self,
        layout: &Layout,
        terms: &CapacityTerms,
    ) -> Result<Injection, Problem> {
        if let Some(off) = &self.observed.host.cdi_off {
            let cause = format!("DRA injects by CDI, but {off}");
            return Err(Problem::new(Code::SpecUnusable, cause, "turn CDI on"));
        }
        if let Some(problem) = &self.observed.host.own_specs_unread {
            return Err(problem.clone());
        }
        let choice = self.injector.choose(terms.allocation, layout.device.vendor);
        let injection = self.inject_device(layout, &choice, DRIVER, None)?;
        self.check_files(injection, &choice, false)
    }

    fn inject_shard(&mut self, layout: &Layout, shard: &Shard) -> Result<Injection, Problem> {
        let terms = &*shard.terms;
        let choice = self.injector.choose(terms.policy.allocation, layout.device.vendor);
        if let Some(problem) = &self.observed.host.own_specs_unread
            && choice.method == Method::OwnSpec
        {
            return Err(problem.clone());
        }
        let limits = self.limits(layout, shard, &choice);
        let instance = if let ShardKind::Mig(uuid) = &terms.kind { Some(&**uuid) } else { None };
        let mut injection = self.inject_device(layout, &choice, &terms.resource, instance)?;
        injection.merge(&limits);
        self.check_files(injection, &choice, matches!(terms.kind, ShardKind::Slice(_)))
    }

    /// What holds a shard to its size.
    fn limits(&mut self, layout: &Layout, shard: &Shard, choice: &MethodChoice) -> Injection {
        let host = &self.observed.host;
        let device = &layout.device;
        let site = Site {
            name: &format!("{} {}", shard.terms.resource, shard.id),
            directory: &host.slices_dir,
            enforcers: &host.enforcers,
            method: choice.method,
        };
        let Provision { edits, files, limits, accounting } =
            enforcer::provision_shard(device, &shard.terms.kind, site);
        self.files.of_slices.extend(files);
        self.files.limits.extend(limits);
        let mut injection = Injection::from(edits);
        injection.accounting = accounting.map(|name| host.limits_dir.join(name));
        if matches!(shard.terms.kind, ShardKind::Slice(_)) && injection.edits != Edits::default() {
            let name = spec::slice_name(shard);
            // The plain edits stay beside the CDI name, so that the quota holds where the container
            // runtime drops it.
            if choice.allocation() == Some(InjectionMethod::Cdi)
                && self.may_write_specs
                && host.own_specs_unread.is_none()
            {
                self.named_specs.slices.insert(device.vendor);
                injection.cdi_devices.insert(spec::qualified(device.vendor, &name));
            }
            self.slices.entry(device.vendor).or_default().insert(name, injection.edits.clone());
        }
        injection
    }

    /// Injects the device or one of its MIG instances, and notes what that method relies on.
    fn inject_device(
        &mut self,
        layout: &Layout,
        choice: &MethodChoice,
        resource: &str,
        instance: Option<&str>,
    ) -> Result<Injection, Problem> {
        let by_variable = matches!(choice.method, Method::Runtime(it) if it.reads_variable());
        if by_variable {
            self.report.by_variable.insert(resource.to_owned());
        }
        match choice.method {
            Method::Runtime(_) => _ = self.report.by_runtime.insert(resource.to_owned()),
            Method::DerivedSpec => self.named_specs.derived = true,
            Method::OwnSpec | Method::OpaqueAndSpec if self.may_write_specs => {
                self.named_specs.devices.insert(layout.device.vendor);
            }
            Method::OwnSpec => {
                let cause = "no CDI spec names it, and `node.generateCdi` is false";
                let remedy = "write such a spec, or allow ours";
                return Err(Problem::new(Code::SpecUnusable, cause, remedy));
            }
            _ => {}
        }
        let injection = self.injector.inject(choice, layout, instance)?;
        // A MIG instance also needs files in /proc, which only NVIDIA's runtime mounts.
        if by_variable && (injection.edits.nodes.is_empty() || instance.is_some()) {
            self.report.by_variable_alone.insert(resource.to_owned());
        }
        Ok(injection)
    }

    /// Refuses an injection that needs a file which could not be written.
    fn check_files(
        &mut self,
        mut injection: Injection,
        choice: &MethodChoice,
        is_slice: bool,
    ) -> Result<Injection, Problem> {
        for WriteFailure { cdi_devices, problem } in &self.observed.unwritten {
            match cdi_devices {
                None if !is_slice => {}
                Some(names) if names.is_disjoint(&injection.cdi_devices) => {}
                Some(_) if choice.method == Method::OpaqueAndSpec => {
                    injection.cdi_devices.clear();
                    let warning =
                        problem.clone().context("only root may be able to open its nodes");
                    self.warnings.push(warning);
                }
                _ => return Err(problem.clone()),
            }
        }
        Ok(injection)
    }
}
