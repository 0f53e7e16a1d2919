//! The few parts of a pod that admission reads.
//!
//! We never serialise these types, so a field that they do not know cannot be lost from the pod.

mod container;
mod size;

use std::collections::{BTreeMap, BTreeSet};

use json_patch::jsonptr::PointerBuf;
use k8s_openapi::api::core::v1::{NodeAffinity, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use serde::de::IgnoredAny;
use shardgate_core::dra::CLAIM_PREFIX;
use shardgate_core::resource::is_dns_subdomain;
use shardgate_core::yaml::or_default;

pub(crate) use self::container::{Amount, PodContainer, at_once};
use self::container::{ContainerList, ContainerSpec};
pub use self::size::{MAX_VALUES, check_containers, check_size};

/// Linux takes no longer path. Each mount copies its volume's, so this also bounds our time.
const MAX_PATH_BYTES: usize = 4096;
/// Bounds the calls that one pod can cause. Other templates go unread, and so cannot become claims.
const MAX_HAND_WRITTEN: usize = 16;

#[derive(Debug, Deserialize)]
pub struct ReviewedPod {
    pub(crate) metadata: Option<PodMetadata>,
    pub(crate) spec: ReviewedPodSpec,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodMetadata {
    name: Option<String>,
    generate_name: Option<String>,
    pub(crate) annotations: Option<BTreeMap<String, String>>,
    #[serde(default, deserialize_with = "or_default")]
    owner_references: Vec<OwnerReference>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) labels: KnownLabels,
}

/// The labels by which other programs mark their pods.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct KnownLabels {
    #[serde(rename = "kueue.x-k8s.io/queue-name")]
    pub(crate) kueue_queue: Option<IgnoredAny>,
    #[serde(rename = "vcluster.loft.sh/managed-by")]
    pub(crate) vcluster: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReviewedPodSpec {
    #[serde(default, deserialize_with = "or_default")]
    containers: Vec<ContainerSpec>,
    #[serde(default, deserialize_with = "or_default")]
    init_containers: Vec<ContainerSpec>,
    #[serde(default, deserialize_with = "or_default")]
    ephemeral_containers: Vec<ContainerSpec>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) node_selector: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) overhead: BTreeMap<String, Amount>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) tolerations: Vec<Toleration>,
    pub(crate) affinity: Option<NodeAffinityOnly>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) scheduling_gates: Vec<IgnoredAny>,
    #[serde(default, deserialize_with = "or_default")]
    volumes: Vec<Volume>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) resource_claims: Vec<PodClaim>,
    /// The API server fills it in from the PriorityClass, before it calls any webhook.
    pub(crate) priority: Option<i32>,
    pub(crate) scheduler_name: Option<String>,
    pub(crate) node_name: Option<String>,
    pub(crate) runtime_class_name: Option<String>,
    pub(crate) termination_grace_period_seconds: Option<i64>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeAffinityOnly {
    pub(crate) node_affinity: Option<NodeAffinity>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    host_path: Option<HostPath>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct HostPath {
    path: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodClaim {
    pub(crate) name: String,
    pub(crate) resource_claim_template_name: Option<String>,
}

/// The path of each volume that is a part of the host, by the volume's name.
pub(crate) type HostVolumes<'a> = BTreeMap<&'a str, &'a str>;

impl ReviewedPod {
    /// The name to log. A controller's pod has no name yet, so its `generateName` stands in.
    pub fn name(&self) -> Option<&str> {
        let metadata = self.metadata.as_ref()?;
        metadata.name.as_deref().or(metadata.generate_name.as_deref())
    }

    pub fn controller(&self) -> Option<&OwnerReference> {
        let owners = &self.metadata.as_ref()?.owner_references;
        owners.iter().find(|owner| owner.controller == Some(true))
    }

    /// The ResourceClaimTemplates that it names, and that the webhook did not make.
    pub fn hand_written_templates(&self) -> Vec<&str> {
        // A name becomes a part of a URL, and the API server has not validated the pod yet.
        let is_readable = |name: &&str| !name.starts_with(CLAIM_PREFIX) && is_dns_subdomain(name);
        let names = BTreeSet::from_iter(self.templates().filter(is_readable));
        names.into_iter().take(MAX_HAND_WRITTEN).collect()
    }

    pub fn templates(&self) -> impl Iterator<Item = &str> {
        let claims = self.spec.resource_claims.iter();
        claims.filter_map(|claim| claim.resource_claim_template_name.as_deref())
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.as_ref()?.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn annotations(&self) -> impl Iterator<Item = (&String, &String)> {
        self.metadata.iter().flat_map(|metadata| &metadata.annotations).flatten()
    }

    pub(crate) fn host_volumes(&self) -> HostVolumes<'_> {
        let volumes = self.spec.volumes.iter();
        volumes
            .filter_map(|volume| Some((&*volume.name, &*volume.host_path.as_ref()?.path)))
            .filter(|(_, path)| path.len() <= MAX_PATH_BYTES)
            .collect()
    }

    /// The containers, then the init containers, which include the sidecars.
    pub(crate) fn containers(&self) -> impl Iterator<Item = PodContainer<'_>> {
        let init = ContainerList::Init.of(&self.spec.init_containers);
        ContainerList::Ordinary.of(&self.spec.containers).chain(init)
    }

    pub(crate) fn ephemeral_containers(&self) -> impl Iterator<Item = PodContainer<'_>> {
        ContainerList::Ephemeral.of(&self.spec.ephemeral_containers)
    }
}

/// Builds a JSON Pointer, escaping any `/` in a key.
pub(crate) fn pointer<'a>(keys: impl IntoIterator<Item = &'a str>) -> String {
    PointerBuf::from_tokens(keys).to_string()
}
