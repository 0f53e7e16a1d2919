//! Works out what each container uses of each device, from the samples and the plan's holdings.
//!
//! This runs beside the reconciler and the ops port, which only ever read its latest result.

mod account;
mod history;
mod idle;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use shardgate_core::status::DeviceUsage;
use shardgate_core::view::View;
use tokio::sync::watch;

use self::history::UsageHistory;
pub(super) use self::idle::idle_pods;
use super::SharedStatus;
use crate::apply::overrun::{self, Overruns};
use crate::observe::cluster::NodeAccess;
use crate::observe::discovery::Sampling;
use crate::plan::Plan;
use crate::store::StateDir;

/// An older sample says nothing of the present, as when the vendor's library hangs.
const STALE: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_secs(5);

/// By the key of the device.
type Usage = BTreeMap<String, DeviceUsage>;

pub(crate) async fn run(
    access: Option<NodeAccess>,
    sampling: Sampling,
    mut plans: watch::Receiver<Arc<Plan>>,
    overruns: watch::Sender<Overruns>,
    status: Arc<SharedStatus>,
    store: StateDir,
) {
    let mut samples = sampling.samples.subscribe();
    let mut pods = access.map_or_else(|| watch::channel(View::Pending).1, |access| access.pods);
    let unix_time = UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut history = UsageHistory::new(store.load(), Instant::now(), unix_time);
    let mut warned = false;
    loop {
        let plan = plans.borrow_and_update().clone();
        let samples_now = samples.borrow_and_update().clone();
        let pods_now = pods.borrow_and_update().clone();
        let mut usage = Usage::new();
        let mut limits = Vec::new();
        for device in plan.devices.iter().map(|planned| &planned.layout.device) {
            let sample =
                samples_now.get(&device.key()).filter(|(taken, _)| taken.elapsed() < STALE);
            let holders = account::holders(plan.holdings_of(device), &pods_now);
            limits.extend(account::limits(device, &holders));
            let mut used = account::usage(holders, &pods_now, sample.map(|(_, sample)| &**sample));
            history.judge(device, sample.map(|(taken, _)| *taken), &mut used);
            usage.insert(device.key(), used);
        }
        history.keep_only(&usage);
        // The reconciler reports a state directory that cannot be written.
        drop(store.save(&history.idle_times(Instant::now())));
        let has_errors =
            usage.values().flat_map(|it| &it.containers).any(|it| it.limit_error.is_some());
        if has_errors && !warned {
            tracing::warn!(
                "the driver does not hold every slice to its memory; see `kubectl shardgate doctor`"
            );
        }
        warned = has_errors;
        sampling.limits.send_if_modified(|old| std::mem::replace(old, limits) != *old);
        overruns.send_replace(overrun::find(&plan, &usage));
        status.usage.store(Some(usage.into()));
        tokio::select! {
            _ = samples.changed() => {}
            _ = plans.changed() => {}
            Ok(()) = pods.changed() => {}
            () = tokio::time::sleep(TICK) => {}
        }
    }
}
