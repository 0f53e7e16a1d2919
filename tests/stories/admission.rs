//! The webhook behind a real API server.

pub(super) mod unrequested;

use serde_json::{Value, json};
use shardgate_tests::{Authority, Cluster, assert_says, await_true};

use super::{OURS, SHARED, dry_run, installed, pod, simulated};

fn is_patched(cluster: &Cluster, limits: Value) -> bool {
    dry_run(cluster, &pod("p", limits))
        .is_ok_and(|it| it["spec"]["terminationGracePeriodSeconds"] == 120)
}

#[test]
#[ignore = "needs a cluster"]
fn only_pods_that_could_reach_a_device_depend_on_the_webhook() {
    let mut values = simulated();
    values["config"]["admission"]["runtimeClass"] = json!({"map": {"example.com/fpga": ""}});
    let cluster = installed(&values);
    cluster.await_allocatable(SHARED, 20);
    unrequested::a_tenant_gets_no_device_and_an_agent_gets_all(&cluster);
    unrequested::a_vendor_stays_guarded_after_its_last_node(&cluster);
    let accelerators = "nvidia.com/gpu nvidia.com/gpu7 nvidia.com/mig-1g.5gb amd.com/gpu.shared \
        huawei.com/npu huawei.com/vnpu-number cambricon.com/mlu hygon.com/dcu iluvatar.com/gpu \
        metax-tech.com/gpu mthreads.com/gpu alibabacloud.com/ppu example.com/fpga.big";
    for resource in accelerators.split(' ') {
        assert!(is_patched(&cluster, json!({resource: 1})), "{resource}");
    }

    cluster.run(&format!("{OURS} scale deployment/shardgate-webhook --replicas=0"));
    await_true("the webhook to go", || !is_patched(&cluster, json!({SHARED: 1})));
    let mut in_init = pod("init", json!({}));
    in_init["spec"]["initContainers"] =
        json!([{"name": "i", "image": "i", "resources": {"limits": {SHARED: 1}}}]);
    for refused in [pod("gpu", json!({SHARED: 1})), in_init] {
        assert_says(
            &cluster.create(&refused).unwrap_err(),
            &["failed calling webhook \"pods.shardgate.dev\""],
        );
    }
    let others = [
        json!({"cpu": 1}),
        json!({}),
        json!({SHARED: "0m"}),
        json!({"nvidia.com/gpu-alike": 1, "nvidiaxcom/gpu": 1}),
    ];
    for (n, limits) in others.into_iter().enumerate() {
        cluster.create(&pod(&format!("other-{n}"), limits)).unwrap();
    }
    let empty =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "empty"}, "spec": {}});
    assert_says(&cluster.create(&empty).unwrap_err(), &["spec.containers: Required value"]);
    unrequested::only_pods_that_name_a_runtime_are_refused(&cluster);

    cluster.run(&format!("{OURS} scale deployment/shardgate-webhook --replicas=1"));
    await_true("the webhook to return", || is_patched(&cluster, json!({SHARED: 1})));
    unrequested::doctor_names_the_pods_that_admission_has_missed(&cluster, "other-1");
    unrequested::an_upgrade_restores_validation_closed(&cluster);
}

#[test]
#[ignore = "needs a cluster"]
fn the_api_server_accepts_what_we_patch() {
    let mut values = simulated();
    values["config"]["admission"]["gracePeriod"] = json!({"default": 10, "max": 30});
    let cluster = installed(&values);
    let with = |patch: Value| {
        let mut pod = pod("p", json!({SHARED: 1}));
        json_patch::merge(&mut pod["spec"]["containers"][0], &patch);
        pod
    };
    let grace = |pod: &Value| {
        dry_run(&cluster, pod).unwrap()["spec"]["terminationGracePeriodSeconds"].take()
    };
    assert_eq!(grace(&with(json!({}))), 10);
    for hook in ["preStop", "postStart"] {
        assert_eq!(grace(&with(json!({"lifecycle": {hook: {"sleep": {"seconds": 25}}}}))), 25);
    }
    let mut long = with(json!({}));
    long["spec"]["terminationGracePeriodSeconds"] = json!(600);
    let clamped = dry_run(&cluster, &long).unwrap();
    assert_eq!(grace(&clamped), 30, "a second pass");

    let mount = json!({"name": "v", "mountPath": "/v", "mountPropagation": "Bidirectional"});
    let mut mounting =
        with(json!({"securityContext": {"privileged": true}, "volumeMounts": [mount]}));
    mounting["spec"]["volumes"] = json!([{"name": "v", "emptyDir": {}}]);
    assert_says(
        &dry_run(&cluster, &mounting).unwrap_err(),
        &["denied the request", "Bidirectional mount \"v\""],
    );

    cluster.run("kubectl delete runtimeclass nvidia");
    await_true("a pod without the class", || {
        dry_run(&cluster, &with(json!({})))
            .is_ok_and(|pod| pod["spec"]["runtimeClassName"].is_null())
    });
}

#[test]
#[ignore = "needs a cluster"]
fn the_certificate_is_kept_without_help() {
    let cluster = installed(&simulated());
    let read = |what: &str, path: &str| {
        cluster.try_run(&format!("{OURS} get {what} -o jsonpath='{path}'"), "")
    };
    let stored = || read("secret/shardgate-webhook-tls", r"{.data.ca\.crt}");
    let published =
        || read("mutatingwebhookconfiguration/shardgate", "{.webhooks[0].clientConfig.caBundle}");
    let ca = stored().unwrap();
    assert_eq!(published().unwrap(), ca);

    let blank = r#"[{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]"#;
    cluster.run(&format!(
        "kubectl patch mutatingwebhookconfiguration shardgate --type=json -p '{blank}'"
    ));
    await_true("the caBundle", || published().is_ok_and(|it| it == ca));
    cluster.run(&format!("{OURS} delete secret shardgate-webhook-tls --wait=false"));
    await_true("the Secret", || stored().is_ok_and(|it| it == ca));
    cluster.run(&format!("{OURS} delete pods -l app.kubernetes.io/component=webhook"));
    cluster.await_shardgate();
    assert_eq!((stored().unwrap(), published().unwrap()), (ca.clone(), ca));

    // An administrator's own certificate takes its place.
    let authority = Authority::generate();
    let (cert, key) = authority.issue("shardgate-webhook.shardgate-system.svc");
    let metadata = json!({"name": "own", "namespace": "shardgate-system"});
    let data = json!({"tls.crt": cert, "tls.key": key});
    cluster.create(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})).unwrap();
    let mut values = simulated();
    values["webhook"] = json!({"tls": {"secretName": "own", "caBundle": authority.pem()}});
    cluster.run("helm -n shardgate-system uninstall shardgate --wait");
    await_true("the Secret to go with the installation", || stored().is_err());
    cluster.install(&values.to_string());
    assert!(is_patched(&cluster, json!({SHARED: 1})) && stored().is_err());
}
