//! Fills the cluster with Nodes of the size that real ones have. This runs on the cluster's node.

use std::net::Ipv4Addr;

use axum::Router;
use futures_util::{StreamExt as _, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use serde_json::{Map, Value, json};
use shardgate_tests::{RUNTIME, serve_port_forwards};
use tokio::net::TcpListener;

use crate::api;

pub(crate) const COUNT: usize = 5000;
const COMPONENT: &str = "app.kubernetes.io/component";
const KUBELET_PORT: u16 = 10251;
const FORWARDED_PORT: u16 = 18081;

/// Adds Nodes until there are `count`. With `like_this_one`, each has the real node's offers, a copy
/// of its plugin's pod, and the kubelet that [`serve_as_kubelet`] runs.
pub(crate) fn add(count: usize, like_this_one: bool) {
    RUNTIME.block_on(async {
        let client = Client::try_default().await.unwrap();
        let listed = Api::<Node>::all(client.clone()).list_metadata(&Default::default()).await;
        let real = api::get(&client, "/api/v1/nodes/node-1").await;
        let plugins = format!(
            "{}?labelSelector={COMPONENT}=plugin&fieldSelector=spec.nodeName=node-1",
            api::UNGUARDED_PODS
        );
        let plugin = api::get(&client, &plugins).await["items"][0].take();
        let create = async |number| {
            let mut node = node(number);
            if like_this_one {
                node["metadata"]["annotations"] = real["metadata"]["annotations"].clone();
                node["status"]["daemonEndpoints"] =
                    json!({"kubeletEndpoint": {"Port": KUBELET_PORT}});
                for key in ["capacity", "allocatable", "addresses"] {
                    node["status"][key] = real["status"][key].clone();
                }
                copy_pod(&client, &plugin, node["metadata"]["name"].as_str().unwrap()).await;
            }
            api::post(&client, "/api/v1/nodes", &node).await.unwrap();
        };
        stream::iter(listed.unwrap().items.len() + 1..=count).for_each_concurrent(4, create).await;
    });
}

/// The real kubelet forwards ports only to its own pods. This one leads every port-forward to a
/// copy of `status`, and runs until the cluster ends.
pub(crate) fn serve_as_kubelet(status: String) {
    RUNTIME.block_on(async {
        let page = Router::new().fallback(async move || status);
        let plugin = TcpListener::bind((Ipv4Addr::LOCALHOST, FORWARDED_PORT)).await.unwrap();
        tokio::spawn(axum::serve(plugin, page).into_future());
        let kubelet = TcpListener::bind((Ipv4Addr::UNSPECIFIED, KUBELET_PORT)).await.unwrap();
        serve_port_forwards(kubelet, FORWARDED_PORT).await;
    });
}

async fn copy_pod(client: &Client, pod: &Value, node: &str) {
    let mut copy = json!({"metadata": {"name": node, "labels": pod["metadata"]["labels"]}, "spec": pod["spec"]});
    copy["spec"]["nodeName"] = json!(node);
    api::post(client, api::UNGUARDED_PODS, &copy).await.unwrap();
    let path = format!("{}/{node}/status", api::UNGUARDED_PODS);
    api::patch(client, &path, &json!({"status": pod["status"]})).await;
}

pub(crate) fn name(number: usize) -> String {
    format!("accelerators-zone-a-{number}")
}

/// Eight cards, offered both pooled and one by one, and as many images as a kubelet reports.
pub(crate) fn node(number: usize) -> Value {
    let labels = (0..40).map(|it| (format!("feature.example.com/label-{it}"), json!("true")));
    let mut resources =
        Map::from_iter((0..8).map(|it| (format!("nvidia.com/gpu{it}"), json!("10"))));
    for (name, amount) in
        [("nvidia.com/gpu.shared", "80"), ("cpu", "96"), ("memory", "1Ti"), ("pods", "110")]
    {
        resources.insert(name.to_owned(), json!(amount));
    }
    let image = |it: usize| {
        let name = format!("example.com/team/image-{it}");
        json!({"names": [format!("{name}@sha256:{it:064}"), format!("{name}:1.{it}.0")], "sizeBytes": 1 << 30})
    };
    json!({
        "metadata": {"name": name(number), "labels": Map::from_iter(labels)},
        "status": {"capacity": resources, "allocatable": resources, "images": Vec::from_iter((0..50).map(image))},
    })
}
