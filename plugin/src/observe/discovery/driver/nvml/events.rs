//! The Xids that NVIDIA's driver announces.

use std::collections::BTreeSet;
use std::ffi::c_int;

use anyhow::Context as _;

use super::{Event, Nvml};
use crate::observe::discovery::driver::Xid;
use crate::observe::discovery::driver::library::{CallResult, Opaque, out, supported};

const TIMEOUT: c_int = 10;
const XID_EVENT: u64 = 0x8;
const WHOLE_DEVICE: u32 = u32::MAX;
const MAX_EVENTS_AT_ONCE: usize = 1024;

impl Nvml {
    /// An Xid is announced only once, so those that we have are returned in spite of any error.
    pub(super) fn xids(&self, set: Opaque) -> anyhow::Result<Vec<Xid>> {
        let registration = self.register(set);
        let mut xids = BTreeSet::new();
        for _ in 0..MAX_EVENTS_AT_ONCE {
            match out(|it| self.api.nvmlEventSetWait_v2(set, it, 0)) {
                Ok(event) if event.kind == XID_EVENT => xids.extend(self.attribute(&event)),
                Ok(_) => {}
                Err(failure) if failure.code == Some(TIMEOUT) || failure.unsupported => break,
                Err(_) if !xids.is_empty() => break,
                Err(failure) => return Err(failure.into()),
            }
        }
        if xids.is_empty() {
            registration.context("a device could not be registered for events")?;
        }
        Ok(xids.into_iter().collect())
    }

    /// Tries each device that is not registered yet, and returns the last failure.
    fn register(&self, set: Opaque) -> CallResult<()> {
        let (mut outcome, seen) = (Ok(()), self.seen().clone());
        for (device, _) in seen.into_iter().filter(|(_, seen)| !seen.registered) {
            // Some devices do not support events, so only probes judge their health.
            match supported(self.api.nvmlDeviceRegisterEvents(device, XID_EVENT, set)) {
                Ok(_) => self.seen().entry(device).or_default().registered = true,
                Err(failure) => outcome = Err(failure),
            }
        }
        outcome
    }

    /// An event that names no known device could be about any of them.
    fn attribute(&self, event: &Event) -> Vec<Xid> {
        let number = event.data.try_into().unwrap_or(u32::MAX);
        let ids = (event.gpu_instance, event.compute_instance);
        let instance = (ids.0 != WHOLE_DEVICE && ids.1 != WHOLE_DEVICE).then_some(ids);
        let seen = self.seen();
        match seen.get(&event.device) {
            Some(device) => vec![Xid { uuid: device.uuid.clone(), number, instance }],
            None => seen
                .values()
                .map(|it| Xid { uuid: it.uuid.clone(), number, instance: None })
                .collect(),
        }
    }
}
