//! Edits of a Node, which the kubelet and others write to as well.

use anyhow::Context as _;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::cluster::call;
use crate::objects::Node;

const ATTEMPTS: usize = 5;

/// Applies the merge patch that `decide` makes of the Node, if any, and says whether there was one.
///
/// The patch holds only for the version that `decide` saw, so it undoes nobody else's edit.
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
