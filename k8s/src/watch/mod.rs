//! Keeps watched objects in memory.

mod allowance;
mod condition;
mod failure;
mod mirror;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use kube::{Api, Client, Resource, ResourceExt as _};
use serde::de::DeserializeOwned;
use shardgate_core::problem::Problem;
use shardgate_core::view::View;
use tokio::sync::watch;
use tokio::time::timeout;

use self::condition::Condition;
use self::mirror::{Mirror, Source, Writers};

/// The bounds that kube's `Api` needs to read a kind of object.
pub trait ApiObject:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static> ApiObject
    for K
{
}

/// The bounds on what a view keeps of each object.
pub trait Kept: Clone + PartialEq + Send + Sync + 'static {}
impl<T: Clone + PartialEq + Send + Sync + 'static> Kept for T {}

/// A client, and the watches that were started through it or one of its clones.
#[derive(Clone)]
pub struct ApiServer {
    pub client: Client,
    conditions: watch::Sender<Vec<watch::Receiver<Condition>>>,
    last_outage: watch::Sender<Option<Instant>>,
}

impl ApiServer {
    pub fn new(client: Client) -> Self {
        Self { client, conditions: Default::default(), last_outage: Default::default() }
    }

    /// Follows the objects that `fields` selects, keeping only what `extract` takes from each.
    ///
    /// Receivers wake only when that part changes. The watch ends when the last one is dropped.
    pub fn follow<K: ApiObject, T: Kept>(
        &self,
        api: Api<K>,
        fields: &str,
        extract: fn(K) -> T,
    ) -> watch::Receiver<View<T>> {
        let source = Source::new(api, fields, K::name_any, move |object| Some(extract(object)));
        spawned(self.start(source, Writers::Administrators))
    }

    /// Follows one object. RBAC that grants only this name is enough.
    pub fn follow_named<K: ApiObject, T: Kept>(
        &self,
        api: Api<K>,
        name: &str,
        extract: fn(K) -> T,
    ) -> watch::Receiver<View<T>> {
        self.follow(api, &format!("metadata.name={name}"), extract)
    }

    /// Follows the objects of many namespaces. They are stored under `key`, since names repeat.
    pub fn follow_by<K: ApiObject, T: Kept>(
        &self,
        api: Api<K>,
        fields: &str,
        key: fn(&K) -> String,
        extract: fn(K) -> T,
    ) -> watch::Receiver<View<T>> {
        let source = Source::new(api, fields, key, move |object| Some(extract(object)));
        spawned(self.start(source, Writers::Tenants))
    }

    /// Follows objects of which tenants can make any number. The view changes only while the future
    /// is polled, and is emptied when the watch breaks, so that there are never two copies.
    ///
    /// It leaves out the objects for which `extract` returns `None`, and those whose `cost` in bytes
    /// would take their namespace past its allowance.
    pub fn mirror<K: ApiObject, T: Kept>(
        &self,
        api: Api<K>,
        fields: &str,
        key: fn(&K) -> String,
        extract: impl Fn(K) -> Option<T> + Send + Sync + 'static,
        cost: fn(&T) -> usize,
    ) -> (watch::Receiver<View<T>>, BoxFuture<'static, ()>) {
        self.start(Source::new(api, fields, key, extract), Writers::RationedTenants(cost))
    }

    /// Says which of the running watches lack a permission.
    pub fn refused_watches(&self) -> BTreeSet<String> {
        self.conditions().into_iter().filter_map(|condition| condition.refusal).collect()
    }

    /// Says which of them are broken, or leave out some of a namespace's objects.
    pub fn watch_problems(&self) -> BTreeSet<Problem> {
        self.conditions().iter().flat_map(Condition::problems).collect()
    }

    /// When a watch last found the API server away, or found it back.
    pub fn last_outage(&self) -> Option<Instant> {
        *self.last_outage.borrow()
    }

    fn conditions(&self) -> Vec<Condition> {
        let conditions = self.conditions.borrow();
        conditions.iter().filter(|it| is_running(it)).map(|it| it.borrow().clone()).collect()
    }

    fn start<K: ApiObject, T: Kept>(
        &self,
        source: Source<K, T>,
        writers: Writers<T>,
    ) -> (watch::Receiver<View<T>>, BoxFuture<'static, ()>) {
        let mirror = Mirror::new(source, writers, self.last_outage.clone());
        self.conditions.send_modify(|conditions| {
            conditions.retain(is_running);
            conditions.push(mirror.condition.subscribe());
        });
        (mirror.view.subscribe(), Box::pin(mirror.run()))
    }
}

/// Waits for the API server's first answer to a watch, but no longer than `limit`.
pub async fn await_answer<T>(view: &mut watch::Receiver<View<T>>, limit: Duration) {
    drop(timeout(limit, view.wait_for(|view| !matches!(view, View::Pending))).await);
}

/// An object's namespace and name, as [`View::in_namespace`] expects them.
pub fn namespaced_key(object: &impl Resource) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

fn spawned<V>((view, run): (V, BoxFuture<'static, ()>)) -> V {
    tokio::spawn(run);
    view
}

fn is_running(condition: &watch::Receiver<Condition>) -> bool {
    condition.has_changed().is_ok()
}
