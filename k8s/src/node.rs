//! Edits a Node without overwriting what the kubelet and others write to it.

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Taint;
use kube::{Api, Client};
use serde_json::{Value, json};
use shardgate_core::node::TAINT;

use crate::api::{call, merge_patch};
use crate::objects::Node;

const ATTEMPTS: usize = 5;

/// Reads the Node and applies the merge patch that `decide` returns. Returns whether it patched.
///
/// If someone else edits the Node in between, the patch is refused and `decide` runs again.
pub async fn edit(
    client: &Client,
    name: &str,
    decide: impl Fn(Node) -> anyhow::Result<Option<Value>>,
) -> anyhow::Result<bool> {
    let nodes = Api::<Node>::all(client.clone());
    let mut attempt = 1;
    loop {
        let node = call(nodes.get_opt(name)).await.context("cannot read the Node")?;
        let node =
            node.with_context(|| format!("there is no node {name}; see `kubectl get nodes`"))?;
        let version = json!(node.metadata.resource_version);
        let Some(mut patch) = decide(node)? else { return Ok(false) };
        patch["metadata"]["resourceVersion"] = version;
        match merge_patch(&nodes, name, patch).await {
            Ok(()) => return Ok(true),
            Err(error) if error.code() == Some(409) && attempt < ATTEMPTS => attempt += 1,
            Err(error) => return Err(error).context("cannot edit the Node"),
        }
    }
}

/// Whether the Node has Shardgate's taint.
pub fn has_taint(node: &Node) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == TAINT)
}

/// Adds or removes Shardgate's taint. Returns whether that changed the Node.
pub async fn set_taint(client: &Client, name: &str, wanted: bool) -> anyhow::Result<bool> {
    let decide = |node: Node| {
        if has_taint(&node) == wanted {
            return Ok(None);
        }
        let mut taints = node.spec.taints;
        taints.retain(|taint| taint.key != TAINT);
        let ours = Taint { key: TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() };
        taints.extend(wanted.then_some(ours));
        Ok(Some(json!({"spec": {"taints": taints}})))
    };
    edit(client, name, decide).await
}
