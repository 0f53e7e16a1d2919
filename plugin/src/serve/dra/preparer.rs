//! Holds the prepared claims, and keeps their CDI spec and files on the host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::Value;
use shardgate_core::problem::{Code, Problem};
use shardgate_k8s::retry::LastError;
use tokio::sync::Notify;

use super::fit::{self, lost, no_room};
use crate::apply::files::Writer;
use crate::model::{Injected, PreparedClaim, PreparedClaims};
use crate::observe::Observed;
use crate::observe::discovery::is_pod_running;
use crate::observe::host::Enforcers;
use crate::plan::PlannedDevice;
use crate::plan::inject::enforcer::{self, DeviceQuota, Provision, Site};
use crate::plan::inject::spec::{self, OwnSpec};
use crate::plan::inject::{Injection, Method, RequiredFiles};
use crate::serve::Interlock;
use crate::store::StateDir;

/// A CDI device needs at least one edit, and the kubelet replays its name for as long as the pod runs.
const CLAIM_VARIABLE: &str = "SHARDGATE_CLAIM";
/// The container runtime parses every spec again when one changes, so claims in a burst share a write.
const WRITE_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Preparer {
    claims: PreparedClaims,
    /// The devices, by their names in the slice, of the claims that bound pods are waiting for.
    pub(super) awaited: BTreeSet<String>,
    /// The claims whose prepare this process has answered. An earlier one may have died just before.
    pub(super) answered: BTreeSet<String>,
    /// The claims whose answers name what is not on the host yet.
    unwritten: BTreeSet<String>,
    /// When those should be written. After a quiet time that is at once.
    pub(super) next_write: Instant,
    /// Whether the spec on the host has claims that our record has lost. Their pods may be about to
    /// start, so the spec and its files stay as they are until those claims have been read again.
    pub(super) is_recovering: bool,
    devices: Vec<Arc<PlannedDevice>>,
    /// By device, the UID of the last pod that had it whole. If force-deleted, that may still run.
    whole_holders: BTreeMap<String, String>,
    /// When the node was observed for the plan of those devices.
    planned_at: Instant,
    /// Signals that a claim is waiting for a newer plan.
    pub(super) plan_wanted: Arc<Notify>,
    interlock: Interlock,
    enforcers: Enforcers,
    writer: Writer,
    store: StateDir,
    store_error: LastError,
}

impl Preparer {
    pub(crate) fn new(writer: Writer, store: StateDir, interlock: Interlock) -> Self {
        let claims: PreparedClaims = store.load();
        interlock.set_claimed(claims.devices());
        let spec = fs::read(writer.cdi_dir.join(spec::CLAIMS_FILE)).unwrap_or_default();
        let spec: Value = serde_json::from_slice(&spec).unwrap_or_default();
        let mut listed =
            spec["devices"].as_array().into_iter().flatten().filter_map(|it| it["name"].as_str());
        Self {
            is_recovering: listed.any(|uid| !claims.0.contains_key(uid)),
            claims,
            awaited: BTreeSet::new(),
            answered: BTreeSet::new(),
            unwritten: BTreeSet::new(),
            next_write: Instant::now(),
            devices: Vec::new(),
            whole_holders: BTreeMap::new(),
            planned_at: Instant::now(),
            plan_wanted: Arc::default(),
            interlock,
            enforcers: Enforcers::default(),
            writer,
            store,
            store_error: LastError::default(),
        }
    }

    pub(super) fn claims(&self) -> &PreparedClaims {
        &self.claims
    }

    /// Takes a complete plan, and puts back the files that a reboot has wiped.
    ///
    /// If a claim has reached another device since the node was `observed`, the plan could be
    /// giving that device to others, so it is refused.
    pub(super) fn update(
        &mut self,
        devices: &[Arc<PlannedDevice>],
        observed: &Observed,
        observed_at: Instant,
    ) -> bool {
        if !self.claimed().is_subset(&observed.dra.claimed) {
            return false;
        }
        self.devices = devices.to_vec();
        self.whole_holders.extend(devices.iter().filter_map(|planned| {
            let holder = planned.offer.capacity.as_ref()?.whole_holder.clone()?;
            Some((planned.layout.device.key(), holder))
        }));
        self.planned_at = observed_at;
        self.enforcers = observed.host.enforcers.clone();
        // The next prepare reports a failure, to the pod that it concerns.
        drop(self.write());
        true
    }

    pub(crate) fn has_claims(&self) -> bool {
        !self.claims.0.is_empty() || self.is_recovering
    }

    pub(super) fn knows(&self, uid: &str) -> bool {
        self.claims.0.contains_key(uid)
    }

    /// The keys of the devices that claims have, or wait for.
    pub(super) fn claimed(&self) -> BTreeSet<String> {
        let devices = self.devices.iter().map(|planned| &planned.layout.device);
        let awaited = devices.filter(|device| self.awaited.contains(&device.published_name()));
        awaited.map(|device| device.key()).chain(self.claims.devices()).collect()
    }

    /// Counts a claim against its devices. Doing so again changes nothing.
    pub(super) fn admit(&mut self, claim: &ResourceClaim) -> Result<(), Problem> {
        let uid = claim.metadata.uid.clone().unwrap_or_default();
        if !self.knows(&uid) {
            if self.is_recovering {
                return Err(no_room("the plugin is still reading the node's other claims"));
            }
            let claim = fit::fit(claim, &self.devices, &self.claims)?;
            self.check_health(&claim)?;
            self.take_devices(&claim)?;
            self.claims.0.insert(uid, claim);
        }
        Ok(())
    }

    /// Counts the claim of a pod that already runs, after our record of it was lost.
    pub(super) fn recover(&mut self, claim: &ResourceClaim) -> Result<(), Problem> {
        let uid = claim.metadata.uid.clone().unwrap_or_default();
        if !self.knows(&uid) {
            let claim = fit::fit(claim, &self.devices, &self.claims)?;
            self.claims.0.insert(uid, PreparedClaim { is_recovered: true, ..claim });
        }
        self.write()
    }

    pub(super) fn finish_recovery(&mut self) {
        self.is_recovering = false;
        drop(self.write());
    }

    /// Returns an admitted claim's devices and CDI names, which hold after [`Self::commit`].
    pub(super) fn inject(&mut self, uid: &str) -> Result<(Vec<String>, Vec<String>), Problem> {
        let injected = self.injection(self.claims.0.get(uid).ok_or_else(released)?)?;
        let cdi_names = injected.cdi_devices.clone().into_iter().chain([spec::claim_name(uid)]);
        let claim = self.claims.0.get_mut(uid).ok_or_else(released)?;
        claim.is_recovered = false;
        claim.injected = Some(injected);
        self.unwritten.insert(uid.to_owned());
        let claim = &self.claims.0[uid];
        let devices = claim.parts.iter().flat_map(|part| self.device(&part.device));
        let names = devices.map(|planned| planned.layout.device.published_name()).collect();
        Ok((names, cdi_names.collect()))
    }

    /// Writes an injected claim's files, unless they were written with another's.
    pub(super) fn commit(&mut self, uid: &str) -> Result<(), Problem> {
        if !self.knows(uid) {
            return Err(released());
        }
        if self.unwritten.contains(uid) {
            self.next_write = Instant::now() + WRITE_PAUSE;
            self.write()?;
        }
        self.answered.insert(uid.to_owned());
        Ok(())
    }

    /// Records which pods use each claim now. One that has none keeps its last, which may still be ending.
    pub(super) fn set_pods(&mut self, users: &BTreeMap<String, BTreeSet<String>>) {
        let mut has_changed = false;
        for (uid, claim) in &mut self.claims.0 {
            if let Some(pods) =
                users.get(uid).filter(|pods| !pods.is_empty() && **pods != claim.pods)
            {
                claim.pods = pods.clone();
                has_changed = true;
            }
        }
        if has_changed {
            drop(self.write());
        }
    }

    /// A claim stays while its containers run. The kubelet's sweep unprepares a force-deleted pod's
    /// claims without waiting for them.
    pub(super) fn release(&mut self, is_over: impl Fn(&str, &PreparedClaim) -> bool) {
        let is_free = |uid: &String, claim: &mut PreparedClaim| {
            is_over(uid, claim)
                && !claim.pods.iter().any(|pod| is_pod_running(&self.writer.host, pod))
        };
        if self.claims.0.extract_if(.., is_free).count() > 0 {
            self.answered.retain(|uid| self.claims.0.contains_key(uid));
            drop(self.write());
        }
    }

    fn device(&self, key: &str) -> Result<&PlannedDevice, Problem> {
        let found = self.devices.iter().find(|planned| planned.layout.device.key() == key);
        found.map(|it| &**it).ok_or_else(|| lost(Code::DeviceGone, format!("{key} is gone")))
    }

    /// Fails unless a recent plan shows that no pod can have the claim's devices whole.
    fn take_devices(&self, claim: &PreparedClaim) -> Result<(), Problem> {
        for part in &claim.parts {
            let planned = self.device(&part.device)?;
            if !planned.offer.capacity.as_ref().is_some_and(|capacity| capacity.is_open) {
                let device = &planned.layout.device;
                let cause = format!("{device} was withdrawn just as the claim was given it");
                let remedy = "wait for it, or create the pod again to get another";
                return Err(Problem::new(Code::NoRoom, cause, remedy));
            }
            let last = self.whole_holders.get(&part.device);
            if last.is_some_and(|pod| is_pod_running(&self.writer.host, pod)) {
                return Err(no_room("the pod that had the device whole has not ended yet"));
            }
        }
        let devices = claim.parts.iter().map(|part| part.device.clone());
        if !self.interlock.claim(devices.collect(), self.planned_at) {
            self.plan_wanted.notify_one();
            return Err(no_room("the plugin has yet to see who holds the device"));
        }
        Ok(())
    }

    fn check_health(&self, claim: &PreparedClaim) -> Result<(), Problem> {
        for part in &claim.parts {
            let planned = self.device(&part.device)?;
            let device = &planned.layout.device;
            if let Some(fault) = planned.own_fault() {
                let remedy = "wait for it, or create the pod again to get another";
                let cause = format!("{device} cannot be used: {}", fault.cause);
                return Err(Problem::new(fault.code, cause, remedy));
            }
        }
        Ok(())
    }

    /// How a claim's devices would be injected now.
    fn injection(&self, claim: &PreparedClaim) -> Result<Injected, Problem> {
        let mut injection = Injection::default();
        for part in &claim.parts {
            let planned = self.device(&part.device)?;
            let device = &planned.layout.device;
            let left = || lost(Code::UnknownId, format!("{device} is no longer dynamic"));
            let capacity = planned.offer.capacity.as_ref().ok_or_else(left)?;
            injection.merge(capacity.injection.as_ref().map_err(Problem::clone)?);
        }
        // Beside CDI names, the list of devices is only for a runtime that drops those names.
        if injection.cdi_devices.is_empty() {
            injection.edits.env = injection.variables();
        }
        Ok(Injected { edits: injection.edits, cdi_devices: injection.cdi_devices })
    }

    /// A claim's own CDI device, and the files that it mounts.
    fn entry(&self, uid: &str, claim: &PreparedClaim) -> Result<Provision, Problem> {
        let now = self.injection(claim)?;
        // After a change of method, the kubelet still replays the names of the earlier one.
        let earlier = claim.injected.clone().filter(|it| it.cdi_devices != now.cdi_devices);
        let mut edits = earlier.unwrap_or(now).edits;
        let mut slices = Vec::new();
        let mut method = Method::Opaque;
        for part in &claim.parts {
            let planned = self.device(&part.device)?;
            let device = &planned.layout.device;
            slices.extend(part.quota.as_ref().map(|quota| DeviceQuota { device, quota }));
            method = planned.choice.method;
        }
        let directory = self.writer.host.host_path(&self.writer.slices_dir);
        let site = Site { name: uid, directory: &directory, enforcers: &self.enforcers, method };
        let provision = enforcer::provision_slices(&slices, site);
        edits.merge(&provision.edits);
        edits.env.insert(CLAIM_VARIABLE.to_owned(), claim.name.clone());
        Ok(Provision { edits, ..provision })
    }

    /// A claim that cannot be injected is left out of the spec, so its containers do not restart.
    fn write(&mut self) -> Result<(), Problem> {
        self.interlock.set_claimed(self.claims.devices());
        if self.is_recovering || !self.has_claims() && !self.store.has::<PreparedClaims>() {
            return Ok(());
        }
        // A lost record is recovered from the running pods, so a full disk refuses no claim.
        if let Some(error) = self.store_error.news(&self.store.save(&self.claims)) {
            tracing::warn!(%error, "a restart will have to recover the claims");
        }
        let mut required = RequiredFiles::default();
        let mut edits = BTreeMap::new();
        for (uid, claim) in &self.claims.0 {
            if let Ok(own) = self.entry(uid, claim) {
                required.of_slices.extend(own.files);
                required.limits.extend(own.limits);
                edits.insert(uid.clone(), own.edits);
            }
        }
        if edits.is_empty() {
            required.obsolete_specs.push(spec::CLAIMS_FILE.to_owned());
        } else {
            required.specs.push(OwnSpec::of_claims(&edits));
        }
        let failure = self.writer.write(&required).pop().map(|failure| failure.problem);
        // A running container may still use the files of a claim that was left out.
        if edits.len() == self.claims.0.len() {
            self.writer.remove_others(&required);
        }
        failure.map_or(Ok(()), Err).inspect(|()| self.unwritten.clear())
    }
}

fn released() -> Problem {
    lost(Code::InvalidClaim, "the claim was released meanwhile")
}
