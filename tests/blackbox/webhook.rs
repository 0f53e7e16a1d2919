//! The webhook as a server. What it decides about a pod is tested beside `mutate`.

use serde_json::{Value, json};
use shardgate_tests::{ApiServer, Authority, Machine, Process, Webhook, await_true, get, review};

use crate::assert_says;

pub(crate) fn pod() -> Value {
    json!({"metadata": {"generateName": "train-"}, "spec": {
        "fieldOfALaterRelease": {"kept": true},
        "terminationGracePeriodSeconds": 30,
        "containers": [{
            "name": "main",
            "env": [{"name": "TOKEN", "value": "hunter2"}],
            "securityContext": {"privileged": true},
            "resources": {"limits": {"nvidia.com/gpu.shared": "1"}},
        }],
    }})
}

fn class(webhook: &Webhook) -> Value {
    webhook.admit(&pod()).0["spec"]["runtimeClassName"].take()
}

#[test]
fn patches_its_own_paths_and_no_others() {
    let api = ApiServer::start();
    api.add_class("nvidia");
    let config = "admission: {gracePeriod: {default: 120}, visibilityGuard: none}";
    let webhook = Webhook::start(config, Some(&api), &["--log-level=debug"]);
    await_true("readiness", || webhook.is_ready());

    let mut expected = pod();
    expected["spec"]["runtimeClassName"] = json!("nvidia");
    expected["spec"]["tolerations"] =
        json!([{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]);
    expected["spec"]["terminationGracePeriodSeconds"] = json!(120);
    expected["spec"]["containers"][0]["securityContext"] = json!({});
    let mut stored = webhook.admit(&pod()).0;
    assert_eq!(webhook.answer(&review(&stored)).get("patch"), None);
    let changes = stored["metadata"].as_object_mut().unwrap().remove("annotations").unwrap();
    assert_eq!(stored, expected);
    assert_eq!(
        webhook.answer(&review(&pod()))["auditAnnotations"]["changes"],
        changes["shardgate.dev/changes"]
    );

    let counts = ["reviews_total{outcome=\"patched\"} 2", "reviews_total{outcome=\"unchanged\"} 1"];
    assert_says(&get(webhook.ops, "/metrics").body, &counts);
    assert_says(&webhook.process.await_log("patched"), &["train-"]);
    assert!(!webhook.process.log().contains("hunter2"));
}

#[test]
fn applies_an_edit_and_survives_a_bad_one() {
    let webhook = Webhook::start("", None, &[]);
    let grace = || webhook.admit(&pod()).0["spec"]["terminationGracePeriodSeconds"].take();
    webhook.set_config("admission: {gracePeriod: {default: 77}}");
    await_true("the edit", || grace() == 77);
    webhook.set_config("\nadmision: {}");
    assert_says(&webhook.process.await_log("last good"), &["config.yaml:2"]);
    await_true("the metric", || get(webhook.ops, "/metrics").body.contains("config_accepted 0"));
    assert_eq!(grace(), 77);
}

#[test]
fn speaks_http2_as_well() {
    let webhook = Webhook::start("", None, &[]);
    let body = review(&pod()).to_string();
    let reply = webhook.authority.send(webhook.addr, "h2", Webhook::request(body.clone()));
    assert_eq!(reply.unwrap().body, webhook.post(body).body);
}

#[test]
fn follows_runtime_classes_without_a_call_per_pod() {
    let api = ApiServer::start();
    api.set_silent(true);
    let webhook = Webhook::start("", Some(&api), &[]);
    assert_says(&get(webhook.ops, "/readyz").body, &["RuntimeClasses"]);
    api.set_silent(false);
    await_true("readiness", || webhook.is_ready());
    assert_says(&webhook.admit(&pod()).1, &["\"nvidia\"", "does not exist"]);

    api.add_class("nvidia");
    await_true("the class to be set", || class(&webhook) == "nvidia");
    api.delete_class("nvidia");
    await_true("the class to be left out", || class(&webhook).is_null());
    api.await_watches(Webhook::WATCHES);
    // One list and one watch of each kind, two tries to stream a list, and one look for
    // reservations that are left over.
    let at_rest = 2 * Webhook::WATCHES + 2 + 1;
    await_true("that look", || api.requests() >= at_rest);
    assert_eq!(api.requests(), at_rest);

    api.add_class("nvidia");
    await_true("the class to be set", || class(&webhook) == "nvidia");
    api.set_silent(true);
    await_true("the watches to break", || api.requests() >= at_rest + Webhook::WATCHES);
    assert!(webhook.is_ready() && class(&webhook) == "nvidia", "it answers from its caches");
}

#[test]
fn admits_with_a_warning_while_it_may_not_read_classes() {
    let api = ApiServer::start();
    api.add_class("nvidia");
    api.set_forbidden(true);
    let webhook = Webhook::start("", Some(&api), &[]);
    await_true("readiness", || webhook.is_ready());
    assert_says(&webhook.admit(&pod()).1, &["\"nvidia\"", "permission"]);
    api.set_forbidden(false);
    await_true("the class to be set", || class(&webhook) == "nvidia");
}

#[test]
fn serves_without_a_cluster_and_says_so() {
    let webhook = Webhook::start("", None, &[]);
    webhook.process.await_log("no cluster");
    assert!(webhook.is_ready());
    assert_says(&webhook.admit(&pod()).1, &["cannot reach the cluster", "removed `privileged`"]);

    let own = Process::spawn(&mut Webhook::command());
    let request = Webhook::request(review(&pod()).to_string());
    let reply = webhook.authority.send(own.address("serving admission"), "http/1.1", request);
    assert_says(&reply.unwrap_err().to_string(), &["UnknownIssuer"]);
}

#[test]
fn a_refusal_is_a_normal_reply() {
    let mut pod = pod();
    pod["metadata"]["annotations"] = json!({"shardgate.dev/grace-period-seconds": "-5\n"});
    let response = Webhook::start("", None, &[]).answer(&review(&pod));
    assert_eq!((&response["allowed"], &response["status"]["code"]), (&json!(false), &json!(403)));
    assert_says(response["status"]["message"].as_str().unwrap(), &[r#""-5\n""#, "whole number"]);
    assert_eq!(response.get("patch"), None);
}

#[test]
fn leaves_everything_but_new_pods_alone() {
    let webhook = Webhook::start("", None, &[]);
    let others = [
        ("operation", json!("UPDATE")),
        ("subResource", json!("binding")),
        ("kind", json!({"kind": "Job"})),
    ];
    for (key, value) in others {
        let mut review = review(&pod());
        review["request"][key] = value;
        assert_eq!(webhook.answer(&review), json!({"uid": "8d6f1c0e", "allowed": true}), "{key}");
    }
}

#[test]
fn reloads_its_certificate_and_keeps_the_last_good_pair() {
    let webhook = Webhook::start("", None, &[]);
    let next = Authority::generate();
    let trusted_by =
        |ca: &Authority| ca.send(webhook.addr, "h2", Webhook::request("".into())).is_ok();
    assert!(!trusted_by(&next));

    webhook.swap_certificate((next.issue("localhost").0, next.issue("localhost").1));
    assert_says(&webhook.process.await_log("last good"), &["does not belong", "tls/key"]);
    assert!(trusted_by(&webhook.authority));

    webhook.swap_certificate(next.issue("localhost"));
    await_true("the new certificate", || trusted_by(&next));
}

#[test]
fn keeps_answering_while_it_drains() {
    let mut webhook = Webhook::start("", None, &["--shutdown-delay=3s"]);
    webhook.process.terminate();
    await_true("unreadiness", || !webhook.is_ready());
    let reply = webhook.post(review(&pod()).to_string());
    assert_eq!((reply.status, reply.headers["connection"].as_bytes()), (200, &b"close"[..]));
    assert!(webhook.process.wait().success());
}

#[test]
fn a_bad_file_stops_the_start() {
    let machine = Machine::new("admission:\n  gracePeriod:\n    defualt: 5\n");
    let config = machine.path("/config.yaml");
    let error = Process::failure(Webhook::command().arg("--config").arg(&config));
    assert_says(&error, &["config.yaml:3: ", "did you mean `default`?"]);
    let error = Process::failure(
        Webhook::command().arg("--tls-cert").arg(&config).arg("--tls-key").arg(&config),
    );
    assert_says(&error, &["config.yaml", "BEGIN CERTIFICATE"]);
}

#[test]
fn in_a_pod_without_a_token_it_is_not_ready_and_says_why() {
    let in_pod = [("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", "1")];
    let process = Process::spawn(Webhook::command().envs(in_pod));
    let reply = get(process.address("serving probes"), "/readyz");
    assert_eq!(reply.status, 503);
    assert_says(&reply.body, &["service account token", "--tls-cert"]);
}

#[test]
fn labels_pick_the_override_and_a_namespace_that_is_unknown_gets_no_device() {
    let api = ApiServer::start();
    let config = "admission: {overrides: [
        {namespaces: [a-*], namespaceSelector: {matchLabels: {tier: gold}}, gracePeriod: {default: 1}},
        {namespaceSelector: {matchExpressions: [{key: tier, operator: exists}, {key: tier, operator: NotIn, values: [tin]}]},
         gracePeriod: {default: 2}}]}";
    let cases = [("a-1", "gold", json!(1)), ("b", "gold", json!(2)), ("a-2", "tin", json!(null))];
    for (name, tier, _) in &cases {
        api.put("namespaces", json!({"metadata": {"name": name, "labels": {"tier": tier}}}));
    }
    let webhook = Webhook::start(config, Some(&api), &[]);
    await_true("readiness", || webhook.is_ready());
    let pod = |namespace: &str, resource: &str| {
        let container = json!({"name": "c", "resources": {"limits": {resource: "1"}}});
        json!({"metadata": {"namespace": namespace}, "spec": {"containers": [container]}})
    };
    for (name, _, grace) in cases {
        let stored = webhook.admit(&pod(name, "nvidia.com/gpu")).0;
        assert_eq!(stored["spec"]["terminationGracePeriodSeconds"], grace, "{name}");
    }
    let refusal = webhook.answer(&shardgate_tests::review(&pod("new", "nvidia.com/gpu")));
    assert_eq!(refusal["status"]["details"]["causes"][0]["reason"], "unknown-namespace");
    webhook.admit(&pod("new", "cpu"));

    // Its labels may have changed while the watch is broken.
    api.set_watch_forbidden(true);
    api.set_silent(true);
    let review = shardgate_tests::review(&pod("a-1", "nvidia.com/gpu"));
    await_true("a refusal", || webhook.answer(&review)["allowed"] == false);
    api.put("namespaces", json!({"metadata": {"name": "a-1", "labels": {"tier": "silver"}}}));
    api.set_silent(false);
    let stored = webhook.admit(&pod("a-1", "nvidia.com/gpu")).0;
    assert_eq!(stored["spec"]["terminationGracePeriodSeconds"], 2);
}

#[test]
fn only_a_controllers_real_pod_causes_an_event() {
    let api = ApiServer::start();
    let webhook = Webhook::start("", Some(&api), &[]);
    await_true("readiness", || webhook.is_ready());
    for (name, controller, dry_run) in [
        ("a", false, false),
        ("b", true, true),
        ("c", true, false),
        ("c", true, false),
        ("d", true, false),
    ] {
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name, "uid": name, "controller": controller});
        let container = json!({"name": "c", "resources": {"limits": {"hygon.com/dcu": "1"}}});
        let pod =
            json!({"metadata": {"ownerReferences": [owner]}, "spec": {"containers": [container]}});
        let mut review = shardgate_tests::review(&pod);
        review["request"]["dryRun"] = json!(dry_run);
        webhook.answer(&review);
    }
    let owners =
        || Vec::from_iter(api.list("events").iter().map(|it| it["regarding"]["name"].clone()));
    await_true("the last Event", || owners().contains(&json!("d")));
    assert_eq!(owners(), ["c", "d"]);
}
