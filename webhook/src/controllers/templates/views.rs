//! What every replica keeps of our templates, and of the unscheduled pods that name them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt as _;
use futures_util::future::join;
use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use kube::{Api, ResourceExt as _};
use shardgate_admission::claim::{ANNOTATION, ClaimSpec};
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::footprint::footprint;
use shardgate_core::view::View;
use shardgate_k8s::dra;
use shardgate_k8s::objects::Pod;
use shardgate_k8s::watch::{ApiServer, namespaced_key};
use tokio::sync::watch;

use super::advances::Advances;
use super::{LABEL, USED};

/// Both are by namespace and name.
pub(super) struct Views {
    /// `None` stands for a template that has one of our names, and is not ours.
    pub(super) templates: watch::Receiver<View<Option<Lease>>>,
    pub(super) pods: watch::Receiver<View<WaitingPod>>,
}

/// What we keep of one of our templates.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Lease {
    pub(super) used: SystemTime,
    pub(super) version: Option<String>,
    pub(super) has_sizes: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct WaitingPod {
    /// Those that it describes. Their specs are large, and are read again if one must be written.
    pub(super) templates: Box<[String]>,
    pub(super) devices: usize,
}

impl Views {
    /// The future keeps them current.
    pub(super) fn follow(
        server: &ApiServer,
        advances: Arc<Advances>,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let all = Api::all(server.client.clone());
        let (templates, of_templates) = server.mirror(all, "", namespaced_key, stored, footprint);
        let waiting = move |pod: Pod| {
            let waiting = WaitingPod::of(&pod)?;
            advances.settle(pod.metadata.namespace.as_deref()?, &waiting.templates);
            Some(waiting)
        };
        let unscheduled = "spec.nodeName=,status.phase=Pending";
        let all = Api::all(server.client.clone());
        let (pods, of_pods) = server.mirror(all, unscheduled, namespaced_key, waiting, footprint);
        (Self { templates, pods }, join(of_templates, of_pods).map(drop))
    }

    pub(super) fn are_known(&self) -> bool {
        self.templates.borrow().is_known() && self.pods.borrow().is_known()
    }
}

impl WaitingPod {
    fn of(pod: &Pod) -> Option<Self> {
        let needed = needed_by(pod);
        let devices = count_devices(&needed, templates_of(pod));
        (devices > 0).then(|| Self { templates: needed.into_keys().collect(), devices })
    }
}

/// The specs of our templates that a stored pod names.
pub(super) fn needed_by(pod: &Pod) -> BTreeMap<String, ClaimSpec> {
    ClaimSpec::needed(pod.annotations().get(ANNOTATION).map(String::as_str), templates_of(pod))
}

/// A claim still counts for one device if its pod's author has removed the description.
pub(super) fn count_devices<'a>(
    needed: &BTreeMap<String, ClaimSpec>,
    named: impl Iterator<Item = &'a str>,
) -> usize {
    let ours = named.filter(|name| name.starts_with(CLAIM_PREFIX));
    ours.map(|name| needed.get(name).map_or(1, ClaimSpec::devices)).sum()
}

fn templates_of(pod: &Pod) -> impl Iterator<Item = &str> {
    let claims = pod.spec.resource_claims.iter();
    claims.filter_map(|claim| claim.resource_claim_template_name.as_deref())
}

fn stored(template: ResourceClaimTemplate) -> Option<Option<Lease>> {
    template.name_any().starts_with(CLAIM_PREFIX).then(|| lease(&template))
}

fn lease(template: &ResourceClaimTemplate) -> Option<Lease> {
    template.labels().get(LABEL)?;
    let used = humantime::parse_rfc3339(template.annotations().get(USED)?).ok()?;
    Some(Lease { used, has_sizes: dra::has_sizes(template), version: template.resource_version() })
}
