//! What one resource's endpoint reports: whether it is registered, and what it has answered.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use shardgate_core::reason::Code;

pub(super) type Labels = Vec<(&'static str, String)>;

#[derive(Clone)]
pub(super) struct Counters {
    pub(super) registrations: Family<Labels, Counter>,
    pub(super) allocations: Family<Labels, Counter>,
    pub(super) refusals: Family<Labels, Counter>,
}

/// The endpoint leaves the status when this is dropped.
pub(crate) struct EndpointStatus {
    pub(crate) resource: String,
    /// Why it is not registered.
    pub(super) waiting_for: ArcSwapOption<String>,
    counters: Counters,
}

impl EndpointStatus {
    pub(super) fn new(resource: &str, counters: Counters) -> Self {
        let waiting_for = ArcSwapOption::from_pointee("registering".to_owned());
        let status = Self { resource: resource.to_owned(), waiting_for, counters };
        // An alert can see a counter's first increase only if the counter starts at 0.
        drop(status.counters.registrations.get_or_create(&status.labels(None)));
        for outcome in ["granted", "refused"] {
            drop(
                status
                    .counters
                    .allocations
                    .get_or_create(&status.labels(Some(("outcome", outcome)))),
            );
        }
        status
    }

    pub(crate) fn set_registered(&self) {
        self.counters.registrations.get_or_create(&self.labels(None)).inc();
        self.waiting_for.store(None);
    }

    pub(crate) fn set_waiting(&self, reason: Option<&str>) {
        self.waiting_for.store(reason.map(|it| Arc::new(it.to_owned())));
    }

    pub(crate) fn count_allocation(&self, refusal: Option<Code>) {
        let outcome = refusal.map_or("granted", |_| "refused");
        self.counters.allocations.get_or_create(&self.labels(Some(("outcome", outcome)))).inc();
        if let Some(code) = refusal {
            self.counters.refusals.get_or_create(&self.labels(Some(("code", code.as_str())))).inc();
        }
    }

    pub(super) fn is_registered(&self) -> bool {
        self.waiting_for.load().is_none()
    }

    pub(super) fn labels(&self, other: Option<(&'static str, &str)>) -> Labels {
        let all = [("resource", self.resource.as_str())].into_iter().chain(other);
        all.map(|(key, value)| (key, value.to_owned())).collect()
    }
}
