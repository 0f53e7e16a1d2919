//! Finds the pods that admission has missed, because they are older than the webhook or a setting,
//! or were created while it was down.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt as _};
use serde_json::json;
use shardgate_admission::cluster::Cluster;
use shardgate_admission::stored::{self, Lapses, Unguarded};
use shardgate_core::config::Namespace;
use shardgate_core::node::INJECTION;
use shardgate_core::vendor::Vendor;

use super::findings::{CLUSTER, Findings};
use super::survey::{Survey, capacities};
use crate::cluster::for_each;
use crate::snapshot::LIVE_PODS;

const RECREATE: &str = "create it again, as `kubectl rollout restart` does";

pub(super) fn guards(survey: &Survey, findings: &mut Findings) {
    let pods = match &survey.lapses {
        None => return,
        Some(Err(cause)) => {
            return findings.note(
                CLUSTER,
                cause,
                "run this as a user who may list pods and Namespaces",
            );
        }
        Some(Ok(pods)) => pods,
    };
    for (pod, lapses) in pods {
        match lapses.guard {
            Some(Unguarded::Reaching) => {
                let message =
                    "the pod went unguarded, and can take devices that it did not request";
                findings.problem(pod, message, RECREATE);
            }
            Some(Unguarded::Passive) => {
                let message = "the pod went unguarded, so its image could take devices through a vendor's runtime";
                findings.note(pod, message, RECREATE);
            }
            None => {}
        }
    }
    if pods.iter().all(|(_, lapses)| lapses.guard.is_none()) {
        findings.otherwise_ok("every pod that could reach a device is guarded");
    }
}

pub(super) fn charges(survey: &Survey, findings: &mut Findings) {
    let pods = survey.lapses.iter().flatten().flatten();
    for (pod, _) in pods.filter(|(_, lapses)| lapses.is_uncharged) {
        let message = "the pod holds devices and was not charged, so no budget counts it";
        findings.problem(pod, message, RECREATE);
    }
}

/// Judges the live pods that are on a node with devices, or on no node yet. `is_covered` says
/// whether the API server sends a namespace's pods to the webhook.
pub(super) async fn find(
    pods: Api<Pod>,
    survey: &Survey,
    is_covered: impl Fn(&str) -> bool,
) -> anyhow::Result<Vec<(String, Lapses)>> {
    let with_devices = survey.nodes.iter().filter(|node| has_devices(node));
    let with_devices = BTreeSet::from_iter(with_devices.map(Node::name_any));
    let cluster = Cluster::of(Vec::new(), &survey.nodes);
    let mut found = Vec::new();
    let live = ListParams::default().fields(LIVE_PODS);
    let judge = |pod: Pod| {
        let name = pod.namespace().unwrap_or_default();
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        if !is_covered(&name) || node.is_some_and(|node| !with_devices.contains(node)) {
            return;
        }
        // Admission has a type of its own for the few fields that it reads.
        let Ok(admitted) = serde_json::from_value(json!(pod)) else { return };
        let namespace = Namespace { name: &name, labels: survey.namespaces.get(&name) };
        let lapses = stored::lapses(&survey.config, &cluster, namespace, &admitted);
        if lapses != Lapses::default() {
            found.push((format!("{name}/{}", pod.name_any()), lapses));
        }
    };
    for_each(pods, live, judge).await?;
    Ok(found)
}

fn has_devices(node: &Node) -> bool {
    node.annotations().contains_key(INJECTION)
        || capacities(node).keys().any(|name| Vendor::of_resource(name).is_some())
}
