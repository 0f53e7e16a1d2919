//! Tests whether the API server reaches and trusts the webhook, by sending a request through it.
//!
//! The request is a dry run of an accelerator pod.

use anyhow::Context as _;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Client, ResourceExt as _};
use serde_json::{Value, json};
use shardgate_admission::{BY_VALIDATION, WARNING_PREFIX};
use shardgate_core::config::{self, Config};

use crate::cluster::all;
use crate::install::covers;

const MISTAKE: &str = "a-test-by-kubectl-shardgate-doctor";

#[derive(Clone, Copy)]
pub(super) enum Probe {
    /// A pod with a mistake that our mutation refuses.
    Mutation,
    /// A good pod, which goes on to validation. Only a failed call says anything.
    Validation,
}

#[derive(Debug, PartialEq)]
pub(super) enum DryRun {
    Answered,
    /// The API server's call to the webhook failed with this error.
    Failed(String),
    /// The pod got past the mutating call without an answer from the webhook.
    Bypassed,
    /// The request proves nothing about the webhook, for this reason.
    Inconclusive(String),
}

pub(super) async fn send(
    client: &Client,
    registration: &MutatingWebhookConfiguration,
    config: &Config,
    probe: Probe,
) -> DryRun {
    let attempt = async {
        let mut namespaces: Vec<Namespace> = all(client).await?;
        namespaces.sort_by_key(|it| it.name_any() != client.default_namespace());
        let namespace = namespaces
            .iter()
            .filter(|ns| ns.metadata.deletion_timestamp.is_none() && covers(registration, ns))
            .find(|ns| {
                config.admission.rules_in(config::Namespace::named(&ns.name_any())).is_some()
            })
            .context("the webhook covers no namespace")?;
        let path =
            format!("/api/v1/namespaces/{}/pods?dryRun=All&timeout=40s", namespace.name_any());
        let request = http::Request::post(path).header("content-type", "application/json");
        let response =
            client.send(request.body(pod(probe).to_string().into_bytes().into())?).await?;
        let (head, body) = response.into_parts();
        let body: Value = serde_json::from_slice(&body.collect_bytes().await?)?;
        let warnings =
            head.headers.get_all("warning").into_iter().filter_map(|it| it.to_str().ok());
        if body["details"]["causes"][0]["field"] == BY_VALIDATION {
            return Ok(DryRun::Bypassed);
        }
        anyhow::Ok(interpret(body["message"].as_str(), &String::from_iter(warnings)))
    };
    attempt.await.unwrap_or_else(|error| DryRun::Inconclusive(format!("{error:#}")))
}

fn pod(probe: Probe) -> Value {
    let annotations = match probe {
        Probe::Mutation => json!({"shardgate.dev/grace-period-seconds": MISTAKE}),
        Probe::Validation => json!({}),
    };
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": "shardgate-doctor-", "annotations": annotations},
        "spec": {"containers": [
            {"name": "probe", "image": "none", "resources": {"limits": {"nvidia.com/gpu": "1"}}},
        ]},
    })
}

/// Under `mode: audit` the webhook answers with a warning instead of a refusal. The API server names
/// the webhook that refused or failed only in its message.
fn interpret(refusal: Option<&str>, warnings: &str) -> DryRun {
    if let Some((_, call)) = refusal.and_then(|text| text.split_once(".shardgate.dev\": ")) {
        return DryRun::Failed(call.rsplit("\": ").next().unwrap_or(call).to_owned());
    }
    match refusal {
        _ if warnings.contains(WARNING_PREFIX) => DryRun::Answered,
        Some(refusal) if refusal.contains("shardgate.dev\" denied") => DryRun::Answered,
        Some(refusal) => DryRun::Inconclusive(refusal.to_owned()),
        None => DryRun::Bypassed,
    }
}
