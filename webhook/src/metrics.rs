//! The webhook's metrics.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use shardgate_admission::ChangeKind;
use shardgate_daemon::config::ConfigMetrics;
use shardgate_daemon::ops::metric;

use crate::controllers::planner::PlannerMetrics;
use crate::envelope::ReviewOutcome;

const BUCKETS: [f64; 10] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0];

pub(crate) type Counters = Family<[(&'static str, &'static str); 1], Counter>;

pub(crate) struct Metrics {
    pub(crate) registry: Registry,
    pub(crate) config: ConfigMetrics,
    pub(crate) expiry: Gauge,
    /// A family without labels, so that it can be absent while the answer is unknown.
    pub(crate) registered: Family<[(&'static str, &'static str); 0], Gauge>,
    pub(crate) leader: Gauge,
    /// These two are zero on a replica that does not lead.
    pub(crate) reservations: Family<[(&'static str, &'static str); 1], Gauge>,
    pub(crate) waiting_slices: Gauge,
    pub(crate) planner: PlannerMetrics,
    pub(crate) planner_failing: Gauge,
    reviews: Counters,
    validations: Counters,
    mutations: Counters,
    duration: Histogram,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut root = Registry::with_prefix("shardgate_webhook");
        let registry = &mut root;
        let duration = Histogram::new(BUCKETS);
        registry.register("review_duration_seconds", "From request to reply", duration.clone());
        let reviews: Counters = metric(registry, "reviews", "Admission reviews, by outcome");
        let validations: Counters =
            metric(registry, "validations", "Final pods judged, by outcome");
        let mutations: Counters = metric(registry, "mutations", "Changes made to pods, by kind");
        // A series that starts at zero lets Prometheus's `rate` see the first event.
        for outcome in ReviewOutcome::ALL {
            reviews.get_or_create_owned(&[("outcome", outcome.as_str())]);
        }
        for outcome in ReviewOutcome::ALL.iter().filter(|it| **it != ReviewOutcome::Patched) {
            validations.get_or_create_owned(&[("outcome", outcome.as_str())]);
        }
        for kind in ChangeKind::ALL {
            mutations.get_or_create_owned(&[("kind", kind.as_str())]);
        }
        let expiry = "certificate_expiry_timestamp_seconds";
        Self {
            config: ConfigMetrics::register(registry),
            expiry: metric(registry, expiry, "When the serving certificate expires"),
            registered: metric(registry, "registered", "Whether the API server knows the webhook"),
            leader: metric(registry, "leader", "Whether this replica runs the planner"),
            reservations: metric(registry, "reservations", "Reservations, by state"),
            planner_failing: metric(registry, "planner_failing", "Whether its last pass failed"),
            waiting_slices: metric(registry, "waiting_slices", "Pods whose claims find no room"),
            planner: PlannerMetrics::register(registry),
            reviews,
            validations,
            mutations,
            duration,
            registry: root,
        }
    }

    pub(crate) fn count_validation(&self, outcome: ReviewOutcome) {
        self.validations.get_or_create(&[("outcome", outcome.as_str())]).inc();
    }

    pub(crate) fn count(&self, outcome: ReviewOutcome, changes: &[ChangeKind], took: Duration) {
        self.reviews.get_or_create(&[("outcome", outcome.as_str())]).inc();
        for kind in changes {
            self.mutations.get_or_create(&[("kind", kind.as_str())]).inc();
        }
        self.duration.observe(took.as_secs_f64());
    }
}
