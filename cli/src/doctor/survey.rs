//! Reads everything that the checks need from the cluster, so that they do no I/O themselves.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ResourceQuota};
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt as _};
use shardgate_admission::stored::Lapses;
use shardgate_core::config::{self, Config, Rules};
use shardgate_core::status;
use shardgate_core::vendor::Vendor;
use shardgate_k8s::claims::{holders_on, may_have_claims};
use shardgate_k8s::dra::{self, Unsupported};
use shardgate_planner::Snapshot;

use super::dry_run::{self, DryRun, Probe};
use super::lapses;
use super::validation::Validation;
use crate::cluster::{ClusterTarget, all, get, list};
use crate::install::{self, DAEMON_SET, Install, ServerPod};
use crate::scheduling::{self, amount};
use crate::snapshot::{self, UNSCHEDULED_PODS};

#[derive(Default)]
pub(super) struct Survey {
    /// Absent if Shardgate is not installed.
    pub(super) namespace: Option<String>,
    /// Holds the defaults if the ConfigMap is invalid.
    pub(super) config: Config,
    pub(super) config_error: Option<String>,
    /// Absent if the API server knows of no webhook.
    pub(super) dry_run: Option<DryRun>,
    pub(super) validation: Validation,
    /// Configured resources whose pods the API server does not send to validation.
    pub(super) unmatched: BTreeSet<String>,
    pub(super) webhook: Vec<ServerPod<status::WebhookStatus>>,
    /// The number of nodes that should run the plugin. Absent if the plugin is switched off.
    pub(super) plugins_wanted: Option<usize>,
    pub(super) plugin: Vec<ServerPod<status::PluginStatus>>,
    pub(super) classes: BTreeSet<String>,
    pub(super) nodes: Vec<Node>,
    /// Those that ask for accelerators.
    pub(super) unscheduled: Vec<Pod>,
    /// What they are judged against. Absent if there are none, or the user may not read it.
    pub(super) snapshot: Option<Snapshot>,
    /// The pods that have claims on a node without the plugin, by namespace and name.
    pub(super) stranded: Vec<String>,
    /// The pods that admission has missed, by namespace and name. Absent without a webhook.
    pub(super) lapses: Option<Result<Vec<(String, Lapses)>, String>>,
    /// The labels of each namespace.
    pub(super) namespaces: BTreeMap<String, BTreeMap<String, String>>,
    pub(super) quotas: Vec<ResourceQuota>,
    /// What a dry run has shown, if a rule has `mode: dynamic`.
    pub(super) dra: Option<Unsupported>,
    pub(super) now: Timestamp,
}

impl Survey {
    pub(super) async fn take(target: &ClusterTarget) -> anyhow::Result<Self> {
        let client = target.connect().await?;
        let unscheduled = ListParams::default().fields(UNSCHEDULED_PODS);
        let (install, classes, nodes, unscheduled, namespaces, quotas) = tokio::join!(
            Install::find(&client, target),
            all::<RuntimeClass>(&client),
            snapshot::nodes(&client, ListParams::default()),
            list(target.scoped(&client), unscheduled),
            all::<Namespace>(&client),
            list(target.scoped(&client), ListParams::default()),
        );
        let install = install?;
        let mut survey = Self {
            classes: classes?.iter().map(|it| it.name_any()).collect(),
            nodes: nodes?,
            // Without these two the other checks still work, so a lack of permission is not fatal.
            namespaces: namespaces
                .iter()
                .flatten()
                .map(|namespace| (namespace.name_any(), namespace.labels().clone()))
                .collect(),
            quotas: quotas.unwrap_or_default(),
            now: Timestamp::now(),
            ..Self::default()
        };
        if let Some(install) = install {
            let daemons = Api::<DaemonSet>::namespaced(client.clone(), &install.namespace);
            let status = get(daemons, DAEMON_SET).await?.map(|it| it.status.unwrap_or_default());
            survey.plugins_wanted = status.map(|it| it.desired_number_scheduled as usize);
            (survey.webhook, survey.plugin) =
                tokio::try_join!(install.pods("webhook", None), install.pods("plugin", None))?;
            survey.config_error = install.config.as_ref().err().cloned();
            survey.config = install.config.unwrap_or_default();
            if survey.config.has_dynamic_rule() {
                survey.dra = dra::probe(&client, &install.namespace).await.err();
            }
            survey.namespace = Some(install.namespace);
        }
        survey.unscheduled = unscheduled?.into_iter().filter(|it| survey.is_ours(it)).collect();
        if !survey.unscheduled.is_empty() {
            let rest = snapshot::without_nodes(&client).await.ok();
            survey.snapshot = rest
                .map(|rest| Snapshot { nodes: snapshot::of_nodes(survey.nodes.clone()), ..rest });
        }
        survey.stranded = survey.find_stranded(&client).await;
        let registration = install::registration(&client).await?;
        match get(Api::all(client.clone()), install::NAME).await {
            Ok(Some(validation)) => {
                survey.unmatched = unmatched(&validation, &survey.config);
                survey.validation = Validation::compare(&validation, registration.as_ref());
            }
            Ok(None) => survey.validation = Validation::Missing,
            Err(_) => {}
        }
        if let Some(registration) = registration {
            let send = |probe| dry_run::send(&client, &registration, &survey.config, probe);
            let of_mutation = send(Probe::Mutation).await;
            if of_mutation == DryRun::Answered
                && let DryRun::Failed(cause) = send(Probe::Validation).await
            {
                survey.validation = Validation::Failing(cause);
            }
            survey.dry_run = Some(of_mutation);
            if survey.namespace.is_some() && survey.config_error.is_none() {
                let found = match namespaces {
                    Ok(mut covered) => {
                        covered.retain(|namespace| install::covers(&registration, namespace));
                        let covered = BTreeSet::from_iter(covered.iter().map(Namespace::name_any));
                        lapses::find(target.scoped(&client), &survey, |name| covered.contains(name))
                            .await
                    }
                    // Any pod may be in a namespace that the webhook covers.
                    Err(error) => Err(error),
                };
                survey.lapses = Some(found.map_err(|error| format!("{error:#}")));
            }
        }
        Ok(survey)
    }

    /// Whether it asks for an accelerator, also by a name that only the configuration knows.
    fn is_ours(&self, pod: &Pod) -> bool {
        let rules = self.rules_in(&pod.namespace().unwrap_or_default());
        let is_mapped = |name| rules.is_some_and(|it| it.runtime_class.family_of(name).is_some());
        scheduling::asks_for_devices(pod)
            || !scheduling::is_reservation(pod) && scheduling::limits(pod).any(|it| is_mapped(it.0))
    }

    async fn find_stranded(&self, client: &Client) -> Vec<String> {
        let served = BTreeSet::from_iter(self.plugin.iter().map(|pod| &pod.node));
        let has_plugin = |node: &Node| served.contains(&node.name_any());
        let mut pods = Vec::new();
        for node in self.nodes.iter().filter(|it| !has_plugin(it) && may_have_claims(&it.metadata))
        {
            pods.extend(holders_on(client, &node.name_any()).await.unwrap_or_default());
        }
        pods
    }

    /// Returns the start of a kubectl command in Shardgate's namespace.
    pub(super) fn kubectl(&self) -> String {
        format!("kubectl -n {}", self.namespace.as_deref().unwrap_or_default())
    }

    /// Returns `None` for a namespace that is exempt.
    pub(super) fn rules_in(&self, name: &str) -> Option<&Rules> {
        let namespace = config::Namespace { name, labels: self.namespaces.get(name) };
        self.config.admission.rules_in(namespace)
    }

    /// The names of the nodes that are not ready.
    pub(super) fn down_nodes(&self) -> BTreeSet<String> {
        let is_down = |node: &&Node| {
            let mut conditions = node.status.iter().flat_map(|it| &it.conditions).flatten();
            conditions.any(|condition| condition.type_ == "Ready" && condition.status != "True")
        };
        self.nodes.iter().filter(is_down).map(Node::name_any).collect()
    }

    /// The status of each webhook that answered, by pod name.
    pub(super) fn webhooks(&self) -> impl Iterator<Item = (&str, &status::WebhookStatus)> {
        self.webhook.iter().filter_map(|pod| Some((&*pod.name, pod.status.as_ref().ok()?)))
    }

    /// The status of each plugin that answered, by node name.
    pub(super) fn plugins(&self) -> impl Iterator<Item = (&str, &status::PluginStatus)> {
        self.plugin.iter().filter_map(|pod| Some((&*pod.node, pod.status.as_ref().ok()?)))
    }

    /// Every device that a plugin reported, with the name of its node.
    pub(super) fn devices(&self) -> impl Iterator<Item = (&str, &status::DeviceStatus)> {
        self.plugins().flat_map(|(node, plugin)| plugin.devices.iter().map(move |it| (node, it)))
    }
}

/// Only the chart writes the match conditions, so they miss a name that is added to the ConfigMap.
fn unmatched(registration: &ValidatingWebhookConfiguration, config: &Config) -> BTreeSet<String> {
    let webhooks = registration.webhooks.iter().flatten();
    let conditions = webhooks.flat_map(|it| it.match_conditions.iter().flatten());
    let text = String::from_iter(conditions.map(|it| it.expression.replace("[.]", ".")));
    let named = config.admission.all_rules().flat_map(|rules| {
        rules.rewrite.keys().map(String::as_str).chain(rules.runtime_class.families())
    });
    if text.is_empty() {
        return BTreeSet::new();
    }
    let is_missing = |name: &&str| Vendor::of_resource(name).is_none() && !text.contains(name);
    named.filter(is_missing).map(str::to_owned).collect()
}

/// Each extended resource of which a node lists a shard, with the number of its healthy ones.
pub(super) fn capacities(node: &Node) -> BTreeMap<&str, u64> {
    let Some(status) = &node.status else { return BTreeMap::new() };
    let extended = status.capacity.iter().flatten().filter_map(|(name, listed)| {
        let healthy = status.allocatable.as_ref().and_then(|it| it.get(name)).map_or(0, amount);
        (name.contains('/') && amount(listed) > 0).then_some((name.as_str(), healthy))
    });
    extended.collect()
}
