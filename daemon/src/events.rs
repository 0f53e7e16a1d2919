//! Records Kubernetes Events.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use shardgate_core::text::short_hash;

use crate::cluster::call;
use crate::last_error::LastError;

/// The reason of the Event by which a server reports that it does not use the latest configuration.
pub const CONFIG_REJECTED: &str = "ConfigRejected";
const PREFIX: &str = "shardgate-";

/// An Event that cannot be written is dropped, because the log or a warning says the same.
pub struct Recorder {
    /// What the Events are about.
    pub object: ObjectReference,
    client: Client,
    source: EventSource,
    last_error: LastError,
}

impl Recorder {
    pub fn new(client: Client, object: ObjectReference, source: EventSource) -> Self {
        Self { object, client, source, last_error: LastError::default() }
    }

    pub async fn normal(&mut self, reason: &str, message: String) {
        self.record(None, "Normal", reason, message).await;
    }

    pub async fn warning(&mut self, reason: &str, message: String) {
        self.record(None, "Warning", reason, message).await;
    }

    /// Records nothing if the object still has this Event, from whichever process.
    pub async fn warning_once(&mut self, reason: &str, message: String) {
        let uid = self.object.uid.as_deref().unwrap_or_default();
        let name = format!("{PREFIX}{}", short_hash(&format!("{uid} {reason} {message}"), 16));
        self.record(Some(name), "Warning", reason, message).await;
    }

    async fn record(&mut self, name: Option<String>, type_: &str, reason: &str, message: String) {
        let (now, generate_name) =
            (Some(Time(Timestamp::now())), name.is_none().then(|| PREFIX.into()));
        let event = Event {
            metadata: ObjectMeta { name, generate_name, ..ObjectMeta::default() },
            involved_object: self.object.clone(),
            source: Some(self.source.clone()),
            type_: Some(type_.into()),
            reason: Some(reason.into()),
            message: Some(message),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        // Kubernetes keeps the Events of objects without a namespace in `default`.
        let namespace = self.object.namespace.as_deref().unwrap_or("default");
        let events = Api::<Event>::namespaced(self.client.clone(), namespace);
        let create = async {
            match events.create(&PostParams::default(), &event).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
                outcome => outcome.map(drop),
            }
        };
        if let Some(error) = self.last_error.news(&call(create).await) {
            tracing::warn!(%error, "cannot record an Event");
        }
    }
}
