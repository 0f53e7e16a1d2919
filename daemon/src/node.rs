//! Edits a Node without overwriting what the kubelet and others write to it.

use anyhow::Context as _;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::cluster::call;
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
    let (nodes, mut attempt) = (Api::<Node>::all(client.clone()), 1);
    loop {
        let node = call(nodes.get_opt(name)).await.context("cannot read the Node")?;
        let node =
            node.with_context(|| format!("there is no node {name}; see `kubectl get nodes`"))?;
        let version = json!(node.metadata.resource_version);
        let Some(mut patch) = decide(node)? else { return Ok(false) };
        patch["metadata"]["resourceVersion"] = version;
        match call(nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await {
            Ok(_) => return Ok(true),
            Err(error) if attempt == ATTEMPTS => return Err(error.context("cannot edit the Node")),
            Err(_) => attempt += 1,
        }
    }
}
