//! What a pod is judged against: a configuration, and a cluster that is real or assumed.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context as _;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt as _;
use shardgate_core::config::Config;
use shardgate_daemon::config;
use shardgate_k8s::dra::{self, Unsupported};
use shardgate_k8s::watch::View;
use shardgate_webhook::cluster::{Class, Cluster, Nodes};
use shardgate_webhook::seen_vendors::Seen;

use crate::cluster::{ClusterTarget, all, seen_vendors};
use crate::install::{self, Install};

pub(super) struct Setting {
    pub(super) config: Arc<Config>,
    pub(super) cluster: Cluster,
    /// The namespace for objects that do not name one.
    pub(super) namespace: String,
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
        let classes = names.map(|name| (name.to_owned(), Class::default())).collect();
        Ok(Self {
            cluster: Cluster {
                runtime_classes: View::Known(Arc::new(classes)),
                nodes: Nodes::NoCluster,
            },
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
        const ADVICE: &str = "cannot explain by the cluster (--offline needs none)";
        let given = file.map(|_| config::load(file)).transpose()?;
        let read = async {
            let client = target.connect().await?;
            let mut vendors = Seen::default();
            let (config, reach) = match given {
                Some(loaded) => (loaded.config, Reach::Assumed),
                None => {
                    let install = Install::require(&client, target).await?;
                    let config = install.config_in_use().await?;
                    vendors = seen_vendors(&client, &install.namespace).await;
                    let reach = match install::registration(&client).await? {
                        Some(it) => Reach::Selected(it.into()),
                        None => Reach::None,
                    };
                    (config.into(), reach)
                }
            };
            let needs_labels =
                matches!(reach, Reach::Selected(_)) || config.admission.selects_by_label();
            let namespaces = if needs_labels { all(&client).await? } else { Vec::new() };
            // Few users may list every LimitRange and few pods depend on one, so we go on without.
            let ranges = all(&client).await.unwrap_or_default();
            let mut cluster = Cluster::of(all(&client).await?, all(&client).await?)
                .with_limit_ranges(ranges)
                .with_vendors(&vendors);
            let namespace = target.namespace.as_deref().unwrap_or(client.default_namespace());
            if config.has_dynamic_rule() {
                let problem = dra::probe(&client, namespace).await.err();
                let problem = problem.filter(|it| !matches!(it, Unsupported::Unknown(_)));
                cluster = cluster.with_dra_problem(problem.map(|it| it.to_string()));
            }
            anyhow::Ok(Self { config, cluster, namespace: namespace.to_owned(), namespaces, reach })
        };
        read.await.context(ADVICE)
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
