//! The stand-in API server and kubelet refuse what the real ones refuse.

use std::path::Path;

use futures_util::stream::{BoxStream, StreamExt as _};
use hyper::Request;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::config::Kubeconfig;
use kube::{Api, Client, Config, ResourceExt as _};
use serde_json::{Value, json};
use shardgate_proto::device_plugin_server::{DevicePlugin, DevicePluginServer};
use shardgate_proto::registration_client::RegistrationClient;
use shardgate_proto::*;
use shardgate_tests::{ApiServer, Kubelet, RUNTIME, await_true};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_stream::wrappers::{UnixListenerStream, WatchStream};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Server;
use tonic::{Request as Call, Status};

use crate::assert_says;

const NODE: &str = "/api/v1/nodes/node-1";
const MERGE: &str = "application/merge-patch+json";

fn connect(api: &ApiServer) -> Client {
    let _runtime = RUNTIME.enter();
    let mut config = Config::try_from(Kubeconfig::read_from(api.kubeconfig()).unwrap()).unwrap();
    config.proxy_url = None;
    shardgate_k8s::client::new(config).unwrap()
}

fn patch(client: &Client, path: &str, content_type: &str, body: &Value) -> u16 {
    let request = Request::patch(path).header("content-type", content_type);
    let request = request.body(body.to_string().into_bytes().into()).unwrap();
    RUNTIME.block_on(client.send(request)).unwrap().status().as_u16()
}

/// Registers the socket `s` in `directory` with the kubelet there.
fn register(directory: &Path, version: &str, resource: &str) -> Result<(), String> {
    let socket = format!("unix://{}", directory.join(KUBELET_SOCKET).display());
    let mut client = RUNTIME.block_on(RegistrationClient::connect(socket)).unwrap();
    let (version, resource_name) = (version.into(), resource.into());
    let request = RegisterRequest { version, resource_name, endpoint: "s".into(), options: None };
    RUNTIME.block_on(client.register(request)).map(drop).map_err(|it| it.message().to_owned())
}

#[test]
fn the_api_server_refuses_bad_patches_and_stores_none_of_them() {
    let api = ApiServer::start();
    api.patch_node(json!({"metadata": {"uid": "a"}}));
    let (client, before) = (connect(&api), api.node());
    let taint = json!({"key": "a", "effect": "NoSchedule"});
    let cases = [
        (NODE, MERGE, json!({"metadata": {"resourceVersion": "99"}}), 409),
        (NODE, MERGE, json!({"metadata": {"uid": "b"}}), 422),
        (NODE, MERGE, json!({"metadata": {"labels": {"model": "Tesla T4"}}}), 422),
        (NODE, MERGE, json!({"metadata": {"labels": {"model": "x".repeat(64)}}}), 422),
        (NODE, MERGE, json!({"metadata": {"annotations": {"a/b/c": ""}}}), 422),
        (NODE, MERGE, json!({"spec": {"taints": [taint, taint]}}), 422),
        (NODE, "application/json", json!({}), 415),
        ("/api/v1/nodes/node-2", MERGE, json!({}), 404),
        ("/api/v2/nodes/node-1", MERGE, json!({}), 404),
        (NODE, MERGE, json!({"status": {"phase": "ignored"}}), 200),
    ];
    for (path, content_type, body, code) in cases {
        assert_eq!(patch(&client, path, content_type, &body), code, "{path} {body}");
    }
    assert_eq!(api.node(), before);

    let version = &before["metadata"]["resourceVersion"];
    let edit = json!({"metadata": {"resourceVersion": version}, "spec": {"taints": [taint]}});
    assert_eq!([(); 2].map(|()| patch(&client, NODE, MERGE, &edit)), [200, 409]);
}

#[test]
fn the_api_server_applies_field_selectors_to_lists_and_watches() {
    let api = ApiServer::start();
    api.set_pod("here", json!({"phase": "Running"}));
    api.put_pod(
        json!({"metadata": {"name": "away"}, "spec": {"nodeName": "node-2", "containers": []}}),
    );
    let pods = Api::<Pod>::all(connect(&api));
    let live = "spec.nodeName=node-1,status.phase!=Failed";
    RUNTIME.block_on(async {
        assert!(pods.list(&ListParams::default().fields("spec.priority=1")).await.is_err());
        let list = pods.list(&ListParams::default().fields(live)).await.unwrap();
        assert_eq!(Vec::from_iter(list.iter().map(Pod::name_any)), ["here"]);

        api.set_pod("here", json!({"phase": "Failed"}));
        let version = list.metadata.resource_version.unwrap();
        let events = pods.watch(&WatchParams::default().fields(live), &version).await.unwrap();
        assert!(matches!(events.boxed().next().await, Some(Ok(WatchEvent::Deleted(_)))));
    });
}

#[test]
fn the_kubelet_refuses_a_wrong_version_or_resource_name() {
    let directory = tempfile::tempdir().unwrap();
    let _kubelet = Kubelet::start(directory.path());
    let refusal = |version, name| register(directory.path(), version, name).unwrap_err();
    assert_says(&refusal("v1alpha", "example.com/gpu"), &["version"]);
    let long = format!("example.com/{}", "x".repeat(64));
    for name in ["gpu", "kubernetes.io/gpu", "requests.a.com/gpu", "a.com/mig-1g+me", &long] {
        assert_says(&refusal(VERSION, name), &["ResourceName"]);
    }
}

#[test]
fn the_kubelet_ends_a_stream_whose_list_is_over_4_mib() {
    let directory = tempfile::tempdir().unwrap();
    let kubelet = Kubelet::start(directory.path());
    let (size, sizes) = watch::channel(1);
    let socket = RUNTIME.block_on(async { UnixListener::bind(directory.path().join("s")) });
    let service = DevicePluginServer::new(Lister(sizes));
    let server =
        Server::builder().serve_with_incoming(service, UnixListenerStream::new(socket.unwrap()));
    let _server = AbortOnDropHandle::new(RUNTIME.spawn(server));
    register(directory.path(), VERSION, "example.com/gpu").unwrap();
    let plugin = kubelet.plugin("example.com/gpu");
    size.send_replace(60_000);
    await_true("a list under the limit", || plugin.devices().len() == 60_000);
    size.send_replace(70_000);
    await_true("the stream to end", || !plugin.is_streaming());
    assert_eq!(plugin.devices().len(), 60_000);
}

/// A device plugin that lists as many IDs as it is told to. Each takes 64 bytes on the wire.
struct Lister(watch::Receiver<usize>);

type Reply<T> = Result<tonic::Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for Lister {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Call<Empty>) -> Reply<DevicePluginOptions> {
        Ok(DevicePluginOptions::default().into())
    }

    async fn list_and_watch(&self, _: Call<Empty>) -> Reply<Self::ListAndWatchStream> {
        let device = |index| Device { id: format!("{index:060}"), ..Device::default() };
        let list = move |size| ListAndWatchResponse { devices: (0..size).map(device).collect() };
        Ok(WatchStream::new(self.0.clone()).map(list).map(Ok).boxed().into())
    }

    async fn get_preferred_allocation(
        &self,
        _: Call<PreferredAllocationRequest>,
    ) -> Reply<PreferredAllocationResponse> {
        Err(Status::unimplemented(""))
    }

    async fn allocate(&self, _: Call<AllocateRequest>) -> Reply<AllocateResponse> {
        Err(Status::unimplemented(""))
    }

    async fn pre_start_container(
        &self,
        _: Call<PreStartContainerRequest>,
    ) -> Reply<PreStartContainerResponse> {
        Err(Status::unimplemented(""))
    }
}
