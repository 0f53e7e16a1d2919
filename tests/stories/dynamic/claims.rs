//! What ordinary pods get, without a claim of their own.

use serde_json::json;
use shardgate_tests::{assert_says, await_some};

use super::{SLICED, cluster, delete_pods, holdings, slice};
use crate::operator::await_words;
use crate::pod;
use crate::slices::{assert_limit_holds, lifting};

#[test]
#[ignore = "needs a cluster"]
fn each_container_gets_its_own_devices_and_limits() {
    let cluster = &cluster();
    let container =
        |name, limits| json!({"name": name, "image": "greedy:1", "resources": {"limits": limits}});
    let mut init = container("init", json!({"nvidia.com/gpumem": 1000}));
    init["command"] = json!(["sh", "-c", "echo $CUDA_DEVICE_MEMORY_LIMIT"]);
    let mut sidecar = container("sidecar", json!({"nvidia.com/gpumem": 500}));
    sidecar["restartPolicy"] = json!("Always");
    let mut main = container("main", json!({"nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30}));
    main["securityContext"] = json!({"privileged": true});
    main["env"] = json!([{"name": "CUDA_DEVICE_MEMORY_LIMIT_0", "value": "99g"}]);
    let spec = json!({"initContainers": [init, sidecar], "containers": [
        main,
        container("three", json!({SLICED: 3, format!("{SLICED}.memory-percentage"): 50})),
        container("whole", json!({"nvidia.com/gpu": 1})),
        container("amd", json!({"amd.com/gpumem": 1024, "amd.com/gpucores": 20})),
        container("plain", json!({})),
    ]});
    // A percentage gets devices of different sizes only if the pod lists them.
    let picks =
        json!({"nvidia.com/devices": "0,1,2", "kubectl.kubernetes.io/default-container": "three"});
    let metadata = json!({"labels": {"app": "many"}, "annotations": picks});
    let template = json!({"metadata": metadata, "spec": spec});
    let spec = json!({"selector": {"matchLabels": {"app": "many"}}, "template": template});
    cluster.create(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "many"}, "spec": spec})).unwrap();
    let name = await_some("its pod", || {
        Some(cluster.run("kubectl get pods -o name")).filter(|it| !it.is_empty())
    });

    let expected = [
        ("main", "/dev/nvidia0 3000m 30"),
        ("sidecar", "/dev/nvidia0 500m 0"),
        ("three", "/dev/nvidia0 /dev/nvidia1 /dev/nvidia2 8192m 8192m 0"),
        ("whole", "/dev/nvidia3"),
        ("amd", "/dev/dri/renderD128 0:0-19"),
        ("plain", ""),
    ];
    for (container, holds) in expected {
        assert_eq!(holdings(cluster, &name, container), holds, "{container}");
    }
    let print = |container, what| {
        cluster.run(&format!("kubectl exec {name} -c {container} -- sh -c '{what}'"))
    };
    assert_eq!(print("three", "echo $CUDA_DEVICE_MEMORY_LIMIT_2"), "20480m");
    assert_eq!(print("whole", "cat /etc/ld.so.preload 2>/dev/null || true"), "");
    assert_eq!(
        print("main", "echo $NVIDIA_VISIBLE_DEVICES; cat /etc/ld.so.preload"),
        "void\n/usr/local/shardgate/libshardgate_limits.so\n/usr/local/vgpu/libvgpu.so"
    );
    // The init container borrows the main one's claim.
    assert_eq!(cluster.run(&format!("kubectl logs {name} -c init")), "3000m");
    assert_eq!(cluster.run("kubectl get resourceclaims -o name").lines().count(), 4);

    await_words(cluster, "status", &["reserved", "-/71%", "(3000 MiB, 30% cores)", " 1/1 "]);
    assert!(!cluster.run("kubectl shardgate status").contains("shardgate-reservation"));
    await_words(
        cluster,
        &format!("explain {name}"),
        &["20480 MiB of nvidia/2", "goes to nodes with dynamic devices"],
    );
    // These devices come from an inventory, so only what is asked is known.
    await_words(
        cluster,
        "top",
        &["sidecar     node-1   nvidia/0   500 MiB     -      -", "20480 MiB"],
    );
    let top = cluster.run("kubectl shardgate top -A");
    assert!(!top.contains(" init ") && !top.contains("reservation"), "{top}");
    cluster.create(&slice("waits", 30000)).unwrap();
    await_words(
        cluster,
        "explain pod/waits",
        &["needs 30000 MiB on one device; the largest gap is", "Shardgate evicts nothing"],
    );
    assert_says(
        &cluster.create(&slice("huge", 50000)).unwrap(),
        &["needs 50000 MiB on one device; the largest that it may use has 40960"],
    );
    await_words(
        cluster,
        "doctor",
        &["FAIL  dynamic (default/huge): the pod needs 50000 MiB", "dynamic (default/waits)"],
    );
    let template =
        cluster.get("pod huge")["spec"]["resourceClaims"][0]["resourceClaimTemplateName"].take();
    cluster.run(&format!("kubectl delete resourceclaimtemplate {template}"));
    await_some("the template to return", || {
        cluster.try_run(&format!("kubectl get resourceclaimtemplate {template}"), "").ok()
    });
    let mut placed = slice("placed", 100);
    placed["spec"]["nodeName"] = json!("node-1");
    assert_says(&cluster.create(&placed).unwrap_err(), &["replace `nodeName`"]);
    cluster.run("kubectl delete deployment many");
    delete_pods(cluster);
    await_words(
        cluster,
        "doctor",
        &[
            "ok    dynamic: the cluster can serve slices; 0 devices",
            "ok    plugin",
            "ok    devices: 5 healthy",
        ],
    );
    await_words(
        cluster,
        "smoke-test",
        &["a slice of amd 0: /dev/dri/card1", "holds a slice of nvidia 0, but lacks libcuda.so"],
    );
}

#[test]
#[ignore = "needs a cluster"]
fn no_process_loses_or_lifts_its_limit() {
    let cluster = &cluster();
    let mut amd = pod("amd", json!({"amd.com/gpumem": 1024, "amd.com/gpucores": 20}));
    amd["spec"]["containers"][0]["image"] = json!("debian:13-slim");
    let mut busybox = slice("busybox", 100);
    busybox["spec"]["restartPolicy"] = json!("Never");
    busybox["spec"]["containers"][0]["image"] = json!("busybox:1.37");
    busybox["spec"]["containers"][0]["command"] = json!(["sleep", "infinity"]);
    for pod in [lifting(cluster, slice("limited", 3000)), amd, busybox] {
        cluster.create(&pod).unwrap();
    }
    assert_limit_holds(cluster, "limited", 3000);

    cluster.await_running("amd");
    let script = "env -i /bin/memory HSA_CU_MASK; memory HSA_CU_MASK=0:0-99 HSA_CU_MASK
                  memory HSA_CU_MASK_SKIP_INIT=1 HSA_CU_MASK_SKIP_INIT; memory - ROCR_VISIBLE_DEVICES";
    assert_eq!(cluster.inside("amd", script), "0:0-19 0:0-19\n0:0-19 0:0-19\n0 0\n0 0");

    let code = await_some("busybox to end", || {
        let status = cluster.get("pod busybox")["status"]["containerStatuses"][0].take();
        status["state"]["terminated"]["exitCode"].as_u64()
    });
    assert_eq!(code, 127);
    assert_says(&cluster.run("kubectl logs busybox"), &["libdl.so.2: cannot open shared object"]);
}

#[test]
#[ignore = "needs a cluster"]
fn devices_are_picked_by_model_index_and_uuid() {
    let cluster = &cluster();
    let cases = [
        ("shardgate.dev/models", "h100, a100", "/dev/nvidia2 100m 0"),
        ("shardgate.dev/uuids", "gpu-SIM-3", "/dev/nvidia3 100m 0"),
        ("nvidia.com/devices", "1", "/dev/nvidia1 100m 0"),
        ("nvidia.com/nouse-gputype", "T4", "/dev/nvidia2 100m 0"),
        ("nvidia.com/nouse-gpuuuid", "GPU-sim-0", "/dev/nvidia1 100m 0"),
        ("nvidia.com/use-gputype", "\") + (\"\\,A100", "/dev/nvidia2 100m 0"),
    ];
    for (number, (key, value, holds)) in cases.iter().enumerate() {
        let mut pod = slice(&format!("pick-{number}"), 100);
        pod["metadata"]["annotations"] = json!({*key: value});
        cluster.create(&pod).unwrap();
        assert_eq!(holdings(cluster, &format!("pick-{number}"), "main"), *holds, "{key}");
    }
    // All of the cores take the one device that has no holder, and keep the next slice off it.
    cluster
        .create(&pod("alone", json!({"nvidia.com/gpumem": 100, "nvidia.com/gpucores": 100})))
        .unwrap();
    assert_eq!(holdings(cluster, "alone", "main"), "/dev/nvidia0 100m 100");
    cluster.create(&slice("next", 100)).unwrap();
    assert_eq!(holdings(cluster, "next", "main"), "/dev/nvidia1 100m 0");

    // A whole device that is picked has no limit, and no other holder.
    cluster.run("kubectl delete pod pick-1");
    let mut whole = pod("whole", json!({"nvidia.com/gpu": 1}));
    whole["metadata"]["annotations"] = json!({"shardgate.dev/models": "a100"});
    cluster.create(&whole).unwrap();
    assert_eq!(holdings(cluster, "whole", "main"), "/dev/nvidia3");
}
