//! Every mode on one node, and slices under load.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Setup, assert_says, await_true, yaml};

use super::pod;

const CONFIG: &str = "
slices:
  half: {memory: 50%, cores: 50%}
  quarter: {memory: 25%, cores: 25%}
  small: {memory: 4Gi, cores: 10%}
  by-env: {memory: 8000Mi, cores: 10%}
  opaque: {memory: 7000Mi, cores: 10%}
devices:
  - {match: {vendor: ascend}, mode: sliced, slices: [half, half], allocation: cdi}
  - {match: {index: 0}, mode: whole, allocation: cdi}
  - {match: {index: 1}, mode: shared, allocation: cdi}
  - {match: {index: 2}, mode: sliced, slices: [half, quarter, quarter], allocation: cdi}
  - {match: {index: 3}, mode: partitioned, allocation: cdi}
  - {match: {index: 4}, mode: sliced, slices: [half, small, small, small], allocation: cdi}
  - {match: {index: 5}, mode: sliced, slices: [by-env], allocation: env}
  - {match: {index: 6}, mode: sliced, slices: [opaque], allocation: opaque}
";

/// Seven NVIDIA cards of different sizes, so that a quota tells which card it is for.
fn cluster() -> Cluster {
    let card = |index: u32| {
        let instance = json!({"uuid": "MIG-a", "name": "1g.10gb", "appendix": {"gpu_instance_id": 9, "compute_instance_id": 0}});
        let appendix = json!({"minor_number": index, "mig": index == 3, "mig_devices": [instance]});
        json!({"manufacturer": "nvidia", "index": index, "uuid": format!("GPU-{index}"), "memory": 10_000 * index, "appendix": appendix})
    };
    let chip = json!({"manufacturer": "ascend", "index": 0, "uuid": "A 1", "memory": 65536, "appendix": {"physical_id": 7}});
    let inventory = Value::from_iter((0..7).map(card).chain([chip]));

    let cluster = Cluster::for_story(Setup::DEFAULT);
    cluster.simulate_cards();
    cluster
        .node(1)
        .add_device_nodes("/dev/{nvidia{3,4,5,6,-caps/nvidia-cap{84,85,86}},davinci{7,_manager}}");
    cluster.run(
        "mkdir -p /opt/xpu/lib; echo enforcer >/opt/xpu/lib/libvruntime.so
         mount -t tmpfs driver /proc/driver; mkdir /proc/driver/nvidia-caps
         printf 'gpu3/gi9/access 84\\ngpu3/gi9/ci0/access 85\\n' >/proc/driver/nvidia-caps/mig-minors",
    );
    let plugin = json!({"inventory": inventory, "hamiCore": {"enabled": true}});
    cluster.install(&json!({"config": yaml(CONFIG), "plugin": plugin}).to_string());
    cluster
}

/// Makes a pod run as an ordinary user, and import larger limits from the ConfigMap `lift`.
pub(super) fn lifting(cluster: &Cluster, mut pod: Value) -> Value {
    cluster.run(
        "kubectl create configmap lift --from-literal=CUDA_DEVICE_MEMORY_LIMIT_{0,3}=99999m \
           --dry-run=client -o yaml | kubectl apply -f -",
    );
    let container = &mut pod["spec"]["containers"][0];
    container["image"] = json!("debian:13-slim");
    container["envFrom"] = json!([{"configMapRef": {"name": "lift"}}]);
    container["securityContext"] = json!({"runAsUser": 1000, "readOnlyRootFilesystem": true});
    pod
}

/// Tries each way in which a process could lose or lift its limit. SSH and sudo clear the variables.
pub(super) fn assert_limit_holds(cluster: &Cluster, pod: &str, mib: u64) {
    cluster.await_running(pod);
    let lift = "CUDA_DEVICE_MEMORY_LIMIT_0=99999m";
    let ways = [
        "ls /usr/local/shardgate/accounting; memory",
        "env -i /bin/memory",
        &format!("{lift} memory"),
        &format!("memory {lift}"),
        "memory -",
        "memory CUDA_DEVICE_MEMORY_SHARED_CACHE=/nowhere/file",
        &format!("env -i {lift} /bin/memory-with-getenv"),
        &format!("env -i {lift} /bin/memory-setuid {lift}"),
        &format!("env -i {lift} /bin/bash -c 'echo ${{CUDA_DEVICE_MEMORY_LIMIT_0%m}}' </dev/null"),
    ];
    let seen = cluster.inside(pod, &ways.join("\n"));
    assert_eq!(Vec::from_iter(seen.lines()), ways.map(|_| mib.to_string()));
    let others = "memory CUDA_DEVICE_MEMORY_LIMIT_3=1m CUDA_DEVICE_MEMORY_LIMIT_3
                  memory OTHER=1 OTHER; memory-setuid OTHER=1 OTHER; ls /usr/local/shardgate/accounting | wc -l";
    assert_eq!(cluster.inside(pod, others), "unset unset\n1 1\n1 unset\n1");
}

#[test]
#[ignore = "needs a cluster"]
fn one_node_offers_a_card_in_each_mode() {
    let cluster = cluster();
    let lift = json!({"CUDA_DEVICE_MEMORY_LIMIT_0": "99g", "CUDA_DEVICE_SM_LIMIT_0": "100"});
    cluster.create(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "lift"}, "data": lift})).unwrap();
    let need = json!({"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-percentage": 20});
    let cases = [
        ("whole", json!({"nvidia.com/gpu": 1}), "/dev/nvidia0"),
        ("shared", json!({"nvidia.com/gpu.shared": 1}), "/dev/nvidia1"),
        ("sliced", need.clone(), "/dev/nvidia2"),
        (
            "mig",
            json!({"nvidia.com/gpu.partitioned": 1, "nvidia.com/gpu.partitioned.mig-1g.10gb": 1}),
            "/dev/nvidia-caps/nvidia-cap84 /dev/nvidia-caps/nvidia-cap85 /dev/nvidia3",
        ),
        ("npu", json!({"huawei.com/npu.sliced.half": 1}), "/dev/davinci7 /dev/davinci_manager"),
    ];
    for (name, limits, _) in &cases {
        let mut pod = pod(name, limits.clone());
        pod["spec"]["containers"][0]["env"] =
            json!([{"name": "CUDA_DEVICE_SM_LIMIT", "value": "100"}]);
        pod["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "lift"}}]);
        // The webhook allows some holders' `envFrom` only once it knows that the node uses CDI.
        await_true(name, || cluster.create(&pod).is_ok());
    }
    for (name, _, nodes) in &cases {
        cluster.await_running(name);
        let seen = cluster
            .devices_inside(name)
            .replace("/dev/nvidia-uvm ", "")
            .replace(" /dev/nvidiactl", "");
        assert_eq!(seen, *nodes);
    }
    let quota = "echo $CUDA_DEVICE_MEMORY_LIMIT_0 $CUDA_DEVICE_SM_LIMIT $CUDA_DEVICE_SM_LIMIT_0";
    assert_eq!(cluster.inside("sliced", quota), "5000m 25 25");
    // The second holder of a slice must not find the first one's accounting.
    for (size, mib) in [("by-env", 8000), ("by-env", 8000), ("opaque", 7000), ("small", 4096)] {
        let limits = json!({format!("nvidia.com/gpu.sliced.{size}"): 1});
        cluster.create(&lifting(&cluster, pod(size, limits))).unwrap();
        assert_limit_holds(&cluster, size, mib);
        cluster.run(&format!("kubectl delete pod {size} --grace-period=1"));
    }
    assert_says(
        &cluster.inside("npu", "cat /etc/enpu/vcann-rt/npu_info.config"),
        &["physical-npu-id=7", "memory-quota=32768"],
    );

    // A ResourceQuota counts the size that a need became.
    cluster.run("kubectl create quota slices --hard=requests.nvidia.com/gpu.sliced.quarter=1");
    await_true("the quota's status", || !cluster.get("quota slices")["status"]["used"].is_null());
    assert_says(&cluster.create(&pod("over", need)).unwrap_err(), &["exceeded quota"]);
}

#[test]
#[ignore = "needs a cluster"]
fn sixty_jobs_queue_for_seven_slices_and_none_is_rejected() {
    let cluster = cluster();
    let sizes = ["half", "quarter", "small"];
    let job = |n: usize| {
        let mut spec =
            pod("", json!({format!("nvidia.com/gpu.sliced.{}", sizes[n % 3]): 1}))["spec"].take();
        spec["restartPolicy"] = json!("Never");
        let report = "echo -n /dev/nvidia? $CUDA_DEVICE_MEMORY_LIMIT_0 $CUDA_DEVICE_SM_LIMIT >/dev/termination-log";
        spec["containers"][0]["command"] = json!(["sh", "-c", report]);
        let metadata = json!({"name": format!("{}-{n}", sizes[n % 3])});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"backoffLimit": 0, "template": {"spec": spec}}})
    };
    cluster.await_allocatable("nvidia.com/gpu.sliced.small", 3);
    cluster
        .create(
            &json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..60).map(job))}),
        )
        .unwrap();
    for done in (10..=60).step_by(10) {
        await_true(&format!("{done} jobs"), || {
            std::thread::sleep(Duration::from_secs(1));
            let phases = cluster.run("kubectl get pods -o jsonpath='{.items[*].status.phase}'");
            assert!(!phases.contains("Failed"), "{}", cluster.run("kubectl get pods"));
            phases.matches("Succeeded").count() >= done
        });
    }
    let mut seen = BTreeMap::new();
    for pod in cluster.get("pods")["items"].as_array().unwrap() {
        let size = pod["metadata"]["name"].as_str().unwrap().split('-').next().unwrap();
        let report = pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"]
            .as_str()
            .unwrap();
        *seen.entry(format!("{size} {report}")).or_insert(0) += 1;
    }
    let halves = ["half /dev/nvidia2 10000m 50", "half /dev/nvidia4 20000m 50"]
        .map(|it| seen.remove(it).unwrap());
    assert_eq!(halves[0] + halves[1], 20);
    assert_eq!(
        seen,
        [("quarter /dev/nvidia2 5000m 25".into(), 20), ("small /dev/nvidia4 4096m 10".into(), 20)]
            .into()
    );
}
