//! A real cluster, through the script in `tests/cluster`.

mod control_plane;
mod node;
mod setup;

use std::io::Write as _;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use self::control_plane::ControlPlane;
pub use self::node::Node;
pub use self::setup::Setup;
use crate::{Usage, await_some, await_true};

/// Commands run on `node-1`, so a story with several nodes takes down the others.
pub struct Cluster {
    /// It is taken only when the cluster is dropped.
    control_plane: Option<ControlPlane>,
    setup: Setup,
    /// Whether another story may have the control plane afterwards.
    is_reusable: AtomicBool,
    story: Option<Story>,
}

/// What is printed when a story ends.
struct Story {
    began: Instant,
    started_control_plane: bool,
}

impl Cluster {
    /// The error says why no cluster can start here.
    pub fn possible() -> Result<(), String> {
        control_plane::check()
    }

    /// A cluster that nobody else has used or will use.
    pub fn start(setup: Setup) -> Self {
        Self::boot(ControlPlane::start(setup), setup, None)
    }

    /// New nodes, under an empty control plane that stories take turns to use.
    pub fn for_story(setup: Setup) -> Self {
        let free = ControlPlane::reuse(setup);
        let story = Story { began: Instant::now(), started_control_plane: free.is_none() };
        Self::boot(free.unwrap_or_else(|| ControlPlane::start(setup)), setup, Some(story))
    }

    fn boot(control_plane: ControlPlane, setup: Setup, story: Option<Story>) -> Self {
        let is_reusable = AtomicBool::new(story.is_some());
        let cluster = Self { control_plane: Some(control_plane), setup, is_reusable, story };
        let names = cluster.nodes().map(|node| node.name);
        assert!(cluster.script("start").args(names).status().unwrap().success(), "a node is down");
        cluster
    }

    /// The first is number 1.
    pub fn node(&self, number: u8) -> Node<'_> {
        assert!((1..=self.setup.nodes).contains(&number), "there is no node-{number}");
        Node { cluster: self, number, name: format!("node-{number}") }
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node<'_>> {
        (1..=self.setup.nodes).map(|number| self.node(number))
    }

    /// Runs a shell command on `node-1`, in the checkout. Either side holds what it printed.
    pub fn try_run(&self, command: &str, input: &str) -> Result<String, String> {
        self.node(1).try_run(command, input)
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.node(1).run(command)
    }

    /// The control plane sees the processes of every node, and has a `/run` of its own.
    #[track_caller]
    pub fn run_on_control_plane(&self, command: &str) -> String {
        match self.control_plane().exec("control-plane", command, "") {
            Ok(output) => output,
            Err(output) => panic!("`{command}` failed on the control plane: {output}"),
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

    /// Kills `apiserver`, `controllers` or `scheduler`, which then starts again.
    pub fn restart(&self, unit: &str) {
        self.run_on_control_plane(&format!(
            "pid=$(cat /run/{unit}.unit); kill -KILL $pid; while [ -e /proc/$pid ]; do sleep 0.1; done"));
    }

    /// From now on, that unit of the control plane also has these flags.
    pub fn restart_with(&self, unit: &str, flags: &[&str]) {
        self.is_reusable.store(false, Relaxed);
        let write = format!("cat >/run/{unit}.flags");
        self.control_plane().exec("control-plane", &write, &flags.join("\n")).unwrap();
        self.restart(unit);
    }

    /// Takes the control plane's power away for this long, and returns when its API server is ready.
    pub fn cut_power(&self, time: Duration) {
        // Its kube-proxy would lag for the next story too.
        self.is_reusable.store(false, Relaxed);
        let began = Instant::now();
        assert!(self.script("cut-power").status().unwrap().success(), "the power is still on");
        thread::sleep(time.saturating_sub(began.elapsed()));
        assert!(self.script("restore-power").status().unwrap().success(), "it does not boot");
    }

    /// Removes the nodes and all that the story has created.
    pub fn reset(&self) {
        self.control_plane().reset();
    }

    /// Keeps every node from the control plane for this long.
    pub fn partition(&self, time: Duration) {
        self.nodes().for_each(|node| node.unplug());
        thread::sleep(time);
        self.nodes().for_each(|node| node.plug_in());
    }

    /// The device nodes and RuntimeClasses that `manifests/examples/simulated.yaml` expects.
    pub fn simulate_cards(&self) {
        let paths = "/dev/{nvidia{ctl,-uvm,0,1,2},kfd,dri/{card{0,1},renderD{128,129}}}";
        self.node(1).add_device_nodes(paths);
        self.create_runtime_classes();
    }

    pub fn create_runtime_classes(&self) {
        for name in ["nvidia", "amd"] {
            let class = json!({
                "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass",
                "metadata": {"name": name}, "handler": name,
            });
            self.create(&class).unwrap();
        }
    }

    /// The plugin directory of `node-1`'s kubelet, as seen from outside the node.
    pub fn plugin_dir(&self) -> PathBuf {
        self.node(1).path("/var/lib/kubelet/device-plugins")
    }

    /// Of the oldest process on `node-1` whose command line starts like this.
    pub fn usage(&self, command: &str) -> Usage {
        self.node(1).usages(command).remove(0)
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

    /// Of `node-1`.
    #[track_caller]
    pub fn await_allocatable(&self, resource: &str, count: u32) {
        self.node(1).await_allocatable(resource, count);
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

    fn control_plane(&self) -> &ControlPlane {
        self.control_plane.as_ref().unwrap()
    }

    fn script(&self, verb: &str) -> Command {
        let mut script = self.control_plane().script(verb);
        script.env("SHARDGATE_STOCK_CLOCKS", if self.setup.stock_clocks { "true" } else { "" });
        script
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let control_plane = self.control_plane.take().unwrap();
        // The harness would hold `eprintln!` back, and then bury a failure's cause under it.
        let print = |text: String| drop(writeln!(std::io::stderr(), "{text}"));
        if thread::panicking() {
            let dump = "kubectl get nodes -L shardgate.dev/plugin; kubectl get daemonsets,pods -A -o wide
                kubectl get events -A --field-selector type=Warning,reason!=MissingClusterDNS | tail -20
                kubectl -n shardgate-system logs -l app.kubernetes.io/name=shardgate --prefix --tail=40";
            let said = control_plane.exec("control-plane", dump, "");
            print(said.unwrap_or_else(|output| output));
        } else if self.is_reusable.load(Relaxed) {
            control_plane.release();
        }
        if let Some(Story { began, started_control_plane }) = self.story {
            let thread = thread::current();
            let name = thread.name().unwrap_or_default();
            let seconds = began.elapsed().as_secs();
            let note = if started_control_plane { ", with a new control plane" } else { "" };
            print(format!("time {name}: {seconds} s{note}"));
        }
    }
}
