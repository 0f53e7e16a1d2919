//! Turns probes and Xids into health. A fault counts at once, and a recovery only once it has
//! lasted. Nothing here does I/O or reads a clock.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use shardgate_core::config::{Config, XidAction};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::short_hash;

use super::driver::Xid;
use crate::model::{Device, DeviceFiles, DeviceWithFiles, Missing};
use crate::store::Stored;

/// Each relapse doubles the quiet period, up to this many times.
const MAX_DOUBLINGS: u32 = 4;

/// The record of each device by [`Device::key`], and of each MIG instance that has had a fault.
/// It is stored, but a restart resets any quiet period.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Health(BTreeMap<String, Record>);

/// What counts beside the devices' own probes.
pub(crate) struct Evidence<'a> {
    pub(crate) config: &'a Config,
    pub(crate) xids: Vec<Xid>,
    /// The IDs of the faults that an administrator has cleared.
    pub(crate) cleared: &'a [String],
    pub(crate) boot_id: Option<String>,
    pub(crate) now: Instant,
    /// It only serves to give each fault an ID of its own.
    pub(crate) date: SystemTime,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    #[serde(flatten, with = "crate::model::stored_fault")]
    fault: Option<Problem>,
    /// How many faults the device has had since it was last healthy for a long time.
    strikes: u32,
    /// A missing device node is a fault only if it once existed, since nodes appear late at boot.
    had_nodes: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    needs_reset: Option<ResetFault>,
    #[serde(skip)]
    passing_since: Option<Instant>,
}

/// A fault that no probe can see the end of.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ResetFault {
    xids: BTreeSet<u32>,
    /// An administrator clears a fault by this. Each Xid renews it, so no request clears a later Xid.
    id: String,
    boot_id: Option<String>,
}

impl Stored for Health {
    const FILE: &str = "health.json";
}

impl Health {
    /// Replaces the latest probe's faults with those that are reported to the kubelet.
    pub(crate) fn judge_all(&mut self, devices: &mut [DeviceWithFiles], evidence: &Evidence<'_>) {
        for (device, files) in devices {
            let record = self.0.entry(device.key()).or_default();
            record.needs_reset.take_if(|fault| fault.has_ended(evidence));
            self.apply_xids(device, evidence);
            self.judge(device, files, evidence);
            self.judge_instances(device, evidence);
        }
    }

    /// Forgets devices without faults, and that healthy ones had their nodes. After a reboot, a
    /// node that is merely late then causes no fault.
    pub(crate) fn after_restart(mut self) -> Self {
        self.0.retain(|_, record| record.strikes > 0 || record.needs_reset.is_some());
        self.0.values_mut().for_each(|record| record.had_nodes &= record.fault.is_some());
        self
    }

    fn apply_xids(&mut self, device: &mut Device, evidence: &Evidence<'_>) {
        for Xid { number, instance, .. } in evidence.xids.iter().filter(|it| it.uuid == device.uuid)
        {
            let fault = Problem::usual(Code::Xid, format!("Xid {number}"));
            let mut instances = device.mig.iter_mut().flatten();
            let instance =
                instances.find(|it| Some((it.gpu_instance, it.compute_instance)) == *instance);
            match (evidence.config.node.xids.action(*number, device.reports_recovery), instance) {
                (XidAction::Ignore, _) => {}
                (XidAction::Transient, Some(instance)) => instance.fault = Some(fault),
                (XidAction::Transient | XidAction::AskDriver, _) => {
                    _ = device.fault.get_or_insert(fault)
                }
                (XidAction::Reset, _) => {
                    let record = self.0.entry(device.key()).or_default();
                    let fault = record.needs_reset.get_or_insert_default();
                    fault.xids.insert(*number);
                    fault.id = short_hash(&format!("{} {:?}", device.key(), evidence.date), 12);
                    fault.boot_id.clone_from(&evidence.boot_id);
                }
            }
        }
    }

    fn judge(
        &mut self,
        device: &mut Device,
        files: &Result<DeviceFiles, Missing>,
        evidence: &Evidence<'_>,
    ) {
        let record = self.0.entry(device.key()).or_default();
        record.had_nodes |= files.is_ok();
        let vanished = match files {
            Err(missing @ Missing::Node(_)) if record.had_nodes => Some(missing.clone().into()),
            _ => None,
        };
        device.fault = record.advance(device.fault.take().or(vanished), evidence);
        if let Some(ResetFault { xids, id, .. }) = &record.needs_reset {
            let xids = Vec::from_iter(xids.iter().map(|xid| format!("Xid {xid}")));
            let remedy =
                "reboot the node, or reset the device and run `kubectl shardgate clear-fault`";
            device.fault = Some(Problem::new(Code::ResetNeeded, xids.join(", "), remedy));
            device.fault_id = Some(id.clone());
        }
    }

    fn judge_instances(&mut self, device: &mut Device, evidence: &Evidence<'_>) {
        let prefix = format!("{}/", device.key());
        let mut earlier =
            BTreeMap::from_iter(self.0.extract_if(.., |key, _| key.starts_with(&prefix)));
        for instance in device.mig.iter_mut().flatten() {
            let key = format!("{prefix}{}", instance.uuid);
            let mut record = earlier.remove(&key).unwrap_or_default();
            instance.fault = record.advance(instance.fault.take(), evidence);
            self.0.extend((record.strikes > 0).then_some((key, record)));
        }
    }
}

impl Record {
    /// Takes the latest probe's fault, and returns the one that stands.
    fn advance(&mut self, probed: Option<Problem>, evidence: &Evidence<'_>) -> Option<Problem> {
        let (quiet, now): (Duration, _) = (evidence.config.node.quiet_period.0, evidence.now);
        if probed.is_some() {
            self.strikes = self.strikes.saturating_add(self.fault.is_none().into());
            self.fault = probed;
            self.passing_since = None;
        } else {
            let passing = now - *self.passing_since.get_or_insert(now);
            let needed = quiet * 2u32.pow(self.strikes.saturating_sub(1).min(MAX_DOUBLINGS));
            self.fault.take_if(|_| passing >= needed);
            if passing >= needed + quiet * 2u32.pow(MAX_DOUBLINGS) {
                self.strikes = 0;
            }
        }
        self.fault.clone()
    }
}

impl ResetFault {
    fn has_ended(&self, evidence: &Evidence<'_>) -> bool {
        let boots = self.boot_id.as_ref().zip(evidence.boot_id.as_ref());
        let is_ignored =
            |xid: &u32| evidence.config.node.xids.action(*xid, false) == XidAction::Ignore;
        boots.is_some_and(|(then, now)| then != now)
            || evidence.cleared.contains(&self.id)
            || self.xids.iter().all(is_ignored)
    }
}
