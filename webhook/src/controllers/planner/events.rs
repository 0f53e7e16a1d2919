//! Records the planner's notices as Events on the pods, without holding up the next plan.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use shardgate_core::problem::Problem;
use shardgate_k8s::events::{Events, pod_reference};
use shardgate_planner::objects::Pod;
use shardgate_planner::{Notice, Status};

use crate::controllers::fair_queue::FairQueue;
use crate::controllers::reporter;

/// A notice that is dropped comes again with the planner's next reminder. This is for one namespace.
const MAX_WAITING: usize = 512;
/// Twenty Events a second.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) struct PodEvents(FairQueue<PodEvent>);

struct PodEvent {
    pod: ObjectReference,
    is_warning: bool,
    reason: &'static str,
    note: String,
}

impl PodEvents {
    /// The future records what is sent.
    pub(super) fn new(client: Client) -> (Self, impl Future<Output = ()>) {
        let events = FairQueue::new(MAX_WAITING);
        (Self(events.clone()), record(client, events))
    }

    pub(super) fn send(&self, notice: &Notice<'_>) {
        let event = match notice {
            Notice::Waiting(pod, status) => {
                let is_warning = matches!(status, Status::NotEvicting(_));
                PodEvent { is_warning, ..PodEvent::warning(pod, &status.describe()) }
            }
            Notice::Stuck(pod, impasse) => PodEvent::warning(pod, &impasse.describe()),
            Notice::Misfit(pod, problem) => PodEvent::warning(pod, problem),
            Notice::Idle(pod, limit) => {
                let note = format!(
                    "The pod has not used its devices for over {}. Once that is {}, it can be \
                     evicted for a pod that waits; save your work, or end the pod",
                    humantime::format_duration(limit.warning()),
                    humantime::format_duration(limit.0),
                );
                PodEvent { pod: reference(pod), is_warning: true, reason: "Idle", note }
            }
        };
        self.0.push(&event.pod.namespace.clone().unwrap_or_default(), event);
    }
}

impl PodEvent {
    fn warning(pod: &Pod, problem: &Problem<&'static str>) -> Self {
        Self {
            pod: reference(pod),
            is_warning: true,
            reason: problem.code,
            note: problem.to_string(),
        }
    }
}

/// Records Events on one pod at once.
pub(super) fn on(client: &Client, pod: &Pod) -> Events {
    Events::new(client.clone(), reference(pod), reporter())
}

fn reference(pod: &Pod) -> ObjectReference {
    pod_reference(&pod.namespace, &pod.name, &pod.uid)
}

async fn record(client: Client, queue: FairQueue<PodEvent>) {
    let mut events = Events::new(client, ObjectReference::default(), reporter());
    loop {
        let PodEvent { pod, is_warning, reason, note } = queue.pop().await;
        events.object = pod;
        if is_warning {
            events.warning(reason, note).await;
        } else {
            events.normal(reason, note).await;
        }
        tokio::time::sleep(PAUSE).await;
    }
}
