//! One node of a cluster: its shell, its devices, its power and its network cable.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use super::Cluster;
use crate::{Hardware, Machine, Usage, await_true};

pub struct Node<'a> {
    pub(super) cluster: &'a Cluster,
    pub number: u8,
    pub name: String,
}

impl Node<'_> {
    /// Runs a shell command on the node, in the checkout. Either side holds what it printed.
    pub fn try_run(&self, command: &str, input: &str) -> Result<String, String> {
        self.cluster.control_plane().exec(&self.name, command, input)
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        match self.try_run(command, "") {
            Ok(output) => output,
            Err(output) => panic!("`{command}` failed on {}: {output}", self.name),
        }
    }

    /// Its Node, as the API server has it.
    #[track_caller]
    pub fn object(&self) -> Value {
        self.cluster.get(&format!("node {}", self.name))
    }

    #[track_caller]
    pub fn await_allocatable(&self, resource: &str, count: u32) {
        await_true(&format!("{count} of {resource} on {}", self.name), || {
            self.object()["status"]["allocatable"][resource].as_str() == Some(&count.to_string())
        });
    }

    /// `status` is `True`, or `Unknown` once the control plane has missed the node.
    #[track_caller]
    pub fn await_ready(&self, status: &str) {
        let path = r#"{.status.conditions[?(@.type=="Ready")].status}"#;
        let read = format!("kubectl get node {} -o jsonpath='{path}'", self.name);
        await_true(&format!("Ready={status} on {}", self.name), || {
            self.cluster.run_on_control_plane(&read) == status
        });
    }

    /// Installs NVIDIA's or AMD's stand-in driver, with `cards` as in `stand-ins/cards.h`.
    pub fn install_cards(&self, vendor: &str, cards: &str) {
        let machine = Machine::new("");
        machine.install(vendor, "", cards);
        self.fit(&machine);
        self.add_device_nodes(Hardware::of(vendor).control_nodes);
        for card in cards.lines() {
            let minor: u32 = card.split(' ').nth(2).unwrap().parse().unwrap();
            self.add_device_nodes(&match vendor {
                "nvidia" => format!("/dev/nvidia{minor}"),
                "amd" => format!("/dev/dri/card{minor} /dev/dri/renderD{}", 128 + minor),
                other => panic!("use `fit` and `add_device_nodes` for {other}"),
            });
        }
    }

    /// Gives the node a machine's stand-in drivers and sysfs, for the plugin to detect.
    pub fn fit(&self, machine: &Machine) {
        self.run(&format!(
            "cd {}; mkdir -p opt usr sys/{{bus,module}}; cp -r opt usr /; cp -r sys /var
             echo 'for tree in bus module; do mount --bind /var/sys/$tree /sys/$tree; done' >/etc/on-boot
             bash -e /etc/on-boot",
            machine.path("/").display()
        ));
    }

    /// Makes stand-ins for device nodes, which behave like `/dev/null`.
    pub fn add_device_nodes(&self, paths: &str) {
        self.run(&format!(
            "for n in {paths}; do mkdir -p ${{n%/*}}; [ -e $n ] || mknod -m 666 $n c 1 3; done"
        ));
    }

    /// Kills `kubelet` or `containerd`, which then starts again.
    pub fn restart(&self, unit: &str) {
        self.run(&format!("pkill -KILL --pidfile /run/{unit}.unit"));
    }

    /// Kills the plugin's process that serves, which is older than its spare.
    pub fn kill_plugin(&self) {
        self.run("pkill -KILL --oldest --full '^shardgate-plugin serve'");
    }

    /// Of the processes whose command lines start like this, the oldest first.
    pub fn usages(&self, command: &str) -> Vec<Usage> {
        let pids =
            self.run(&format!("ps -o pid= --sort start_time -p $(pgrep -d, -f '^{command}')"));
        let usage = |pid| Usage::at(self.path(&format!("/proc/{pid}")).to_str().unwrap());
        pids.split_whitespace().map(usage).collect()
    }

    /// All that `kubelet` or `containerd` has logged.
    pub fn log(&self, unit: &str) -> String {
        let state = &self.cluster.control_plane().state;
        fs::read_to_string(state.join(format!("log/{}.{unit}.log", self.name))).unwrap()
    }

    /// Applies a `sed` script to containerd's configuration, and waits until it is in force.
    pub fn edit_containerd(&self, script: &str) {
        self.try_run("sed -i -f - /etc/containerd/config.toml", script).unwrap();
        let process = || self.run("cat /run/containerd.unit");
        let before = process();
        self.restart("containerd");
        await_true("containerd", || process() != before && self.try_run("ctr version", "").is_ok());
    }

    /// Its processes end at once, and no peer learns of that. Its disk stays.
    pub fn power_off(&self) {
        self.switch("stop");
    }

    pub fn power_on(&self) {
        self.switch("start");
    }

    /// Its processes run on, and reach nobody.
    pub fn unplug(&self) {
        self.switch("unplug");
    }

    pub fn plug_in(&self) {
        self.switch("plug");
    }

    /// Where this process finds a file of the running node.
    pub fn path(&self, host_path: &str) -> PathBuf {
        let state = &self.cluster.control_plane().state;
        let read = |file: &str| fs::read_to_string(state.join(file)).unwrap().trim().to_owned();
        let control_plane = read("pid");
        let node = read(&format!("{}.pid", self.name));
        format!("/proc/{control_plane}/root/proc/{node}/root{host_path}").into()
    }

    fn switch(&self, verb: &str) {
        let status = self.cluster.script(verb).arg(&self.name).status().unwrap();
        assert!(status.success(), "cannot {verb} {}", self.name);
    }
}
