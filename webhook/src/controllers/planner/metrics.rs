//! What the leader counts as it plans.

use std::collections::HashSet;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use shardgate_core::text::Interned;
use shardgate_daemon::ops::metric;
use shardgate_planner::objects::Pod;
use shardgate_planner::{Action, Snapshot};

use crate::metrics::Counters;

const WAIT_BUCKETS: [f64; 10] = [2.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0, 14400.0];
const PLAN_BUCKETS: [f64; 7] = [0.001, 0.01, 0.05, 0.1, 0.25, 1.0, 5.0];

#[derive(Clone)]
pub(crate) struct PlannerMetrics {
    pub(super) actions: Counters,
    pub(super) preemptions: Counter,
    pub(super) reclaims: Counter,
    pub(super) plans: Histogram,
    waits: Histogram,
}

/// The UIDs of the slices' pods that have had to wait, until they are bound or gone.
#[derive(Default)]
pub(super) struct Waits(HashSet<Interned>);

impl PlannerMetrics {
    pub(crate) fn register(registry: &mut Registry) -> Self {
        let actions: Counters =
            metric(registry, "planner_actions", "What the planner has done, by action");
        // A series that starts at zero lets Prometheus's `rate` see the first event.
        for name in Action::NAMES {
            actions.get_or_create_owned(&[("action", name)]);
        }
        let plans = Histogram::new(PLAN_BUCKETS);
        registry.register("plan_duration_seconds", "The time that one plan takes", plans.clone());
        let waits = Histogram::new(WAIT_BUCKETS);
        let help = "From creation to binding, of the slices that found no room at first";
        registry.register("slice_wait_seconds", help, waits.clone());
        Self {
            actions,
            preemptions: metric(registry, "preemptions", "Pods evicted for a higher priority"),
            reclaims: metric(registry, "reclaims", "Idle pods evicted for a waiting one"),
            plans,
            waits,
        }
    }
}

impl Waits {
    pub(super) fn update(
        &mut self,
        metrics: &PlannerMetrics,
        snapshot: &Snapshot,
        waiting: &[&Pod],
        now: Duration,
    ) {
        self.0.extend(waiting.iter().map(|pod| pod.uid.clone()));
        self.0.retain(|uid| match snapshot.pods.get(uid) {
            Some(pod) if pod.node.is_some() => {
                metrics.waits.observe(now.saturating_sub(pod.created).as_secs_f64());
                false
            }
            pod => pod.is_some() || !snapshot.pods.is_known(),
        });
    }
}
