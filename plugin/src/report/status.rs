//! The node's status after one pass, and what the log says when that changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shardgate_core::config::Mode;
use shardgate_core::problem::Problem;
use shardgate_core::status::{self, Claimed, DeviceUsage};
use shardgate_core::vendor::InjectionMethod;
use shardgate_daemon::config::Reloads;

use super::holders::Holders;
use crate::model::{Device, Layout};
use crate::plan::{Entitlement, Holding, Plan, PlannedDevice, User};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct PassStatus {
    pub(crate) plan: Arc<Plan>,
    /// What an administrator should put right.
    pub(crate) warnings: BTreeSet<Problem>,
    /// Why the latest configuration is not in use.
    pub(crate) config_error: Option<String>,
    pub(crate) reloads: Reloads,
    /// Why the latest inventory is not in use.
    pub(crate) inventory_error: Option<String>,
    pub(crate) holders: Holders,
}

/// What was decided about a device, as `/v1/status` and `devices` show it. It has no holders.
pub(crate) fn describe(planned: &PlannedDevice) -> status::DeviceStatus {
    let Layout { device, rule, cordoned, .. } = &planned.layout;
    let choice = &planned.choice;
    let if_offered = |word: &str| (rule.mode != Mode::Hidden).then(|| word.to_owned());
    let fault = planned.fault();
    let withheld = planned.withheld();
    status::DeviceStatus {
        vendor: device.vendor.to_string(),
        index: device.index,
        device: device.name(),
        uuid: device.compact_uuid(),
        model: device.model.clone(),
        memory_mib: device.memory_mib,
        mig: device.mig.is_some(),
        integrated: device.integrated,
        mode: status::ReportedMode::Known(rule.mode.name()),
        resources: planned.resources(),
        retiring: planned.retiring(),
        leaving: planned.is_leaving(),
        cordoned: *cordoned,
        reserved: planned.is_reserved(),
        reservation: planned.offer.capacity.as_ref().and_then(|it| it.reservation.clone()),
        claim_error: planned.claim_problem().map(|it| it.cause.clone()),
        claim_remedy: planned.claim_problem().map(|it| it.remedy.clone()),
        withheld: withheld.as_ref().map(|it| it.cause.clone()),
        withheld_code: withheld.as_ref().map(|it| it.code.to_string()),
        withheld_remedy: withheld.map(|it| it.remedy),
        allocation: choice.allocation().and_then(|it| if_offered(it.as_str())),
        allocation_reason: if_offered(&choice.why),
        allocation_remedy: choice.problem().and_then(|it| if_offered(&it.remedy)),
        placement: planned.layout.placement().map(|it| it.to_string()),
        healthy: fault.is_none(),
        fault: fault.as_ref().map(|it| it.cause.clone()),
        fault_code: fault.as_ref().map(|it| it.code.to_string()),
        fault_remedy: fault.map(|it| it.remedy),
        fault_id: device.fault_id.clone(),
        files: planned.files(),
        holders: Vec::new(),
        claims: BTreeMap::new(),
        memory_reserved_mib: None,
        cores_reserved: None,
        enforcers: BTreeMap::new(),
        usage: None,
    }
}

impl PassStatus {
    /// `usage` is by the key of the device.
    pub(super) fn describe(
        &self,
        planned: &PlannedDevice,
        usage: Option<&BTreeMap<String, DeviceUsage>>,
    ) -> status::DeviceStatus {
        let device = &planned.layout.device;
        let holders = self.holders.of(device);
        let usage = usage.map(|all| all.get(&device.key()).cloned().unwrap_or_default());
        let mut enforcers = BTreeMap::new();
        // An init container's shard is listed again for the container that reuses it.
        let mut held = BTreeMap::new();
        for Holding { resource, id, pods, entitlement, .. } in self.plan.holdings_of(device) {
            if holders.iter().any(|holder| pods.contains(&holder.uid)) {
                held.insert((resource, id), entitlement);
                enforcers.extend(entitlement.enforcer.map(|enforcer| (id.clone(), enforcer)));
            }
        }
        for row in usage.iter().flat_map(|usage| &usage.containers) {
            enforcers.extend(row.ids.iter().filter_map(|id| Some((id.clone(), row.enforcer?))));
        }
        // The IDs of a vNPU do not say which chip it is on.
        let is_known = !matches!(planned.layout.rule.mode, Mode::Scheduled { .. });
        let sum = |part: fn(&Entitlement) -> Option<f64>| {
            let sum =
                held.values().try_fold(0.0, |sum, entitlement| Some(sum + part(entitlement)?))?;
            is_known.then_some(f64::min(sum, 1.0))
        };
        let memory = sum(|it| it.memory).zip(device.memory_mib);
        status::DeviceStatus {
            memory_reserved_mib: memory.map(|(part, mib)| (part * mib as f64).round() as u64),
            cores_reserved: sum(|it| it.cores).map(|part| (part * 1e4).round() / 1e4),
            holders: holders.to_vec(),
            enforcers,
            usage,
            claims: self.claims_on(device),
            ..describe(planned)
        }
    }

    /// What each claim has of a device, by the claim's UID.
    pub(super) fn claims_on(&self, device: &Device) -> BTreeMap<String, Claimed> {
        let claimed = |holding: &Holding| match holding.user {
            User::Claim { size, .. } => Some((holding.id.clone(), size)),
            User::Container(_) => None,
        };
        self.plan.holdings_of(device).filter_map(claimed).collect()
    }

    pub(super) fn log_changes_since(&self, earlier: &Self) {
        let mut old: BTreeMap<_, _> =
            earlier.plan.devices.iter().map(|it| (it.layout.device.key(), &**it)).collect();
        for planned in &self.plan.devices {
            log_device(planned, old.remove(&planned.layout.device.key()));
        }
        for planned in old.values() {
            tracing::warn!(device = %planned.layout.device, "a device is gone");
        }
        for warning in self.warnings.difference(&earlier.warnings) {
            tracing::warn!("{warning}");
        }
        if let Some(error) = &self.config_error
            && self.config_error != earlier.config_error
        {
            tracing::error!(%error, "the edit is not in use on this node");
        }
        if self.is_idle() && !earlier.is_idle() {
            tracing::info!("no devices; idling until some appear");
        }
    }

    fn is_idle(&self) -> bool {
        self.plan.is_complete && self.plan.devices.is_empty()
    }
}

fn log_device(planned: &PlannedDevice, before: Option<&PlannedDevice>) {
    let device = &planned.layout.device;
    let resources = planned.resources();
    if before
        .is_none_or(|before| before.resources() != resources || before.choice != planned.choice)
    {
        let mode = planned.layout.rule.mode.name();
        let why = &planned.choice.why;
        let allocation = planned.choice.allocation().map_or("none", InjectionMethod::as_str);
        if resources.is_empty() {
            tracing::info!(%device, %mode, "not offering a device");
        } else {
            tracing::info!(%device, %mode, ?resources, %allocation, why, "offering a device");
        }
    }
    match (before.map_or(0, PlannedDevice::retiring), planned.retiring()) {
        (0, ids @ 1..) => {
            tracing::info!(%device, ids, "retiring IDs; any new layout follows once they are free")
        }
        (1.., 0) => tracing::info!(%device, "no retired IDs are left"),
        _ => {}
    }
    if let Some(reason) = planned.claim_problem()
        && before.and_then(PlannedDevice::claim_problem) != Some(reason)
    {
        tracing::warn!(%device, %reason, "a device can be had whole, but can serve no slice");
    }
    match (before.and_then(PlannedDevice::fault), planned.fault()) {
        (was, Some(fault)) if was.as_ref() != Some(&fault) => {
            tracing::warn!(%device, reason = %fault, code = %fault.code, "a device is unhealthy");
        }
        (Some(_), None) => tracing::info!(%device, "a device is healthy again"),
        _ => {}
    }
}
