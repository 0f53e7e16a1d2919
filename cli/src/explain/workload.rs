//! The object that the user names, such as `deploy/web`, and which pods belong to it.

use std::collections::BTreeMap;

use anyhow::{Context as _, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, TypeMeta};
use kube::core::GroupVersionKind;
use kube::{Api, Client, ResourceExt as _};
use shardgate_core::resource::is_dns_subdomain;
use shardgate_core::text::quoted;
use shardgate_k8s::api::call;

/// The kinds of Kubernetes itself, each with its API version and its short name.
const KINDS: [(&str, &str, &str); 8] = [
    ("Pod", "v1", "po"),
    ("CronJob", "batch/v1", "cj"),
    ("DaemonSet", "apps/v1", "ds"),
    ("Deployment", "apps/v1", "deploy"),
    ("Job", "batch/v1", "job"),
    ("ReplicaSet", "apps/v1", "rs"),
    ("ReplicationController", "v1", "rc"),
    ("StatefulSet", "apps/v1", "sts"),
];
/// Also ends a circle of owners.
const MAX_DEPTH: usize = 5;

pub(super) struct Named {
    /// In lower case, and as typed if it is a custom one.
    kind: String,
    pub(super) name: String,
}

/// Follows the owners of one namespace's objects upwards, and reads each owner once.
pub(super) struct Ancestry<'a> {
    client: &'a Client,
    namespace: &'a str,
    /// By UID.
    owners: BTreeMap<String, Option<OwnerReference>>,
}

impl Named {
    /// Reads `NAME`, `KIND/NAME` or `KIND NAME`. A kind can be plural or short, and can have its group.
    pub(super) fn parse(words: &[String]) -> anyhow::Result<Self> {
        let (kind, name) = match words {
            [kind, name] if !kind.contains('/') => (kind.as_str(), name.as_str()),
            [only] => only.split_once('/').unwrap_or(("pod", only)),
            _ => bail!("name one object, like deploy/web, or select pods with -l"),
        };
        ensure!(is_dns_subdomain(name), "{} is no object's name; for a file, use -f", quoted(name));
        let typed = kind.split('.').next().unwrap_or_default().to_lowercase();
        let known = KINDS.iter().find(|(kind, _, short)| typed == *short || is_kind(&typed, kind));
        let kind = known.map_or(typed, |(kind, ..)| kind.to_lowercase());
        Ok(Self { kind, name: name.to_owned() })
    }

    pub(super) fn is_pod(&self) -> bool {
        self.kind == "pod"
    }

    /// Returns `None` for a custom kind, which only its pods tell us of.
    pub(super) async fn get(
        &self,
        client: &Client,
        namespace: &str,
    ) -> anyhow::Result<Option<DynamicObject>> {
        let Some((kind, version, _)) = KINDS.iter().find(|it| is_kind(&self.kind, it.0)) else {
            return Ok(None);
        };
        let api = api_of(client, namespace, version, kind).context("the kind is unknown")?;
        let found = call(api.get_opt(&self.name)).await.context(format!("cannot read {self}"))?;
        found.context(format!("there is no {self} in the namespace {namespace}")).map(Some)
    }
}

impl std::fmt::Display for Named {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

impl<'a> Ancestry<'a> {
    pub(super) fn new(client: &'a Client, namespace: &'a str) -> Self {
        Self { client, namespace, owners: BTreeMap::new() }
    }

    /// Whether `object` is the named one, or is controlled by it through any others.
    pub(super) async fn leads_to(&mut self, object: Option<OwnerReference>, named: &Named) -> bool {
        let mut next = object;
        for _ in 0..MAX_DEPTH {
            let Some(object) = next else { break };
            if object.name == named.name && is_kind(&named.kind, &object.kind) {
                return true;
            }
            if !self.owners.contains_key(&object.uid) {
                let owner = self.read_owner(&object).await;
                self.owners.insert(object.uid.clone(), owner);
            }
            next = self.owners[&object.uid].clone();
        }
        false
    }

    /// An object that is gone, or that the user may not read, ends the line.
    async fn read_owner(&self, object: &OwnerReference) -> Option<OwnerReference> {
        let OwnerReference { api_version, kind, name, .. } = object;
        let api = api_of(self.client, self.namespace, api_version, kind)?;
        // A pod's author writes these, and they become a path.
        let parts = api_version.split('/').chain([name.as_str()]);
        if !parts.into_iter().all(is_dns_subdomain) || !is_dns_subdomain(&kind.to_lowercase()) {
            return None;
        }
        controller(call(api.get_metadata(name)).await.ok()?.owner_references())
    }
}

pub(super) fn controller(owners: &[OwnerReference]) -> Option<OwnerReference> {
    owners.iter().find(|owner| owner.controller == Some(true)).cloned()
}

fn is_kind(typed: &str, kind: &str) -> bool {
    [Some(typed), typed.strip_suffix('s')].iter().flatten().any(|it| it.eq_ignore_ascii_case(kind))
}

fn api_of(
    client: &Client,
    namespace: &str,
    api_version: &str,
    kind: &str,
) -> Option<Api<DynamicObject>> {
    let types = TypeMeta { api_version: api_version.into(), kind: kind.into() };
    let resource = ApiResource::from_gvk(&GroupVersionKind::try_from(types).ok()?);
    Some(Api::namespaced_with(client.clone(), namespace, &resource))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_an_object_as_kubectl_does() {
        let read =
            |typed: &str| match Named::parse(&Vec::from_iter(typed.split(' ').map(String::from))) {
                Ok(named) => named.to_string(),
                Err(error) => error.to_string(),
            };
        for typed in ["deploy/web", "Deployment/web", "deployments.apps/web", "deploy web"] {
            assert_eq!(read(typed), "deployment/web");
        }
        assert_eq!(["web", "po/web", "pods web"].map(read), ["pod/web"; 3]);
        assert_eq!(read("RayJob/web"), "rayjob/web");
        assert!(read("./pod.YAML").contains("use -f"));
        assert!(read("pod/a pod/b").contains("name one object"));
    }
}
