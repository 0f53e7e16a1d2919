//! Only the webhook can make a reservation, and it can make nothing else.

use serde_json::{Value, json};
use shardgate_tests::assert_says;

use super::{VALUES, cluster, reservations, running_slice};
use crate::guards::{create_namespaces, in_namespace};
use crate::{OURS, pod};

#[test]
#[ignore = "needs a cluster"]
fn the_webhook_creates_no_other_pod_and_a_tenant_imitates_none() {
    let cluster = &cluster([0, 1, 0], VALUES);
    running_slice(cluster, "slice", 100);
    let stored = reservations(cluster).remove(0);
    let name = stored["metadata"]["name"].as_str().unwrap();
    let token = cluster.run(&format!("{OURS} create token shardgate-webhook"));
    let as_webhook = |command: &str, input: &Value| {
        cluster.try_run(&format!("{OURS} --token={token} {command}"), &input.to_string())
    };
    let create = |pod: &Value| as_webhook("create --dry-run=server -f -", pod);
    let metadata =
        json!({"name": "shardgate-reservation-copy", "labels": stored["metadata"]["labels"]});
    let mut copy =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": stored["spec"]});
    json_patch::merge(&mut copy["spec"], &json!({"nodeName": null, "priority": null}));
    create(&copy).unwrap();

    let other = json!({"name": "other", "image": "busybox:1.37"});
    let exec = json!({"exec": {"command": ["sh"]}});
    let of_pod = [
        json!({"metadata": {"name": "other"}}),
        json!({"metadata": {"labels": {"app.kubernetes.io/component": "webhook"}}}),
        json!({"spec": {"priorityClassName": "system-node-critical", "preemptionPolicy": null}}),
        json!({"spec": {"serviceAccountName": "shardgate-plugin", "serviceAccount": null}}),
        json!({"spec": {"automountServiceAccountToken": true}}),
        json!({"spec": {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}}),
        json!({"spec": {"hostPID": true}}),
        json!({"spec": {"hostNetwork": true}}),
        json!({"spec": {"nodeName": "node-1"}}),
        json!({"spec": {"runtimeClassName": "nvidia"}}),
        json!({"spec": {"initContainers": [other]}}),
        json!({"spec": {"containers": [copy["spec"]["containers"][0], other]}}),
    ];
    let of_container = [
        json!({"image": "busybox:1.37"}),
        json!({"command": ["sh"]}),
        json!({"args": ["--help"]}),
        json!({"env": [{"name": "LD_PRELOAD", "value": "x"}]}),
        json!({"livenessProbe": exec}),
        json!({"lifecycle": {"postStart": exec}}),
        json!({"securityContext": {"privileged": true, "allowPrivilegeEscalation": null}}),
        json!({"securityContext": {"capabilities": {"add": ["SYS_MODULE"]}}}),
    ];
    for (pointer, changes) in [("", &of_pod[..]), ("/spec/containers/0", &of_container)] {
        for change in changes {
            let mut pod = copy.clone();
            json_patch::merge(pod.pointer_mut(pointer).unwrap(), change);
            let refusal = create(&pod).expect_err(&change.to_string());
            assert_says(&refusal, &["ValidatingAdmissionPolicy 'shardgate-reservations'"]);
        }
    }
    let plugins =
        cluster.run(&format!("{OURS} get pods -l app.kubernetes.io/component=plugin -o name"));
    let plugin = plugins.lines().next().unwrap();
    let image = r#"'{"spec": {"containers": [{"name": "reservation", "image": "busybox:1.37"}]}}'"#;
    let note = r#"'{"metadata": {"annotations": {"shardgate.dev/released": "true"}}}'"#;
    // kubectl reads a pod before it patches it.
    cluster.run("kubectl create clusterrolebinding reads --clusterrole=view --serviceaccount=shardgate-system:shardgate-webhook");
    for command in [
        format!("patch pod {name} -p {image}"),
        format!("patch {plugin} -p {note}"),
        format!("delete {plugin}"),
        "delete -n default pod slice".to_owned(),
    ] {
        let refusal = as_webhook(&command, &Value::Null).expect_err(&command);
        assert_says(&refusal, &["the Shardgate webhook may"]);
    }

    create_namespaces(cluster, &["team"]);
    let elsewhere = as_webhook("-n team create -f -", &pod("any", json!({})));
    assert_says(&elsewhere.unwrap_err(), &["cannot create resource \"pods\""]);
    cluster.run("kubectl -n team create rolebinding edit --clusterrole=edit --user=tenant");
    let mut outranking = pod("outranking", json!({}));
    outranking["spec"]["priorityClassName"] = json!("shardgate-reservation");
    let mut generated = pod("", json!({}));
    generated["metadata"]["generateName"] = json!("shardgate-reservation-");
    for pod in [outranking, generated, pod("shardgate-reservation-abcde", json!({}))] {
        let pod = in_namespace("team", pod).to_string();
        let refusal = cluster.try_run("kubectl --as tenant create -f -", &pod).unwrap_err();
        assert_says(&refusal, &["are reserved for Shardgate"]);
    }
}
