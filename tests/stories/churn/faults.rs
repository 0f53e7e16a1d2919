//! The faults, and what must be true after each.
//!
//! NVIDIA's card 0 has pods that stay. The device that has the churn takes the driver's faults.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use shardgate_tests::{CARDS, Cluster, Hardware, Machine, Setup, await_some, await_true};

use super::modes::Mode;
use super::tenants::Churn;
use crate::{OURS, pod};

const STAYING: &str = "nvidia.com/gpu0";
const PLUGIN: &str = "pods -l app.kubernetes.io/component=plugin";
const DIRECTORIES: &str = "/var/lib/shardgate /run/cdi";

type Fault = (&'static str, fn(&mut Node<'_>));

/// These end the plugin's process.
pub(super) const DEADLY: &[Fault] = &[
    ("SIGKILL", |node| node.kill()),
    ("upgrade", |node| node.upgrade()),
    ("two instances", |node| node.overlap()),
    ("reboot", |node| node.reboot()),
    ("read-only directories", |node| node.read_only()),
];

pub(super) const GENTLE: &[Fault] = &[
    ("20 kubelet restarts", |node| node.restart_kubelets()),
    ("API server restart", |node| node.cluster.restart("apiserver")),
    ("containerd restart", |node| node.cluster.node(1).restart("containerd")),
    ("full directories", |node| node.fill()),
    ("library hangs", |node| node.spoil_driver("hang")),
    ("library returns garbage", |node| node.spoil_driver("garbage")),
    ("change of layout", |node| node.change_layout()),
];

pub(super) struct Node<'a> {
    cluster: &'a Cluster,
    churn: &'a Churn,
    random: fastrand::Rng,
    /// The containers of the pods that stay.
    stayers: String,
}

pub(super) fn cluster(setup: Setup) -> Cluster {
    let cluster = Cluster::for_story(setup);
    let machine = Machine::new("");
    machine.install("nvidia", "", CARDS);
    machine.install("ascend", "", "c0 5e 0 65536 ok\n");
    cluster.simulate_cards();
    cluster.node(1).add_device_nodes("/dev/{nvidia{4,5},davinci{0,_manager}}");
    cluster.node(1).fit(&machine);
    cluster.run(&format!(
        "for d in {DIRECTORIES}; do mkdir -p $d; mount -t tmpfs -o size=1m small $d; done"
    ));
    cluster.install(&json!({"config": Mode::Shared.config()}).to_string());
    cluster.await_allocatable(STAYING, 3);
    let mut template = pod("", json!({STAYING: 1}));
    template = json!({"metadata": {"labels": {"stays": "managed"}}, "spec": template["spec"]});
    let spec = json!({"selector": {"matchLabels": {"stays": "managed"}}, "template": template});
    cluster.create(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "managed"}, "spec": spec})).unwrap();
    cluster
}

impl<'a> Node<'a> {
    pub(super) fn new(cluster: &'a Cluster, churn: &'a Churn, random: fastrand::Rng) -> Self {
        let mut node = Self { cluster, churn, random, stayers: String::new() };
        node.settle_stayers();
        node.await_recovery();
        node
    }

    /// The Node's status may be old, so only new pods that start show that all is well.
    pub(super) fn await_recovery(&self) {
        let mode = self.churn.mode();
        await_true("all capacity", || {
            self.room() == Some(mode.room()) && self.allocatable(STAYING) == "3"
        });
        let before = self.churn.started.load(Relaxed);
        await_true("new pods", || self.churn.started.load(Relaxed) > before + 3);
        await_true("the pods that stay to be untouched", || self.stayers() == self.stayers);
        assert_eq!(self.cluster.inside("bare", "echo /dev/nvidia?"), "/dev/nvidia5");
        await_true("one socket for each resource", || {
            self.cluster.run("ls /var/lib/kubelet/device-plugins/shardgate-* | wc -l") == "2"
        });
    }

    /// How many churning pods the scheduler would put on their device.
    fn room(&self) -> Option<usize> {
        let mode = self.churn.mode();
        match mode.resource() {
            Some(resource) => self.allocatable(resource).parse().ok(),
            None => {
                let slices = self.cluster.try_run("kubectl get resourceslices -o name", "").ok()?;
                Some(if slices.is_empty() { 0 } else { mode.room() })
            }
        }
    }

    fn allocatable(&self, resource: &str) -> String {
        let path = format!("{{.status.allocatable.{}}}", resource.replace('.', "\\."));
        self.cluster
            .try_run(&format!("kubectl get node node-1 -o jsonpath='{path}'"), "")
            .unwrap_or_default()
    }

    fn stayers(&self) -> String {
        let running = "kubectl get pods -l stays --field-selector status.phase=Running";
        let path = "{.items[*].status.containerStatuses[?(@.ready==true)].containerID}";
        self.cluster.try_run(&format!("{running} -o jsonpath='{path}'"), "").unwrap_or_default()
    }

    /// A restarted kubelet checks the IDs of a finished init container again.
    fn settle_stayers(&mut self) {
        let (bare, mut early) = (pod("bare", json!({STAYING: 1})), pod("early", json!({})));
        early["spec"]["initContainers"] = json!([{"name": "init", "image": "busybox:1.37", "command": ["true"], "resources": {"limits": {STAYING: 1}}}]);
        for mut pod in [bare, early] {
            pod["metadata"]["labels"] = json!({"stays": "bare"});
            await_true("admission", || self.cluster.create(&pod).is_ok());
        }
        self.stayers = await_some("three pods", || {
            Some(self.stayers()).filter(|it| it.split(' ').count() == 3)
        });
    }

    fn pause(&mut self, most_ms: u64) {
        sleep(Duration::from_millis(self.random.u64(..most_ms)));
    }

    /// The harness takes 0.3 s to start a unit again, so some kubelets die while they start.
    fn restart_kubelets(&mut self) {
        for _ in 0..20 {
            let most = if self.random.bool() { 1000 } else { 4000 };
            self.pause(most);
            await_true("a kubelet to kill", || {
                self.cluster.try_run("pkill -KILL --pidfile /run/kubelet.unit", "").is_ok()
            });
        }
    }

    fn kill(&mut self) {
        // Without this, the kubelet would wait longer each time before it restarts the plugin.
        self.replace_plugin();
        for _ in 0..2 {
            self.pause(3000);
            await_true("a plugin to kill", || {
                self.cluster.try_run("pkill -KILL --full '^shardgate-plugin serve'", "").is_ok()
            });
        }
    }

    fn replace_plugin(&self) {
        self.cluster.run(&format!("{OURS} delete {PLUGIN}"));
        await_true("a new plugin", || {
            self.cluster.get(&format!("-n shardgate-system {PLUGIN}"))["items"][0]["status"]["phase"]
                == "Running"
        });
    }

    fn upgrade(&self) {
        self.cluster.run(&format!("{OURS} rollout restart daemonset,deployment"));
        self.cluster.await_shardgate();
        await_true("the old pods to end", || {
            self.cluster.run(&format!("{OURS} get pods -o name")).lines().count() == 3
        });
    }

    fn overlap(&self) {
        let mut spec =
            self.cluster.get("-n shardgate-system daemonset shardgate-plugin")["spec"]["template"]
                ["spec"]
                .take();
        (spec["nodeName"], spec["affinity"]) = (json!("node-1"), Value::Null);
        let metadata = json!({"name": "twin", "namespace": "shardgate-system"});
        self.cluster
            .create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
            .unwrap();
        let await_log = |words| {
            await_true(words, || {
                self.cluster
                    .try_run(&format!("{OURS} logs twin"), "")
                    .is_ok_and(|it| it.contains(words))
            })
        };
        await_log("waiting for another instance");
        // Otherwise the DaemonSet's new pod would compete with the twin for the lock.
        self.cluster.run("kubectl label node node-1 shardgate.dev/plugin=paused");
        await_log("registered with the kubelet");
        self.cluster.run("kubectl label node node-1 shardgate.dev/plugin-");
        self.await_recovery();
        self.cluster.run(&format!("{OURS} delete pod twin"));
    }

    /// The kubelet comes back first, and fails the pods that it admits before the plugin is there.
    fn reboot(&mut self) {
        self.cluster.run(
            "pkill -STOP --pidfile /run/kubelet.unit; sleep 1
             for task in $(ctr -n k8s.io tasks ls -q); do ctr -n k8s.io tasks kill -a -s KILL $task || true; done
             echo reboot >>/var/lib/kubelet/tenants/log
             rm -f /run/cdi/* /var/lib/kubelet/device-plugins/*.sock",
        );
        self.cluster.node(1).restart("containerd");
        self.cluster.node(1).restart("kubelet");
        await_true("the CDI spec", || self.cluster.try_run("ls /run/cdi/*.json", "").is_ok());
        self.cluster.run("kubectl delete pods bare early");
        self.cluster.await_shardgate();
        self.settle_stayers();
        let managed =
            "kubectl delete pods -l stays=managed --field-selector status.phase=Failed -o name";
        let failed = self.cluster.run(managed).lines().count();
        println!("{failed} pods of the Deployment failed");
        assert!(failed <= 10);
    }

    fn read_only(&self) {
        let remount =
            |how: &str| format!("for d in {DIRECTORIES}; do mount -o remount,{how} $d; done");
        await_true("no file to be open for writing", || {
            self.cluster.try_run(&remount("ro"), "").is_ok()
        });
        self.replace_plugin();
        self.await_recovery();
        self.cluster.run(&remount("rw"));
    }

    /// Cards are served while their spec is there, and return once it can be written again.
    fn fill(&self) {
        self.cluster.run(&format!("for d in {DIRECTORIES}; do ! cat /dev/zero >$d/filler; done"));
        self.change_layout();
        self.await_recovery_unless_sliced();
        // The spec of the earlier layout's slices leaves room when it goes.
        await_true("the cards to be withdrawn", || {
            self.cluster.run(
                "cd /run/cdi; ! cat /dev/zero >>filler; mv shardgate.dev-nvidia.json filler.$$ || true",
            );
            self.allocatable(STAYING) == "0"
        });
        self.cluster.run(&format!("for d in {DIRECTORIES}; do rm $d/filler*; done"));
    }

    /// Slices and claims need a spec of their own, which a full directory has no room for.
    fn await_recovery_unless_sliced(&self) {
        if matches!(self.churn.mode(), Mode::Shared | Mode::Whole) {
            self.await_recovery();
        }
    }

    fn spoil_driver(&self, state: &str) {
        let cards = format!("{}.cards", Hardware::of(self.churn.mode().vendor()).library.0);
        self.cluster.run(&format!("sed -i '$s/ok/{state}/' {cards}"));
        await_true("the card to be withdrawn", || self.room() == Some(0));
        assert_eq!(self.allocatable(STAYING), "3");
        self.cluster.run(&format!("sed -i '$s/{state}/ok/' {cards}"));
    }

    pub(super) fn change_layout(&self) {
        self.churn.changes.fetch_add(1, Relaxed);
        let patch = json!({"data": {"config.yaml": self.churn.mode().config().to_string()}});
        self.cluster
            .try_run(
                &format!("{OURS} patch configmap shardgate --patch-file /dev/stdin"),
                &patch.to_string(),
            )
            .unwrap();
    }
}
