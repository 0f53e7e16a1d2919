//! Finds the cluster as kubectl would, and reads objects from it.

use std::collections::BTreeSet;
use std::future::ready;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context as _;
use futures_util::TryStreamExt as _;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::PartialObjectMeta;
use kube::{Api, Client, Config, ResourceExt as _};
use shardgate_admission::cluster::SeenVendors;
use shardgate_k8s::api::{ApiError, call, in_pages, set_deadline};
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

    /// The kubeconfig cluster to use
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,

    /// The kubeconfig user to use
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,

    /// A user or service account to impersonate
    #[arg(long = "as", global = true, value_name = "NAME")]
    as_user: Option<String>,

    /// A group to impersonate; it can be repeated
    #[arg(long, global = true, requires = "as_user", value_name = "NAME")]
    as_group: Vec<String>,

    /// How long to wait for each request, such as 30s; 0 is for ever [default: 5s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_timeout)]
    request_timeout: Option<Duration>,

    /// Show only this namespace's pods; for explain, top and smoke-test, the namespace to use
    #[arg(short, long, global = true, value_name = "NAME")]
    pub(crate) namespace: Option<String>,

    /// Show the pods of every namespace, whatever -n says
    #[arg(short = 'A', long, global = true)]
    pub(crate) all_namespaces: bool,

    /// Where Shardgate is installed [default: wherever it is found]
    #[arg(long, global = true, env = "SHARDGATE_NAMESPACE", value_name = "NAME")]
    pub(crate) shardgate_namespace: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Selection {
    /// A label selector for what is listed: pods, or else nodes
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
}

impl Selection {
    pub(crate) fn params(&self) -> ListParams {
        ListParams { label_selector: self.selector.clone(), ..ListParams::default() }
    }

    /// The keys of the selected objects, such as `team/web` or `node-1`. Absent if all are selected.
    pub(crate) async fn keys<K: ApiObject>(
        &self,
        api: Api<PartialObjectMeta<K>>,
    ) -> anyhow::Result<Option<BTreeSet<String>>> {
        if self.selector.is_none() {
            return Ok(None);
        }
        let key = |object: &PartialObjectMeta<K>| match object.namespace() {
            Some(namespace) => format!("{namespace}/{}", object.name_any()),
            None => object.name_any(),
        };
        Ok(Some(list(api, self.params()).await?.iter().map(key).collect()))
    }
}

impl ClusterTarget {
    pub(crate) fn apply_timeout(&self) {
        self.request_timeout.into_iter().for_each(set_deadline);
    }

    /// The only namespace to show, for a command that otherwise shows all.
    pub(crate) fn only_namespace(&self) -> Option<&str> {
        if self.all_namespaces { None } else { self.namespace.as_deref() }
    }

    /// The one that `-n` names, or else the context's.
    pub(crate) fn own_namespace<'a>(&'a self, client: &'a Client) -> &'a str {
        self.namespace.as_deref().unwrap_or(client.default_namespace())
    }

    /// Absent under `-A`.
    pub(crate) fn own_or_all<'a>(&'a self, client: &'a Client) -> Option<&'a str> {
        (!self.all_namespaces).then(|| self.own_namespace(client))
    }

    /// Whether the user has pointed at a cluster or an installation.
    pub(crate) fn is_named(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some() || self.shardgate_namespace.is_some()
    }

    /// The objects of the namespace that `-n` names, or else of all.
    pub(crate) fn scoped<K: ApiObject<Scope = NamespaceResourceScope>>(
        &self,
        client: &Client,
    ) -> Api<K> {
        api_in(client, self.only_namespace())
    }

    pub(crate) async fn connect(&self) -> anyhow::Result<Client> {
        client::for_commands(self.config().await?)
    }

    pub(crate) async fn config(&self) -> anyhow::Result<Config> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            cluster: self.cluster.clone(),
            user: self.user.clone(),
        };
        let has_options = self.context.is_some() || self.cluster.is_some() || self.user.is_some();
        let config = async {
            anyhow::Ok(match (&self.kubeconfig, has_options) {
                (Some(path), _) => {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
                }
                (None, true) => Config::from_kubeconfig(&options).await?,
                (None, false) => Config::infer().await?,
            })
        };
        // kube's messages already include their causes, so keeping the chain would repeat them.
        let config = config.await.map_err(|error| anyhow::anyhow!("{error}"));
        let mut config = config.context("cannot find a cluster; see --kubeconfig and --context")?;
        if let Some(user) = &self.as_user {
            config.auth_info.impersonate = Some(user.clone());
            config.auth_info.impersonate_groups = Some(self.as_group.clone());
        }
        Ok(config)
    }
}

/// As in kubectl, a number alone is seconds.
fn parse_timeout(text: &str) -> Result<Duration, humantime::DurationError> {
    let timeout =
        text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))?;
    Ok(if timeout.is_zero() { Duration::MAX } else { timeout })
}

/// The objects of one namespace, or of all.
pub(crate) fn api_in<K: ApiObject<Scope = NamespaceResourceScope>>(
    client: &Client,
    namespace: Option<&str>,
) -> Api<K> {
    match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    }
}

/// The code with which the API server refused a call that led to this error.
pub(crate) fn status_code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<ApiError>()?.code()
}

pub(crate) fn is_forbidden(error: &anyhow::Error) -> bool {
    status_code(error) == Some(403)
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
    let visited = in_pages(api, selector.limit(500)).try_for_each(|object| {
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
