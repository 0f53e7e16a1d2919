//! Who learns of pods from the ops ports. Other tests run these stories on their clusters.

use serde_json::{Value, json};
use shardgate_tests::{Cluster, assert_says, await_some, await_true};

use super::{OURS, pod};

/// Creates the chart's objects for monitoring, and returns the token that its ServiceMonitor names.
pub(super) fn monitors_token(cluster: &Cluster) -> String {
    let rendered = cluster.run(
        "helm template shardgate manifests/chart -n shardgate-system \
         --set monitoring.serviceMonitor=true --show-only templates/monitoring.yaml",
    );
    let mut token = Value::Null;
    for object in serde_saphyr::from_multiple::<Value>(&rendered).unwrap() {
        // The cluster has no Prometheus Operator.
        if object["kind"] == "ServiceMonitor" {
            token = object["spec"]["endpoints"][0]["authorization"]["credentials"].clone();
        } else {
            cluster.create(&object).unwrap();
        }
    }
    let [name, key] = ["name", "key"].map(|field| token[field].as_str().unwrap());
    let read = format!("{OURS} get secret {name} -o jsonpath={{.data.{key}}} | base64 -d");
    await_some("the monitor's token", || {
        cluster.try_run(&read, "").ok().filter(|it| !it.is_empty())
    })
}

/// The pod `holder` of `namespace` holds a device.
pub(super) fn a_tenant_learns_of_no_pod(cluster: &Cluster, holder: &str, namespace: &str) {
    // Even every right within its own namespace gives the tenant none here.
    cluster.run("kubectl create rolebinding nosy --clusterrole cluster-admin --serviceaccount default:default");
    cluster.create(&pod("nosy", json!({}))).unwrap();
    cluster.await_running("nosy");
    let plugin = format!("{OURS} get pods -l app.kubernetes.io/component=plugin");
    let ip = cluster.run(&format!("{plugin} -o jsonpath={{..podIP}}"));
    let names = [holder, namespace].map(|name| format!("\"{name}\""));

    let own = r#"--header "Authorization: Bearer $(cat /run/secrets/kubernetes.io/serviceaccount/token)""#;
    for (credentials, refusal) in [("", "401 Unauthorized"), (own, "403 Forbidden")] {
        let wget = format!("wget -qO- {credentials} http://{ip}:8081");
        let seen = cluster.inside(
            "nosy",
            &format!("{wget}/readyz; {wget}/metrics; {wget}/v1/status 2>&1 || true"),
        );
        assert!(!names.iter().any(|name| seen.contains(name)), "{seen}");
        assert_says(&seen, &["ok\n", "shardgate_plugin_shards_held{", refusal]);
    }

    let token = monitors_token(cluster);
    for path in ["/metrics", "/v1/status"] {
        let wget = format!("busybox wget -qO- --header 'Authorization: Bearer {token}'");
        let seen = cluster.run(&format!("{wget} http://{ip}:8081{path}"));
        assert_says(&seen, &names.each_ref().map(String::as_str));
    }
    for elsewhere in ["get --raw /metrics", "get pods -A"] {
        let refused = cluster.try_run(&format!("kubectl --token={token} {elsewhere}"), "");
        assert_says(&refused.unwrap_err(), &["Forbidden"]);
    }
    cluster.run("kubectl delete rolebinding/nosy pod/nosy");
}

/// Grants what "Permissions" in docs/kubectl.md lists, one command at a time.
pub(super) fn the_documented_permissions_are_enough(
    cluster: &Cluster,
    holder: &str,
    namespace: &str,
) {
    cluster.run(&format!(
        "{OURS} create serviceaccount reader; cp $KUBECONFIG /run/reader.conf
         kubectl --kubeconfig /run/reader.conf config set-credentials admin --token $({OURS} create token reader)"
    ));
    let grant = |kind: &str, name: &str, rule: &str| {
        cluster.run(&format!(
            "{OURS} create {kind} reader-{name} {rule}
             {OURS} create {kind}binding reader-{name} --{kind} reader-{name} --serviceaccount shardgate-system:reader"
        ));
    };
    let await_words = |command: &str, words: &[&str]| {
        await_true(&format!("{command}: {words:?}"), || {
            let command = format!("kubectl shardgate {command} --kubeconfig /run/reader.conf");
            let said = cluster.try_run(&command, "").unwrap_or_else(|said| said);
            println!("{said}\n");
            words.iter().all(|word| said.contains(word))
        });
    };
    grant("role", "config", "--verb get --resource configmaps --resource-name shardgate");
    grant("role", "pods", "--verb list --resource pods");
    await_words("status", &["cannot get resource \"pods/portforward\""]);
    grant("role", "forward", "--verb get,create --resource pods/portforward");
    await_words("status", &[&format!("{namespace}/{holder}")]);
    await_words("top -A", &[namespace, holder]);

    grant("role", "plugin", "--verb get --resource daemonsets --resource-name shardgate-plugin");
    grant(
        "clusterrole",
        "registration",
        "--verb get --resource mutatingwebhookconfigurations --resource-name shardgate",
    );
    grant(
        "clusterrole",
        "lists",
        "--verb list --resource namespaces,nodes,runtimeclasses,pods,resourcequotas",
    );
    grant("clusterrole", "dry-run", "--verb create --resource pods");
    await_words("doctor", &["ok    webhook: 2 replicas", "ok    plugin: registered on 1 node"]);
}
