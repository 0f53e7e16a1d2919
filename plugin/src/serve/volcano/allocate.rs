//! Allocate in `scheduled` mode. The kubelet names neither the pod nor the container, so we find
//! them through the scheduler's node lock.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use kube::ResourceExt as _;
use serde_json::json;
use shardgate_core::resource::is_name_part;
use shardgate_core::text::quoted;
use shardgate_k8s::objects::Pod;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::decision::{self, TO_ALLOCATE, VolcanoDecision};
use super::lock::{Lock, PHASE};
use super::state::{Volcano, scheduled_shard};
use crate::apply::files::write_files;
use crate::observe::cluster::NodeAccess;
use crate::observe::cluster::pods::{self, annotation};
use crate::observe::host::Enforcers;
use crate::plan::ServedResource;
use crate::plan::inject::Injection;
use crate::plan::inject::enforcer::{self, Files, Site};

/// The limit for all API calls of one Allocate. The kubelet admits no other pod meanwhile.
const DEADLINE: Duration = Duration::from_secs(9);
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the kubelet may take to update the status of a pod that it has just rejected.
const POD_STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_SERVED_PODS: usize = 256;
const NOT_SCHEDULED: &str = "this pod did not come through the vNPU scheduler; set its `schedulerName` to Volcano's, and no `nodeName`";

impl Volcano {
    /// The scheduler picks the chips, so only the `count` of the kubelet's IDs matters.
    pub(crate) async fn allocate(
        &self,
        resource: &ServedResource,
        count: usize,
    ) -> anyhow::Result<Injection> {
        let access = self.access.as_ref().context("there is no API access; see --node-name")?;
        let deadline = Instant::now() + DEADLINE;
        let slow = "the API server is too slow";
        let mut served = self.served.lock().await;
        let (lock, pod) = timeout_at(deadline, identify(access, &served)).await.context(slow)??;
        let consumed = timeout_at(deadline, self.consume(&lock, &pod, resource, count)).await;
        let outcome = consumed.context(slow).flatten();
        if !outcome.as_ref().is_ok_and(|(_, is_last)| !is_last) {
            served.truncate(MAX_SERVED_PODS);
            served.push_front(pod.uid().unwrap_or_default());
            // A failure here does not change the outcome, and the heartbeat finishes the cleanup.
            let cleanup = async {
                if outcome.is_err() {
                    lock.annotate(&pod, json!({PHASE: "failed"})).await?;
                }
                lock.release().await
            };
            if let Err(error) = timeout(CLEANUP_TIMEOUT, cleanup).await.context(slow).flatten() {
                tracing::warn!(error = format!("{error:#}"), "the node stays locked for now");
            }
        }
        outcome.map(|(injection, _)| injection).with_context(|| format!("pod {}", pod.name_any()))
    }

    /// Builds the injection, and only then removes the container's part from the annotation, so
    /// that a failure loses nothing. Also returns whether this was the pod's last container.
    async fn consume(
        &self,
        lock: &Lock<'_>,
        pod: &Pod,
        resource: &ServedResource,
        count: usize,
    ) -> anyhow::Result<(Injection, bool)> {
        let decision = decision::next(pod)?;
        let assigned = decision.entries.len();
        ensure!(
            assigned == count,
            "container {} asks for {count} chips, and was assigned {assigned}",
            quoted(&decision.container.name)
        );
        let uid =
            pod.uid().filter(|uid| is_name_part(uid)).context("its UID cannot name a directory")?;
        let directory = self.directory.join(uid);
        let (injection, files) =
            self.inject(&decision, resource, &self.host.host_path(&directory))?;
        let host = self.host.clone();
        tokio::task::spawn_blocking(move || write_files(&host, &directory, &files)).await??;

        let phase = if decision.is_last { "success" } else { "allocating" };
        lock.annotate(pod, json!({TO_ALLOCATE: decision.rest, PHASE: phase})).await?;
        Ok((injection, decision.is_last))
    }

    fn inject(
        &self,
        decision: &VolcanoDecision<'_>,
        resource: &ServedResource,
        directory: &str,
    ) -> anyhow::Result<(Injection, Files)> {
        let mut injection = Injection::default();
        let mut files = Files::new();
        let mut seen = Vec::new();
        let enforcers = &Enforcers::for_vnpus(&self.host);
        for entry in &decision.entries {
            let id = entry.physical_id;
            let mut chips = resource.members.iter().map(|member| &member.device);
            let planned = chips.find(|chip| chip.layout.device.index == id);
            let scheduled = planned.and_then(|planned| Some((planned, scheduled_shard(planned)?)));
            let (planned, (served, terms)) = scheduled
                .with_context(|| format!("this node offers no chip {id} to the scheduler"))?;
            let chip = &planned.layout.device;
            ensure!(!seen.contains(&id), "{chip} is assigned twice");
            ensure!(planned.is_healthy(served), "{chip} is out of service; create the pod again");
            seen.push(id);
            let kind = decision.shard_kind(entry, chip, terms)?;
            let site =
                Site { name: &chip.key(), directory, enforcers, method: planned.choice.method };
            let provision = enforcer::provision_shard(chip, &kind, site);
            served.injection.iter().for_each(|device| injection.merge(device));
            injection.edits.merge(&provision.edits);
            files.extend(provision.files);
        }
        Ok((injection, files))
    }
}

async fn identify<'a>(
    access: &'a NodeAccess,
    served: &VecDeque<String>,
) -> anyhow::Result<(Lock<'a>, Pod)> {
    let lock = Lock::read(access).await?.context(NOT_SCHEDULED)?;
    let is_due = |pod: &Pod| {
        lock.is_bound_here(pod) == Some(true)
            && pods::awaits_devices(pod)
            && matches!(annotation(pod, PHASE), Some("allocating" | "success"))
    };
    let pod = lock.pod().await?.filter(is_due).context(NOT_SCHEDULED)?;
    ensure_unambiguous(access, &pod, served).await?;
    Ok((lock, pod))
}

/// Fails if another vNPU pod is waiting on this node, since the call could be for that pod, which
/// would then get this one's chips. The lock stays, as its pod may yet be served.
async fn ensure_unambiguous(
    access: &NodeAccess,
    locked: &Pod,
    served: &VecDeque<String>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    loop {
        let is_other_candidate = |pod: &Pod| {
            // We trust our own record, because a pod's author can write its annotations.
            let is_served = pod.uid().is_some_and(|uid| served.contains(&uid));
            pod.uid() != locked.uid()
                && decision::asks_for_vnpus(pod)
                && pods::awaits_devices(pod)
                && !is_served
        };
        let Some(other) = pods::live(access).await?.into_iter().find(is_other_candidate) else {
            return Ok(());
        };
        let name = other.name_any();
        ensure!(
            began.elapsed() < POD_STATUS_TIMEOUT,
            "pod {name} did not come through the vNPU scheduler, and cannot be told from the one that did"
        );
        sleep(POD_STATUS_TIMEOUT / 10).await;
    }
}
