//! The doors at which a mistake in the configuration is stopped, and what happens behind them.

use hyper::Request;
use serde_json::{Value, json};
use shardgate_tests::{ApiServer, Machine, Webhook, await_true, command, get, piped};

use crate::assert_says;
use crate::shipped::render;

const TYPO: &str = "devices:\n  - shard: 2\n";
const CAUSE: &str = ":2: unknown key \"shard\"; did you mean `shards`?";

fn config_map(text: Option<&str>) -> Value {
    json!({"kind": "ConfigMap", "metadata": {"name": "shardgate"}, "data": {"config.yaml": text}})
}

fn validate(input: &str, flags: &[&str]) -> (i32, String, String) {
    piped(command("kubectl-shardgate").args(["validate", "-f-"]).args(flags), input)
}

#[test]
fn the_webhook_refuses_only_an_edit_that_brings_a_mistake() {
    let webhook = Webhook::start("", None, &[]);
    let refusal = |old: Option<&str>, new: Option<&str>| {
        let mut review = shardgate_tests::review(&config_map(new));
        review["request"]["oldObject"] = config_map(old);
        let request = Request::post("https://localhost/validate-config");
        let request = request.header("content-type", "application/json").body(review.to_string());
        let reply = webhook.authority.send(webhook.addr, "http/1.1", request.unwrap()).unwrap();
        let response = serde_json::from_str::<Value>(&reply.body).unwrap()["response"].take();
        assert_eq!(response["allowed"], response["status"].is_null());
        response["status"]["message"].as_str().map(str::to_owned)
    };
    assert_eq!(refusal(Some(""), Some(TYPO)), Some(format!("configmap/shardgate{CAUSE}")));
    assert_says(&refusal(Some(""), None).unwrap(), &["needs the key config.yaml"]);
    assert_says(&refusal(Some(""), Some(&"#".repeat(2 << 20))).unwrap(), &["1 MiB"]);
    assert_eq!(refusal(Some(TYPO), Some(TYPO)), None);
    assert_eq!(refusal(Some(TYPO), Some("devices: [{shards: 2}]")), None);
}

#[test]
fn a_webhook_that_starts_during_a_typo_has_the_last_good_configuration() {
    let (api, good) = (ApiServer::start(), "admission: {gracePeriod: {default: 77}}");
    api.put_config("shardgate-last-good", None);
    api.put_config("shardgate", Some(good));
    let first = Webhook::start("", Some(&api), &["--config-map=shardgate"]);
    let copy =
        || api.list("configmaps").into_iter().find(|it| it["metadata"]["name"] != "shardgate");
    await_true("the copy", || copy().unwrap()["data"]["config.yaml"] == good);
    api.put_config("shardgate", Some(TYPO));
    await_true("the Event", || api.list("events").len() == 1);
    assert_says(api.list("events")[0]["note"].as_str().unwrap(), &[CAUSE]);
    drop(first);

    let second = Webhook::start(TYPO, Some(&api), &["--config-map=shardgate"]);
    await_true("readiness", || second.is_ready());
    let container = json!({"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
    let (pod, _) = second.admit(&json!({"spec": {"containers": [container]}}));
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 77);
    assert_says(&get(second.ops, "/metrics").body, &["shardgate_webhook_config_accepted 0"]);
}

/// Release 0.2.0 accepted this one, and stored it.
#[test]
fn a_last_good_configuration_with_an_empty_condition_stays_in_force() {
    let text = "admission: {gracePeriod: {default: 77}}\ndevices: [{match: {}, shards: 3}]";
    let api = ApiServer::start();
    api.put_config("shardgate-last-good", Some(text));
    api.put_config("shardgate", Some(text));
    let webhook = Webhook::start(text, Some(&api), &["--config-map=shardgate"]);
    await_true("readiness", || webhook.is_ready());
    let container = json!({"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
    let (pod, _) = webhook.admit(&json!({"spec": {"containers": [container]}}));
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 77);

    let machine = Machine::new(text);
    machine.set_inventory(&json!([{"manufacturer": "nvidia", "index": 0, "uuid": "GPU-a"}]));
    machine.write("/state/config.json", json!({"origin": "stored", "text": text}).to_string());
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    assert_eq!(kubelet.plugin("nvidia.com/gpu.shared").ids().len(), 3);
    assert_says(plugin.status()["configError"].as_str().unwrap(), &[":2: \"match\" is empty"]);
}

#[test]
fn validate_reads_a_file_or_manifests_and_needs_no_cluster() {
    let manifests = |text| format!("kind: Namespace\n---\n{}", config_map(Some(text)));
    let list = json!({"kind": "List", "items": [config_map(Some(TYPO))]}).to_string();
    for (input, code, words) in [
        ("devices: [{shards: 2}]".into(), 0, "valid"),
        (manifests("devices: [{shards: 2}]"), 0, "valid"),
        (TYPO.into(), 1, &*format!("<stdin>{CAUSE}")),
        (manifests(TYPO), 1, &format!("configmap/shardgate{CAUSE}")),
        (list, 1, CAUSE),
        ("apiVersion: v1\nkind: A\nmetadata:\n\tname: a".into(), 1, "<stdin>:4: tabs"),
        ("kind: Namespace".into(), 1, "no ConfigMap named shardgate"),
        ("config: {version: 1}".into(), 1, "helm template"),
    ] {
        let (exit, output, notes) = validate(&input, &[]);
        assert_eq!(
            (exit, notes.contains("only the file is checked")),
            (code, code == 0),
            "{input}"
        );
        assert_says(&output, &[words]);
    }
    assert_eq!(validate("", &["--context=absent"]).0, 2, "a cluster that is named must answer");
    let (_, report, notes) = validate("", &["--offline", "-ojson"]);
    assert_eq!(notes, "");
    assert_eq!(
        shardgate_tests::yaml(&report),
        json!({"valid": true, "error": null, "effects": null})
    );
}

#[test]
#[ignore = "needs helm"]
fn helm_takes_every_spelling_that_the_servers_take_and_refuses_typos() {
    for config in [
        "{admission: {mode: Audit, visibilityGuard: off, gracePeriod: {max: null}}, node: null}",
        "{admission: {runtimeClass: {fallback: null}, overrides: [{namespaces: [123], mode: null}]}}",
        "{devices: [{match: {vendor: NVIDIA, index: '1', nodeLabels: {gpu: true, n: 1}}, mode: ' Whole'}]}",
        "{devices: [{match: {uuid: [], nodeLabels: {role: ''}}, shards: '4', naming: perdevice}, {match: {index: [0, '1'], uuid: 7}}]}",
        "{node: {quietPeriod: 1h 30m, settlePeriod: 0, labels: 'true', xids: {ignore: null}}}",
        "{slices: {a: {memory: 4 GiB, cores: 10 %}, b: {memory: 12.5%, cores: null}}}",
    ] {
        let rendered = render(&format!("config: {config}")).unwrap();
        assert_eq!(validate(&rendered, &["--offline"]).1, "ok      valid\n", "{config}");
    }
    for (config, words) in [
        ("{devices: [{shard: 2}]}", ["/config/devices/0", "'shard'", "'shards'"]),
        ("{devices: [{mode: wole}]}", ["/config/devices/0/mode", "one of", "'whole'"]),
        ("{devices: [{shards: 0}]}", ["/config/devices/0/shards", "minimum", "1"]),
        ("{devices: [{shards: two}]}", ["/config/devices/0/shards", "'two'", "pattern"]),
        ("{node: {labels: flase, settlePeriod: banana}}", ["/config/node", "'flase'", "'banana'"]),
        ("{devices: [{match: {uuid: null}}]}", ["/config/devices/0/match", "uuid", "got null"]),
        ("{devices: [{match: {uuid: ''}}]}", ["/config/devices/0/match", "uuid", "minLength"]),
        ("{devices: [{match: {vendor: null}}]}", ["/config/devices/0/match", "vendor", "one of"]),
        ("{devices: [{match: null}]}", ["/config/devices/0", "match", "got null"]),
        ("{devices: [{match: {}}]}", ["/config/devices/0", "match", "minProperties"]),
        ("{devices: [{match: {nodeLabels: {pool: null}}}]}", ["nodeLabels", "pool", "got null"]),
        (
            "{admission: {overrides: [{namespaces: [a], namespaceSelector: {matchLabels: null}}]}}",
            ["overrides/0", "matchLabels", "got null"],
        ),
        (
            "{admission: {overrides: [{namespaces: [], namespaceSelector: {matchLabels: {a: b}}}]}}",
            ["overrides/0", "namespaces", "minItems"],
        ),
        ("{node: {quietPeriod: 60}}", ["/config/node", "quietPeriod", "60"]),
        ("{slices: {a: {memory: 4G}}}", ["/config/slices/a", "memory", "4G"]),
        (
            "{admission: {overrides: [{namespaces: [a], mod: audit}]}}",
            ["overrides/0", "'mod'", "'mode'"],
        ),
    ] {
        assert_says(&render(&format!("config: {config}")).unwrap_err(), &words);
    }
}
