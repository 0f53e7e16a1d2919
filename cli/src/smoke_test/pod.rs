//! The test pod, and what it reports.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt as _;
use serde_json::{Value, json};
use shardgate_core::dra::UUIDS;
use shardgate_core::node::{INJECTION, InjectionReport, TAINT};
use shardgate_core::vendor::Vendor;

pub(super) const NAME_PREFIX: &str = "shardgate-smoke-test-";
pub(super) const CONTAINER: &str = "look";
const SCRIPT: &str = include_str!("look.sh");

pub(super) enum Image {
    /// It names a user, so the pod need not. OpenShift refuses a pod that does.
    Ours(String),
    Other(String),
}

/// What a pod should look for. It may get any device of its resource, so this covers them all.
#[derive(Debug, Default)]
pub(super) struct Paths {
    pub(super) nodes: BTreeSet<String>,
    pub(super) mounts: BTreeSet<String>,
    pub(super) libraries: BTreeSet<&'static str>,
    /// For `dynamic` devices: their vendor and UUIDs. A request that picks them becomes a claim.
    pub(super) claim: Option<(Vendor, Vec<String>)>,
}

/// What a pod found.
#[derive(Debug, Default)]
pub(super) struct Sight {
    pub(super) nodes: BTreeSet<String>,
    pub(super) opened: BTreeSet<String>,
    pub(super) mounts: BTreeSet<String>,
    pub(super) libraries: BTreeSet<String>,
    /// Whether it was given limits for an enforcer.
    pub(super) is_slice: bool,
}

impl Sight {
    /// Absent until the log is complete.
    pub(super) fn parse(log: &str) -> Option<Self> {
        let of = |kind| {
            log.lines().filter_map(|line| line.strip_prefix(kind)).map(str::to_owned).collect()
        };
        log.lines().any(|line| line == "end").then(|| Self {
            nodes: of("node "),
            opened: of("open "),
            mounts: of("mount "),
            libraries: of("library "),
            is_slice: log.lines().any(|line| line == "slice"),
        })
    }
}

/// An ordinary pod that meets the `restricted` Pod Security level. It goes through the scheduler,
/// which knows whether a shard is free.
pub(super) fn manifest(
    node: &Node,
    resource: &str,
    image: &Image,
    paths: &Paths,
) -> anyhow::Result<Pod> {
    let arguments = (paths.nodes.iter().map(|path| format!("node:{path}")))
        .chain(paths.mounts.iter().map(|path| format!("mount:{path}")))
        .chain(paths.libraries.iter().map(|name| format!("library:{name}")));
    let command = ["sh", "-c", SCRIPT, "look"].map(str::to_owned).into_iter().chain(arguments);
    // The kubelet expands `$(NAME)` in a command, and reads `$$` as one `$`.
    let command = Vec::from_iter(command.map(|word| word.replace('$', "$$")));
    // A node that is cordoned, unwell or changing its layout should get no pod.
    let taints = node.spec.iter().flat_map(|spec| &spec.taints).flatten();
    let reserving =
        taints.filter(|taint| taint.key != TAINT && !taint.key.starts_with("node.kubernetes.io/"));
    let tolerations =
        Vec::from_iter(reserving.map(|it| json!({"key": it.key, "operator": "Exists"})));
    let this_node = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name_any()]}]});
    let (image, user) = match image {
        Image::Ours(name) => (name, None),
        Image::Other(name) => (name, Some(65532)),
    };
    let (mut limits, annotations) = match &paths.claim {
        Some((vendor, uuids)) => (dynamic_request(node, *vendor), json!({UUIDS: uuids.join(",")})),
        None => (json!({resource: "1"}), json!(null)),
    };
    limits["cpu"] = json!("500m");
    limits["memory"] = json!("128Mi");
    Ok(serde_json::from_value(json!({
        "metadata": {
            "generateName": NAME_PREFIX,
            "annotations": annotations,
            "labels": {"shardgate.dev/smoke-test": "true", "sidecar.istio.io/inject": "false"},
        },
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 5,
            "automountServiceAccountToken": false,
            "affinity": {"nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [this_node]},
            }},
            "tolerations": tolerations,
            "securityContext": {"runAsNonRoot": true, "runAsUser": user, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": CONTAINER,
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "command": command,
                "resources": {
                    "requests": {"cpu": "10m", "memory": "16Mi"},
                    "limits": limits,
                },
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    }))?)
}

/// A small slice if the node's devices can be sliced, because a whole device gets no enforcer.
fn dynamic_request(node: &Node, vendor: Vendor) -> Value {
    let report = node.annotations().get(INJECTION);
    let report = report.and_then(|text| serde_json::from_str::<InjectionReport>(text).ok());
    let base = vendor.profile().base;
    if report.unwrap_or_default().dynamic_mib.get(&vendor).is_none_or(BTreeSet::is_empty) {
        return json!({base: "1"});
    }
    // On AMD, only a slice with cores has limits.
    json!({
        format!("{base}.sliced"): "1",
        format!("{base}.sliced.memory-mib"): "256",
        format!("{base}.sliced.cores-percentage"): "10",
    })
}
