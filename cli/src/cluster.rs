//! Finds the cluster as kubectl would, and reads objects from it.

use std::future::ready;
use std::path::PathBuf;

use anyhow::Context as _;
use futures_util::TryStreamExt as _;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use shardgate_admission::cluster::SeenVendors;
use shardgate_k8s::api::{call, in_pages};
use shardgate_k8s::client;
use shardgate_k8s::watch::ApiObject;

use crate::output::counter;

#[derive(Debug, clap::Args)]
pub(crate) struct ClusterTarget {
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,

    /// Show only this namespace's pods; for explain, top and smoke-test, the namespace to use
    #[arg(short, long, global = true, value_name = "NAME")]
    pub(crate) namespace: Option<String>,

    /// Where Shardgate is installed [default: wherever it is found]
    #[arg(long, global = true, env = "SHARDGATE_NAMESPACE", value_name = "NAME")]
    pub(crate) shardgate_namespace: Option<String>,
}

impl ClusterTarget {
    /// Whether the user has pointed at a cluster or an installation.
    pub(crate) fn is_named(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some() || self.shardgate_namespace.is_some()
    }

    /// The objects of the namespace that `-n` names, or else of all.
    pub(crate) fn scoped<K: ApiObject<Scope = NamespaceResourceScope>>(
        &self,
        client: &Client,
    ) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(client.clone(), namespace),
            None => Api::all(client.clone()),
        }
    }

    pub(crate) async fn connect(&self) -> anyhow::Result<Client> {
        client::for_commands(self.config().await?)
    }

    pub(crate) async fn config(&self) -> anyhow::Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config = async {
            anyhow::Ok(match (&self.kubeconfig, &self.context) {
                (Some(path), _) => {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
                }
                (None, Some(_)) => Config::from_kubeconfig(&options).await?,
                (None, None) => Config::infer().await?,
            })
        };
        // kube's messages already include their causes, so keeping the chain would repeat them.
        let config = config.await.map_err(|error| anyhow::anyhow!("{error}"));
        config.context("cannot find a cluster; see --kubeconfig and --context")
    }
}

/// Lists in pages, so that each call on a large cluster is short.
pub(crate) async fn list<K: ApiObject>(
    api: Api<K>,
    selector: ListParams,
) -> anyhow::Result<Vec<K>> {
    let mut all = Vec::new();
    for_each(api, selector, |object| all.push(object)).await?;
    Ok(all)
}

/// Works like [`list`], but holds only one page at a time.
pub(crate) async fn for_each<K: ApiObject>(
    api: Api<K>,
    selector: ListParams,
    mut visit: impl FnMut(K),
) -> anyhow::Result<()> {
    let listed = counter(format!("Listing {}", K::plural(&())), None);
    let visited = in_pages(api, selector.limit(250)).try_for_each(|object| {
        listed.inc(1);
        visit(object);
        ready(Ok(()))
    });
    visited.await.with_context(|| format!("cannot list {}", K::plural(&())))
}

pub(crate) async fn all<K: ApiObject>(client: &Client) -> anyhow::Result<Vec<K>> {
    list(Api::all(client.clone()), ListParams::default()).await
}

pub(crate) async fn get<K: ApiObject>(api: Api<K>, name: &str) -> anyhow::Result<Option<K>> {
    call(api.get_opt(name)).await.with_context(|| format!("cannot read {} {name}", K::kind(&())))
}

/// The vendors that the webhook remembers. Few users may read them, so we go on without.
pub(crate) async fn seen_vendors(client: &Client, namespace: &str) -> SeenVendors {
    let found =
        get(Api::<ConfigMap>::namespaced(client.clone(), namespace), SeenVendors::CONFIG_MAP).await;
    found.ok().flatten().map(SeenVendors::from).unwrap_or_default()
}
