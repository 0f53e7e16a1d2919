//! Fills the cluster with Nodes of the size that real ones have. This runs on the cluster's node.

use futures_util::{StreamExt as _, stream};
use kube::Client;
use serde_json::{Map, Value, json};
use shardgate_tests::RUNTIME;

pub(crate) const COUNT: usize = 5000;

pub(crate) fn add() {
    RUNTIME.block_on(async {
        let client = Client::try_default().await.unwrap();
        let create = async |number| {
            let request =
                http::Request::post("/api/v1/nodes").header("content-type", "application/json");
            client
                .request_text(request.body(node(number).to_string().into()).unwrap())
                .await
                .unwrap();
        };
        // The real node is the first.
        stream::iter(2..=COUNT).for_each_concurrent(4, create).await;
    });
}

/// Eight cards, offered both pooled and one by one, and as many images as a kubelet reports.
fn node(number: usize) -> Value {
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
        "metadata": {"name": format!("accelerators-zone-a-{number}"), "labels": Map::from_iter(labels)},
        "status": {"capacity": resources, "allocatable": resources, "images": Vec::from_iter((0..50).map(image))},
    })
}
