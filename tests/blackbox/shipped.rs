//! The files that we ship beside the binaries: chart, schemas, alerts, dashboard and manual.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use shardgate_tests::{
    ApiServer, Example, Machine, Webhook, await_true, get, piped, repository, yaml,
};

use crate::assert_says;

fn read(path: &str) -> String {
    fs::read_to_string(repository(path)).unwrap()
}

pub(crate) fn render(values: &str) -> Result<String, String> {
    let mut helm = Command::new("helm");
    helm.args(["template", "-f-"]).arg(repository("manifests/chart"));
    let (code, rendered, complaints) = piped(&mut helm, values);
    if code == 0 { Ok(rendered) } else { Err(complaints) }
}

/// Helm is the JSON Schema validator that is at hand.
fn suits_the_schema(config: &str) -> bool {
    let chart = Machine::new("");
    chart.write("/Chart.yaml", "{apiVersion: v2, name: c, version: 0.0.0}");
    chart.write("/values.schema.json", read("manifests/config.schema.json"));
    piped(Command::new("helm").args(["template", "-f-"]).arg(chart.path("/")), config).0 == 0
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    words.filter(|it| it.starts_with("shardgate_")).collect()
}

#[test]
#[ignore = "needs helm"]
fn the_manuals_files_load() {
    for Example { page, kind, text } in Example::all() {
        println!("{page}: {kind}");
        let machine = Machine::new("");
        machine.set_inventory(&json!([]));
        match &*kind {
            "yaml config" => {
                assert!(suits_the_schema(&text));
                machine.write("/config.yaml", &text);
            }
            "yaml values" => {
                render(&text).unwrap();
                let config = yaml(&text)["config"].to_string().replace("null", "{}");
                assert!(suits_the_schema(&config));
                machine.write("/config.yaml", config);
            }
            "json inventory" => machine.write("/inventory.json", &text),
            // The cluster's tests run these, and `text` is a picture.
            "yaml object" | "sh" | "console" | "text" => continue,
            _ => panic!("no test knows this kind of block"),
        }
        machine.run("devices", &[]);
    }
    assert!(!suits_the_schema("devices: [{shards: 0}]"));
}

#[test]
fn the_manuals_links_lead_somewhere() {
    for page in Example::pages() {
        for link in read(&page).split("](").skip(1).map(|it| it.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let page = repository(&page);
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let text = fs::read_to_string(target).unwrap_or_else(|_| panic!("{page:?}: {link}"));
            let slug = |it: &str| {
                it.trim_start_matches(['#', ' ']).replace(['`', '\''], "").replace(' ', "-")
            };
            let found =
                text.to_lowercase().lines().any(|it| it.starts_with('#') && slug(it) == anchor);
            assert!(anchor.is_empty() || found, "{page:?}: {link}");
        }
    }
}

#[test]
#[ignore = "needs helm"]
fn the_chart_refuses_wrong_values_and_renders_each_half() {
    for (values, words) in [
        ("webhook: {replica: 3}", "replica"),
        ("logLevel: loud", "logLevel"),
        ("config: {device: []}", "device"),
        ("{webhook: {enabled: false}, plugin: {enabled: false}}", "switch one on"),
    ] {
        assert_says(&render(values).unwrap_err(), &[words]);
    }
    for (off, on) in [("webhook", "plugin"), ("plugin", "webhook")] {
        let values = json!({off: {"enabled": false}, "monitoring": {"serviceMonitor": true, "alerts": true, "dashboard": true}});
        let rendered = render(&values.to_string()).unwrap();
        // The webhook still names the DaemonSet, since it guards the upgrade that deletes that.
        let others =
            rendered.replace("[shardgate-plugin]", "").replace("== 'shardgate-plugin'", "");
        assert!(!others.contains(&format!("shardgate-{off}")), "{rendered}");
        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
        let find = |kind: &str| objects.iter().rfind(|it| it["kind"] == kind).unwrap();
        assert_eq!(find("PrometheusRule")["spec"]["groups"][0]["name"], format!("shardgate-{on}"));
        assert_eq!(find("ServiceMonitor")["spec"]["endpoints"][0]["port"], "ops");
        let dashboard = objects.iter().find_map(|it| it["data"]["shardgate.json"].as_str());
        assert_eq!(dashboard.unwrap().trim(), read("manifests/chart/files/dashboard.json").trim());
    }
    assert_eq!(yaml(&read("manifests/chart/Chart.yaml"))["appVersion"], env!("CARGO_PKG_VERSION"));
}

#[test]
#[ignore = "needs helm"]
fn a_rendered_chart_has_no_hook_unless_it_is_asked_for() {
    assert!(!render("").unwrap().contains("helm.sh/hook"));
    let rendered = render("uninstallHook: always").unwrap();
    assert_says(&rendered, &["helm.sh/hook: pre-delete"]);
    assert!(!rendered.contains("helm.sh/hook: test"));
}

#[test]
#[ignore = "needs helm"]
fn every_image_comes_from_the_global_registry() {
    // `helm test`'s pod is rendered only for a cluster, so this copy of the chart pretends to have one.
    let scratch = Machine::new("");
    let script = r#"cp -r "$1" chart; sed -i 's/if lookup .* }}true/if true }}true/' chart/templates/_hook.tpl"#;
    let mut bash = Command::new("bash");
    bash.args(["-ec", script, "-"]).arg(repository("manifests/chart"));
    assert_eq!(piped(bash.current_dir(scratch.path("/")), "").0, 0);
    let images = |mut values: Value| {
        values["preset"] = json!("dynamic");
        values["global"] = json!({"imageRegistry": "mirror.example/hub"});
        let mut helm = Command::new("helm");
        helm.args(["template", "-f-"]).arg(scratch.path("/chart"));
        let (code, rendered, complaints) = piped(&mut helm, values.to_string());
        assert_eq!(code, 0, "{complaints}");
        let named = ["image: \"", "\"--image\",\""].map(|key| rendered.split(key).skip(1));
        let names =
            named.into_iter().flatten().map(|rest| rest.split(':').next().unwrap().to_owned());
        Vec::from_iter(BTreeSet::from_iter(names))
    };
    let mirrored = |name: &str| format!("mirror.example/hub/{name}");
    assert_eq!(images(json!({})), ["projecthami/hamicore", "shardgate"].map(mirrored));
    let own = json!({
        "plugin": {"hamiCore": {"image": "mirror.example/hub/core:1"}},
        "smokeTest": {"extraArgs": ["--image", "mirror.example/hub/test:1"]},
    });
    assert_eq!(images(own), ["core", "shardgate", "test"].map(mirrored));
}

#[test]
#[ignore = "needs promtool"]
fn alerts_dashboard_and_manual_name_the_metrics_that_exist() {
    let api = ApiServer::start();
    let (machine, webhook) = (Machine::new(""), Webhook::start("", Some(&api), &[]));
    machine.set_inventory(
        &json!([{"manufacturer": "nvidia", "index": 0, "uuid": "a", "memory_status": "bad"}]),
    );
    machine.set_claims(&[("uid", "nvidia.com/gpu.shared", "a::1")]);
    let (kubelet, plugin) = (machine.kubelet(), machine.serve());
    await_true("readiness", || plugin.is_ready() && webhook.is_ready());
    kubelet.plugin("nvidia.com/gpu.shared").allocate(&["junk"]).unwrap_err();
    let served = plugin.get("/metrics")
        + &get(webhook.ops, "/metrics").body
        + &crate::plugin::usage::metrics_of_a_slice();
    let samples = Vec::from_iter(served.lines().filter(|it| !it.starts_with('#'))).join("\n");
    let existing = metric_names(&samples);

    let dashboard = read("manifests/chart/files/dashboard.json");
    let used = read("manifests/chart/files/alerts.yaml") + &dashboard;
    assert_eq!(Vec::from_iter(metric_names(&used).difference(&existing)), [] as [&&str; 0]);
    let family = |name: &&str| {
        ["_bucket", "_sum", "_count"].iter().fold(name.to_string(), |it, end| it.replace(end, ""))
    };
    assert_eq!(
        BTreeSet::from_iter(metric_names(&read("docs/operations.md")).iter().map(family)),
        existing.iter().map(family).collect()
    );

    let dashboard = yaml(&dashboard.replace("$__rate_interval", "5m").replace("$__range", "1h"));
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|it| it["targets"].as_array().unwrap());
    let rules =
        targets.enumerate().map(|(n, it)| json!({"record": format!("q{n}"), "expr": it["expr"]}));
    machine.write(
        "/rules",
        json!({"groups": [{"name": "g", "rules": Vec::from_iter(rules)}]}).to_string(),
    );
    let (code, _, complaints) =
        piped(Command::new("promtool").args(["check", "rules"]).arg(machine.path("/rules")), "");
    assert_eq!(code, 0, "{complaints}");
}
