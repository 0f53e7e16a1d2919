//! Everything that the checks need to know of a cluster.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ListParams;
use kube::{Api, ResourceExt as _};
use shardgate_core::config::Config;
use shardgate_core::vendor::Vendor;
use shardgate_core::{quantity, status};

use super::probe::{self, Probe};
use crate::cluster::{Target, all, get, list};
use crate::install::{self, Install, Replica};

#[derive(Default)]
pub(super) struct Survey {
    /// Absent if Shardgate is not installed.
    pub(super) namespace: Option<String>,
    /// The defaults, while there is an error.
    pub(super) config: Config,
    pub(super) config_error: Option<String>,
    /// Absent if the API server knows of no webhook.
    pub(super) probe: Option<Probe>,
    /// Configured resources whose pods the API server does not send to the webhook.
    pub(super) unmatched: BTreeSet<String>,
    pub(super) webhook: Vec<Replica<status::Webhook>>,
    /// On how many nodes the plugin should run; absent if it is switched off.
    pub(super) plugins_wanted: Option<usize>,
    pub(super) plugin: Vec<Replica<status::Plugin>>,
    pub(super) classes: BTreeSet<String>,
    pub(super) nodes: Vec<Node>,
    pub(super) unscheduled: Vec<Pod>,
    pub(super) now: Timestamp,
}

impl Survey {
    pub(super) async fn take(target: &Target) -> anyhow::Result<Self> {
        let client = target.connect().await?;
        let install = Install::find(&client, target).await?;
        let pods = match &target.namespace {
            Some(namespace) => Api::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        };
        let mut survey = Self {
            classes: all::<RuntimeClass>(&client).await?.iter().map(|it| it.name_any()).collect(),
            nodes: all(&client).await?,
            unscheduled: list(
                pods,
                ListParams::default().fields("spec.nodeName=,status.phase=Pending"),
            )
            .await?,
            now: Timestamp::now(),
            ..Self::default()
        };
        if let Some(install) = install {
            let daemons = Api::<DaemonSet>::namespaced(client.clone(), &install.namespace);
            let wanted = |it: DaemonSet| it.status.unwrap_or_default().desired_number_scheduled;
            survey.plugins_wanted =
                get(daemons, "shardgate-plugin").await?.map(|it| wanted(it) as usize);
            survey.webhook = install.replicas("webhook", None).await?;
            survey.plugin = install.replicas("plugin", None).await?;
            survey.config_error = install.config.as_ref().err().cloned();
            survey.config = install.config.unwrap_or_default();
            survey.namespace = Some(install.namespace);
        }
        if let Some(registration) = install::registration(&client).await? {
            survey.unmatched = unmatched(&registration, &survey.config);
            survey.probe = Some(probe::send(&client, &registration, &survey.config).await);
        }
        Ok(survey)
    }

    /// The start of a command about our own objects.
    pub(super) fn kubectl(&self) -> String {
        format!("kubectl -n {}", self.namespace.as_deref().unwrap_or_default())
    }

    pub(super) fn is_down(&self, node: &str) -> bool {
        let statuses =
            self.nodes.iter().filter(|it| it.name_any() == node).flat_map(|it| &it.status);
        let mut conditions = statuses.flat_map(|it| it.conditions.iter().flatten());
        conditions.any(|it| it.type_ == "Ready" && it.status != "True")
    }

    /// Those that answered, by pod.
    pub(super) fn webhooks(&self) -> impl Iterator<Item = (&str, &status::Webhook)> {
        self.webhook.iter().filter_map(|it| Some((it.pod.as_str(), it.status.as_ref().ok()?)))
    }

    /// Those that answered, by node.
    pub(super) fn plugins(&self) -> impl Iterator<Item = (&str, &status::Plugin)> {
        self.plugin.iter().filter_map(|it| Some((it.node.as_str(), it.status.as_ref().ok()?)))
    }
}

/// The chart writes these names into the conditions, and an edit of the ConfigMap does not.
fn unmatched(registration: &MutatingWebhookConfiguration, config: &Config) -> BTreeSet<String> {
    let webhooks = registration.webhooks.iter().flatten();
    let conditions = webhooks.flat_map(|it| it.match_conditions.iter().flatten());
    let text = String::from_iter(conditions.map(|it| it.expression.replace("[.]", ".")));
    let named = config.admission.all_rules().flat_map(|rules| {
        rules.rewrite.keys().map(String::as_str).chain(rules.runtime_class.families())
    });
    let is_missing = |name: &&str| {
        !text.is_empty() && Vendor::of_resource(name).is_none() && !text.contains(name)
    };
    named.filter(is_missing).map(str::to_owned).collect()
}

/// How many IDs of a resource a node has.
#[derive(Clone, Copy, Default)]
pub(super) struct Stock {
    pub(super) listed: u64,
    pub(super) healthy: u64,
}

/// The extended resources that a node lists at all.
pub(super) fn stock(node: &Node) -> BTreeMap<&str, Stock> {
    let Some(status) = &node.status else { return BTreeMap::new() };
    let healthy =
        |name: &String| status.allocatable.as_ref().and_then(|it| it.get(name)).map_or(0, amount);
    let extended =
        status.capacity.iter().flatten().filter(|(name, it)| name.contains('/') && amount(it) > 0);
    extended
        .map(|(name, it)| (name.as_str(), Stock { listed: amount(it), healthy: healthy(name) }))
        .collect()
}

pub(super) fn amount(quantity: &Quantity) -> u64 {
    quantity::parse(&quantity.0).unwrap_or_default() as u64
}
