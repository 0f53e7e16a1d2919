//! Stands in for the kubelets, as far as reservations need them: it gives devices to bound pods.

use std::collections::BTreeMap;
use std::thread;

use kube::{Api, Client, ResourceExt as _};
use serde_json::{Value, json};
use shardgate_k8s::objects::Pod;
use shardgate_k8s::watch::ApiServer;
use shardgate_tests::{Kubelet, Machine, Plugin, RUNTIME};
use tokio_util::sync::CancellationToken;

const GPU: &str = "nvidia.com/gpu";

/// One node's real plugin, and the kubelet that it has registered with.
pub(super) struct NodeAgents {
    _plugin: Plugin,
    kubelet: Kubelet,
    machine: Machine,
    /// The UID of each ID's pod.
    holders: BTreeMap<String, String>,
}

/// The number of devices that each pod of a node asks for, by UID.
type Demands<'a> = BTreeMap<&'a String, usize>;

/// Serves the nodes until `work` returns.
pub(super) fn serve_while<T>(
    client: &Client,
    mut nodes: BTreeMap<String, NodeAgents>,
    work: impl FnOnce() -> T,
) -> T {
    let uid = |pod: &Pod| pod.uid().unwrap_or_default();
    let server = ApiServer::new(client.clone());
    let mut pods =
        RUNTIME.block_on(async { server.follow_by(Api::all(client.clone()), "", uid, demand) });
    let done = CancellationToken::new();
    thread::scope(|scope| {
        scope.spawn(|| {
            while RUNTIME.block_on(done.run_until_cancelled(pods.changed())).is_some() {
                let view = pods.borrow_and_update().clone();
                let mut by_node = BTreeMap::<_, Demands<'_>>::new();
                for (uid, (node, count)) in
                    view.iter().flat_map(|(uid, it)| Some((uid, it.as_ref()?)))
                {
                    by_node.entry(node).or_default().insert(uid, *count);
                }
                for (name, agents) in &mut nodes {
                    agents.admit(&by_node.remove(name).unwrap_or_default());
                }
            }
        });
        let _stop = done.drop_guard_ref();
        work()
    })
}

impl NodeAgents {
    pub(super) fn new(machine: Machine, kubelet: Kubelet, plugin: Plugin) -> Self {
        Self { _plugin: plugin, kubelet, machine, holders: BTreeMap::new() }
    }

    /// What a kubelet would report.
    pub(super) fn resources(&self) -> Value {
        let healthy = |name: String| {
            let count = self.kubelet.plugin(&name).healthy().len();
            (name, json!(count.to_string()))
        };
        self.kubelet.resources().into_iter().map(healthy).collect()
    }

    fn admit(&mut self, demands: &Demands<'_>) {
        self.holders.retain(|_, uid| demands.contains_key(uid));
        for (uid, count) in demands {
            if self.holders.values().any(|holder| holder == *uid) {
                continue;
            }
            let plugin = self.kubelet.plugin(GPU);
            let mut free = plugin.healthy();
            free.retain(|id| !self.holders.contains_key(id));
            let ids = plugin.prefer(&free, &[], *count as i32);
            assert_eq!(ids.len(), *count, "the node has too few devices for a pod that was bound");
            plugin.allocate(&ids).unwrap();
            self.holders.extend(ids.into_iter().map(|id| (id, uid.to_string())));
            let held = self.holders.iter().map(|(id, uid)| (uid.as_str(), GPU, id.as_str()));
            self.machine.set_claims(&Vec::from_iter(held));
        }
    }
}

/// The node of a bound pod that asks for whole devices, and their number.
fn demand(pod: Pod) -> Option<(String, usize)> {
    let count = pod.spec.containers[0].resources.limits.as_ref()?.get(GPU)?.0.parse().ok()?;
    Some((pod.spec.node_name?, count))
}
