//! A real one-node cluster, through the script in `tests/cluster`.

use std::io::{BufRead as _, BufReader, Write as _};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::process::BINARIES;
use crate::{Machine, Usage, await_some, await_true, repository};

static IMAGES: LazyLock<PathBuf> = LazyLock::new(|| {
    let images = BINARIES.join("images");
    let built = script("images").arg(&*BINARIES).arg(&images).status().unwrap();
    assert!(built.success(), "the images do not build");
    images
});

/// It ends when this is dropped or this process dies, however that happens.
pub struct Cluster {
    state: PathBuf,
    runner: Child,
}

impl Cluster {
    /// The error says why no cluster can start here.
    pub fn possible() -> Result<(), String> {
        let check = script("check").output().unwrap();
        let reason = String::from_utf8_lossy(&check.stderr).trim().to_owned();
        check.status.success().then_some(()).ok_or(reason)
    }

    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// With the feature gate that `mode: dynamic` needs before Kubernetes 1.36.
    pub fn start_with_capacity_gate() -> Self {
        Self::start_with(&[("SHARDGATE_FEATURE_GATES", "DRAConsumableCapacity=true")])
    }

    /// `options` are variables that `tests/cluster/units.sh` reads.
    pub fn start_with(options: &[(&str, &str)]) -> Self {
        Self::possible().unwrap();
        let images = &*IMAGES;
        let state = tempfile::Builder::new().prefix("cluster-").tempdir().unwrap().keep();
        let mut run = script("run");
        run.arg(&state).arg(images).envs(options.iter().copied());
        run.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut runner = run.spawn().unwrap();
        let mut lines = BufReader::new(runner.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "ready"), "the cluster did not start");
        Self { state, runner }
    }

    /// Runs a shell command on the node, in the checkout. Either side holds what it printed.
    pub fn try_run(&self, command: &str, input: &str) -> Result<String, String> {
        let mut exec = script("exec");
        exec.arg(&self.state).args([
            "bash",
            "-euo",
            "pipefail",
            "-c",
            &format!("exec 2>&1; PATH=$PATH:{}; {command}", BINARIES.display()),
        ]);
        let mut child = exec.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout).trim().to_owned();
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        match self.try_run(command, "") {
            Ok(output) => output,
            Err(output) => panic!("`{command}` failed: {output}"),
        }
    }

    /// `what` is the rest of a `kubectl get`.
    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl get -o json {what}"))).unwrap()
    }

    /// Either side holds what kubectl printed, warnings included.
    pub fn create(&self, object: &Value) -> Result<String, String> {
        self.try_run("kubectl create -f -", &object.to_string())
    }

    pub fn restart(&self, unit: &str) {
        assert!(script("restart").arg(&self.state).arg(unit).status().unwrap().success());
    }

    /// From now on, the unit also has these flags.
    pub fn restart_with(&self, unit: &str, flags: &[&str]) {
        self.try_run(&format!("cat >/run/{unit}.flags"), &flags.join("\n")).unwrap();
        self.restart(unit);
    }

    /// Applies a `sed` script to containerd's configuration, and waits until it is in force.
    pub fn edit_containerd(&self, script: &str) {
        self.try_run("sed -i -f - /etc/containerd/config.toml", script).unwrap();
        let process = || self.run("cat /run/containerd.unit");
        let before = process();
        self.restart("containerd");
        await_true("containerd", || process() != before && self.try_run("ctr version", "").is_ok());
    }

    /// Replaces the node's image of Shardgate with one of the binaries in this directory.
    pub fn import_binaries(&self, binaries: &Path) {
        let images = self.state.join("imported");
        assert!(script("images").arg(binaries).arg(&images).status().unwrap().success());
        self.run(&format!("ctr -n k8s.io images import {}/shardgate.tar", images.display()));
    }

    /// Makes stand-ins for device nodes, which behave like `/dev/null`.
    pub fn add_nodes(&self, paths: &str) {
        self.run(&format!(
            "for n in {paths}; do mkdir -p ${{n%/*}}; [ -e $n ] || mknod -m 666 $n c 1 3; done"
        ));
    }

    /// The nodes and RuntimeClasses that `manifests/examples/simulated.yaml` expects.
    pub fn simulate_cards(&self) {
        self.add_nodes("/dev/{nvidia{ctl,-uvm,0,1,2},kfd,dri/{card{0,1},renderD{128,129}}}");
        for name in ["nvidia", "amd"] {
            let class = json!({
                "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass",
                "metadata": {"name": name}, "handler": name,
            });
            self.create(&class).unwrap();
        }
    }

    /// Gives the node a machine's stand-in drivers and sysfs, for the plugin to detect.
    pub fn fit(&self, machine: &Machine) {
        self.run(&format!(
            "cd {}; mkdir -p opt usr sys/{{bus,module}}; cp -r opt usr /
             for tree in bus module; do cp -r sys/$tree /run; mount --bind /run/$tree /sys/$tree; done",
            machine.path("/").display()
        ));
    }

    /// The kubelet's plugin directory, as seen from outside the node.
    pub fn plugin_dir(&self) -> PathBuf {
        self.state.join("root/var/lib/kubelet/device-plugins")
    }

    /// Of the oldest process on the node whose command line starts like this.
    pub fn usage(&self, command: &str) -> Usage {
        let node = std::fs::read_to_string(self.state.join("pid")).unwrap();
        let pid = self.run(&format!("pgrep --oldest --full '^{command}'"));
        Usage::at(&format!("/proc/{}/root/proc/{pid}", node.trim()))
    }

    /// Installs or upgrades the chart with `values`, and waits until it works.
    pub fn install(&self, values: &str) {
        let helm = "helm upgrade --install shardgate manifests/chart -n shardgate-system";
        self.try_run(&format!("{helm} --create-namespace -f -"), values).unwrap();
        self.await_shardgate();
    }

    pub fn await_shardgate(&self) {
        for workload in ["deployment/shardgate-webhook", "daemonset/shardgate-plugin"] {
            self.run(&format!(
                "kubectl -n shardgate-system rollout status {workload} --timeout=90s"
            ));
        }
        // The Service routes to a replica a moment after it is ready. The example itself may exist.
        let probe = "sed 's/^  name:/  generateName:/' manifests/examples/pods/shared.yaml |
                     kubectl create --dry-run=server -f -";
        await_true("the webhook to answer", || self.try_run(probe, "").is_ok());
    }

    #[track_caller]
    pub fn await_allocatable(&self, resource: &str, count: u32) {
        await_true(&format!("{count} of {resource}"), || {
            let node = self.get("node node-1");
            node["status"]["allocatable"][resource].as_str() == Some(&count.to_string())
        });
    }

    #[track_caller]
    pub fn await_running(&self, pod: &str) -> Value {
        await_some(&format!("pod {pod} to run"), || {
            let pod = self.get(&format!("pod {pod}"));
            assert_ne!(pod["status"]["phase"], "Failed", "{}", pod["status"]);
            (pod["status"]["containerStatuses"][0]["ready"] == true).then_some(pod)
        })
    }

    /// Runs a shell command inside a pod's first container.
    #[track_caller]
    pub fn inside(&self, pod: &str, command: &str) -> String {
        self.try_run(&format!("kubectl exec -qi {pod} -- sh -e"), command).unwrap()
    }

    /// The device nodes that a pod can open, beyond those that every container has.
    #[track_caller]
    pub fn devices_inside(&self, pod: &str) -> String {
        let usual = "null|zero|full|u?random|tty|pts/.*";
        let list = format!("find /dev -type c | grep -Evx '/dev/({usual})' | sort");
        let opened = self.inside(pod, &format!("for n in $({list}); do true <>$n; echo $n; done"));
        opened.replace('\n', " ")
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let dump = "kubectl get pods -A -o wide; kubectl get events -A --field-selector type=Warning,reason!=MissingClusterDNS | tail -20; \
                kubectl -n shardgate-system logs -l app.kubernetes.io/name=shardgate --prefix --tail=40";
            eprintln!("{}", self.try_run(dump, "").unwrap_or_else(|output| output));
        }
        drop(self.runner.stdin.take());
        drop(self.runner.wait());
    }
}

fn script(verb: &str) -> Command {
    let mut command = Command::new(repository("tests/cluster/cluster"));
    command.arg(verb).current_dir(repository(""));
    command
}
