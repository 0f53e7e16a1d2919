//! Keeps watched objects in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt as _};
use kube::core::Status;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt as _};
use serde::de::DeserializeOwned;
use shardgate_core::view::View;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::api::root_cause;
use crate::retry::Backoff;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// kube's default grows to 30 seconds, which would leave a view stale long after an outage.
const LONGEST_PAUSE_IN_OUTAGE: Duration = Duration::from_secs(5);
/// A watch has worked if it lasts this long after its list. Nothing else shows that it has begun.
const STEADY: Duration = Duration::from_secs(2);

/// The bounds that kube's `Api` needs to read a kind of object.
pub trait ApiObject:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static> ApiObject
    for K
{
}

/// A client, and the watches that were started through it or one of its clones.
#[derive(Clone)]
pub struct ApiServer {
    pub client: Client,
    /// The [`Mirror::refusal`] of each watch.
    refusals: watch::Sender<Vec<watch::Receiver<Option<String>>>>,
}

impl ApiServer {
    pub fn new(client: Client) -> Self {
        Self { client, refusals: watch::Sender::default() }
    }

    /// Follows the objects that `fields` selects, keeping only what `extract` takes from each.
    ///
    /// Receivers wake only when that part changes. The watch ends when the last one is dropped.
    pub fn follow<K: ApiObject, T: Clone + PartialEq + Send + Sync + 'static>(
        &self,
        api: Api<K>,
        fields: &str,
        extract: fn(K) -> T,
    ) -> watch::Receiver<View<T>> {
        self.follow_by(api, fields, K::name_any, extract)
    }

    /// Follows one object. RBAC that grants only this name is enough.
    pub fn follow_named<K: ApiObject, T: Clone + PartialEq + Send + Sync + 'static>(
        &self,
        api: Api<K>,
        name: &str,
        extract: fn(K) -> T,
    ) -> watch::Receiver<View<T>> {
        self.follow(api, &format!("metadata.name={name}"), extract)
    }

    /// Stores the objects under `key`, since names repeat across namespaces.
    pub fn follow_by<K: ApiObject, T: Clone + PartialEq + Send + Sync + 'static>(
        &self,
        api: Api<K>,
        fields: &str,
        key: fn(&K) -> String,
        extract: fn(K) -> T,
    ) -> watch::Receiver<View<T>> {
        let (receiver, run) = self.mirror(api, fields, key, move |object| Some(extract(object)));
        tokio::spawn(run);
        receiver
    }

    /// The view changes only while the future is polled. It leaves out the objects for which
    /// `extract` returns `None`.
    pub fn mirror<K: ApiObject, T: Clone + PartialEq + Send + Sync + 'static>(
        &self,
        api: Api<K>,
        fields: &str,
        key: fn(&K) -> String,
        extract: impl Fn(K) -> Option<T> + Send + Sync + 'static,
    ) -> (watch::Receiver<View<T>>, BoxFuture<'static, ()>) {
        let extract = Box::new(extract);
        let (view, receiver) = watch::channel(View::Pending);
        let refusal = watch::Sender::default();
        self.refusals.send_modify(|refusals| refusals.push(refusal.subscribe()));
        let mut config = watcher::Config::default().page_size(100);
        config.field_selector = (!fields.is_empty()).then(|| fields.to_owned());
        let mut mirror = Mirror { key, extract, view: view.clone(), refusal, has_warned: false };
        let run = Box::pin(async move {
            tokio::select! {
                () = mirror.run(api, config) => {}
                () = view.closed() => {}
            }
        });
        (receiver, run)
    }

    /// Says which of the running watches lack a permission.
    pub fn refused_watches(&self) -> BTreeSet<String> {
        let refusals = self.refusals.borrow();
        let running = refusals.iter().filter(|refusal| refusal.has_changed().is_ok());
        running.filter_map(|refusal| refusal.borrow().clone()).collect()
    }
}

/// Waits for the API server's first answer to a watch, but no longer than `limit`.
pub async fn await_answer<T>(view: &mut watch::Receiver<View<T>>, limit: Duration) {
    drop(timeout(limit, view.wait_for(|view| !matches!(view, View::Pending))).await);
}

/// Keeps a [`View`] in step with the API server.
struct Mirror<K, T> {
    key: fn(&K) -> String,
    extract: Box<dyn Fn(K) -> Option<T> + Send + Sync>,
    view: watch::Sender<View<T>>,
    /// The API server's answer, while it forbids the list or the watch.
    refusal: watch::Sender<Option<String>>,
    has_warned: bool,
}

/// How far a watcher came before it failed.
#[derive(PartialEq)]
enum Progress {
    Listing,
    Listed,
    Watching,
}

impl<K: ApiObject, T: Clone + PartialEq> Mirror<K, T> {
    /// An error starts a new watcher. Only its list can show that an outage is over or that we
    /// have lost permission; a resumed watch of quiet objects would report neither.
    async fn run(&mut self, api: Api<K>, config: watcher::Config) {
        let mut in_outage = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE_IN_OUTAGE);
        // These attempts reach the API server, and most of them cost it a list.
        let mut while_refused = Backoff::new(FIRST_PAUSE, Duration::from_secs(60));
        loop {
            let events = watcher::watcher(api.clone(), config.clone());
            let Some((progress, error)) = self.apply(events).await else { return };
            self.report(&error);
            if progress != Progress::Listing {
                in_outage.reset();
            }
            if progress == Progress::Watching {
                while_refused.reset();
            }
            if progress == Progress::Listed || status(&error).is_some_and(|it| it.code == 403) {
                while_refused.pause().await;
            } else {
                in_outage.pause().await;
            }
        }
    }

    /// Applies the events up to the first error.
    async fn apply(
        &mut self,
        events: impl Stream<Item = watcher::Result<Event<K>>>,
    ) -> Option<(Progress, watcher::Error)> {
        let Self { key, extract, view, .. } = self;
        let mut events = pin!(events);
        let mut listing = BTreeMap::new();
        let mut progress = Progress::Listing;
        loop {
            let limit = if progress == Progress::Listed { STEADY } else { Duration::MAX };
            let event = timeout(limit, events.next()).await.ok();
            if progress == Progress::Listed && !matches!(event, Some(Some(Err(_)))) {
                progress = Progress::Watching;
                self.has_warned = false;
                self.refusal.send_replace(None);
            }
            let Some(event) = event else { continue };
            match event? {
                Ok(Event::Init) => {}
                Ok(Event::InitApply(object)) => {
                    let key = key(&object);
                    listing.extend(extract(object).map(|kept| (key, kept)));
                }
                Ok(Event::InitDone) => {
                    progress = Progress::Listed;
                    replace(view, View::Known(Arc::new(std::mem::take(&mut listing))));
                }
                Ok(Event::Apply(object)) => update(view, key(&object), extract(object)),
                Ok(Event::Delete(object)) => update(view, key(&object), None),
                Err(error) => return Some((progress, error)),
            }
        }
    }

    fn report(&mut self, error: &watcher::Error) {
        let kind = K::plural(&());
        let status = status(error);
        if let Some(status) = status
            && status.code == 403
        {
            self.refusal.send_replace(Some(format!("cannot watch {kind}: {}", status.message)));
            if matches!(error, watcher::Error::InitialListFailed(_)) {
                replace(&self.view, View::Forbidden);
            }
        }
        // A 410 is routine: it only says that the watch outlived the server's history.
        if !self.has_warned && status.is_none_or(|it| it.code != 410) {
            self.has_warned = true;
            tracing::warn!(%kind, error = %root_cause(error), "cannot watch; trying again");
        }
    }
}

fn replace<T: PartialEq>(view: &watch::Sender<View<T>>, new: View<T>) {
    view.send_if_modified(|old| std::mem::replace(old, new) != *old);
}

fn update<T: Clone + PartialEq>(view: &watch::Sender<View<T>>, name: String, new: Option<T>) {
    view.send_if_modified(|view| match view {
        View::Known(objects) if objects.get(&name) != new.as_ref() => {
            match new {
                Some(new) => Arc::make_mut(objects).insert(name, new),
                None => Arc::make_mut(objects).remove(&name),
            };
            true
        }
        _ => false,
    });
}

fn status(error: &watcher::Error) -> Option<&Status> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => Some(status),
        _ => None,
    }
}
