//! Whether each endpoint is registered with the kubelet, and what it has answered.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, ArcSwapOption};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use shardgate_core::problem::Code;
use tokio::sync::Notify;

/// A kubelet admits its pods again within a second of starting, if its API server answers.
const READMISSION_TIME: Duration = Duration::from_secs(15);

pub(crate) type MetricLabels = Vec<(&'static str, String)>;

/// Those of the device plugins, and that of the DRA driver.
#[derive(Default)]
pub(crate) struct EndpointStates {
    states: ArcSwap<Vec<Weak<EndpointState>>>,
    changed: Notify,
    pub(crate) registrations: Family<MetricLabels, Counter>,
    pub(crate) allocations: Family<MetricLabels, Counter>,
    pub(crate) refusals: Family<MetricLabels, Counter>,
}

/// The endpoint is forgotten when this is dropped.
pub(crate) struct EndpointState {
    pub(crate) resource: String,
    /// Why it is not registered.
    waiting_for: ArcSwapOption<String>,
    first_registration: OnceLock<()>,
    /// When it last registered after losing the kubelet.
    returned: ArcSwapOption<Instant>,
    all: Arc<EndpointStates>,
}

impl EndpointStates {
    pub(super) fn add(self: &Arc<Self>, resource: &str) -> Arc<EndpointState> {
        let state = Arc::new(EndpointState {
            resource: resource.to_owned(),
            waiting_for: ArcSwapOption::from_pointee("registering".to_owned()),
            first_registration: OnceLock::new(),
            returned: ArcSwapOption::empty(),
            all: self.clone(),
        });
        // An alert can see a counter's first increase only if the counter starts at 0.
        drop(self.registrations.get_or_create(&state.labels(None)));
        for outcome in ["granted", "refused"] {
            drop(self.allocations.get_or_create(&state.labels(Some(("outcome", outcome)))));
        }
        // The reconciler and the DRA driver add theirs from different threads.
        self.states.rcu(|states| {
            let live = states.iter().filter(|it| it.strong_count() > 0).cloned();
            Vec::from_iter(live.chain([Arc::downgrade(&state)]))
        });
        state
    }

    pub(crate) fn current(&self) -> Vec<Arc<EndpointState>> {
        self.states.load().iter().filter_map(Weak::upgrade).collect()
    }

    /// Resolves when an endpoint has gained or lost the kubelet.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Whether a restarted kubelet may be admitting its pods again.
    pub(crate) fn is_readmitting(&self) -> bool {
        self.current().iter().any(|state| state.is_readmitting())
    }

    /// Says why the kubelet lacks one of our endpoints.
    pub(crate) fn waiting_for(&self) -> Option<String> {
        self.current().iter().find_map(|state| {
            let reason = state.waiting_for.load_full()?;
            Some(format!("{} is not registered: {reason}", state.resource))
        })
    }
}

impl EndpointState {
    pub(super) fn set_registered(&self) {
        self.all.registrations.get_or_create(&self.labels(None)).inc();
        if self.first_registration.set(()).is_err() {
            self.returned.store(Some(Instant::now().into()));
        }
        self.waiting_for.store(None);
        self.all.changed.notify_one();
    }

    pub(super) fn set_waiting(&self, reason: Option<&str>) {
        if self.waiting_for.swap(reason.map(|it| Arc::new(it.to_owned()))).is_none() {
            self.all.changed.notify_one();
        }
    }

    pub(super) fn count_allocation(&self, refusal: Option<Code>) {
        let outcome = refusal.map_or("granted", |_| "refused");
        self.all.allocations.get_or_create(&self.labels(Some(("outcome", outcome)))).inc();
        if let Some(code) = refusal {
            self.all.refusals.get_or_create(&self.labels(Some(("code", code.as_str())))).inc();
        }
    }

    pub(crate) fn is_registered(&self) -> bool {
        self.waiting_for.load().is_none()
    }

    pub(crate) fn labels(&self, other: Option<(&'static str, &str)>) -> MetricLabels {
        let all = [("resource", self.resource.as_str())].into_iter().chain(other);
        all.map(|(key, value)| (key, value.to_owned())).collect()
    }

    /// Whether it has lost the kubelet, or has only just got it back.
    fn is_readmitting(&self) -> bool {
        let is_lost = self.first_registration.get().is_some() && !self.is_registered();
        is_lost || self.returned.load().as_ref().is_some_and(|it| it.elapsed() < READMISSION_TIME)
    }
}
