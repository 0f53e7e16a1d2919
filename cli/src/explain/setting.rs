//! What a pod is judged against: a configuration, and a cluster that is real or assumed.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt as _;
use shardgate_core::config::Config;
use shardgate_daemon::cluster::View;
use shardgate_daemon::config;
use shardgate_webhook::cluster::{Class, Cluster, Nodes};

use crate::cluster::{Target, all};
use crate::install::{self, Install};

pub(super) struct Setting {
    pub(super) config: Arc<Config>,
    pub(super) cluster: Cluster,
    /// The namespace for objects that do not name one.
    pub(super) namespace: String,
    reach: Reach,
}

/// Which pods the API server sends to the webhook.
enum Reach {
    Assumed,
    None,
    Selected(Box<MutatingWebhookConfiguration>, Vec<Namespace>),
}

impl Setting {
    pub(super) fn offline(file: Option<&Path>, target: &Target) -> anyhow::Result<Self> {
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
            reach: Reach::Assumed,
        })
    }

    /// Reads the cluster. If a configuration `file` is given, Shardgate need not be installed yet.
    pub(super) async fn of_cluster(file: Option<&Path>, target: &Target) -> anyhow::Result<Self> {
        const ADVICE: &str = "cannot explain by the cluster (--offline needs none)";
        let given = file.map(|_| config::load(file)).transpose()?;
        let read = async {
            let client = target.connect().await?;
            let (config, reach) = match given {
                Some(loaded) => (loaded.config, Reach::Assumed),
                None => {
                    let config = Install::require(&client, target).await?.config;
                    let reach = match install::registration(&client).await? {
                        Some(it) => Reach::Selected(it.into(), all(&client).await?),
                        None => Reach::None,
                    };
                    (config.map_err(|error| anyhow!(error))?.into(), reach)
                }
            };
            // Few users may list every LimitRange and few pods depend on one, so we go on without.
            let ranges = all(&client).await.unwrap_or_default();
            let cluster =
                Cluster::of(all(&client).await?, all(&client).await?).with_limit_ranges(ranges);
            let namespace = target.namespace.as_deref().unwrap_or(client.default_namespace());
            anyhow::Ok(Self { config, cluster, namespace: namespace.to_owned(), reach })
        };
        read.await.context(ADVICE)
    }

    pub(super) fn why_unseen(&self, namespace: &str) -> Option<String> {
        if self.config.admission.rules_for(namespace).is_none() {
            return Some(format!("the namespace {namespace} is exempt"));
        }
        match &self.reach {
            Reach::Assumed => None,
            Reach::None => Some("the webhook is not installed".to_owned()),
            Reach::Selected(registration, namespaces) => {
                let mut new = Namespace::default();
                let name = ("kubernetes.io/metadata.name".to_owned(), namespace.to_owned());
                new.metadata.labels = Some(BTreeMap::from([name]));
                let found = namespaces.iter().find(|it| it.name_any() == namespace).unwrap_or(&new);
                (!install::covers(registration, found))
                    .then(|| format!("the webhook's selector leaves out the namespace {namespace}"))
            }
        }
    }
}
