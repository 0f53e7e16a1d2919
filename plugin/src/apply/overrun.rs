//! Tells a pod that its slice keeps using too much memory, and evicts it under `node.overrun: evict`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use shardgate_core::config::OverrunPolicy;
use shardgate_core::status::DeviceUsage;
use shardgate_k8s::client;
use shardgate_k8s::events::{Events, pod_reference};
use shardgate_k8s::eviction::{Eviction, Evictor, REFUSED};
use shardgate_k8s::retry::Backoff;
use tokio::sync::watch;

use crate::observe::cluster::NodeAccess;
use crate::plan::Plan;

const REASON: &str = "SliceOverrun";

/// By the pod's UID.
pub(crate) type Overruns = BTreeMap<String, Overrun>;

#[derive(Clone)]
pub(crate) struct Overrun {
    namespace: String,
    pod: String,
    message: String,
}

/// What has been done about a pod since its overrun began.
struct Episode {
    events: Events,
    backoff: Backoff,
    /// Absent once it is evicted.
    next_try: Option<Instant>,
}

/// `usage` is by the key of the device.
pub(crate) fn find(plan: &Plan, usage: &BTreeMap<String, DeviceUsage>) -> Overruns {
    let mut overruns = Overruns::new();
    for device in plan.devices.iter().map(|planned| &planned.layout.device) {
        let rows = usage.get(&device.key()).into_iter().flat_map(|it| &it.containers);
        for row in rows.filter(|row| row.overrun == Some(true)) {
            let [used, limit] = [row.memory_used_bytes, row.memory_limit_bytes]
                .map(|it| it.unwrap_or(0).div_ceil(1 << 20));
            let message = format!(
                "Container {} keeps using {used} MiB of {device}, and asked for {limit} MiB; ask for more, or use less",
                row.container
            );
            overruns.insert(
                row.uid.clone(),
                Overrun { namespace: row.namespace.clone(), pod: row.pod.clone(), message },
            );
        }
    }
    overruns
}

pub(crate) async fn act(
    access: NodeAccess,
    mut overruns: watch::Receiver<Overruns>,
    plans: watch::Receiver<Arc<Plan>>,
) {
    let mut episodes = BTreeMap::<String, Episode>::new();
    while overruns.changed().await.is_ok() {
        let current = overruns.borrow_and_update().clone();
        episodes.retain(|uid, _| current.contains_key(uid));
        for (uid, overrun) in current {
            let is_new = !episodes.contains_key(&uid);
            let episode = episodes
                .entry(uid.clone())
                .or_insert_with(|| Episode::new(&access, &uid, &overrun));
            let Overrun { namespace, pod, message } = overrun;
            if is_new {
                tracing::warn!(namespace, pod, message, "a slice overruns");
                episode.events.warning(REASON, message).await;
            }
            // The calls for other pods take time, in which this one may have come back under its limit.
            let is_due = episode.next_try.is_some_and(|due| due <= Instant::now());
            if is_due
                && plans.borrow().overrun == OverrunPolicy::Evict
                && overruns.borrow().contains_key(&uid)
            {
                episode.next_try = Some(Instant::now() + episode.backoff.next_pause());
                let obstacle = match evict(&namespace, &pod, &uid).await {
                    Ok(Eviction::Begun) => {
                        tracing::warn!(namespace, pod, "evicted a pod whose slice overruns");
                        episode.next_try = None;
                        continue;
                    }
                    Ok(Eviction::Refused) => REFUSED.to_owned(),
                    Err(error) => format!("{error:#}"),
                };
                episode
                    .events
                    .warning_once(REASON, format!("The pod cannot be evicted yet: {obstacle}"))
                    .await;
            }
        }
    }
}

/// Evictions are rare, so each makes its own client.
async fn evict(namespace: &str, pod: &str, uid: &str) -> anyhow::Result<Eviction> {
    Ok(Evictor::new(client::own_config().await?)?.evict(namespace, pod, uid).await?)
}

impl Episode {
    fn new(access: &NodeAccess, uid: &str, overrun: &Overrun) -> Self {
        let events = access.events(pod_reference(&overrun.namespace, &overrun.pod, uid));
        Self { events, backoff: Backoff::default(), next_try: Some(Instant::now()) }
    }
}
