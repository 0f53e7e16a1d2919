//! `explain -f` and the webhook judge generated pods alike, against the same cluster.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardgate_tests::{ApiServer, Machine, Webhook, await_true, command, piped, review};

use shardgate_tests::generated::pods_with;

const PODS: usize = 2000;
const CONFIG: &str = "
admission:
  dialects: [hami]
  memoryQuota: true
  gracePeriod: {default: 10, min: 5, max: 30}
  rewrite: {volcano.sh/vgpu-number: nvidia.com/gpu, volcano.sh/vgpu-memory: nvidia.com/gpumem}
  overrides:
    - {namespaces: [strict], privilege: {scope: pod}, rewrite: {amd.com/gpu: amd.com/gpu.shared}}
    - {namespaces: [direct], deviceSelection: env}
slices: {half: {memory: 50%}}
devices:
  - {match: {vendor: nvidia, index: 0}, mode: dynamic}
  - {match: {index: 1}, mode: sliced, slices: [half]}
  - {match: {index: 2}, mode: whole}
  - {match: {vendor: amd}, naming: both}
";

fn cluster() -> ApiServer {
    let api = ApiServer::start();
    api.add_class("nvidia");
    let offered = json!({"nvidia.com/gpu": "1", "amd.com/gpu.shared": "5", "amd.com/gpu0": "5"});
    let report = json!({
        "dynamicMib": {"nvidia": [16384, 40960]}, "deviceMib": {"nvidia": 40960}, "nvidiaNames": "plain",
    });
    api.patch_node(json!({
        "metadata": {"annotations": {"shardgate.dev/injection": report.to_string()}},
        "status": {"capacity": offered, "allocatable": offered},
    }));
    let bound = json!({"type": "Container", "max": {"amd.com/gpu": "1"}});
    let metadata = json!({"name": "bounds", "namespace": "strict"});
    api.put("limitranges", json!({"metadata": metadata, "spec": {"limits": [bound]}}));
    let capacity = json!({"requests": {"memory": "2Gi"}});
    let exactly = json!({"deviceClassName": "gpu.shardgate.dev", "capacity": capacity});
    let spec = json!({"spec": {"devices": {"requests": [{"name": "r", "exactly": exactly}]}}});
    let metadata = json!({"name": "own", "namespace": "default"});
    api.put("resourceclaimtemplates", json!({"metadata": metadata, "spec": spec}));
    api
}

fn pods() -> Vec<Value> {
    let more = json!({
        "limits": [
            {"nvidia.com/gpumem": "3000"}, {"nvidia.com/gpumem-percentage": "40"},
            {"nvidia.com/gpucores": "100"}, {"nvidia.com/priority": "1"},
            {"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "1000"},
            {"amd.com/gpumem-percentage": "30"}, {"huawei.com/Ascend910B3": "1"},
        ],
        "container": [{"resources": {"claims": [{"name": "own"}]}}],
        "annotations": [{"shardgate.dev/models": "A100"}, {"nvidia.com/nouse-gputype": "T4"}],
        "spec": [{"schedulerName": "hami-scheduler"}],
    });
    let mut pods = pods_with(PODS, &more);
    for pod in pods.iter_mut().filter(|pod| pod.to_string().contains("claims")) {
        pod["spec"]["resourceClaims"] =
            json!([{"name": "own", "resourceClaimTemplateName": "own"}]);
    }
    pods
}

/// The admitted pods by name, and what was said on standard error.
fn explain(api: &ApiServer, pods: &[Value]) -> (BTreeMap<String, Value>, String) {
    let machine = Machine::new(CONFIG);
    let mut cli = command("kubectl-shardgate");
    cli.args(["explain", "-f-", "-ojson", "--config"]).arg(machine.path("/config.yaml"));
    let input = json!({"kind": "List", "items": pods}).to_string();
    let (_, output, remarks) = piped(cli.env("KUBECONFIG", api.kubeconfig()), input);
    let list: Value = serde_json::from_str(&output).expect(&remarks);
    let named = |pod: &Value| (pod["metadata"]["name"].as_str().unwrap().to_owned(), pod.clone());
    (list["items"].as_array().unwrap().iter().map(named).collect(), remarks)
}

#[test]
fn on_every_patch_warning_and_refusal_and_validation_accepts_what_mutation_wrote() {
    let api = cluster();
    let webhook = Webhook::start(CONFIG, Some(&api), &[]);
    await_true("readiness", || webhook.is_ready());
    let mut outcomes = BTreeMap::<&str, usize>::new();
    for batch in pods().chunks(200) {
        let (explained, remarks) = explain(&api, batch);
        for pod in batch {
            let name = pod["metadata"]["name"].as_str().unwrap();
            let about_it = format!(" pod/{name}: ");
            let said = remarks.lines().filter_map(|line| Some(line.split_once(&about_it)?.1));
            let said = Vec::from_iter(said);

            let Some(explained) = explained.get(name) else {
                assert_eq!(said, [&webhook.answer(&review(pod))["status"]["message"]], "{pod}");
                *outcomes.entry("refused").or_default() += 1;
                continue;
            };
            let (stored, warnings) = webhook.admit(pod);
            assert_eq!(*explained, stored, "{pod}");
            assert_eq!(said, Vec::from_iter(warnings.replace("shardgate: ", "").lines()), "{pod}");
            assert_eq!(webhook.admit(&stored).0, stored, "a second pass over {pod}");
            let mut dry_run = review(&stored);
            dry_run["request"]["dryRun"] = json!(true);
            assert_eq!(webhook.validate(&dry_run)["status"], Value::Null, "{pod}");

            let changes = stored["metadata"]["annotations"]["shardgate.dev/changes"].to_string();
            for route in ["is the claim", "a copy of", "smallest size", "is served as", "picks"] {
                *outcomes.entry(route).or_default() += usize::from(changes.contains(route));
            }
        }
    }
    println!("{outcomes:?}");
    // Every route must be common, or the agreement would show little.
    assert!(outcomes.values().all(|count| (10..PODS / 2).contains(count)), "{outcomes:?}");
}
