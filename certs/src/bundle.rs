//! The `caBundle` of each webhook in a Mutating- or ValidatingWebhookConfiguration.

use std::fmt::Debug;

use anyhow::Context as _;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde::de::DeserializeOwned;
use serde_json::json;
use shardgate_k8s::api::call;

/// What a configuration had when it was read. The default stands for one that does not exist.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Bundles {
    resource_version: Option<String>,
    by_webhook: Vec<(String, Option<ByteString>)>,
}

impl Bundles {
    pub(crate) fn of_mutating(configuration: MutatingWebhookConfiguration) -> Self {
        let webhooks = configuration.webhooks.into_iter().flatten();
        let by_webhook = webhooks.map(|hook| (hook.name, hook.client_config.ca_bundle)).collect();
        Self { resource_version: configuration.metadata.resource_version, by_webhook }
    }

    pub(crate) fn of_validating(configuration: ValidatingWebhookConfiguration) -> Self {
        let webhooks = configuration.webhooks.into_iter().flatten();
        let by_webhook = webhooks.map(|hook| (hook.name, hook.client_config.ca_bundle)).collect();
        Self { resource_version: configuration.metadata.resource_version, by_webhook }
    }

    pub(crate) fn has_any(&self) -> bool {
        self.by_webhook.iter().any(|(_, bundle)| bundle.is_some())
    }

    pub(crate) fn are_all(&self, bundle: &str) -> bool {
        let bundle = Some(ByteString(bundle.into()));
        self.by_webhook.iter().all(|(_, found)| *found == bundle)
    }

    /// Gives each webhook this bundle. Fails if the configuration has changed since it was read.
    pub(crate) async fn replace<K: Clone + Debug + DeserializeOwned>(
        &self,
        api: &Api<K>,
        name: &str,
        bundle: &str,
    ) -> anyhow::Result<()> {
        if self.are_all(bundle) {
            return Ok(());
        }
        let client = json!({"caBundle": ByteString(bundle.into())});
        let webhooks =
            self.by_webhook.iter().map(|(name, _)| json!({"name": name, "clientConfig": client}));
        let patch = Patch::Strategic(json!({
            "metadata": {"resourceVersion": self.resource_version},
            "webhooks": Vec::from_iter(webhooks),
        }));
        let patched = call(api.patch(name, &PatchParams::default(), &patch)).await;
        patched.with_context(|| format!("cannot write the caBundle of {name}"))?;
        tracing::info!(configuration = %name, "published the caBundle");
        Ok(())
    }
}
