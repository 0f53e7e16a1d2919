//! `mode: scheduled`, with the test in Volcano's place.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Setup, assert_says, await_true};

use super::{as_plugin, pod};

const NUMBER: &str = "huawei.com/vnpu-number";

/// Two chips, 0 and 1.
fn cluster(slicing: &str) -> Cluster {
    let chip = |id: u32| json!({"manufacturer": "ascend", "index": id, "uuid": format!("D{id}"), "name": "310P3", "memory": 24576, "appendix": {"physical_id": id}});
    let rule = json!({"mode": "scheduled", "shards": 20, "scheduler": {"slicing": slicing}});
    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster.run("mkdir -p /opt/xpu/lib; echo enforcer >/opt/xpu/lib/libvruntime.so");
    cluster.install(
        &json!({"config": {"devices": [rule]}, "plugin": {"inventory": ([0, 1].map(chip))}})
            .to_string(),
    );
    cluster.await_allocatable(NUMBER, 40);
    let entry = format!(":1,D1,20,24576,NPU-ASCEND-310P3,true,0,{slicing},8:");
    await_true("the register", || {
        node_annotation(&cluster, "huawei.com/node-vnpu-register").to_string().contains(&entry)
    });
    cluster
}

fn node_annotation(cluster: &Cluster, key: &str) -> Value {
    cluster.get("node node-1")["metadata"]["annotations"][key].take()
}

/// Creates a pod with a container for each group of the assignment, and binds it as Volcano does.
fn schedule(cluster: &Cluster, name: &str, assignment: &str) {
    let mut pod = pod(name, json!({NUMBER: 1, "huawei.com/vnpu-cores": 100}));
    let container = |n| {
        let mut container = pod["spec"]["containers"][0].clone();
        container["name"] = json!(format!("c{n}"));
        container
    };
    pod["spec"]["containers"] = (0..assignment.split(';').count()).map(container).collect();
    pod["metadata"]["annotations"] = json!({"huawei.com/vnpu-devices-to-allocate": assignment, "huawei.com/bind-phase": "allocating"});
    cluster.create(&pod).unwrap();
    await_true("the lock", || node_annotation(cluster, "vnpu/mutex.lock").is_null());
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"kind": "Node", "name": "node-1"}});
    let bind = format!(
        "kubectl annotate node node-1 vnpu/mutex.lock=$(date -Is),default,{name}; kubectl create -f -"
    );
    cluster.try_run(&bind, &binding.to_string()).unwrap();
}

/// Its chip and template, and the first four values of its quota file.
fn seen(cluster: &Cluster, target: &str) -> String {
    let quota = "$(head -n 4 /etc/enpu/vcann-rt/npu_info.config 2>/dev/null | cut -d= -f2)";
    cluster.inside(target, &format!("echo $ASCEND_VISIBLE_DEVICES $ASCEND_VNPU_SPECS {quota}"))
}

#[test]
#[ignore = "needs a cluster"]
fn each_container_gets_the_chip_and_soft_quota_that_it_was_assigned() {
    let cluster = cluster("soft");

    schedule(&cluster, "full", "1,D1,NPU,24576,100,0,:");
    schedule(&cluster, "pair", "0,D0,NPU,1000,10,0,:;1,D1,NPU,2000,20,1,:");
    for n in 1..=30 {
        schedule(
            &cluster,
            &format!("p{n}"),
            &format!("{0},D{0},NPU,{1},{n},{n},:", n % 2, 100 * n),
        );
    }
    for n in 1..=30 {
        cluster.await_running(&format!("p{n}"));
        assert_eq!(
            seen(&cluster, &format!("p{n}")),
            format!("{0} {0} {n} {n} {1}", n % 2, 100 * n)
        );
    }
    for (target, expected) in
        [("full", "1"), ("pair -c c0", "0 0 0 10 1000"), ("pair -c c1", "1 1 1 20 2000")]
    {
        assert_eq!(seen(&cluster, target), expected);
    }
    let pair = cluster.get("pod pair");
    assert_eq!(pair["spec"]["schedulerName"], "volcano");
    assert_eq!(pair["metadata"]["annotations"]["huawei.com/bind-phase"], "success");
    assert_eq!(pair["metadata"]["annotations"]["huawei.com/vnpu-devices-to-allocate"], ";");

    let directories = || cluster.run("ls /var/lib/shardgate/pods | wc -l");
    assert_eq!(directories(), "31");
    cluster.run("kubectl delete pod pair");
    await_true("the sweep", || directories() == "30");
}

#[test]
#[ignore = "needs a cluster"]
fn a_killed_plugin_leaves_no_lock_and_then_serves_a_hard_slice() {
    let cluster = cluster("hard");
    let mut stranger = pod("stranger", json!({NUMBER: 1}));
    stranger["spec"]["nodeName"] = json!("node-1");
    cluster.create(&stranger).unwrap();
    let failure = |name: &str| {
        await_true("the rejection", || {
            cluster.get(&format!("pod {name}"))["status"]["phase"] == "Failed"
        });
        cluster.get(&format!("pod {name}"))["status"].to_string()
    };
    assert_says(&failure("stranger"), &["did not come through the vNPU scheduler"]);

    // Stopped, it holds the kubelet's call open until it is killed.
    let plugin = cluster.run("pgrep --oldest --full '^shardgate-plugin serve'");
    cluster.run(&format!("kill -STOP {plugin}"));
    schedule(&cluster, "victim", "0,D0,NPU,0,0,0,vir01:");
    cluster.run(&format!("sleep 2; kill -KILL {plugin}"));
    assert_says(&failure("victim"), &["UnexpectedAdmissionError", "rpc error"]);
    await_true("the lock to go", || node_annotation(&cluster, "vnpu/mutex.lock").is_null());
    assert_eq!(
        cluster.get("pod victim")["metadata"]["annotations"]["huawei.com/bind-phase"],
        "failed"
    );

    cluster.await_allocatable(NUMBER, 40);
    schedule(&cluster, "next", "1,D1,NPU,0,0,0,vir04_3c:");
    cluster.await_running("next");
    assert_eq!(seen(&cluster, "next"), "1 vir04_3c");

    let as_plugin = as_plugin(&cluster);
    as_plugin("annotate --overwrite pod next huawei.com/bind-phase=failed").unwrap();
    for command in ["label pod next a=b", "annotate pod next a=b", "set image pod/next c0=other"] {
        assert_says(&as_plugin(command).unwrap_err(), &["may change only the vNPU assignment"]);
    }
}
