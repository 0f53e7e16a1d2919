//! What a tenant with the stock `edit` role can and cannot do with claims.

use serde_json::{Value, json};
use shardgate_tests::{assert_says, await_true};

use super::{cluster, holdings, slice};
use crate::guards::{create_namespaces, in_namespace};
use crate::{OURS, as_plugin, pod};

const COUNTER: &str = "shardgate.dev/gpu-memory-mib";

fn devices(mib: &str) -> Value {
    let nvidia = json!({"cel": {"expression": "device.attributes[\"gpu.shardgate.dev\"].vendor == \"nvidia\""}});
    let capacity = json!({"requests": {"memory": mib}});
    json!({"devices": {"requests": [{"name": "gpu", "exactly": {
        "deviceClassName": "gpu.shardgate.dev", "selectors": [nvidia], "capacity": capacity,
    }}]}})
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn template(name: &str, mib: &str) -> Value {
    object("ResourceClaimTemplate", name, json!({"spec": devices(mib)}))
}

fn claiming(name: &str, key: &str, claim: &str) -> Value {
    let mut pod = pod(name, json!({}));
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", key: claim}]);
    pod["spec"]["containers"][0]["resources"]["claims"] = json!([{"name": "gpu"}]);
    pod["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    pod
}

#[test]
#[ignore = "needs a cluster"]
fn a_hand_written_claim_is_guarded_or_refused() {
    let cluster = &cluster();
    create_namespaces(cluster, &["team"]);
    cluster.run("kubectl -n team create rolebinding edit --clusterrole=edit --user=tenant");
    let create = |object: &Value| {
        cluster.try_run("kubectl --as tenant -n team create -f -", &object.to_string())
    };
    let await_event = |pod: &str, words: &str| {
        await_true(words, || {
            cluster.run(&format!("kubectl -n team events --for pod/{pod}")).contains(words)
        })
    };
    let by_template = |name, template| claiming(name, "resourceClaimTemplateName", template);

    let both = json!({"apiVersion": "v1", "kind": "List", "items": [template("own", "2Gi"), by_template("own", "own")]});
    assert_says(&create(&both).unwrap(), &["removed `privileged`"]);
    assert_eq!(holdings(cluster, "-n team own", "main"), "/dev/nvidia0 2048m 0");
    let stored = cluster.get("-n team pod own");
    assert_eq!(stored["spec"]["containers"][0]["resources"]["limits"][COUNTER], "2048");

    let ours = stored["spec"]["resourceClaims"][0]["resourceClaimTemplateName"].as_str().unwrap();
    let mut labelled = template("labelled", "1Gi");
    labelled["spec"]["metadata"] = json!({"labels": {"shardgate.dev/admitted": "true"}});
    for (object, words) in [
        (template("shardgate-planted", "16Gi"), "are reserved"),
        (labelled, "are reserved"),
        (by_template("borrower", ours), "whose name is reserved"),
        (object("ResourceClaim", "direct", devices("1Gi")), "write it as a ResourceClaimTemplate"),
    ] {
        assert_says(&create(&object).unwrap_err(), &[words]);
    }

    // The webhook cannot see a template that comes after its pod, or whose claim another pod has.
    create(&by_template("early", "late")).unwrap();
    create(&template("late", "1Gi")).unwrap();
    await_event("early", "did not see this template");
    let claim = stored["status"]["resourceClaimStatuses"][0]["resourceClaimName"].as_str().unwrap();
    create(&claiming("guest", "resourceClaimName", claim)).unwrap();
    await_event("guest", "for one pod alone");
    let unlabel =
        format!("kubectl --as tenant -n team label resourceclaim {claim} shardgate.dev/admitted-");
    assert_says(&cluster.try_run(&unlabel, "").unwrap_err(), &["for one pod alone"]);
    let rename = format!(
        "kubectl --as tenant -n team annotate resourceclaim {claim} resource.kubernetes.io/pod-claim-name-"
    );
    assert_says(&cluster.try_run(&rename, "").unwrap_err(), &["for one pod alone"]);

    // The administrator stands in for the claim controller, which copies a template's labels.
    for labels in [json!({}), json!({"shardgate.dev/admitted": "true"})] {
        let mut of_group = object("ResourceClaim", "of-group", devices("1Gi"));
        of_group["metadata"]["labels"] = labels;
        of_group["metadata"]["ownerReferences"] = json!([
            {"apiVersion": "scheduling.k8s.io/v1alpha2", "kind": "PodGroup", "name": "gang", "uid": "1"},
        ]);
        let created = cluster.create(&in_namespace("team", of_group));
        assert_says(&created.unwrap_err(), &["that a PodGroup shares"]);
    }

    // The policy follows an override that selects by label.
    for (label, is_refused) in [("trial=yes", false), ("strict=yes", true)] {
        cluster.run(&format!("kubectl label namespace team {label}"));
        let direct = object("ResourceClaim", "direct", devices("1Gi")).to_string();
        let create = "kubectl --as tenant -n team create --dry-run=server -f -";
        await_true(label, || cluster.try_run(create, &direct).is_err() == is_refused);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_quota_admits_exactly_its_memory() {
    let cluster = &cluster();
    create_namespaces(cluster, &["budget"]);
    cluster.run(&format!("kubectl -n budget create quota memory --hard=requests.{COUNTER}=8192"));
    await_true("the quota", || cluster.get("-n budget quota memory")["status"]["used"].is_object());
    let create = |pod| cluster.create(&in_namespace("budget", pod));
    let all_cores = pod("cores", json!({"nvidia.com/gpumem": 1000, "nvidia.com/gpucores": 100}));
    assert_says(&create(all_cores).unwrap_err(), &["exceeded quota", "mib=40960"]);
    create(slice("ours", 3000)).unwrap();
    create(pod("hami", json!({"nvidia.com/gpu": 2, "nvidia.com/gpumem": 2500}))).unwrap();
    assert_says(&create(slice("over", 193)).unwrap_err(), &["exceeded quota", "mib=193"]);
    create(slice("last", 192)).unwrap();
    assert_eq!(holdings(cluster, "-n budget last", "main"), "/dev/nvidia0 192m 0");
}

#[test]
#[ignore = "needs a cluster"]
fn the_servers_write_only_their_own_objects() {
    let cluster = &cluster();
    let pool = json!({"name": "node-2", "generation": 1, "resourceSliceCount": 1});
    let slice = object(
        "ResourceSlice",
        "other",
        json!({"driver": "gpu.shardgate.dev", "nodeName": "node-2", "pool": pool}),
    );
    cluster.try_run("cat >/run/slice.json", &slice.to_string()).unwrap();
    assert_says(
        &as_plugin(cluster)("create -f /run/slice.json").unwrap_err(),
        &["on its own node"],
    );
    let token = cluster.run(&format!("{OURS} create token shardgate-webhook"));
    let created = cluster.try_run(
        &format!("kubectl --token={token} create -f -"),
        &template("other", "1Gi").to_string(),
    );
    assert_says(&created.unwrap_err(), &["may write only templates"]);
}
