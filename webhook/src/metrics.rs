//! The webhook's metrics.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use shardgate_daemon::config::ConfigMetrics;
use shardgate_daemon::ops::metric;

use crate::mutation::ChangeKind;
use crate::review::Outcome;

const BUCKETS: [f64; 10] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0];

pub(crate) struct Metrics {
    pub(crate) registry: Registry,
    pub(crate) config: ConfigMetrics,
    pub(crate) expiry: Gauge,
    reviews: BTreeMap<Outcome, Counter>,
    mutations: BTreeMap<ChangeKind, Counter>,
    duration: Histogram,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let mut root = Registry::with_prefix("shardgate_webhook");
        let (registry, duration) = (&mut root, Histogram::new(BUCKETS));
        registry.register("review_duration_seconds", "From request to reply", duration.clone());
        let reviews = metric(registry, "reviews", "Admission reviews, by outcome");
        let mutations = metric(registry, "mutations", "Changes made to pods, by kind");
        let expiry = "certificate_expiry_timestamp_seconds";
        Self {
            config: ConfigMetrics::register(registry),
            expiry: metric(registry, expiry, "When the serving certificate expires"),
            reviews: series(reviews, "outcome", Outcome::ALL),
            mutations: series(mutations, "kind", ChangeKind::ALL),
            duration,
            registry: root,
        }
    }

    pub(crate) fn count(&self, outcome: Outcome, changes: &[ChangeKind], took: Duration) {
        let mutations = changes.iter().filter_map(|kind| self.mutations.get(kind));
        mutations.chain(self.reviews.get(&outcome)).for_each(|counter| _ = counter.inc());
        self.duration.observe(took.as_secs_f64());
    }
}

/// A series that starts at zero lets `rate` see the first event.
fn series<K: Copy + Ord + Into<&'static str>>(
    family: Family<[(&'static str, &'static str); 1], Counter>,
    label: &'static str,
    values: &[K],
) -> BTreeMap<K, Counter> {
    values.iter().map(|&it| (it, family.get_or_create_owned(&[(label, it.into())]))).collect()
}
