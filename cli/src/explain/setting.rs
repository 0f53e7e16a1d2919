//! What a pod is judged against: a configuration, and a cluster that is real or assumed.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context as _;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::{Api, Client, ResourceExt as _};
use shardgate_admission::WrittenTemplates;
use shardgate_admission::cluster::{
    ClassConstraints, Cluster, LimitRanges, Nodes, Quotas, SeenVendors,
};
use shardgate_admission::pod::ReviewedPod;
use shardgate_core::config::Config;
use shardgate_daemon::config;
use shardgate_k8s::dra::{self, Unsupported};

use super::input::Object;
use crate::cluster::{ClusterTarget, all, list, seen_vendors};
use crate::install::{self, Install};
use crate::{output, snapshot};

pub(crate) struct Setting {
    pub(super) config: Arc<Config>,
    pub(super) cluster: Cluster,
    /// The namespace for objects that do not name one.
    pub(super) namespace: String,
    /// Absent with `--offline`.
    client: Option<Client>,
    namespaces: Vec<Namespace>,
    reach: Reach,
}

/// Which pods the API server sends to the webhook.
enum Reach {
    Assumed,
    None,
    Selected(Box<MutatingWebhookConfiguration>),
}

impl Setting {
    pub(super) fn offline(file: Option<&Path>, target: &ClusterTarget) -> anyhow::Result<Self> {
        let config = config::load(file)?.config;
        let names = config.admission.all_rules().flat_map(|rules| rules.runtime_class.names());
        let classes = names.map(|name| (name.to_owned(), ClassConstraints::default())).collect();
        Ok(Self {
            client: None,
            cluster: Cluster::new(classes, Nodes::NoCluster),
            config,
            namespace: target.namespace.clone().unwrap_or_else(|| "default".to_owned()),
            namespaces: Vec::new(),
            reach: Reach::Assumed,
        })
    }

    /// Reads the cluster. If a configuration `file` is given, Shardgate need not be installed yet.
    pub(super) async fn of_cluster(
        file: Option<&Path>,
        target: &ClusterTarget,
    ) -> anyhow::Result<Self> {
        let given = file.map(|_| config::load(file)).transpose()?.map(|loaded| loaded.config);
        let read = async {
            let client = target.connect().await?;
            let nodes = snapshot::nodes(&client, Default::default()).await?;
            Self::of_nodes(client, &nodes, given, target).await
        };
        read.await.context("cannot explain by the cluster (--offline needs none)")
    }

    /// Reads the rest of the cluster. A `given` configuration replaces the installed one.
    pub(crate) async fn of_nodes(
        client: Client,
        nodes: &[Node],
        given: Option<Arc<Config>>,
        target: &ClusterTarget,
    ) -> anyhow::Result<Self> {
        let mut vendors = SeenVendors::default();
        let (config, reach) = match given {
            Some(config) => (config, Reach::Assumed),
            None => {
                let install = Install::require(&client, target).await?;
                let config = install.config_in_use().await?;
                vendors = seen_vendors(&client, &install.namespace).await;
                let registration = install::registration(&client).await?;
                (config.into(), registration.map_or(Reach::None, |it| Reach::Selected(it.into())))
            }
        };
        let needs_labels =
            matches!(reach, Reach::Selected(_)) || config.admission.selects_by_label();
        let namespaces = if needs_labels { all(&client).await? } else { Vec::new() };
        // Few users may list every LimitRange and few pods depend on one, so we go on without.
        let ranges = all(&client).await.unwrap_or_default();
        let namespace = target.own_namespace(&client).to_owned();
        // A tenant can list the quotas of their own namespace.
        let quotas = match all(&client).await {
            Ok(quotas) => Ok(quotas),
            Err(_) => list(Api::namespaced(client.clone(), &namespace), Default::default()).await,
        };
        let mut cluster = Cluster {
            quotas: Quotas::of(quotas.unwrap_or_default()),
            limit_ranges: LimitRanges::of(ranges),
            earlier_vendors: vendors,
            ..Cluster::of(all(&client).await?, nodes)
        };
        if config.has_dynamic_rule() {
            let problem = dra::probe(&client, &namespace).await.err();
            let problem = problem.filter(|it| !matches!(it, Unsupported::Unknown(_)));
            cluster.dra_problem = problem.map(Into::into);
        }
        Ok(Self { config, cluster, namespace, client: Some(client), namespaces, reach })
    }

    /// A hand-written template that the pod names, and that only a cluster could tell us of.
    pub(super) fn missing_template<'p>(
        &self,
        pod: &'p ReviewedPod,
        found: &WrittenTemplates,
    ) -> Option<&'p str> {
        let may_be_ours = self.client.is_none() && self.config.has_dynamic_rule();
        let mut names = pod.hand_written_templates().into_iter();
        names.find(|name| may_be_ours && !found.contains_key(*name))
    }

    /// The hand-written templates that a pod names. One in the input counts as already applied.
    pub(super) async fn templates(
        &self,
        namespace: &str,
        pod: &ReviewedPod,
        input: &[Object],
    ) -> anyhow::Result<WrittenTemplates> {
        let mut templates = WrittenTemplates::new();
        if !self.config.has_dynamic_rule() {
            return Ok(templates);
        }
        let mut names = pod.hand_written_templates();
        names.retain(|name| {
            let given = input.iter().find(|Object { value, .. }| {
                value["kind"] == "ResourceClaimTemplate"
                    && value["metadata"]["name"] == *name
                    && value["metadata"]["namespace"].as_str().unwrap_or(&self.namespace)
                        == namespace
            });
            let devices = given.map(|object| object.value["spec"]["spec"]["devices"].clone());
            templates.extend(devices.map(|devices| (name.to_string(), devices)));
            given.is_none()
        });
        if let Some(client) = &self.client {
            let found = dra::template_devices(client, namespace, names.clone()).await;
            templates.extend(found.context("cannot read the pod's ResourceClaimTemplates")?);
            for name in names.iter().filter(|name| !templates.contains_key(**name)) {
                let text =
                    format!("there is no ResourceClaimTemplate {name}, so the pod would wait");
                output::complain("warning", &text);
            }
        }
        Ok(templates)
    }

    pub(super) fn with_labels<'a>(
        &'a self,
        name: &'a str,
    ) -> shardgate_core::config::Namespace<'a> {
        let found = self.namespaces.iter().find(|it| it.metadata.name.as_deref() == Some(name));
        shardgate_core::config::Namespace { name, labels: found.map(|it| it.labels()) }
    }

    pub(super) fn why_unseen(&self, namespace: &str) -> Option<String> {
        if self.config.admission.rules_in(self.with_labels(namespace)).is_none() {
            return Some(format!("the namespace {namespace} is exempt"));
        }
        match &self.reach {
            Reach::Assumed => None,
            Reach::None => Some("the webhook is not installed".to_owned()),
            Reach::Selected(registration) => {
                let mut new = Namespace::default();
                let name = ("kubernetes.io/metadata.name".to_owned(), namespace.to_owned());
                new.metadata.labels = Some(BTreeMap::from([name]));
                let found =
                    self.namespaces.iter().find(|it| it.name_any() == namespace).unwrap_or(&new);
                (!install::covers(registration, found))
                    .then(|| format!("the webhook's selector leaves out the namespace {namespace}"))
            }
        }
    }
}
