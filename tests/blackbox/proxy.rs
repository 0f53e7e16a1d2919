//! Reaching an API server whose serving certificate is its own CA, through an HTTP proxy.

use std::fs;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use shardgate_tests::{
    ApiServer, Machine, Plugin, Process, RUNTIME, Webhook, await_true, command, piped, yaml,
};
use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::assert_says;
use crate::ops::add_installation;

/// A CONNECT proxy whose tunnels all lead to one stand-in API server.
struct Proxy {
    url: String,
    requests: Arc<Mutex<String>>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    fn start(api: &ApiServer) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://user:p%40ss@{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(String::new()));
        let (log, upstream) = (requests.clone(), api.addr());
        let task = RUNTIME.spawn(async move {
            loop {
                let mut client = BufReader::new(listener.accept().await.unwrap().0);
                let log = log.clone();
                tokio::spawn(async move {
                    let mut head = String::new();
                    while client.read_line(&mut head).await? > "\r\n".len() {}
                    log.lock().unwrap().push_str(&head);
                    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                    copy_bidirectional(&mut client, &mut TcpStream::connect(upstream).await?).await
                });
            }
        });
        Self { url, requests, _task: AbortOnDropHandle::new(task) }
    }

    fn requests(&self) -> String {
        self.requests.lock().unwrap().clone()
    }

    fn add_to_kubeconfig(&self, api: &ApiServer) {
        let mut kubeconfig = yaml(&fs::read_to_string(api.kubeconfig()).unwrap());
        kubeconfig["clusters"][0]["cluster"]["proxy-url"] = json!(self.url);
        fs::write(api.kubeconfig(), kubeconfig.to_string()).unwrap();
    }
}

/// Runs `client` once with each way of naming the proxy, and checks that it used the tunnel.
fn check(binary: impl Fn() -> Command, client: impl Fn(&mut Command, &ApiServer)) {
    for in_kubeconfig in [true, false] {
        let (api, mut command) = (ApiServer::start(), binary());
        let proxy = Proxy::start(&api);
        if in_kubeconfig {
            proxy.add_to_kubeconfig(&api);
        } else {
            command.env("HTTPS_PROXY", &proxy.url);
        }
        client(command.env("KUBECONFIG", api.kubeconfig()), &api);
        let credentials = "Proxy-Authorization: Basic dXNlcjpwQHNz";
        assert_says(&proxy.requests(), &[&format!("CONNECT {} ", api.addr()), credentials]);
    }
}

fn run_until_it_watches(webhook: &mut Command, api: &ApiServer) {
    let _webhook = Process::spawn(webhook);
    // It manages its own certificate here, and follows its registration for that too.
    api.await_watches(Webhook::WATCHES + 1);
}

#[test]
fn the_webhook_uses_the_proxy() {
    check(Webhook::command, run_until_it_watches);
}

#[test]
fn the_plugin_uses_the_proxy() {
    let machine = Machine::new("");
    let _kubelet = machine.kubelet();
    check(
        || machine.command("serve"),
        |command, api| {
            let _plugin = Plugin::spawn(command.arg("--node-name=node-1"));
            await_true("a request", || api.requests() > 0);
        },
    );
}

#[test]
fn the_kubectl_plugin_forwards_a_port_through_the_proxy() {
    let machine = Machine::new("");
    machine.set_inventory(
        &json!([{"manufacturer": "nvidia", "index": 0, "uuid": "a", "name": "Proxied"}]),
    );
    let (_kubelet, plugin) = (machine.kubelet(), machine.serve());
    await_true("readiness", || plugin.is_ready());
    check(
        || command("kubectl-shardgate"),
        |command, api| {
            add_installation(api, plugin.ops.port());
            assert_says(&piped(command.arg("status"), "").1, &["node-1   nvidia 0   Proxied"]);
        },
    );
}

#[test]
fn a_server_in_a_pod_ignores_an_injected_proxy() {
    let (api, mut webhook) = (ApiServer::start(), Webhook::command());
    let proxy = Proxy::start(&api);
    webhook.env("KUBECONFIG", api.kubeconfig()).env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    run_until_it_watches(webhook.env("HTTPS_PROXY", &proxy.url), &api);
    assert_eq!(proxy.requests(), "");
}
