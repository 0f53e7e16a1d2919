//! What one resource's endpoint reports: whether it is registered, and what it has answered.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use shardgate_core::problem::Code;
use tokio::sync::Notify;

/// A kubelet admits its pods again within a second of starting, if its API server answers.
const READMISSION_TIME: Duration = Duration::from_secs(15);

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
    first_registration: OnceLock<()>,
    /// When it last registered after losing the kubelet.
    returned: ArcSwapOption<Instant>,
    counters: Counters,
    changed: Arc<Notify>,
}

impl EndpointStatus {
    pub(super) fn new(resource: &str, counters: Counters, changed: Arc<Notify>) -> Self {
        let waiting_for = ArcSwapOption::from_pointee("registering".to_owned());
        let (resource, (first_registration, returned)) = (resource.to_owned(), Default::default());
        let status =
            Self { resource, waiting_for, first_registration, returned, counters, changed };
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
        if self.first_registration.set(()).is_err() {
            self.returned.store(Some(Instant::now().into()));
        }
        self.waiting_for.store(None);
        self.changed.notify_one();
    }

    pub(crate) fn set_waiting(&self, reason: Option<&str>) {
        if self.waiting_for.swap(reason.map(|it| Arc::new(it.to_owned()))).is_none() {
            self.changed.notify_one();
        }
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

    /// Whether it has lost the kubelet, or has only just got it back.
    pub(super) fn is_readmitting(&self) -> bool {
        let is_lost = self.first_registration.get().is_some() && !self.is_registered();
        is_lost || self.returned.load().as_ref().is_some_and(|it| it.elapsed() < READMISSION_TIME)
    }

    pub(super) fn labels(&self, other: Option<(&'static str, &str)>) -> Labels {
        let all = [("resource", self.resource.as_str())].into_iter().chain(other);
        all.map(|(key, value)| (key, value.to_owned())).collect()
    }
}
