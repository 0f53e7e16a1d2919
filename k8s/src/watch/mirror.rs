//! Keeps one [`View`] in step with the API server.

use std::collections::BTreeMap;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt as _;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, ResourceExt as _};
use shardgate_core::view::View;
use tokio::sync::watch;
use tokio::time::timeout;

use super::allowance::Allowances;
use super::condition::Condition;
use super::failure::{Failure, Progress};
use super::{ApiObject, Kept};
use crate::api::{SMALL_PAGE, root_cause};
use crate::retry::{Backoff, LONGEST_PAUSE_IN_OUTAGE};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// A watch has worked if it lasts this long after its list. Nothing else shows that it has begun.
const STEADY: Duration = Duration::from_secs(2);
/// A tenant can cause a list of all namespaces no more often than this.
const RELIST_PAUSE: Duration = Duration::from_secs(300);

pub(super) struct Source<K, T> {
    api: Api<K>,
    fields: Option<String>,
    key: fn(&K) -> String,
    extract: Box<dyn Fn(K) -> Option<T> + Send + Sync>,
}

/// Who writes the objects.
pub(super) enum Writers<T> {
    Administrators,
    /// They can make each object large, so the first list is streamed, and not read in pages.
    Tenants,
    /// The function gives what an object costs of its namespace's allowance.
    RationedTenants(fn(&T) -> usize),
}

pub(super) struct Mirror<K, T> {
    pub(super) view: watch::Sender<View<T>>,
    pub(super) condition: watch::Sender<Condition>,
    last_outage: watch::Sender<Option<Instant>>,
    source: Source<K, T>,
    writers: Writers<T>,
    allowances: Allowances,
    has_warned: bool,
}

impl<K, T> Source<K, T> {
    pub(super) fn new(
        api: Api<K>,
        fields: &str,
        key: fn(&K) -> String,
        extract: impl Fn(K) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let fields = (!fields.is_empty()).then(|| fields.to_owned());
        Self { api, fields, key, extract: Box::new(extract) }
    }
}

impl<K: ApiObject, T: Kept> Mirror<K, T> {
    pub(super) fn new(
        source: Source<K, T>,
        writers: Writers<T>,
        last_outage: watch::Sender<Option<Instant>>,
    ) -> Self {
        let condition = Condition { kind: K::plural(&()).into(), ..Condition::default() };
        Self {
            view: watch::Sender::new(View::Pending),
            condition: watch::Sender::new(condition),
            last_outage,
            source,
            writers,
            allowances: Allowances::default(),
            has_warned: false,
        }
    }

    /// Runs until the view has no receiver.
    pub(super) async fn run(mut self) {
        let view = self.view.clone();
        tokio::select! {
            () = self.keep_watching() => {}
            () = view.closed() => {}
        }
    }

    /// An error starts a new watcher. Only its list can show that an outage is over or that we
    /// have lost permission; a resumed watch of quiet objects would report neither.
    async fn keep_watching(&mut self) {
        let mut in_outage = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE_IN_OUTAGE);
        // These attempts reach the API server, and most of them cost it a list.
        let mut while_refused = Backoff::new(FIRST_PAUSE, Duration::from_secs(60));
        loop {
            let outcome = self.watch_once().await;
            self.mark_stale();
            let Err(failure) = outcome else { continue };
            self.report(&failure);
            if failure.progress != Progress::Listing {
                in_outage.reset();
            }
            if failure.progress == Progress::Watching {
                while_refused.reset();
            }
            if failure.code() == Some(403) || failure.progress == Progress::Listed {
                while_refused.pause().await;
            } else {
                in_outage.pause().await;
            }
        }
    }

    async fn watch_once(&mut self) -> Result<(), Failure> {
        let config =
            watcher::Config { field_selector: self.source.fields.clone(), ..Default::default() };
        if matches!(self.writers, Writers::Administrators) {
            return self.apply(config.page_size(100)).await;
        }
        match self.apply(config.clone().streaming_lists()).await {
            Err(failure) if failure.may_lack_streaming() => {
                self.apply(config.page_size(SMALL_PAGE)).await
            }
            outcome => outcome,
        }
    }

    /// Applies a new watcher's events, until it fails or another list is due.
    async fn apply(&mut self, config: watcher::Config) -> Result<(), Failure> {
        let mut events = pin!(watcher(self.source.api.clone(), config));
        let mut listing = BTreeMap::new();
        let mut progress = Progress::Listing;
        let began = Instant::now();
        loop {
            let limit = match progress {
                Progress::Listed => STEADY,
                Progress::Watching if self.allowances.has_room_again() => {
                    let Some(left) = RELIST_PAUSE.checked_sub(began.elapsed()) else {
                        return Ok(());
                    };
                    left
                }
                Progress::Listing | Progress::Watching => Duration::MAX,
            };
            let event = timeout(limit, events.next()).await.ok().flatten();
            if progress == Progress::Listed && !matches!(event, Some(Err(_))) {
                progress = Progress::Watching;
                self.has_warned = false;
                self.condition.send_modify(|condition| condition.refusal = None);
            }
            match event {
                None => {}
                Some(Ok(Event::Init)) => {
                    listing.clear();
                    self.allowances = Allowances::default();
                }
                Some(Ok(Event::InitApply(object))) => {
                    let key = (self.source.key)(&object);
                    listing.extend(self.admit(object, 0).map(|kept| (key, kept)));
                }
                Some(Ok(Event::InitDone)) => {
                    progress = Progress::Listed;
                    self.finish_list(mem::take(&mut listing));
                }
                Some(Ok(Event::Apply(object))) => {
                    let key = (self.source.key)(&object);
                    let kept = self.admit(object, self.stored_cost(&key));
                    self.update(key, kept);
                }
                Some(Ok(Event::Delete(object))) => {
                    let key = (self.source.key)(&object);
                    let namespace = object.namespace().unwrap_or_default();
                    self.allowances.charge(namespace, self.stored_cost(&key), 0);
                    self.update(key, None);
                }
                Some(Err(error)) => return Err(Failure { progress, error }),
            }
        }
    }

    /// What is kept of an object, if its namespace has room for that.
    fn admit(&mut self, object: K, earlier_cost: usize) -> Option<T> {
        let namespace = object.namespace().unwrap_or_default();
        let kept = (self.source.extract)(object);
        if self.allowances.charge(namespace.clone(), earlier_cost, self.cost(kept.as_ref())) {
            return kept;
        }
        if !self.condition.borrow().exceeded.contains(&namespace) {
            tracing::warn!(kind = %K::plural(&()), namespace, "leaving out what is over the allowance");
            self.condition.send_modify(|condition| _ = condition.exceeded.insert(namespace));
        }
        None
    }

    fn stored_cost(&self, key: &str) -> usize {
        self.cost(self.view.borrow().get(key))
    }

    fn cost(&self, kept: Option<&T>) -> usize {
        match self.writers {
            Writers::RationedTenants(cost) => kept.map_or(0, cost),
            Writers::Administrators | Writers::Tenants => 0,
        }
    }

    fn finish_list(&self, objects: BTreeMap<String, T>) {
        self.replace(View::Known(Arc::new(objects)));
        self.condition.send_modify(|condition| {
            condition.exceeded.clone_from(&self.allowances.exceeded);
            if mem::take(&mut condition.is_in_outage) {
                self.last_outage.send_replace(Some(Instant::now()));
            }
        });
    }

    fn mark_stale(&self) {
        let View::Known(objects) = self.view.borrow().clone() else { return };
        self.replace(match self.writers {
            Writers::RationedTenants(_) => View::Pending,
            Writers::Administrators | Writers::Tenants => View::Stale(objects),
        });
    }

    fn replace(&self, new: View<T>) {
        self.view.send_if_modified(|old| mem::replace(old, new) != *old);
    }

    fn update(&self, key: String, new: Option<T>) {
        self.view.send_if_modified(|view| match view {
            View::Known(objects) if objects.get(&key) != new.as_ref() => {
                match new {
                    Some(new) => Arc::make_mut(objects).insert(key, new),
                    None => Arc::make_mut(objects).remove(&key),
                };
                true
            }
            _ => false,
        });
    }

    fn report(&mut self, failure: &Failure) {
        let kind = K::plural(&());
        if let Some(status) = failure.status().filter(|status| status.code == 403) {
            let refusal = format!("cannot watch {kind}: {}", status.message);
            self.condition.send_modify(|condition| condition.refusal = Some(refusal));
            if failure.progress == Progress::Listing {
                self.replace(View::Forbidden);
            }
        }
        self.condition.send_modify(|condition| condition.is_in_outage = failure.is_outage());
        if failure.is_outage() {
            self.last_outage.send_replace(Some(Instant::now()));
        }
        // A 410 is routine: it only says that the watch outlived the server's history.
        if !self.has_warned && failure.code() != Some(410) {
            self.has_warned = true;
            tracing::warn!(%kind, error = %root_cause(&failure.error), "cannot watch; trying again");
        }
    }
}
