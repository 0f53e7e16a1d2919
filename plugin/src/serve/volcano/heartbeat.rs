//! The work between allocations: it reports the chips to the scheduler, frees a stale node lock,
//! and removes the files of pods that are gone.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::ResourceExt as _;
use serde_json::json;
use shardgate_core::vendor::templates;
use shardgate_k8s::api::merge_patch;
use shardgate_k8s::retry::{Backoff, Next, keep};
use tokio::sync::{Mutex, watch};

use super::lock::{Lock, PHASE};
use super::state::{Volcano, scheduled_shard};
use crate::model::{ShardKind, Stage};
use crate::observe::cluster::NodeAccess;
use crate::observe::cluster::pods::{self, annotation};
use crate::plan::{Plan, PlannedDevice};

const TICK: Duration = Duration::from_secs(2);
/// The scheduler gives up on a node after 60 s without a handshake.
const HEARTBEAT: Duration = Duration::from_secs(20);

/// What the scheduler was last told of the chips, and when.
struct Announcement {
    register: String,
    time: Instant,
}

pub(crate) async fn run_heartbeat(volcano: Arc<Volcano>, plans: watch::Receiver<Arc<Plan>>) {
    let Some(access) = &volcano.access else { return };
    let last = Mutex::new(Announcement { register: String::new(), time: Instant::now() });
    let failure = "cannot keep up with the vNPU scheduler";
    keep(failure, Backoff::new(TICK, HEARTBEAT), Vec::new(), || async {
        let register = plans.borrow().devices.iter().filter_map(|it| entry(it)).collect();
        volcano.beat(access, register, &mut *last.lock().await).await?;
        Ok(Next::Within(TICK))
    })
    .await;
}

fn has_gaps(register: &str) -> bool {
    let ids = register.split_terminator(':').map(|entry| entry.split(',').next()?.parse().ok());
    (0usize..).zip(ids).any(|(position, id)| id != Some(position))
}

fn entry(planned: &PlannedDevice) -> Option<String> {
    let (served, terms) = scheduled_shard(planned)?;
    let chip = &planned.layout.device;
    let active = planned.offer.shards.iter().filter(|listed| listed.stage == Stage::Active);
    let replicas =
        active.filter(|it| matches!(it.shard.terms.kind, ShardKind::Scheduled(_))).count();
    let model = chip.model.trim_start_matches("Ascend").replace([',', ':'], "");
    let ai_cores =
        chip.cores.or(templates::chip(&chip.model).map(|it| it.ai_cores)).unwrap_or_default();
    let die = chip.compact_uuid().replace([',', ':'], "");
    let id = chip.index;
    let memory = chip.memory_mib.unwrap_or_default();
    let healthy = replicas > 0 && planned.is_healthy(served);
    let numa = chip.numa_nodes.first().unwrap_or(&0);
    Some(format!(
        "{id},{die},{replicas},{memory},NPU-ASCEND-{model},{healthy},{numa},{},{ai_cores}:",
        terms.slicing
    ))
}

/// An empty `register` removes the annotations.
async fn announce(access: &NodeAccess, register: &str) -> anyhow::Result<()> {
    let handshake = jiff::Zoned::now().strftime("Reported_%Y.%m.%d %H:%M:%S").to_string();
    let value = |text: &str| (!register.is_empty()).then(|| text.to_owned());
    let patch = json!({"metadata": {"annotations": {
        "huawei.com/node-vnpu-register": value(register),
        "huawei.com/node-vnpu-handshake": value(&handshake),
        "huawei.com/node-npu-topology": value(""),
    }}});
    Ok(merge_patch(&access.nodes(), &access.node, patch).await?)
}

/// Allocate leaves the lock behind if it is killed, or never called because the kubelet
/// rejected the pod for another reason.
async fn free_stale_lock(access: &NodeAccess) -> anyhow::Result<()> {
    let Some(lock) = Lock::read(access).await? else { return Ok(()) };
    if let Some(pod) = lock.pod().await?.filter(|pod| lock.is_bound_here(pod) != Some(false)) {
        let has_failed = pod.status.phase == "Failed";
        // Until the kubelet has dealt with the pod, the lock is in use.
        if lock.is_bound_here(&pod).is_none() || pods::awaits_devices(&pod) && !has_failed {
            return Ok(());
        }
        // An answer can be lost after `success` was written.
        let was_rejected = pod.status.reason.as_deref() == Some("UnexpectedAdmissionError");
        if was_rejected || annotation(&pod, PHASE) == Some("allocating") {
            lock.annotate(&pod, json!({PHASE: "failed"})).await?;
        }
    }
    lock.release().await
}

impl Volcano {
    /// One step that fails does not hold up the others.
    async fn beat(
        &self,
        access: &NodeAccess,
        register: String,
        last: &mut Announcement,
    ) -> anyhow::Result<()> {
        if register.is_empty() && last.register.is_empty() {
            return Ok(());
        }
        let freed = if Lock::may_be_taken(access) { free_stale_lock(access).await } else { Ok(()) };
        let is_news = register != last.register;
        if !is_news && last.time.elapsed() <= HEARTBEAT {
            return freed;
        }
        if is_news && has_gaps(&register) {
            tracing::warn!(
                "the scheduled chips' physical ids have gaps; the scheduler may pass this node over"
            );
        }
        let announced = announce(access, &register).await;
        if announced.is_ok() {
            *last = Announcement { register, time: Instant::now() };
        }
        freed.and(announced).and(self.sweep(access).await)
    }

    /// Lists the directories before the pods, so that a new pod is never mistaken for a deleted
    /// one.
    async fn sweep(&self, access: &NodeAccess) -> anyhow::Result<()> {
        let mut directories =
            Vec::from_iter(fs::read_dir(&self.directory).into_iter().flatten().flatten());
        directories.retain(|it| !access.is_seen_live(&it.file_name().to_string_lossy()));
        if !directories.is_empty() {
            let live = Vec::from_iter(pods::live(access).await?.iter().filter_map(|pod| pod.uid()));
            let gone =
                directories.iter().filter(|it| !live.iter().any(|uid| it.file_name() == **uid));
            gone.for_each(|directory| drop(fs::remove_dir_all(directory.path())));
        }
        Ok(())
    }
}
