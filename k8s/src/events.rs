//! Records Kubernetes Events.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event as StoredEvent;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Api, Client};
use shardgate_core::text::short_hash;

use crate::api::{ApiError, call};
use crate::retry::LastError;

/// The reason of the Event by which a server reports that it does not use the latest configuration.
pub const CONFIG_REJECTED: &str = "ConfigRejected";
/// The API requires an action, and kubectl does not show it.
const ACTION: &str = "Report";
/// The API server refuses an Event that exceeds either of these.
const MAX_NOTE_BYTES: usize = 1024;
const MAX_INSTANCE_BYTES: usize = 128;

/// An Event that cannot be written is dropped, because the log or a warning says the same.
pub struct Events {
    /// What the Events are about.
    pub object: ObjectReference,
    client: Client,
    reporter: Reporter,
    last_error: LastError,
}

impl Events {
    pub fn new(client: Client, object: ObjectReference, mut reporter: Reporter) -> Self {
        reporter.instance = reporter.instance.map(|name| clip(name, MAX_INSTANCE_BYTES));
        Self { object, client, reporter, last_error: LastError::default() }
    }

    pub async fn normal(&mut self, reason: &str, note: String) {
        self.publish(EventType::Normal, reason, note).await;
    }

    pub async fn warning(&mut self, reason: &str, note: String) {
        self.publish(EventType::Warning, reason, note).await;
    }

    /// Records nothing if the object still has this Event, from whichever process. That takes a
    /// name that depends only on the content, and kube's recorder names Events by the time.
    pub async fn warning_once(&mut self, reason: &str, note: String) {
        let Reporter { controller, instance } = &self.reporter;
        let uid = self.object.uid.as_deref().unwrap_or_default();
        let name = format!("shardgate-{}", short_hash(&format!("{uid} {reason} {note}"), 16));
        let event = StoredEvent {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            regarding: Some(self.object.clone()),
            reporting_controller: Some(controller.clone()),
            reporting_instance: Some(instance.as_ref().unwrap_or(controller).clone()),
            type_: Some("Warning".into()),
            action: Some(ACTION.into()),
            reason: Some(reason.into()),
            note: Some(clip(note, MAX_NOTE_BYTES)),
            event_time: Some(MicroTime(Timestamp::now())),
            ..StoredEvent::default()
        };
        // Kubernetes keeps the Events of objects without a namespace in `default`.
        let namespace = self.object.namespace.as_deref().unwrap_or("default");
        let events = Api::namespaced(self.client.clone(), namespace);
        match call(events.create(&PostParams::default(), &event)).await {
            Err(error) if error.code() == Some(409) => {}
            outcome => self.log_failure(outcome.map(drop)),
        }
    }

    async fn publish(&mut self, type_: EventType, reason: &str, note: String) {
        let note = Some(clip(note, MAX_NOTE_BYTES));
        let event =
            Event { type_, reason: reason.into(), note, action: ACTION.into(), secondary: None };
        // A recorder takes an Event for a repeat if only the note differs, and would drop the
        // fault of a second device. So each Event gets a new one.
        let recorder = Recorder::new(self.client.clone(), self.reporter.clone());
        let outcome = call(recorder.publish(&event, &self.object)).await;
        self.log_failure(outcome);
    }

    fn log_failure(&mut self, outcome: Result<(), ApiError>) {
        if let Some(error) = self.last_error.news(&outcome) {
            tracing::warn!(%error, "cannot record an Event");
        }
    }
}

pub fn pod_reference(namespace: &str, name: &str, uid: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        namespace: Some(namespace.to_owned()),
        name: Some(name.to_owned()),
        uid: Some(uid.to_owned()),
        ..ObjectReference::default()
    }
}

fn clip(mut text: String, max_bytes: usize) -> String {
    text.truncate(text.floor_char_boundary(max_bytes));
    text
}
