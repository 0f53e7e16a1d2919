//! Tells the author of a controller's pods what we warned of, by an Event on their workload.
//!
//! The API server sends warnings to whoever creates the pod, and controllers show them to nobody.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Api, Client};
use shardgate_core::resource::is_dns_subdomain;
use shardgate_core::text::short_hash;
use shardgate_k8s::api::call;
use shardgate_k8s::events::Events;

use super::fair_queue::FairQueue;

const REASON: &str = "AdmissionWarning";
/// In one namespace.
const MAX_WAITING: usize = 32;
const MAX_PER_POD: usize = 8;
/// The limits below count anew after this long. An Event's name keeps it from repeating meanwhile.
const WINDOW: Duration = Duration::from_secs(600);
const MAX_PER_NAMESPACE: usize = 50;
/// Five Events a second.
const PAUSE: Duration = Duration::from_millis(200);

/// The warnings about one pod.
pub(crate) struct Notice {
    pub(crate) namespace: String,
    pub(crate) controller: OwnerReference,
    pub(crate) warnings: Vec<String>,
}

/// Reviews never wait for this. What exceeds a limit is dropped.
pub(crate) struct Notices(FairQueue<Notice>);

impl Notices {
    /// The future records what is sent.
    pub(crate) fn new(client: Client) -> (Self, impl Future<Output = ()>) {
        let notices = FairQueue::new(MAX_WAITING);
        (Self(notices.clone()), record(client, notices))
    }

    pub(crate) fn send(&self, mut notice: Notice) {
        let OwnerReference { api_version, kind, name, uid, .. } = &notice.controller;
        // The pod's author wrote these, and the API server has not checked them yet.
        let is_short = [api_version, kind, uid].iter().all(|text| text.len() <= 253);
        if is_short && is_dns_subdomain(name) {
            notice.warnings.truncate(MAX_PER_POD);
            self.0.push(&notice.namespace.clone(), notice);
        }
    }
}

/// What has been sent since `began`, by namespace.
struct Window {
    began: Instant,
    sent: HashMap<String, HashSet<String>>,
}

impl Window {
    /// Drops the warnings that were sent before, or that exceed the namespace's share.
    fn admit(&mut self, Notice { namespace, controller, warnings }: &mut Notice, now: Instant) {
        if now - self.began > WINDOW {
            *self = Self { began: now, sent: HashMap::new() };
        }
        let sent = self.sent.entry(namespace.clone()).or_default();
        let key = |warning: &str| short_hash(&format!("{} {warning}", controller.uid), 16);
        warnings.retain(|warning| sent.len() < MAX_PER_NAMESPACE && sent.insert(key(warning)));
    }
}

async fn record(client: Client, notices: FairQueue<Notice>) {
    let mut window = Window { began: Instant::now(), sent: HashMap::new() };
    let mut events = Events::new(client.clone(), ObjectReference::default(), super::reporter());
    loop {
        let mut notice = notices.pop().await;
        window.admit(&mut notice, Instant::now());
        let Notice { namespace, controller, warnings } = notice;
        if warnings.is_empty() {
            continue;
        }
        let OwnerReference { api_version, kind, name, uid, .. } =
            workload(&client, &namespace, &controller).await.unwrap_or(controller);
        events.object = ObjectReference {
            api_version: Some(api_version),
            kind: Some(kind),
            namespace: Some(namespace),
            name: Some(name),
            uid: Some(uid),
            ..ObjectReference::default()
        };
        for warning in warnings {
            events.warning_once(REASON, warning).await;
            tokio::time::sleep(PAUSE).await;
        }
    }
}

/// The Deployment of a ReplicaSet, or the CronJob of a Job, since that is what its author wrote.
async fn workload(
    client: &Client,
    namespace: &str,
    owner: &OwnerReference,
) -> Option<OwnerReference> {
    let client = client.clone();
    let name = &owner.name;
    let metadata = match (&*owner.api_version, &*owner.kind) {
        ("apps/v1", "ReplicaSet") => {
            call(Api::<ReplicaSet>::namespaced(client, namespace).get_metadata(name))
                .await
                .ok()?
                .metadata
        }
        ("batch/v1", "Job") => {
            call(Api::<Job>::namespaced(client, namespace).get_metadata(name)).await.ok()?.metadata
        }
        _ => return None,
    };
    metadata.owner_references?.into_iter().find(|owner| owner.controller == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_neither_repeats_itself_nor_uses_up_anothers_share() {
        let began = Instant::now();
        let mut window = Window { began, sent: HashMap::new() };
        let mut admitted = |namespace: &str, uid: usize, now| {
            let controller = OwnerReference { uid: uid.to_string(), ..Default::default() };
            let mut notice =
                Notice { namespace: namespace.into(), controller, warnings: vec!["w".into()] };
            window.admit(&mut notice, now);
            notice.warnings.len()
        };
        assert_eq!([0, 0, 1].map(|uid| admitted("a", uid, began)), [1, 0, 1]);
        assert_eq!(
            (2..200).map(|uid| admitted("a", uid, began)).sum::<usize>(),
            MAX_PER_NAMESPACE - 2
        );
        assert_eq!(admitted("b", 0, began), 1);
        assert_eq!(admitted("a", 199, began + WINDOW * 2), 1);
    }
}
