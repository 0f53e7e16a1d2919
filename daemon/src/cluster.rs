//! Calling the API server, and following objects in it.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use futures_util::StreamExt as _;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt as _};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(5);
pub const CALL_DEADLINE: Duration = Duration::from_secs(5);

/// Gives an API call a deadline, so that a silent API server stalls nobody.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    let reply = tokio::time::timeout(CALL_DEADLINE, request).await;
    reply.context("the API server did not answer")?.map_err(|error| match error {
        kube::Error::Api(status) => anyhow::anyhow!("{}", status.message),
        other => anyhow::anyhow!("{}", root_cause(&other)),
    })
}

/// What is known of the objects of one kind, by name.
#[derive(Clone, Debug, PartialEq)]
pub enum View<T> {
    /// No list has been answered yet.
    Pending,
    Forbidden,
    /// Kept through an outage of the API server.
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
/// Receivers wake only when that part changes. The watch ends with the last of them.
pub fn follow<K, T>(api: Api<K>, fields: &str, keep: fn(K) -> T) -> watch::Receiver<View<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Clone + PartialEq + Send + Sync + 'static,
{
    follow_by(api, fields, K::name_any, keep)
}

/// Like [`follow`], for objects whose names can be the same.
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
        tokio::select! {
            () = mirror(api, config, key, keep, &sender) => {}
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

async fn mirror<K, T>(
    api: Api<K>,
    config: watcher::Config,
    key: fn(&K) -> String,
    keep: fn(K) -> T,
    view: &watch::Sender<View<T>>,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Clone + PartialEq,
{
    let kind = K::plural(&());
    let mut retry = FIRST_RETRY;
    loop {
        let mut events = pin!(watcher::watcher(api.clone(), config.clone()));
        let mut listing = BTreeMap::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(object)) => drop(listing.insert(key(&object), keep(object))),
                Ok(Event::InitDone) => {
                    retry = FIRST_RETRY;
                    replace(view, View::Known(Arc::new(std::mem::take(&mut listing))));
                }
                Ok(Event::Apply(object)) => update(view, key(&object), Some(keep(object))),
                Ok(Event::Delete(object)) => update(view, key(&object), None),
                Err(error) => {
                    let status = status_code(&error);
                    // 410 is routine: the watch outlived the server's history.
                    if retry == FIRST_RETRY && status != Some(410) {
                        let error = root_cause(&error);
                        tracing::warn!(%kind, %error, "cannot watch; trying again");
                    }
                    if status == Some(403) && matches!(error, watcher::Error::InitialListFailed(_))
                    {
                        replace(view, View::Forbidden);
                    }
                    // Listing again, and not resuming, is what tells us that all is well.
                    break;
                }
            }
        }
        tokio::time::sleep(retry).await;
        retry = (retry * 2).min(LAST_RETRY);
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

/// The layers above it say little more than "client error".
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
