//! The ResourceClaimTemplates that pods name. These are the only API calls that a review waits for.
//!
//! Ours are made once a pod has passed validation, because a pod whose template comes late waits
//! for the claim controller's back-off. `sweep` replaces and deletes them, and `support` finds out whether
//! the cluster can serve claims at all.

mod support;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::Context as _;
use futures_util::future::try_join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt as _};
use serde_json::{Value, json};
use shardgate_core::dra::{CLAIM_PREFIX, DRIVER};
use shardgate_daemon::cluster::{View, call, follow_by};
use shardgate_daemon::dra::{self, Template};
use tokio::sync::{Notify, watch};

pub(crate) use self::support::Support;
use crate::admission::claim::{ANNOTATION, Claim};
use crate::pod::Pod;

/// On our templates, and on the claims made from them. The chart's policy keeps tenants from using it.
const LABEL: &str = "shardgate.dev/admitted";
/// When a pod last needed the template.
const USED: &str = "shardgate.dev/used";
/// A template that was used this recently is safe from the sweep, so a review need not renew it.
const FRESH: Duration = Duration::from_secs(15);
/// Bounds the calls that one pod can cause. Other templates go unread, and so cannot become claims.
const MAX_WRITTEN: usize = 16;

pub(crate) struct Templates {
    client: Client,
    /// By namespace and name. The watch starts once the cluster is known to have the API.
    ours: OnceLock<watch::Receiver<View<Option<Lease>>>>,
    /// Signals that a test of the gate has failed.
    doubt: Notify,
}

/// What we keep of one of our templates.
#[derive(Clone, Debug, PartialEq)]
struct Lease {
    used: SystemTime,
    version: Option<String>,
}

impl Templates {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, ours: OnceLock::new(), doubt: Notify::new() }
    }

    /// The `devices` of each hand-written template that the pod names, as far as they exist.
    pub(crate) async fn written(
        &self,
        namespace: &str,
        pod: &Pod,
    ) -> anyhow::Result<BTreeMap<String, Value>> {
        let names = pod.templates().filter(|name| !name.starts_with(CLAIM_PREFIX));
        // A name becomes a part of a URL, and the API server has not validated the pod yet.
        let names =
            BTreeSet::from_iter(names.filter(|it| shardgate_core::resource::is_dns_subdomain(it)));
        let api = Api::<Template>::namespaced(self.client.clone(), namespace);
        let found =
            try_join_all(names.into_iter().take(MAX_WRITTEN).map(|name| call(api.get_opt(name))));
        let found = found.await?.into_iter().flatten();
        Ok(found.map(|it| (it.name_any(), it.spec["spec"]["devices"].clone())).collect())
    }

    /// Makes or renews the templates of ours that the pod names.
    pub(crate) async fn provide(&self, namespace: &str, pod: &Pod) -> anyhow::Result<()> {
        let (described, named) =
            (Claim::described_by(pod.annotation(ANNOTATION)), BTreeSet::from_iter(pod.templates()));
        let is_due = |name: &String| named.contains(&**name) && !self.is_fresh(namespace, name);
        let due = described.iter().filter(|(name, claim)| is_due(name) && claim.check().is_ok());
        try_join_all(due.map(|(name, claim)| self.apply(namespace, name, claim))).await.map(drop)
    }

    fn is_fresh(&self, namespace: &str, name: &str) -> bool {
        let lease =
            self.ours.get().and_then(|view| view.borrow().get(&key(namespace, name))?.clone());
        lease.is_some_and(|lease| lease.used.elapsed().is_ok_and(|age| age < FRESH))
    }

    /// A spec cannot change, so this also fails on a template that was planted under the name.
    async fn apply(&self, namespace: &str, name: &str, claim: &Claim) -> anyhow::Result<()> {
        // The gate may have been turned off since our last check. A template that already exists
        // would keep its sizes, and only the claims made from it would lose them.
        let gate = dra::probe(&self.client, self.client.default_namespace()).await;
        gate.inspect_err(|_| self.doubt.notify_one())?;
        let labels = BTreeMap::from([(LABEL.to_owned(), "true".to_owned())]);
        let spec = json!({"metadata": {"labels": labels}, "spec": {"devices": claim}});
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let metadata = ObjectMeta {
            name: Some(name.to_owned()),
            labels: Some(labels),
            annotations: Some([(USED.to_owned(), now)].into()),
            ..ObjectMeta::default()
        };
        let api = Api::<Template>::namespaced(self.client.clone(), namespace);
        let patch = Patch::Apply(Template::new(metadata, spec));
        let applied = call(api.patch(name, &PatchParams::apply(DRIVER).force(), &patch)).await;
        applied.map(drop).with_context(|| format!("cannot write the ResourceClaimTemplate {name}"))
    }

    /// Starts the watch and the sweep, unless they run already.
    fn follow(self: &Arc<Self>) {
        self.ours.get_or_init(|| {
            let name = |it: &Template| key(&it.namespace().unwrap_or_default(), &it.name_any());
            let view = follow_by(Api::all(self.client.clone()), "", name, lease);
            tokio::spawn(sweep::run(self.clone(), view.clone()));
            view
        });
    }
}

fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}")
}

fn lease(template: Template) -> Option<Lease> {
    let is_ours =
        template.name_any().starts_with(CLAIM_PREFIX) && template.labels().contains_key(LABEL);
    let used =
        humantime::parse_rfc3339(template.annotations().get(USED).filter(|_| is_ours)?).ok()?;
    Some(Lease { used, version: template.metadata.resource_version })
}
