//! The webhook, running on loopback, and the API server's side of a review.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use hyper::Request;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{ApiServer, Authority, Process, Reply, capped, command, get};

pub struct Webhook {
    pub process: Process,
    pub authority: Authority,
    pub addr: SocketAddr,
    pub ops: SocketAddr,
    directory: TempDir,
}

/// What the API server sends when `pod` is created.
pub fn review(pod: &Value) -> Value {
    json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {
            "uid": "8d6f1c0e",
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "operation": "CREATE",
            "namespace": pod["metadata"]["namespace"].as_str().unwrap_or("default"),
            "object": pod,
        },
    })
}

impl Webhook {
    /// It always watches RuntimeClasses, Nodes, LimitRanges, Namespaces and its registration.
    pub const WATCHES: usize = 6;

    pub fn command() -> Command {
        let mut webhook = command("shardgate-webhook");
        webhook.args(["serve", "--listen=127.0.0.1:0", "--ops-listen=127.0.0.1:0"]);
        webhook
    }

    pub fn start(config: &str, cluster: Option<&ApiServer>, flags: &[&str]) -> Self {
        let (directory, authority) = (tempfile::tempdir().unwrap(), Authority::generate());
        fs::write(directory.path().join("config.yaml"), config).unwrap();
        swap_certificate(directory.path(), authority.issue("localhost"));
        // The chart's limit on memory, and the common one on files.
        let process = Process::spawn(
            capped(&Self::command(), 128, 600)
                .args(["--config=config.yaml", "--tls-cert=tls/crt", "--tls-key=tls/key"])
                .args(flags)
                .envs(cluster.map(|it| ("KUBECONFIG", it.kubeconfig())))
                .current_dir(&directory),
        );
        let (addr, ops) = (process.address("serving admission"), process.address("serving probes"));
        Self { process, authority, addr, ops, directory }
    }

    pub fn is_ready(&self) -> bool {
        get(self.ops, "/readyz").status == 200
    }

    pub fn set_config(&self, config: &str) {
        fs::write(self.directory.path().join("config.yaml"), config).unwrap();
    }

    /// Replaces the certificate and its key as a Secret volume does.
    pub fn swap_certificate(&self, pair: (String, String)) {
        swap_certificate(self.directory.path(), pair);
    }

    pub fn request(body: String) -> Request<String> {
        let request = Request::post("https://localhost/mutate?timeout=5s");
        request.header("content-type", "application/json").body(body).unwrap()
    }

    pub fn post(&self, body: String) -> Reply {
        self.authority.send(self.addr, "http/1.1", Self::request(body)).unwrap()
    }

    /// The `response` to a review.
    pub fn answer(&self, review: &Value) -> Value {
        let reply = self.post(review.to_string());
        assert_eq!(reply.status, 200, "{}", reply.body);
        let mut reply: Value = serde_json::from_str(&reply.body).unwrap();
        assert_eq!(
            (&reply["apiVersion"], &reply["kind"]),
            (&review["apiVersion"], &review["kind"])
        );
        assert_eq!(reply["response"]["uid"], review["request"]["uid"]);
        reply["response"].take()
    }

    /// The `response` to a validating review.
    pub fn validate(&self, review: &Value) -> Value {
        let mut request = Self::request(review.to_string());
        *request.uri_mut() = "https://localhost/validate".parse().unwrap();
        let reply = self.authority.send(self.addr, "http/1.1", request).unwrap();
        serde_json::from_str::<Value>(&reply.body).unwrap()["response"].take()
    }

    /// The pod as it would be stored, and the warnings, one to a line.
    pub fn admit(&self, pod: &Value) -> (Value, String) {
        let (response, mut pod) = (self.answer(&review(pod)), pod.clone());
        assert_eq!(response["allowed"], true, "{response}");
        assert_eq!(response.get("patch").is_some(), response["patchType"] == "JSONPatch");
        if let Some(patch) = response.get("patch") {
            let ByteString(patch) = serde_json::from_value(patch.clone()).unwrap();
            let patch: json_patch::Patch = serde_json::from_slice(&patch).unwrap();
            json_patch::patch(&mut pod, &patch).unwrap();
        }
        let warnings = response["warnings"].as_array().into_iter().flatten();
        (pod, warnings.map(|it| format!("{}\n", it.as_str().unwrap())).collect())
    }
}

fn swap_certificate(directory: &Path, (cert, key): (String, String)) {
    let version = tempfile::tempdir_in(directory).unwrap().keep();
    fs::write(version.join("crt"), cert).unwrap();
    fs::write(version.join("key"), key).unwrap();
    symlink(version, directory.join("link")).unwrap();
    fs::rename(directory.join("link"), directory.join("tls")).unwrap();
}
