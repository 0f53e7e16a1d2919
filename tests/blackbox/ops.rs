//! Who learns of pods from the ops ports.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::json;
use shardgate_tests::{
    ApiServer, Kubelet, Machine, Plugin, Reply, Webhook, await_true, command, get_from, piped,
};
use tokio::net::TcpSocket;

use crate::assert_says;

/// A plugin that listens on `[::]`, and whose device is held by the pod `secret-team/secret-pod`.
struct BusyNode {
    api: ApiServer,
    plugin: Plugin,
    _rest: (Kubelet, Machine),
}

impl BusyNode {
    fn start() -> Self {
        let api = ApiServer::start();
        let machine = Machine::new("");
        machine.set_inventory(&json!([{"manufacturer": "nvidia", "index": 0, "uuid": "a"}]));
        machine.set_claims(&[("secret-uid", "nvidia.com/gpu.shared", "a::1")]);
        let running = json!({"name": "main", "containerID": "cri-o://c", "state": {"running": {}}});
        api.put_pod(json!({
            "metadata": {"name": "secret-pod", "namespace": "secret-team", "uid": "secret-uid"},
            "spec": {"nodeName": "node-1", "containers": [{"name": "main"}]},
            "status": {"phase": "Running", "containerStatuses": [running]},
        }));
        api.add_user("scraper", true);
        api.add_user("tenant", false);
        let kubelet = machine.kubelet();
        let flags = ["--node-name=node-1", "--usage", "--ops-listen=[::]:0"];
        let plugin =
            Plugin::spawn(machine.command("serve").args(flags).env("KUBECONFIG", api.kubeconfig()));
        let node = Self { api, plugin, _rest: (kubelet, machine) };
        await_true("the holder's metrics, over IPv4's loopback", || {
            let metrics = node.get(1, "/metrics", None).body;
            ["pod_shards{", "container_device_fraction{", "secret-pod"]
                .iter()
                .all(|word| metrics.contains(word))
        });
        node
    }

    fn get(&self, host: u8, path: &str, token: Option<&str>) -> Reply {
        get_as(host, self.plugin.ops, path, token)
    }
}

/// Asks from `127.0.0.<host>`. Any host but 1 stands for another pod, as it does behind Istio.
fn get_as(host: u8, ops: SocketAddr, path: &str, token: Option<&str>) -> Reply {
    let source = Ipv4Addr::new(127, 0, 0, host).into();
    get_from(source, (Ipv4Addr::LOCALHOST, ops.port()).into(), path, token)
}

/// Adds what `kubectl shardgate` looks for: the ConfigMap, and a plugin's pod with this ops port.
pub(crate) fn add_installation(api: &ApiServer, port: u16) {
    let metadata = json!({"name": "shardgate", "namespace": "shardgate-system"});
    api.put("configmaps", json!({"metadata": metadata, "data": {"config.yaml": "version: 1"}}));
    let container = json!({"name": "plugin", "ports": [{"name": "ops", "containerPort": port}]});
    api.put_pod(json!({
        "metadata": metadata,
        "spec": {"nodeName": "node-1", "containers": [container]},
        "status": {"containerStatuses": [{"name": "plugin", "state": {"running": {}}}]},
    }));
}

#[test]
fn a_stranger_gets_the_probes_and_the_devices_metrics_and_is_told_what_the_rest_needs() {
    let node = BusyNode::start();
    for (host, token, code, cause) in [
        (6, None, 401, "no token"),
        (7, Some("junk"), 401, "does not accept"),
        (8, Some("tenant"), 403, "tenant lacks the permission"),
    ] {
        let [health, readiness, metrics, status] =
            ["/healthz", "/readyz", "/metrics", "/v1/status"]
                .map(|path| node.get(host, path, token));
        assert_eq!([health.status, metrics.status, status.status], [200, 200, code]);
        assert_eq!(readiness.body, node.get(1, "/readyz", None).body);
        assert_says(&status.body, &[cause, "shardgate-ops-reader"]);
        assert_says(&metrics.body, &["_shards_held{", "_device_healthy{", "_metrics_hidden 1"]);
        for body in [readiness.body, metrics.body, status.body] {
            assert!(!body.contains("secret"), "{body}");
        }
    }
}

#[test]
fn an_authorised_token_shows_pods_and_few_tokens_reach_the_api_server() {
    let node = BusyNode::start();
    for number in 0..50 {
        assert_ne!(node.get(6, "/v1/status", Some(&format!("junk-{number}"))).status, 200);
        let metrics = node.get(7, "/metrics", Some("scraper")).body;
        assert_says(
            &metrics,
            &[r#"namespace="secret-team",pod="secret-pod""#, "_metrics_hidden 0"],
        );
        assert_eq!(metrics.matches("# EOF").count(), 1);
    }
    assert_says(&node.get(7, "/v1/status", Some("scraper")).body, &["secret-pod"]);
    assert_eq!(node.api.reviews(), 3, "one of the junk, and two of the scraper");

    node.api.add_user("newcomer", true);
    node.api.set_forbidden(true);
    assert_eq!(node.get(8, "/v1/status", Some("newcomer")).status, 503);
    node.plugin.process.await_log("cannot check a token");
}

/// An error in the configuration can quote a namespace.
#[test]
fn the_webhooks_status_is_guarded_too_and_its_metrics_need_no_review() {
    let api = ApiServer::start();
    api.add_user("scraper", true);
    let webhook = Webhook::start("", Some(&api), &[]);
    let metrics = get_as(6, webhook.ops, "/metrics", Some("scraper"));
    assert_says(&metrics.body, &["shardgate_webhook_reviews_total"]);
    assert_eq!(api.reviews(), 0);
    let codes =
        [None, Some("scraper")].map(|token| get_as(6, webhook.ops, "/v1/status", token).status);
    assert_eq!(codes, [401, 200]);
}

#[test]
fn the_kubectl_plugin_says_why_a_port_forward_failed() {
    let api = ApiServer::start();
    // A port that is bound without listening refuses connections, and no other test can get it.
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    add_installation(&api, closed.local_addr().unwrap().port());
    let mut status = command("kubectl-shardgate");
    let (code, said, _) = piped(status.arg("status").env("KUBECONFIG", api.kubeconfig()), "");
    assert_says(&said, &["the plugin cannot be asked: error forwarding port: connection refused"]);
    assert_eq!(code, 1);
}
