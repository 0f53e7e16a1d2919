//! What crosses nodes, on a cluster of three.
//!
//! Node N has three NVIDIA cards of N times 10000 MiB. They are `/dev/nvidiaN0`, which is whole,
//! `/dev/nvidiaN1`, which has two replicas, and `/dev/nvidiaN2`, which is dynamic. `node-3` also has
//! an AMD card.

mod maintenance;
mod outages;
mod spreading;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Node, Setup, await_true};

use crate::{SHARED, dry_run, pod, slice};

const WHOLE: &str = "nvidia.com/gpu";
const AMD: &str = "amd.com/gpu.shared";

const VALUES: &str = "
webhook:
  replicas: 3
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: DoNotSchedule
      labelSelector: {matchLabels: {app.kubernetes.io/component: webhook}}
config:
  node: {quietPeriod: 1s, settlePeriod: 1s}
  devices:
    - {match: {vendor: nvidia, index: 0}, mode: whole, allocation: cdi}
    - {match: {vendor: nvidia, index: 2}, mode: dynamic, allocation: cdi, enforcer: {required: false}}
    - {shards: 2, allocation: cdi}
";

/// What a pod can ask for. Its number is the index of the card that serves it.
#[derive(Clone, Copy, Debug)]
enum Kind {
    Whole = 0,
    Shared = 1,
    Slice = 2,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Whole, Self::Shared, Self::Slice];

    /// A pod that may go to any node. A slice has 4000 MiB.
    fn pod(self, name: &str) -> Value {
        match self {
            Self::Whole => pod(name, json!({WHOLE: 1})),
            Self::Shared => pod(name, json!({SHARED: 1})),
            Self::Slice => slice(name, 4000),
        }
    }

    /// What [`Holder::start_all`] calls the pod, as in `whole-2`.
    fn name_on(self, node: &Node<'_>) -> String {
        format!("{self:?}-{}", node.number).to_lowercase()
    }

    fn card_on(self, node: &Node<'_>) -> String {
        format!("/dev/nvidia{}{}", node.number, self as u8)
    }
}

/// A running pod, and what it had when it started.
struct Holder {
    name: String,
    card: String,
    container: Value,
}

impl Holder {
    /// Runs a pod of each kind on each of these nodes.
    fn start_all<'a>(cluster: &Cluster, nodes: impl IntoIterator<Item = Node<'a>>) -> Vec<Self> {
        let mut created = Vec::new();
        for node in nodes {
            for kind in Kind::ALL {
                let name = kind.name_on(&node);
                cluster.create(&on(&node, kind.pod(&name))).unwrap();
                created.push((name, kind.card_on(&node)));
            }
        }
        Vec::from_iter(created.into_iter().map(|(name, card)| Self::running(cluster, name, card)))
    }

    #[track_caller]
    fn running(cluster: &Cluster, name: String, card: String) -> Self {
        let container = container_of(cluster, &name);
        assert_eq!(cards_inside(cluster, &name), card, "{name}");
        Self { name, card, container }
    }

    #[track_caller]
    fn assert_untouched(&self, cluster: &Cluster) {
        assert_eq!(container_of(cluster, &self.name), self.container, "{}", self.name);
        assert_eq!(cards_inside(cluster, &self.name), self.card, "{}", self.name);
    }
}

/// Three nodes that offer all their devices.
fn cluster() -> Cluster {
    let cluster = Cluster::for_story(Setup { nodes: 3, ..Setup::DEFAULT });
    for node in cluster.nodes() {
        let number = u32::from(node.number);
        let card = |index| format!("{number}{index} a{index} {number}{index} {number}0000 ok\n");
        node.install_cards("nvidia", &String::from_iter((0..3).map(card)));
    }
    cluster.node(3).install_cards("amd", "c0 c1 4 65536 ok");
    cluster.create_runtime_classes();
    cluster.install(VALUES);
    cluster.nodes().for_each(|node| await_offers(&node));
    await_true("the webhook to know of the slices", || {
        let stored = dry_run(&cluster, &Kind::Slice.pod("probe"));
        stored.is_ok_and(|pod| pod["spec"]["resourceClaims"].is_array())
    });
    cluster
}

#[track_caller]
fn await_offers(node: &Node<'_>) {
    node.await_allocatable(WHOLE, 2);
    node.await_allocatable(SHARED, 2);
}

/// Lets the pod go only to this node.
fn on(node: &Node<'_>, mut pod: Value) -> Value {
    pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node.name});
    pod
}

#[track_caller]
fn container_of(cluster: &Cluster, pod: &str) -> Value {
    cluster.await_running(pod)["status"]["containerStatuses"][0]["containerID"].take()
}

#[track_caller]
fn cards_inside(cluster: &Cluster, pod: &str) -> String {
    cluster.inside(pod, "echo /dev/nvidia[0-9]*")
}
