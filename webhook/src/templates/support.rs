//! Finds out whether the cluster can serve claims with sizes, and keeps our DeviceClass in it.
//!
//! The chart cannot hold the class, because it must also install on clusters without that API.

use std::sync::Arc;

use anyhow::Context as _;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{Patch, PatchParams};
use kube::{Api, Resource as _};
use serde_json::json;
use shardgate_core::dra::{DRIVER, attribute};
use shardgate_daemon::backoff::Backoff;
use shardgate_daemon::cluster::{View, call, follow_named};
use shardgate_daemon::config::Current;
use shardgate_daemon::dra::{self, DeviceClass, Unsupported};
use shardgate_daemon::last_error::LastError;
use tokio::sync::watch;

use super::Templates;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Support {
    /// The first check is under way.
    #[default]
    Pending,
    /// Also while no rule has `mode: dynamic`.
    Fine,
    Lacking(String),
}

impl Support {
    pub(crate) fn problem(&self) -> Option<String> {
        if let Self::Lacking(problem) = self { Some(problem.clone()) } else { None }
    }
}

impl Templates {
    /// `owner` is our MutatingWebhookConfiguration, with which the class goes at an uninstall.
    pub(crate) async fn keep_support(
        self: Arc<Self>,
        mut config: watch::Receiver<Current>,
        owner: String,
        support: watch::Sender<Support>,
    ) {
        let (mut last_error, mut backoff, mut class) =
            (LastError::default(), Backoff::default(), None);
        loop {
            let is_wanted = config.borrow_and_update().loaded.config.has_dynamic_rule();
            let outcome = match is_wanted {
                true => self.check(&owner, &mut class).await,
                false => Ok(()),
            };
            if let Some(error) = last_error.news(&outcome) {
                tracing::warn!(%error, "requests cannot become claims");
            }
            // An outage of the API server says nothing of what it supports.
            let is_outage = outcome
                .as_ref()
                .is_err_and(|it| matches!(it.downcast_ref(), Some(Unsupported::Unknown(_))));
            if !is_outage || class.is_none() {
                support.send_replace(
                    last_error
                        .current()
                        .map_or(Support::Fine, |it| Support::Lacking(it.to_owned())),
                );
            }
            if outcome.is_ok() {
                backoff.reset();
            }
            let class_changes = async {
                match &mut class {
                    Some(class) => drop(class.changed().await),
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                Ok(()) = config.changed() => {}
                () = class_changes => {}
                () = self.doubt.notified() => {}
                () = backoff.pause(), if outcome.is_err() => {}
            }
        }
    }

    async fn check(
        self: &Arc<Self>,
        owner: &str,
        class: &mut Option<watch::Receiver<View<()>>>,
    ) -> anyhow::Result<()> {
        dra::probe(&self.client, self.client.default_namespace()).await?;
        self.follow();
        let classes = Api::<DeviceClass>::all(self.client.clone());
        let seen = class.get_or_insert_with(|| follow_named(classes.clone(), DRIVER, drop));
        if seen.borrow_and_update().get(DRIVER).is_some() {
            return Ok(());
        }
        let owner =
            call(Api::<MutatingWebhookConfiguration>::all(self.client.clone()).get_opt(owner))
                .await?;
        let metadata = ObjectMeta {
            name: Some(DRIVER.to_owned()),
            owner_references: owner.and_then(|owner| Some(vec![owner.owner_ref(&())?])),
            ..ObjectMeta::default()
        };
        let expression = format!(
            "device.driver == \"{DRIVER}\" && !(\"{}\" in device.attributes[\"{DRIVER}\"])",
            attribute::PLACEHOLDER
        );
        let new =
            DeviceClass::new(metadata, json!({"selectors": [{"cel": {"expression": expression}}]}));
        let (how, patch) = (PatchParams::apply(DRIVER).force(), Patch::Apply(new));
        call(classes.patch(DRIVER, &how, &patch))
            .await
            .map(drop)
            .context("the DeviceClass cannot be made")
    }
}
