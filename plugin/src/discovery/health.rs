//! Turns probes into health: a fault counts at once, and a recovery only once it has lasted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use shardgate_core::reason::Reason;

use crate::model::{Device, DeviceFiles, DeviceWithFiles, Missing};
use crate::store::Stored;

/// Each relapse doubles the quiet period, up to this many times.
const MAX_DOUBLINGS: u32 = 4;

/// Each device's record, by [`Device::key`]. It is stored, but a restart resets any quiet period.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Health(BTreeMap<String, Record>);

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    #[serde(flatten, with = "crate::model::stored_fault")]
    fault: Option<Reason>,
    /// How many faults the device has had since it was last healthy for a long time.
    strikes: u32,
    /// A missing device node is a fault only if it once existed, since nodes appear late at boot.
    had_nodes: bool,
    #[serde(skip)]
    passing_since: Option<Instant>,
}

impl Stored for Health {
    const FILE: &str = "health.json";
}

impl Health {
    pub(crate) fn judge_all(&mut self, devices: &mut [DeviceWithFiles], quiet: Duration) {
        let now = Instant::now();
        devices.iter_mut().for_each(|(device, files)| self.judge(device, files, quiet, now));
    }

    /// Replaces the latest probe's fault with the one that is reported to the kubelet.
    fn judge(
        &mut self,
        device: &mut Device,
        files: &Result<DeviceFiles, Missing>,
        quiet: Duration,
        now: Instant,
    ) {
        let record = self.0.entry(device.key()).or_default();
        record.had_nodes |= files.is_ok();
        let vanished = match files {
            Err(missing @ Missing::Node(_)) if record.had_nodes => Some(missing.clone().into()),
            _ => None,
        };
        if let Some(fault) = device.fault.take().or(vanished) {
            record.strikes = record.strikes.saturating_add(record.fault.is_none().into());
            (record.fault, record.passing_since) = (Some(fault), None);
        } else {
            let passing = now - *record.passing_since.get_or_insert(now);
            let needed = quiet * 2u32.pow(record.strikes.saturating_sub(1).min(MAX_DOUBLINGS));
            record.fault.take_if(|_| passing >= needed);
            if passing >= needed + quiet * 2u32.pow(MAX_DOUBLINGS) {
                record.strikes = 0;
            }
        }
        device.fault.clone_from(&record.fault);
    }

    /// Forgets devices without strikes, and that healthy ones had their nodes. After a reboot, a
    /// node that is merely late then causes no fault.
    pub(crate) fn after_restart(mut self) -> Self {
        self.0.retain(|_, record| record.strikes > 0);
        self.0.values_mut().for_each(|record| record.had_nodes &= record.fault.is_some());
        self
    }
}

#[cfg(test)]
mod tests {
    use shardgate_core::reason::Code;
    use shardgate_core::vendor::Vendor;

    use super::*;

    /// One character a second: `x` is a fault, `n` a missing node, and `R` a restart.
    fn check(probes: &str, expected: &str) {
        let (mut health, start) = (Health::default(), Instant::now());
        let verdicts = (0..).zip(probes.chars()).map(|(second, probe)| {
            if probe == 'R' {
                let stored = serde_json::to_string(&health).unwrap();
                health = serde_json::from_str::<Health>(&stored).unwrap().after_restart();
                return 'R';
            }
            let mut device = Device::new(Vendor::Nvidia, 0, "a".into());
            device.fault = (probe == 'x').then(|| Code::Xid.with("Xid 79"));
            let files = if probe == 'n' {
                Err(Missing::Node("/dev/a".into()))
            } else {
                Ok(DeviceFiles::default())
            };
            health.judge(
                &mut device,
                &files,
                Duration::from_secs(2),
                start + Duration::from_secs(second),
            );
            if device.fault.is_some() { '#' } else { '.' }
        });
        assert_eq!(String::from_iter(verdicts), expected, "{probes}");
    }

    #[test]
    fn returns_after_a_quiet_period() {
        check(".xx....", ".####..");
        check(".x.x.x....", ".#######..");
    }

    #[test]
    fn each_relapse_waits_twice_as_long() {
        check("x...x.....x..........", "###.#####.#########..");
    }

    #[test]
    fn a_long_calm_clears_the_record() {
        let calm = ".".repeat(33);
        check(&format!("x..{calm}x..."), &format!("###{calm}###."));
    }

    #[test]
    fn a_restart_forgets_no_fault() {
        check("x.R....", "##R##..");
        check(".nRnn...", ".#R####.");
    }

    #[test]
    fn a_late_node_is_no_fault_and_a_vanished_one_is() {
        check("nn.n...", "...###.");
        check(".Rn.", ".R..");
    }
}
