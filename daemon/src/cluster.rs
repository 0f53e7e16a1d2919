//! Calls the API server with a deadline, and keeps watched objects in memory.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Debug;
use std::future::ready;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use backon::ExponentialBuilder;
use futures_util::{Stream, StreamExt as _, stream};
use kube::runtime::WatchStreamExt as _;
use kube::runtime::watcher::{self, Event, ExponentialBackoff};
use kube::{Api, Resource, ResourceExt as _};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

/// kube's default grows to 30 seconds, which would leave a view stale long after an outage.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_delay(Duration::from_secs(5))
    .without_max_times();
pub const CALL_DEADLINE: Duration = Duration::from_secs(5);

/// Gives an API call a deadline, so that a silent API server cannot stall the caller.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    let reply = tokio::time::timeout(CALL_DEADLINE, request).await;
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
    let events = watch_events(api, fields);
    tokio::spawn(async move {
        tokio::select! {
            () = mirror(events, key, keep, &sender) => {}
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

/// Runs kube's watcher for ever, and backs off after each error.
fn watch_events<K>(
    api: Api<K>,
    fields: &str,
) -> impl Stream<Item = watcher::Result<Event<K>>> + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut config = watcher::Config::default().page_size(100);
    config.field_selector = (!fields.is_empty()).then(|| fields.to_owned());
    let start = move || watcher::watcher(api.clone(), config.clone()).boxed();
    // An error starts a new watcher. Only its list can show that an outage is over or that we
    // have lost permission; a resumed watch of quiet objects would report neither.
    let events = stream::unfold((start(), start), async |(mut events, start)| {
        let event = events.next().await?;
        let events = if event.is_ok() { events } else { start() };
        Some((event, (events, start)))
    });
    // `Init` comes before every attempt, even a failing one, and would reset the back-off.
    events
        .filter(|event| ready(!matches!(event, Ok(Event::Init))))
        .backoff(ExponentialBackoff::from(BACKOFF))
}

async fn mirror<K: Resource<DynamicType = ()>, T: Clone + PartialEq>(
    events: impl Stream<Item = watcher::Result<Event<K>>>,
    key: fn(&K) -> String,
    keep: fn(K) -> T,
    view: &watch::Sender<View<T>>,
) {
    let mut events = pin!(events);
    let (mut listing, mut has_warned) = (BTreeMap::new(), false);
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => {}
            Ok(Event::InitApply(object)) => drop(listing.insert(key(&object), keep(object))),
            Ok(Event::InitDone) => {
                has_warned = false;
                replace(view, View::Known(Arc::new(std::mem::take(&mut listing))));
            }
            Ok(Event::Apply(object)) => update(view, key(&object), Some(keep(object))),
            Ok(Event::Delete(object)) => update(view, key(&object), None),
            Err(error) => {
                listing.clear();
                let status = status_code(&error);
                if status == Some(403) && matches!(error, watcher::Error::InitialListFailed(_)) {
                    replace(view, View::Forbidden);
                }
                // A 410 is routine: it only says that the watch outlived the server's history.
                if !has_warned && status != Some(410) {
                    has_warned = true;
                    let (kind, error) = (K::plural(&()), root_cause(&error));
                    tracing::warn!(%kind, %error, "cannot watch; trying again");
                }
            }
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

fn status_code(error: &watcher::Error) -> Option<u16> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => Some(status.code),
        _ => None,
    }
}
