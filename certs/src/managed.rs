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
use kube::{Api, Client, Resource as _};
use shardgate_daemon::backoff::Backoff;
use shardgate_daemon::client;
use shardgate_daemon::cluster::{CALL_DEADLINE, await_answer, call, follow_named};
use shardgate_daemon::last_error::LastError;
use time::OffsetDateTime;

use crate::bundle::Bundles;
use crate::rotation::{Keys, Lifetimes, PROPAGATION_DELAY};
use crate::secret;
use crate::serving::Serving;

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
    client: Option<Client>,
    names: Names,
    life: Lifetimes,
) -> anyhow::Result<Arc<Serving>> {
    let host = match client {
        Some(_) => format!("{}.{}.svc", names.service, names.namespace),
        None => "localhost".to_owned(),
    };
    let keys = Keys::new(&host, life, OffsetDateTime::now_utc())
        .with_context(|| format!("cannot issue a certificate for {host}"))?;
    let serving = Serving::new(keys.leaf.load()?);
    let Some(client) = client else {
        tracing::warn!(
            "no cluster stores our CA, so nobody trusts the certificate; see --tls-cert"
        );
        // In a pod, being ready would draw the API server's calls, and each of them would fail.
        let cause = "the pod has no credentials with which to publish its CA; \
                     give it a service account token, or use --tls-cert";
        serving.set_waiting(client::is_in_pod().then(|| cause.to_owned()));
        return Ok(serving);
    };
    serving.set_waiting(Some(format!("Secret {} has not been read yet", names.secret)));
    let reconciler = Reconciler {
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
    tokio::spawn(reconciler.run());
    Ok(serving)
}

struct Reconciler {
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

impl Reconciler {
    async fn run(mut self) {
        let Names { secret, configuration: name, .. } = self.names.clone();
        let mut secret = follow_named(self.secrets.clone(), &secret, version);
        let mut configuration = follow_named(self.configurations.clone(), &name, version);
        // The chart of 0.1.0 neither has this one nor lets us read it.
        let mut validation = follow_named(self.validations.clone(), &name, Bundles::of_validating);
        // We are ready only once both configurations trust us, so we must know if there are two.
        await_answer(&mut validation, CALL_DEADLINE).await;
        let mut last_error = LastError::default();
        let mut backoff = Backoff::new(RETRY_DELAY, LONGEST_RETRY_DELAY);
        loop {
            let validating = validation.borrow_and_update().get(&name).cloned().unwrap_or_default();
            if let Some(error) = last_error.news(&self.reconcile(validating).await) {
                tracing::warn!(%error, "cannot keep the certificate up to date; trying again");
            }
            let failure = last_error.current();
            // A replica that was trusted once stays ready through an outage of the API server.
            if self.serving.ready().is_err() {
                self.serving.set_waiting(failure.map(str::to_owned));
            }
            let due = Duration::try_from(self.keys.next_step() - OffsetDateTime::now_utc());
            let pause = if failure.is_some() {
                backoff.next_pause()
            } else {
                backoff.reset();
                due.unwrap_or(RETRY_DELAY).min(RESYNC_PERIOD)
            };
            tokio::select! {
                Ok(()) = secret.changed() => {}
                Ok(()) = configuration.changed() => {}
                Ok(()) = validation.changed() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    async fn reconcile(&mut self, validating: Bundles) -> anyhow::Result<()> {
        let Names { secret: name, configuration: owner, .. } = &self.names;
        // The Secret is read last, so the bundle we write is never older than the one it replaces.
        let configuration = call(self.configurations.get(owner))
            .await
            .with_context(|| format!("cannot read MutatingWebhookConfiguration {owner}"))?;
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
        self.published = self.published.or(Some(Instant::now())).filter(|_| is_current);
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
