//! Works out what each container uses of each device, and acts on a slice that uses too much.
//!
//! This runs beside the reconciler and the ops port, which only ever read its latest result.
//! `account` and `history` decide, and `overrun` makes the calls.

mod account;
mod history;
mod overrun;
mod pods;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_core::status::DeviceUsage;
use shardgate_k8s::watch::View;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::history::History;
use super::SharedStatus;
use crate::observe::cluster::Access;
use crate::observe::discovery::Sampling;

/// An older sample says nothing of the present, as when the vendor's library hangs.
const STALE: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_secs(5);

/// By the key of the device.
type Usage = BTreeMap<String, DeviceUsage>;

pub(crate) async fn run(access: Option<Access>, sampling: Sampling, status: Arc<SharedStatus>) {
    let (mut samples, mut statuses) = (sampling.samples.subscribe(), status.node.subscribe());
    let (overruns, mut tasks) = (watch::Sender::default(), JoinSet::new());
    let mut pods = match access {
        Some(access) => {
            tasks.spawn(overrun::act(access.clone(), overruns.subscribe(), status.clone()));
            pods::follow(&access)
        }
        None => watch::channel(View::Pending).1,
    };
    let (mut history, mut warned) = (History::default(), false);
    loop {
        let (node, now) = (statuses.borrow_and_update().clone(), Instant::now());
        let (samples_now, pods_now) =
            (samples.borrow_and_update().clone(), pods.borrow_and_update().clone());
        let (mut usage, mut limits) = (Usage::new(), Vec::new());
        for device in node.devices.iter().map(|planned| &planned.layout.device) {
            let sample = samples_now.get(&device.key()).filter(|(taken, _)| now - *taken < STALE);
            let holders = account::holders(device, node.holders.holdings(), &pods_now);
            limits.extend(account::limits(device, &holders));
            let mut used = account::usage(holders, &pods_now, sample.map(|(_, sample)| &**sample));
            history.judge(device, sample.map(|(taken, _)| *taken), &mut used);
            usage.insert(device.key(), used);
        }
        history.keep_only(&usage);
        let has_errors =
            usage.values().flat_map(|it| &it.containers).any(|it| it.limit_error.is_some());
        if has_errors && !warned {
            tracing::warn!(
                "the driver does not hold every slice to its memory; see `kubectl shardgate doctor`"
            );
        }
        warned = has_errors;
        sampling.limits.send_if_modified(|old| std::mem::replace(old, limits) != *old);
        overruns.send_replace(overrun::find(&node, &usage));
        status.usage.store(Some(usage.into()));
        tokio::select! {
            _ = samples.changed() => {}
            _ = statuses.changed() => {}
            Ok(()) = pods.changed() => {}
            () = tokio::time::sleep(TICK) => {}
        }
    }
}
