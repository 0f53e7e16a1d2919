//! A webhook to measure, ours or the yardstick, and the review that it is measured with.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command};

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use shardgate_tests::{Authority, Usage, Webhook, await_some, await_true, command, get, yaml};
use tempfile::TempDir;

/// With this the three basic mutations all apply, and so does the visibility guard.
pub(crate) const CONFIG: &str = "admission: {gracePeriod: {default: 120}}";
const POD_BYTES: usize = 4096;

/// Its log goes to a file, so that no reader competes with it.
pub(crate) struct Server {
    child: Child,
    pub(crate) addr: SocketAddr,
    ops: SocketAddr,
    _directory: TempDir,
}

/// What the servers of one comparison share.
pub(crate) struct Setting<'a> {
    pub(crate) authority: Authority,
    /// Their address. They are also called `localhost`.
    pub(crate) host: &'a str,
    pub(crate) kubeconfig: &'a Path,
}

impl Setting<'_> {
    pub(crate) fn ours(&self, config: &str) -> Server {
        self.start(command("shardgate-webhook").arg("serve"), config, &Value::Null)
    }

    pub(crate) fn yardstick(&self, response: &Value) -> Server {
        self.start(command("shardgate-bench").args(["yardstick", "response"]), "", response)
    }

    /// The whole reply to [`review`], once it has been seen to make the basic mutations.
    pub(crate) fn checked_reply(&self, server: &Server) -> String {
        let reply = self.authority.send(server.addr, "http/1.1", Webhook::request(review()));
        let reply = reply.unwrap().body;
        let ByteString(patch) = serde_json::from_value(response(&reply)["patch"].take()).unwrap();
        let (mut pod, patch) = (pod(), serde_json::from_slice::<json_patch::Patch>(&patch));
        json_patch::patch(&mut pod, &patch.unwrap()).unwrap();
        assert!(is_mutated(&pod), "{reply}");
        reply
    }

    fn start(&self, command: &mut Command, config: &str, response: &Value) -> Server {
        let directory = tempfile::tempdir().unwrap();
        let (cert, key) = self.authority.issue_for(&["localhost", self.host]);
        let response = response.to_string();
        for (name, text) in
            [("crt", &*cert), ("key", &key), ("config", config), ("response", &response)]
        {
            fs::write(directory.path().join(name), text).unwrap();
        }
        let log = directory.path().join("log");
        command.args([
            "--config=config",
            "--tls-cert=crt",
            "--tls-key=key",
            "--ops-listen=127.0.0.1:0",
        ]);
        command.arg(format!("--listen={}:0", self.host)).env("KUBECONFIG", self.kubeconfig);
        let child =
            command.current_dir(&directory).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let address = |announcement: &str| -> SocketAddr {
            await_some(announcement, || {
                let log = fs::read_to_string(&log).unwrap();
                log.lines()
                    .find(|it| it.contains(announcement))?
                    .rsplit_once("addr=")?
                    .1
                    .parse()
                    .ok()
            })
        };
        let ops = address("serving probes");
        let server =
            Server { child, addr: address("serving admission"), ops, _directory: directory };
        await_true("readiness", || get(ops, "/readyz").status == 200);
        server
    }
}

impl Server {
    /// The value of one series, which is named with its labels.
    pub(crate) fn metric(&self, series: &str) -> f64 {
        let all = get(self.ops, "/metrics").body;
        all.lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
            .unwrap()
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage::of(&self.child.id().to_string())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

pub(crate) fn pod() -> Value {
    let mut pod = yaml(include_str!("../pod.yaml"));
    let padding = POD_BYTES.checked_sub(pod.to_string().len()).unwrap();
    pod["metadata"]["annotations"]["padding"] = json!("x".repeat(padding));
    pod
}

/// With its keys in the API server's order.
pub(crate) fn review() -> String {
    let (kind, resource) = (
        r#"{"group":"","version":"v1","kind":"Pod"}"#,
        r#"{"group":"","version":"v1","resource":"pods"}"#,
    );
    let user = json!({"username": "system:serviceaccount:kube-system:replicaset-controller", "groups": ["system:serviceaccounts", "system:authenticated"]});
    format!(
        r#"{{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","request":{{"uid":"0b5c1f0e-7d2a-4c53-9e61-3f8a2d94c7b1","kind":{kind},"resource":{resource},"requestKind":{kind},"requestResource":{resource},"namespace":"default","operation":"CREATE","userInfo":{user},"object":{},"oldObject":null,"dryRun":false}}}}"#,
        pod()
    )
}

pub(crate) fn response(reply: &str) -> Value {
    serde_json::from_str::<Value>(reply).unwrap()["response"].take()
}

pub(crate) fn is_mutated(pod: &Value) -> bool {
    let spec = &pod["spec"];
    spec["runtimeClassName"] == "nvidia"
        && spec["terminationGracePeriodSeconds"] == 120
        && spec["containers"][0]["securityContext"] == json!({})
}
