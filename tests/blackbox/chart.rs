//! What the chart renders from the values that platforms need.

use std::process::Command;

use serde_json::{Value, json};
use shardgate_tests::{Hardware, Machine, VENDORS, piped, repository};

use crate::assert_says;
use crate::shipped::render;

struct Rendered(Vec<Value>);

impl Rendered {
    #[track_caller]
    fn of(values: Value) -> Self {
        Self(serde_saphyr::from_multiple(&render(&values.to_string()).unwrap()).unwrap())
    }

    fn all(&self, kind: &str) -> Vec<&Value> {
        self.0.iter().filter(|object| object["kind"] == kind).collect()
    }

    /// The pod template of the plugin, then that of the webhook.
    fn pods(&self) -> [&Value; 2] {
        ["DaemonSet", "Deployment"].map(|kind| &self.all(kind)[0]["spec"]["template"])
    }

    fn config(&self) -> &str {
        self.all("ConfigMap")[0]["data"]["config.yaml"].as_str().unwrap()
    }
}

#[test]
#[ignore = "needs helm"]
fn a_preset_offers_each_vendors_plain_name_after_the_users_own_rules() {
    assert_eq!(Rendered::of(json!({})).config().trim(), "version: 1");
    let machine = Machine::new("");
    for (position, Hardware { vendor, .. }) in VENDORS.iter().enumerate() {
        let state = if *vendor == "nvidia" { "mig" } else { "ok" };
        let cards = format!("a1 1{position} 4 81920 ok\nb2 2{position} 5 81920 {state}\n");
        machine.install(vendor, "", &cards);
    }
    let own = json!({"devices": [{"match": {"vendor": "amd", "index": 1}, "shards": 3}]});
    for (preset, count) in [("whole", 1), ("shared", 10)] {
        machine
            .write("/config.yaml", Rendered::of(json!({"preset": preset, "config": own})).config());
        let devices = machine.devices();
        for Hardware { vendor, resource, .. } in &VENDORS {
            let own = devices.iter().filter(|device| device["manufacturer"] == *vendor);
            let offered = Vec::from_iter(own.map(|device| &device["shardgate"]["resources"]));
            assert_eq!(*offered[0], json!({*resource: count}), "{preset}");
            match *vendor {
                "amd" => assert_eq!(*offered[1], json!({"amd.com/gpu.shared": 3})),
                "nvidia" => assert_eq!(offered[1]["nvidia.com/mig-1g.10gb.me"], 1),
                _ => assert_eq!(offered[1], offered[0]),
            }
        }
    }
}

#[test]
#[ignore = "needs helm"]
fn a_preset_is_passed_on_and_means_the_same_under_config() {
    let chart = Rendered::of(json!({"preset": "dynamic"}));
    assert_eq!(chart.config(), "preset: dynamic\nversion: 1\n");
    assert_says(&chart.all("ValidatingWebhookConfiguration")[0].to_string(), &["dcunum"]);
    assert_eq!(chart.pods()[0]["spec"]["initContainers"][0]["name"], "hami-core");
    assert_eq!(Rendered::of(json!({"config": {"preset": "Dynamic"}})).0, chart.0);
}

#[test]
#[ignore = "needs helm"]
fn the_dynamic_preset_follows_hami_core_to_another_directory() {
    let plugin = json!({"hamiCore": {"directory": "/var/lib/vgpu/"}});
    let machine = Machine::new("");
    machine.install("nvidia", "", "a1 10 4 81920 ok\nb2 20 5 81920 mig\n");
    machine.write(
        "/config.yaml",
        Rendered::of(json!({"preset": "dynamic", "plugin": plugin})).config(),
    );
    let is_only_whole = || machine.run("devices", &[]).1.contains("served only whole");
    assert!(is_only_whole());
    machine.write("/var/lib/vgpu/libvgpu.so", "");
    assert!(!is_only_whole());
    assert_eq!(machine.devices()[1]["shardgate"]["resources"]["nvidia.com/mig-1g.10gb.me"], 1);
}

#[test]
#[ignore = "needs helm"]
fn a_rule_that_undoes_the_preset_draws_a_warning() {
    for (rule, warns) in [("allocation: cdi", true), ("allocation: cdi, mode: whole", false)] {
        let mut helm = Command::new("helm");
        helm.args(["install", "s", "--dry-run=client", "-f-"]).arg(repository("manifests/chart"));
        let values = format!("{{preset: whole, config: {{devices: [{{{rule}}}]}}}}");
        let (code, said, complaints) = piped(&mut helm, values);
        assert_eq!((code, said.contains("WARNING: config.devices[0]")), (0, warns), "{complaints}");
    }
}

#[test]
#[ignore = "needs helm"]
fn the_defaults_suit_gke_aks_and_openshift() {
    let chart = Rendered::of(json!({}));
    let scope = &chart.all("ResourceQuota")[0]["spec"]["scopeSelector"]["matchExpressions"][0];
    assert_eq!(scope["values"], json!(chart.pods().map(|pod| &pod["spec"]["priorityClassName"])));
    let annotations = &chart.all("MutatingWebhookConfiguration")[0]["metadata"]["annotations"];
    assert_eq!(*annotations, json!({"admissions.enforcer/disabled": "true"}));
    assert!(!chart.pods()[1].to_string().contains("runAsUser"));

    let constraints = |chart: &Rendered| {
        let rules = chart.all("Role").into_iter().map(|role| &role["rules"][0]);
        let uses = rules.filter(|rule| rule["verbs"] == json!(["use"]));
        Value::from_iter(uses.map(|rule| rule["resourceNames"][0].clone()))
    };
    assert_eq!(constraints(&chart), json!(["privileged"]));
    let chart =
        Rendered::of(json!({"webhook": {"hostNetwork": true}, "plugin": {"privileged": false}}));
    assert_eq!(constraints(&chart), json!(["privileged", "hostnetwork-v2"]));
    let context = &chart.pods()[0]["spec"]["containers"][0]["securityContext"];
    assert_eq!(context["seLinuxOptions"]["type"], "spc_t");
    assert_eq!(chart.all("Deployment")[0]["spec"]["strategy"]["rollingUpdate"]["maxSurge"], 0);
}

#[test]
#[ignore = "needs helm"]
fn the_usual_values_reach_both_halves() {
    let term =
        |pool| json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]});
    let required = json!({"nodeSelectorTerms": [term("a"), term("b")]});
    let half = json!({
        "podLabels": {"team": "true", "app.kubernetes.io/component": "x"},
        "podAnnotations": {"note": "a: b\n{{ c }}"},
        "serviceAccount": {"annotations": {"role": "r"}},
        "extraEnv": [{"name": "EXTRA", "value": "1"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        "priorityClassName": "",
        "opsPort": 9000,
    });
    let mut values = json!({
        "plugin": half, "webhook": half,
        "commonLabels": {"owner": "1", "app.kubernetes.io/name": "x", "app.kubernetes.io/component": "x"},
        "monitoring": {"serviceMonitor": true, "alerts": true, "dashboard": true, "labels": {"owner": "1"}},
        "networkPolicy": {"enabled": true},
    });
    let spread =
        json!([{"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]);
    values["webhook"]["topologySpreadConstraints"] = spread.clone();
    values["plugin"]["kubeletDir"] = json!("/data/kubelet/");
    let chart = Rendered::of(values.clone());

    for labels in chart.0.iter().chain(chart.pods()).map(|it| &it["metadata"]["labels"]) {
        assert_eq!([&labels["owner"], &labels["app.kubernetes.io/name"]], ["1", "shardgate"]);
    }
    for (pod, name) in chart.pods().into_iter().zip(["plugin", "webhook"]) {
        let (labels, container) = (&pod["metadata"]["labels"], &pod["spec"]["containers"][0]);
        assert_eq!([&labels["team"], &labels["app.kubernetes.io/component"]], ["true", name]);
        assert_eq!(pod["metadata"]["annotations"], half["podAnnotations"]);
        assert_says(&container.to_string(), &["EXTRA", "[::]:9000", "\"containerPort\":9000"]);
        assert!(pod["spec"]["priorityClassName"].is_null());
    }
    assert!(
        chart
            .all("ServiceAccount")
            .iter()
            .filter(|it| it["metadata"]["name"] != "shardgate-monitor")
            .filter(|it| it["metadata"]["name"] != "shardgate-reservation")
            .all(|it| it["metadata"]["annotations"]["role"] == "r")
    );
    assert_eq!([chart.all("ResourceQuota").len(), chart.all("NetworkPolicy").len()], [0, 2]);
    let [plugin, webhook] = chart.pods().map(|pod| &pod["spec"]);
    assert_eq!(
        [&webhook["affinity"], &webhook["topologySpreadConstraints"]],
        [&half["affinity"], &spread]
    );
    assert_says(&plugin["volumes"].to_string(), &["\"/data/kubelet/device-plugins\""]);
    let affinity = plugin["affinity"].to_string();
    assert_eq!(["pool", "paused"].map(|word| affinity.matches(word).count()), [2, 2]);

    values["enabled"] = json!(false);
    assert_eq!(render(&values.to_string()).unwrap().trim(), "");
}

#[test]
#[ignore = "needs helm"]
fn the_image_follows_the_global_registry_and_a_digest() {
    let digest = format!("sha256:{}", "0".repeat(64));
    for (repository, path) in
        [("gate", "gate"), ("team/gate", "team/gate"), ("a.example:1/team/gate", "team/gate")]
    {
        let chart = Rendered::of(json!({
            "image": {"repository": repository, "tag": "t", "digest": digest, "pullSecrets": [{"name": "a"}]},
            "global": {"imageRegistry": "mirror.example/", "imagePullSecrets": ["b", {"name": "a"}], "other": 1},
        }));
        for pod in chart.pods().map(|pod| &pod["spec"]) {
            assert_eq!(pod["containers"][0]["image"], format!("mirror.example/{path}:t@{digest}"));
            assert_eq!(pod["imagePullSecrets"], json!([{"name": "b"}, {"name": "a"}]));
        }
    }
}

#[test]
#[ignore = "needs helm"]
fn values_that_cannot_work_are_refused() {
    for (values, words) in [
        ("preset: sliced", "preset"),
        ("{preset: whole, config: {preset: shared}}", "differ"),
        ("image: {digest: latest}", "digest"),
        ("plugin: {extraEnv: {A: b}}", "extraEnv"),
        ("webhook: {port: 8080}", "are the same"),
        ("webhook: {hostNetwork: true, port: 10250}", "the kubelet's"),
    ] {
        assert_says(&render(values).unwrap_err(), &[words]);
    }
}

/// `helm upgrade --reuse-values` renders today's templates with the installed chart's defaults.
/// After several such upgrades, those are the defaults of any earlier chart, with keys missing.
#[test]
#[ignore = "needs helm"]
fn earlier_charts_defaults_render_the_same_as_todays() {
    let scratch = Machine::new("");
    let mut helm = Command::new("helm");
    helm.args(["show", "values"]).arg(repository("tests/stored/0.2.0/cluster/chart.tgz"));
    let (_, released, _) = piped(&mut helm, "");
    let values: Value = serde_saphyr::from_str(&released).unwrap();
    let mut fewest = json!({"config": values["config"]});
    for half in ["plugin", "webhook"] {
        for key in ["nodeSelector", "tolerations", "resources"] {
            fewest[half][key] = values[half][key].clone();
        }
    }
    fewest["plugin"]["privileged"] = json!(true);
    // The default of the webhook's memory limit has changed, as the changelog says.
    let script = r#"rm -rf chart; cp -r "$1" chart; cat >chart/values.yaml
        set -- "$1" --set preset=dynamic,networkPolicy.enabled=true,uninstallHook=always \
            --set webhook.resources.limits.memory=1Gi
        diff <(helm template "$@") <(helm template chart "${@:2}")"#;
    for defaults in [released, fewest.to_string()] {
        let mut bash = Command::new("bash");
        bash.args(["-ec", script, "-"]).arg(repository("manifests/chart"));
        let outcome = piped(bash.current_dir(scratch.path("/")), defaults);
        assert_eq!(outcome, (0, String::new(), String::new()));
    }
}
