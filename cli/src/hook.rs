//! Keeps a hook of the chart from acting when it was applied as a plain object.
//!
//! The chart leaves its hooks out of `helm template`, but cannot tell `--dry-run=server` from an install.

use anyhow::Context as _;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleBinding};
use kube::api::DeleteParams;
use kube::{Api, ResourceExt as _};
use shardgate_k8s::api::call;
use shardgate_k8s::watch::ApiObject;

use crate::cluster::{ClusterTarget, get};
use crate::output;

/// Returns whether kubectl has applied the hook. If so, it is deleted, and so are its permissions.
pub(crate) async fn remove_if_applied(name: &str, target: &ClusterTarget) -> anyhow::Result<bool> {
    let client = target.connect().await?;
    let cluster_bindings = Api::<ClusterRoleBinding>::all(client.clone());
    let binding = get(cluster_bindings.clone(), name).await?;
    if !binding.is_some_and(|binding| is_from_kubectl(&binding)) {
        return Ok(false);
    }
    output::progress(&format!("{name} is a hook, but kubectl has applied it; removing it."));
    let ours =
        target.shardgate_namespace.as_deref().context("--hook needs --shardgate-namespace")?;
    // A finished hook would not run at the next apply, whose permissions would then stay.
    // We outlive our own deletion, since a container's first process ignores SIGTERM.
    delete(Api::<Job>::namespaced(client.clone(), ours), name).await?;
    delete(Api::<Pod>::namespaced(client.clone(), ours), name).await?;
    for namespace in target.namespace.as_deref().into_iter().chain([ours]) {
        delete(Api::<RoleBinding>::namespaced(client.clone(), namespace), name).await?;
    }
    // This binding is what allows these calls, so it goes last.
    delete(cluster_bindings, name).await?;
    Ok(true)
}

/// kubectl's field managers have names such as `kubectl-client-side-apply`.
fn is_from_kubectl(binding: &ClusterRoleBinding) -> bool {
    let mut managers = binding.managed_fields().iter().filter_map(|entry| entry.manager.as_ref());
    managers.any(|manager| manager.starts_with("kubectl"))
}

async fn delete<K: ApiObject>(api: Api<K>, name: &str) -> anyhow::Result<()> {
    match call(api.delete(name, &DeleteParams::background())).await {
        Err(error) if error.code() != Some(404) => {
            Err(error).with_context(|| format!("cannot delete {} {name}", K::kind(&())))
        }
        _ => Ok(()),
    }
}
