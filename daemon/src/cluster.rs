//! Calls the API server with a deadline, and keeps watched objects in memory.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Context as _;
use futures_util::{Stream, StreamExt as _};
use kube::core::Status;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt as _};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::backoff::Backoff;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// kube's default grows to 30 seconds, which would leave a view stale long after an outage.
const LONGEST_PAUSE_IN_OUTAGE: Duration = Duration::from_secs(5);
/// A watch has worked if it lasts this long after its list. Nothing else shows that it has begun.
const STEADY: Duration = Duration::from_secs(2);
pub const CALL_DEADLINE: Duration = Duration::from_secs(5);

/// The kinds that the API server forbids this process to list or watch, with its answer.
static REFUSED: LazyLock<watch::Sender<BTreeMap<String, String>>> = LazyLock::new(Default::default);

/// Gives an API call a deadline, so that a silent API server cannot stall the caller.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    let reply = timeout(CALL_DEADLINE, request).await;
    reply.context("the API server did not answer")?.map_err(|error| match error {
        kube::Error::Api(status) => anyhow::anyhow!("{}", status.message),
        other => anyhow::anyhow!("{}", root_cause(&other)),
    })
}

/// The watched objects of one kind, by name.
#[derive(Clone, Debug, PartialEq)]
pub enum View<T> {
    /// No list has been answered yet.
    Pending,
    /// The API server refused the latest list.
    Forbidden,
    /// The objects as last seen. They are kept through an outage of the API server.
    Known(Arc<BTreeMap<String, T>>),
}

impl<T> View<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        match self {
            Self::Known(objects) => objects.get(name),
            Self::Pending | Self::Forbidden => None,
        }
    }
}

/// Follows the objects that `fields` selects, keeping only what `keep` takes from each.
///
/// Receivers wake only when that part changes. The watch ends when the last receiver is dropped.
pub fn follow<K, T>(api: Api<K>, fields: &str, keep: fn(K) -> T) -> watch::Receiver<View<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Clone + PartialEq + Send + Sync + 'static,
{
    follow_by(api, fields, K::name_any, keep)
}

/// Works like [`follow`], but stores objects under `key`, since names repeat across namespaces.
pub fn follow_by<K, T>(
    api: Api<K>,
    fields: &str,
    key: fn(&K) -> String,
    keep: fn(K) -> T,
) -> watch::Receiver<View<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Clone + PartialEq + Send + Sync + 'static,
{
    let (sender, receiver) = watch::channel(View::Pending);
    let mut config = watcher::Config::default().page_size(100);
    config.field_selector = (!fields.is_empty()).then(|| fields.to_owned());
    tokio::spawn(async move {
        let mut mirror = Mirror { key, keep, view: &sender, has_warned: false };
        tokio::select! {
            () = mirror.run(api, config) => {}
            () = sender.closed() => {}
        }
    });
    receiver
}

/// Follows one object. RBAC that grants only this name is enough.
pub fn follow_named<K, T>(api: Api<K>, name: &str, keep: fn(K) -> T) -> watch::Receiver<View<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Clone + PartialEq + Send + Sync + 'static,
{
    follow(api, &format!("metadata.name={name}"), keep)
}

/// Waits for the API server's first answer to a watch, but no longer than `limit`.
pub async fn await_answer<T>(view: &mut watch::Receiver<View<T>>, limit: Duration) {
    drop(timeout(limit, view.wait_for(|view| !matches!(view, View::Pending))).await);
}

/// Says which of this process's watches lack a permission.
pub fn refused_watches() -> Vec<String> {
    REFUSED.borrow().iter().map(|(kind, answer)| format!("cannot watch {kind}: {answer}")).collect()
}

/// Keeps a [`View`] in step with the API server.
struct Mirror<'a, K, T> {
    key: fn(&K) -> String,
    keep: fn(K) -> T,
    view: &'a watch::Sender<View<T>>,
    has_warned: bool,
}

/// How far a watcher came before it failed.
#[derive(PartialEq)]
enum Progress {
    Listing,
    Listed,
    Watching,
}

impl<K, T> Mirror<'_, K, T>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Clone + PartialEq,
{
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
        let Self { key, keep, view, .. } = *self;
        let (mut events, mut listing) = (pin!(events), BTreeMap::new());
        let mut progress = Progress::Listing;
        loop {
            let limit = if progress == Progress::Listed { STEADY } else { Duration::MAX };
            let event = timeout(limit, events.next()).await.ok();
            if progress == Progress::Listed && !matches!(event, Some(Some(Err(_)))) {
                (progress, self.has_warned) = (Progress::Watching, false);
                REFUSED.send_modify(|refused| drop(refused.remove(&*K::plural(&()))));
            }
            let Some(event) = event else { continue };
            match event? {
                Ok(Event::Init) => {}
                Ok(Event::InitApply(object)) => drop(listing.insert(key(&object), keep(object))),
                Ok(Event::InitDone) => {
                    progress = Progress::Listed;
                    replace(view, View::Known(Arc::new(std::mem::take(&mut listing))));
                }
                Ok(Event::Apply(object)) => update(view, key(&object), Some(keep(object))),
                Ok(Event::Delete(object)) => update(view, key(&object), None),
                Err(error) => return Some((progress, error)),
            }
        }
    }

    fn report(&mut self, error: &watcher::Error) {
        let (kind, status, cause) = (K::plural(&()), status(error), root_cause(error));
        if let Some(status) = status.filter(|it| it.code == 403) {
            REFUSED.send_modify(|all| drop(all.insert(kind.to_string(), status.message.clone())));
            if matches!(error, watcher::Error::InitialListFailed(_)) {
                replace(self.view, View::Forbidden);
            }
        }
        // A 410 is routine: it only says that the watch outlived the server's history.
        if !self.has_warned && status.is_none_or(|it| it.code != 410) {
            self.has_warned = true;
            tracing::warn!(%kind, error = %cause, "cannot watch; trying again");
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

/// Returns the innermost error, because the outer ones say little more than "client error".
fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a dyn Error {
    error.source().map_or(error, root_cause)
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
