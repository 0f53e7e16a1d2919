//! Keeps our own certificates in a Secret, and the `caBundle` in step with it.
//!
//! Every replica runs this loop and none leads. Each write names the version that it
//! read, so one of two racing replicas fails, reads again and adopts the other's keys.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Resource as _};
use shardgate_k8s::api::call;
use shardgate_k8s::client;
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use shardgate_k8s::watch::ApiServer;
use time::OffsetDateTime;
use tokio::sync::Mutex;

use crate::bundle::Bundles;
use crate::rotation::{Keys, Lifetimes, PROPAGATION_DELAY};
use crate::secret;
use crate::serving::{Certificate, Serving};

const RETRY_DELAY: Duration = Duration::from_secs(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(30);
/// A new replica waits this long for an older one to restore a missing Secret.
const RESTORE_GRACE: Duration = Duration::from_secs(3);
/// Timers stand still while a machine is suspended, so we never sleep for longer than this.
const RESYNC_PERIOD: Duration = Duration::from_secs(600);

/// The names of one installation's objects.
#[derive(Clone, Debug)]
pub struct Names {
    pub namespace: String,
    pub service: String,
    pub secret: String,
    /// Of the MutatingWebhookConfiguration, and of the validating one if there is any.
    pub configuration: String,
}

/// Serves a fresh certificate at once, and the cluster's shared one as soon as it is known.
pub fn managed(
    server: Option<&ApiServer>,
    names: Names,
    life: Lifetimes,
) -> anyhow::Result<Certificate> {
    let host = match server {
        Some(_) => format!("{}.{}.svc", names.service, names.namespace),
        None => "localhost".to_owned(),
    };
    let keys = Keys::new(&host, life, OffsetDateTime::now_utc())
        .with_context(|| format!("cannot issue a certificate for {host}"))?;
    let serving = Serving::new(keys.leaf.load()?);
    let Some(server) = server else {
        tracing::warn!(
            "no cluster stores our CA, so nobody trusts the certificate; see --tls-cert"
        );
        // In a pod, being ready would draw the API server's calls, and each of them would fail.
        let cause = "the pod has no credentials with which to publish its CA; \
                     give it a service account token, or use --tls-cert";
        serving.set_waiting(client::is_in_pod().then(|| cause.to_owned()));
        return Ok(Certificate { serving, renewal: Box::pin(std::future::pending()) });
    };
    serving.set_waiting(Some(format!("Secret {} has not been read yet", names.secret)));
    let client = server.client.clone();
    let controller = CertificateController {
        secrets: Api::namespaced(client.clone(), &names.namespace),
        configurations: Api::all(client.clone()),
        validations: Api::all(client),
        names,
        host,
        life,
        keys,
        serving: serving.clone(),
        started: Instant::now(),
        published: None,
    };
    Ok(Certificate { serving, renewal: Box::pin(controller.run(server.clone())) })
}

struct CertificateController {
    secrets: Api<Secret>,
    configurations: Api<MutatingWebhookConfiguration>,
    validations: Api<ValidatingWebhookConfiguration>,
    names: Names,
    host: String,
    life: Lifetimes,
    /// The keys in use. If the Secret is deleted or damaged, we restore it from them.
    keys: Keys,
    serving: Arc<Serving>,
    started: Instant,
    /// When we first saw the `caBundle` match the Secret, if it still does.
    published: Option<Instant>,
}

impl CertificateController {
    async fn run(self, server: ApiServer) {
        let Names { secret, configuration: name, .. } = &self.names;
        let inputs = vec![
            changes(&server.follow_named(self.secrets.clone(), secret, version)),
            changes(&server.follow_named(self.configurations.clone(), name, version)),
            changes(&server.follow_named(self.validations.clone(), name, version)),
        ];
        let controller = Mutex::new(self);
        let attempt = || async { controller.lock().await.attempt().await };
        let backoff = Backoff::new(RETRY_DELAY, LONGEST_RETRY_DELAY);
        keep("cannot keep the certificate up to date", backoff, inputs, attempt).await;
    }

    async fn attempt(&mut self) -> anyhow::Result<Next> {
        let outcome = self.reconcile().await;
        // A replica that was trusted once stays ready through an outage of the API server.
        if self.serving.ready().is_err() {
            self.serving.set_waiting(outcome.as_ref().err().map(|error| format!("{error:#}")));
        }
        outcome?;
        let due = Duration::try_from(self.keys.next_step() - OffsetDateTime::now_utc());
        Ok(Next::Within(due.unwrap_or(RETRY_DELAY).min(RESYNC_PERIOD)))
    }

    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let Names { secret: name, configuration: owner, .. } = &self.names;
        // The Secret is read last, so the bundle we write is never older than the one it replaces.
        let configuration = call(self.configurations.get(owner))
            .await
            .with_context(|| format!("cannot read MutatingWebhookConfiguration {owner}"))?;
        // Outside the chart there may be none. If we may not read it, it may well exist.
        let validation = call(self.validations.get_opt(owner))
            .await
            .with_context(|| format!("cannot read ValidatingWebhookConfiguration {owner}"))?;
        let validating = validation.map(Bundles::of_validating).unwrap_or_default();
        let secret = call(self.secrets.get_opt(name))
            .await
            .with_context(|| format!("cannot read Secret {name}"))?;

        let stored = secret.as_ref().and_then(|secret| {
            secret::read(&secret.data.clone().unwrap_or_default())
                .inspect_err(|error| tracing::warn!(%name, %error, "the Secret has no usable CA"))
                .ok()
        });
        let known = stored.clone().unwrap_or_else(|| self.keys.clone());
        // API servers need time to notice a bundle. We count it from when we first see the bundle.
        let mutating = Bundles::of_mutating(configuration.clone());
        let is_current = mutating.are_all(&known.bundle()) && validating.are_all(&known.bundle());
        self.published = if is_current { self.published.or(Some(Instant::now())) } else { None };
        let delay = PROPAGATION_DELAY.min(self.life.ca / 12);
        let published = self.published.is_some_and(|since| since.elapsed() >= delay);
        // If a bundle exists, an older replica may hold its CA, and a new CA would cut it off.
        ensure!(
            secret.is_some()
                || !mutating.has_any()
                || self.serving.ready().is_ok()
                || self.started.elapsed() > RESTORE_GRACE,
            "Secret {name} is missing; waiting for another replica to restore it"
        );
        let keys = known.advance(&self.host, self.life, published, OffsetDateTime::now_utc())?;
        if keys.bundle() != self.keys.bundle() {
            self.published = None;
        }
        if stored.as_ref() != Some(&keys) {
            let stored = self.store(&keys, secret, &configuration).await;
            stored.with_context(|| format!("cannot write Secret {name}"))?;
        }
        self.serving.present(keys.leaf.load()?);
        self.keys = keys;
        let bundle = self.keys.bundle();
        mutating.replace(&self.configurations, owner, &bundle).await?;
        validating.replace(&self.validations, owner, &bundle).await
    }

    async fn store(
        &self,
        keys: &Keys,
        existing: Option<Secret>,
        owner: &MutatingWebhookConfiguration,
    ) -> anyhow::Result<()> {
        let name = &self.names.secret;
        let exists = existing.is_some();
        let mut secret = existing.unwrap_or_else(|| Secret {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                // The Secret is in no manifest, so only its owner gets it deleted at an uninstall.
                owner_references: owner.owner_ref(&()).map(|owner| vec![owner]),
                ..ObjectMeta::default()
            },
            type_: Some("kubernetes.io/tls".to_owned()),
            ..Secret::default()
        });
        secret::write(keys, secret.data.get_or_insert_default());
        if exists {
            call(self.secrets.replace(name, &PostParams::default(), &secret)).await?;
        } else {
            call(self.secrets.create(&PostParams::default(), &secret)).await?;
        }
        tracing::info!(secret = %name, "stored the certificates");
        Ok(())
    }
}

fn version<K: kube::Resource>(object: K) -> Option<String> {
    object.meta().resource_version.clone()
}

#[cfg(test)]
mod tests {
    use http::{Request, Response};
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    /// Why the webhook is not ready, if every call about the validating configuration gets `code`.
    async fn obstacle(code: u16, reason: &'static str) -> Option<String> {
        let answer = move |request: Request<Body>| async move {
            let mut reply = json!({"metadata": {"resourceVersion": "1"}, "items": []});
            let mut response = Response::builder();
            if request.uri().to_string().contains("watch=true") {
                std::future::pending::<()>().await;
            } else if request.uri().path().contains("validating") {
                reply =
                    json!({"status": "Failure", "code": code, "reason": reason, "message": reason});
                response = response.status(code);
            }
            response.body(Body::from(reply.to_string().into_bytes()))
        };
        let server = ApiServer::new(kube::Client::new(tower::service_fn(answer), "ours"));
        let [namespace, service, secret, configuration] = ["ours", "a", "b", "c"].map(String::from);
        let names = Names { namespace, service, secret, configuration };
        let life = Lifetimes { ca: RESYNC_PERIOD, cert: RESYNC_PERIOD };
        let Certificate { serving, renewal } = managed(Some(&server), names, life).unwrap();
        let before = serving.ready();
        tokio::spawn(renewal);
        while serving.ready() == before {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        serving.ready().err()
    }

    #[tokio::test]
    async fn a_validating_configuration_may_be_missing_but_not_unreadable() {
        assert_eq!(obstacle(404, "NotFound").await, None);
        let expected = "cannot read ValidatingWebhookConfiguration c: Forbidden";
        assert_eq!(obstacle(403, "Forbidden").await.as_deref(), Some(expected));
    }
}
