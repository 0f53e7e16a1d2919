//! The installation in a cluster: its configuration, and the status that its pods report.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context as _;
use futures_util::{StreamExt as _, stream};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod};
use kube::api::ListParams;
use kube::core::{Selector, SelectorExt as _};
use kube::{Api, Client, ResourceExt as _};
use serde::de::DeserializeOwned;
use shardgate_core::config::Config;
use shardgate_core::problem::Problem;
use shardgate_core::status::{DeviceStatus, PluginStatus};
use shardgate_daemon::config::{Document, KEY, last_good_name, text_of};

use crate::cluster::{ClusterTarget, get, list};
use crate::output::counter;
use crate::port_forward;
use crate::scheduling::node_of;

/// The name of both the ConfigMap and the MutatingWebhookConfiguration.
pub(crate) const NAME: &str = "shardgate";
pub(crate) const DAEMON_SET: &str = "shardgate-plugin";
const DEFAULT_NAMESPACE: &str = "shardgate-system";
/// Each call has a connection of its own, and macOS allows a process 256 open files.
const PARALLEL_CALLS: usize = 64;
const PORT_FORWARD_REMEDY: &str = "you need `get` and `create` on pods/portforward in Shardgate's \
    namespace, and the API server must reach the node's kubelet";

pub(crate) struct Install {
    pub(crate) client: Client,
    pub(crate) namespace: String,
    /// An error names the line and the cause.
    pub(crate) config: Result<Config, String>,
}

/// One pod of the webhook or the plugin.
pub(crate) struct ServerPod<T> {
    pub(crate) name: String,
    pub(crate) node: String,
    pub(crate) status: Result<T, Problem<()>>,
}

impl Install {
    pub(crate) async fn find(
        client: &Client,
        target: &ClusterTarget,
    ) -> anyhow::Result<Option<Self>> {
        let namespace = target.shardgate_namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE);
        let found = match get(Api::<ConfigMap>::namespaced(client.clone(), namespace), NAME).await {
            Ok(None) if target.shardgate_namespace.is_none() => {
                let ours = ListParams::default()
                    .labels("app.kubernetes.io/name=shardgate")
                    .fields(&format!("metadata.name={NAME}"));
                let anywhere = list(Api::all(client.clone()), ours).await;
                anywhere.context("cannot look for Shardgate; see --shardgate-namespace")?.pop()
            }
            found => found?,
        };
        Ok(found.map(|map: ConfigMap| {
            let namespace = map.namespace().unwrap_or_default();
            Self { client: client.clone(), namespace, config: parse(map) }
        }))
    }

    pub(crate) async fn require(client: &Client, target: &ClusterTarget) -> anyhow::Result<Self> {
        let found = Self::find(client, target).await?;
        found.context("Shardgate is not installed here; see --context and --shardgate-namespace")
    }

    /// The ConfigMap's configuration or, while that is invalid, the last good one.
    pub(crate) async fn config_in_use(&self) -> anyhow::Result<Config> {
        let mistake = match &self.config {
            Ok(config) => return Ok(config.clone()),
            Err(mistake) => mistake,
        };
        let config_maps = Api::namespaced(self.client.clone(), &self.namespace);
        let copy = get(config_maps, &last_good_name(NAME)).await?;
        let text = copy.and_then(text_of);
        text.and_then(|text| Config::parse_stored(&text).ok()).context(mistake.clone())
    }

    /// Reads the status of a component's pods, on `node` or on every node.
    ///
    /// During a rollout a node has two plugins. The older one serves it, and comes last.
    pub(crate) async fn pods<T: DeserializeOwned>(
        &self,
        component: &str,
        node: Option<&str>,
    ) -> anyhow::Result<Vec<ServerPod<T>>> {
        self.pods_among(component, node, None).await
    }

    /// Works like [`pods`](Self::pods), but asks only the pods on these `nodes`, if any are given.
    pub(crate) async fn pods_among<T: DeserializeOwned>(
        &self,
        component: &str,
        node: Option<&str>,
        nodes: Option<&BTreeSet<String>>,
    ) -> anyhow::Result<Vec<ServerPod<T>>> {
        let mut ours = ListParams::default().labels(&format!(
            "app.kubernetes.io/name=shardgate,app.kubernetes.io/component={component}"
        ));
        ours.field_selector = node.map(|node| format!("spec.nodeName={node}"));
        let mut pods: Vec<Pod> =
            list(Api::namespaced(self.client.clone(), &self.namespace), ours).await?;
        pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        if let Some(nodes) = nodes {
            pods.retain(|pod| node_of(pod).is_some_and(|node| nodes.contains(node)));
        }
        pods.sort_by_key(|pod| Reverse(pod.creation_timestamp()));
        let ask = async |pod: &Pod| ServerPod {
            name: pod.name_any(),
            node: node_of(pod).unwrap_or_default().to_owned(),
            status: self.status_of(component, pod).await,
        };
        let asked = counter(format!("Asking each {component}"), Some(pods.len()));
        // Answers are taken in any order, so that a node that is down holds up no other.
        let answers = stream::iter(pods.iter().enumerate())
            .map(async |(position, pod)| (position, ask(pod).await))
            .buffer_unordered(PARALLEL_CALLS);
        let by_age: BTreeMap<_, _> = answers.inspect(|_| asked.inc(1)).collect().await;
        let mut all = Vec::from_iter(by_age.into_values());
        all.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(all)
    }

    /// The devices that the plugin on `node` reports.
    pub(crate) async fn devices(&self, node: &str) -> anyhow::Result<Vec<DeviceStatus>> {
        let plugin = self.pods::<PluginStatus>("plugin", Some(node)).await?.pop();
        let plugin = plugin.with_context(|| {
            format!("no plugin runs on {node}; if it is paused, resume it first")
        })?;
        Ok(plugin.status?.devices)
    }

    async fn status_of<T: DeserializeOwned>(
        &self,
        component: &str,
        pod: &Pod,
    ) -> Result<T, Problem<()>> {
        if let Some(cause) = why_not_running(pod) {
            let remedy =
                format!("read the events in `kubectl -n {} describe pods`", self.namespace);
            return Err(Problem::new(
                (),
                format!("the {component} is not running: {cause}"),
                remedy,
            ));
        }
        self.fetch_status(pod).await.map_err(|cause| {
            Problem::new(
                (),
                format!("the {component} cannot be asked: {cause}"),
                PORT_FORWARD_REMEDY,
            )
        })
    }

    async fn fetch_status<T: DeserializeOwned>(&self, pod: &Pod) -> anyhow::Result<T> {
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        let mut ports = containers.flat_map(|it| it.ports.iter().flatten());
        let port = ports.find(|it| it.name.as_deref() == Some("ops"));
        let port = port.context("the pod has no port named ops")?.container_port;
        let pods = Api::namespaced(self.client.clone(), &self.namespace);
        let body =
            port_forward::get(&pods, &pod.name_any(), port.try_into()?, "/v1/status").await?;
        serde_json::from_slice(&body).context("its answer is no status")
    }
}

fn parse(config_map: ConfigMap) -> Result<Config, String> {
    let name = config_map.name_any();
    let text = text_of(config_map).ok_or(format!("configmap/{name} has no {KEY}"))?;
    Document::of_config_map(&name, &text).parse()
}

pub(crate) async fn registration(
    client: &Client,
) -> anyhow::Result<Option<MutatingWebhookConfiguration>> {
    get(Api::all(client.clone()), NAME).await
}

/// Whether the API server sends the webhook any pod of this namespace.
pub(crate) fn covers(registration: &MutatingWebhookConfiguration, namespace: &Namespace) -> bool {
    registration.webhooks.iter().flatten().any(|webhook| {
        let selector = webhook.namespace_selector.clone().unwrap_or_default();
        Selector::try_from(selector).is_ok_and(|it| it.matches(namespace.labels()))
    })
}

/// Returns `None` for a running pod. For a crashed one, the last line of its log is the best cause.
fn why_not_running(pod: &Pod) -> Option<String> {
    let status = pod.status.clone().unwrap_or_default();
    let Some(container) = status.container_statuses.into_iter().flatten().next() else {
        let condition = status.conditions.into_iter().flatten().find_map(|it| it.message);
        return status.message.or(condition).or(status.phase).or(Some("Pending".to_owned()));
    };
    let state = container.state.unwrap_or_default();
    if state.running.is_some() {
        return None;
    }
    let ended = state.terminated.or(container.last_state.and_then(|it| it.terminated));
    let last_output = ended.and_then(|end| {
        end.message.and_then(|log| log.lines().last().map(str::to_owned)).or(end.reason)
    });
    let waiting = state.waiting.unwrap_or_default();
    Some(
        Vec::from_iter(waiting.reason.into_iter().chain(last_output.or(waiting.message)))
            .join(": "),
    )
}
