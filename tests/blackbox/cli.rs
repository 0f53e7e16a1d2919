//! `kubectl shardgate`, as far as it needs no cluster.

use std::os::unix::process::CommandExt as _;

use serde_json::{Value, json};
use shardgate_tests::{ApiServer, Machine, Webhook, await_true, command, piped, yaml};

use crate::assert_says;

const CONFIG: &str = "admission: {gracePeriod: {default: 120}, exemptNamespaces: [free], \
    visibilityGuard: none, rewrite: {nvidia.com/gpu: nvidia.com/gpu.shared}}";

pub(crate) fn explain(input: impl AsRef<[u8]>, flags: &[&str]) -> (i32, String, String) {
    let machine = Machine::new(CONFIG);
    let mut cli = command("kubectl-shardgate");
    cli.args(["explain", "--offline", "-f-", "--config"]).arg(machine.path("/config.yaml"));
    piped(cli.args(flags), input)
}

fn template() -> Value {
    json!({"metadata": {"name": "p"}, "spec": {"containers": [{
        "name": "main",
        "securityContext": {"privileged": true},
        "resources": {"limits": {"nvidia.com/gpu": 2}},
    }]}})
}

fn object(kind: &str, mut body: Value) -> Value {
    json_patch::merge(&mut body, &json!({"kind": kind, "metadata": {"name": "p"}}));
    body
}

#[test]
fn explains_each_change_with_its_reason() {
    let input = object("Deployment", json!({"spec": {"template": template()}}));
    let (code, text, _) = explain(input.to_string(), &[]);
    assert_eq!((code, text.as_str()), (0, include_str!("explained.txt")));
}

#[test]
fn every_kind_of_workload_gets_what_the_webhook_would_give_its_pod() {
    let api = ApiServer::start();
    api.add_class("nvidia");
    api.patch_node(
        json!({"status": {"allocatable": {"nvidia.com/gpu.shared": "9", "pods": "110"}}}),
    );
    let webhook = Webhook::start(CONFIG, Some(&api), &[]);
    await_true("readiness", || webhook.is_ready());
    let kinds = |pod: Value| {
        let plain = ["Deployment", "StatefulSet", "DaemonSet", "Job", "ReplicaSet", "Rollout"];
        let mut all = Vec::from(plain.map(|it| object(it, json!({"spec": {"template": pod}}))));
        all.push(object("CronJob", json!({"spec": {"jobTemplate": {"spec": {"template": pod}}}})));
        all.push(object("PodTemplate", json!({"template": pod})));
        let tasks = json!({"tasks": [{"template": pod}, {"template": pod}]});
        all.push(object("Job", json!({"apiVersion": "batch.volcano.sh/v1alpha1", "spec": tasks})));
        let replicas = json!({"pytorchReplicaSpecs": {"Worker": {"template": pod}}});
        all.push(object("PyTorchJob", json!({"apiVersion": "kubeflow.org/v1", "spec": replicas})));
        all.extend([object("Pod", pod), object("Service", json!({}))]);
        all
    };
    let (before, after) = (kinds(template()), json!(kinds(webhook.admit(&template()).0)));
    assert_ne!(json!(before), after);

    let documents = Vec::from_iter(before.iter().map(|it| serde_saphyr::to_string(it).unwrap()));
    for input in
        [documents.join("---\n---\n"), json!({"kind": "List", "items": before}).to_string()]
    {
        for format in ["-ojson", "-oyaml"] {
            assert_eq!(yaml(&explain(&input, &[format]).1)["items"], after);
        }
    }
}

#[test]
fn a_refusal_is_a_finding_and_a_bad_file_an_error() {
    let mut pod = object("Pod", template());
    pod["metadata"]["annotations"] = json!({"shardgate.dev/grace-period-seconds": "soon"});
    let (code, text, _) = explain(pod.to_string(), &[]);
    assert!(code == 1 && text.starts_with("pod/p would be refused: the annotation"), "{text}");
    let (code, text, complaints) = explain(pod.to_string(), &["-ojson"]);
    assert!(code == 1 && yaml(&text)["items"] == json!([]) && complaints.contains("refused"));
    let (code, text, _) = explain(pod.to_string(), &["-n", "free"]);
    assert_eq!(
        (code, &*text),
        (0, "pod/p would be unchanged, since the namespace free is exempt\n")
    );

    let start = "kind: Service\n---\nkind: Pod\nspec:\n  containers:\n  - name: a\n";
    let cases = [
        ("    resouces: {}", 2, "<stdin>:7: unknown key \"resouces\"; did you mean `resources`?"),
        ("    limits: {}", 2, "<stdin>:7: `limits` does not belong here"),
        ("    env: 3", 2, "<stdin>:7: spec.containers[0].env: invalid type"),
        ("    name: b", 2, "<stdin>:7: the key \"name\" appears twice"),
        ("---\nkind: Job", 2, "<stdin>:8: this Job has no `template`"),
        ("---\n- 1", 2, "<stdin>:8: this is no Kubernetes object"),
        ("    env: []\n  - name: b\n    env: 3", 2, "<stdin>:9: spec.containers[1].env: invalid"),
        ("---\nkind: List\nitems:\n- kind: Secret\n- kind: Job", 2, "<stdin>:11: this Job has no"),
        ("---\nspec: {containers: []}\nkind: Pod.", 2, "<stdin>:9: write the kind as `Pod`"),
        ("    futureField: 1", 0, "warning: <stdin>:7: unknown key \"futureField\""),
    ];
    for (rest, expected, words) in cases {
        let (code, _, complaints) = explain(format!("{start}{rest}"), &[]);
        assert!(code == expected && complaints.contains(words), "{rest}: {complaints}");
    }
}

#[test]
fn reads_as_much_as_kubectl_does_and_in_the_same_way() {
    let pod =
        "kind: Pod\nspec: {containers: [], volumes: [{name: v, secret: {defaultMode: 0644}}]}";
    let printed = yaml(&explain(pod, &["-ojson"]).1);
    assert_eq!(printed["spec"]["volumes"][0]["secret"]["defaultMode"], 0o644);

    let document = format!("kind: Service\nspec: [{}]\n---\n", "1,".repeat(150));
    let (code, text, complaints) = explain(document.repeat(2000), &[]);
    assert_eq!((code, text.lines().count()), (0, 2000), "{complaints}");
    let nested = |depth| format!("kind: A\nspec: {}{}", "[".repeat(depth), "]".repeat(depth));
    assert_says(&explain(nested(120) + "\n---\nkind: Job", &[]).2, &["<stdin>:4: this Job"]);
    assert_says(&explain(nested(200), &[]).2, &["nested too deeply"]);
}

#[test]
fn only_our_own_colours_reach_a_terminal() {
    let mut pod = object("Pod", template());
    pod["metadata"]["name"] = json!("a\x1b[2Jb");
    assert!(!explain(pod.to_string(), &[]).1.contains('\x1b'));
    let mut cli = command("kubectl-shardgate");
    cli.args(["explain", "--offline", "-f-"]).env("CLICOLOR_FORCE", "1");
    assert_says(&piped(&mut cli, pod.to_string()).1, &["\x1b[32mnvidia", "pod/a [2Jb"]);
}

#[test]
fn completes_under_both_names_and_says_when_there_is_no_cluster() {
    let run =
        |name: &str, words: &[&str]| piped(command("kubectl-shardgate").arg0(name).args(words), "");
    let complete = |words: &[&str]| run("/bin/kubectl_complete-shardgate", words).1;
    assert_eq!(complete(&["co"]), "cordon\ncompletion\n");
    assert_eq!(complete(&["explain", "--of"]), "--offline\n");
    assert_eq!(complete(&["status", "-o", ""]), "text\nwide\njson\nyaml\n");
    assert_eq!(complete(&["explain", "-f", ""]), "");
    assert_says(&run("k", &["completion", "zsh"]).1, &["#compdef kubectl-shardgate", "uncordon"]);
    let (code, _, complaints) = run("k", &["doctor"]);
    assert!(code == 2 && complaints.contains("see --kubeconfig"), "{complaints}");
}

#[test]
fn explain_says_what_it_cannot_read_and_refuses_what_the_webhook_would_not_read() {
    let explain = |input: serde_json::Value| {
        let mut explain = shardgate_tests::command("kubectl-shardgate");
        shardgate_tests::piped(explain.args(["explain", "--offline", "-f-"]), input.to_string())
    };
    let model = json!({"resources": {"limits": {"nvidia.com/gpu": 1}}});
    let (code, said, _) = explain(json!({
        "apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService",
        "spec": {"predictor": {"model": model}},
    }));
    assert_eq!(code, 2);
    assert_says(
        &said,
        &["cannot be explained", "spec.predictor.model.resources.limits.nvidia.com/gpu"],
    );
    for (containers, cause) in [(501, "up to 500 containers"), (200_000, "over 50000 values")] {
        let (code, said, _) =
            explain(json!({"kind": "Pod", "spec": {"containers": vec![json!({}); containers]}}));
        assert_eq!(code, 1);
        assert_says(&said, &["would be refused", cause]);
    }
}

#[test]
fn doctor_calls_no_pod_guarded_if_it_may_not_list_namespaces() {
    let api = ApiServer::start();
    api.put_config("shardgate", Some(""));
    api.put("mutatingwebhookconfigurations", json!({"metadata": {"name": "shardgate"}}));
    let doctor = || {
        let mut cli = command("kubectl-shardgate");
        cli.args(["doctor", "--shardgate-namespace=default", "--kubeconfig"]).arg(api.kubeconfig());
        piped(&mut cli, "").1
    };
    assert_says(&doctor(), &["ok    guards"]);
    api.forbid_kind("namespaces");
    let said = doctor();
    assert_says(&said, &["note  guards: cannot list namespaces", "may list pods and Namespaces"]);
    assert!(!said.contains("ok    guards"), "{said}");
}

#[test]
fn explain_calls_nothing_unchanged_that_it_cannot_read() {
    let workflow = |template: Value| {
        object(
            "Workflow",
            json!({"apiVersion": "argoproj.io/v1alpha1", "spec": {"templates": [template]}}),
        )
    };
    let limits = json!({"resources": {"limits": {"nvidia.com/gpumem": 3000}}});
    let patch = json!({"containers": [limits]}).to_string();
    let mut claiming = object("Pod", template());
    claiming["spec"]["resourceClaims"] =
        json!([{"name": "gpu", "resourceClaimTemplateName": "mine"}]);
    let machine = Machine::new("preset: dynamic");
    for (input, words) in [
        (workflow(json!({"container": limits})), "nvidia.com/gpumem"),
        (workflow(json!({"podSpecPatch": patch})), "podSpecPatch is in no pod template"),
        (claiming, "the ResourceClaimTemplate mine is not there; give it with -f"),
    ] {
        let mut cli = command("kubectl-shardgate");
        cli.args(["explain", "--offline", "-f-", "--config"]).arg(machine.path("/config.yaml"));
        let (code, text, _) = piped(&mut cli, input.to_string());
        assert_says(&text, &["cannot be explained", words]);
        assert_eq!(code, 2);
    }
}

#[test]
fn validate_finds_a_character_that_no_model_has() {
    let config = "devices: [{match: {model: Tesla\u{a0}T4}, mode: whole}]";
    let (code, text, _) =
        piped(command("kubectl-shardgate").args(["validate", "--offline", "-f-"]), config);
    assert_says(&text, &["the rule at line 1 has the character U+00A0, so it matches no device"]);
    assert_eq!(code, 1);
}

#[test]
fn version_tells_its_own_and_a_silent_cluster_gets_only_the_timeout() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let machine = Machine::new("");
    let cluster = json!({"name": "c", "cluster": {"server": format!("http://{}", silent.local_addr().unwrap())}});
    let context = json!({"name": "quiet", "context": {"cluster": "c"}});
    machine.write("/kubeconfig", json!({"clusters": [cluster], "contexts": [context]}).to_string());
    let version = |flags: &[&str]| {
        let mut cli = command("kubectl-shardgate");
        cli.args(["version", "--context", "quiet", "--kubeconfig"])
            .arg(machine.path("/kubeconfig"));
        piped(cli.args(flags), "")
    };
    let own = format!("Client Version: {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(version(&["--client"]), (0, own.clone(), String::new()));
    let began = std::time::Instant::now();
    let (code, text, complaints) = version(&["--request-timeout=100ms"]);
    assert_eq!((code, text), (2, own));
    assert!(complaints.contains("did not answer") && began.elapsed().as_secs() < 4, "{complaints}");
}
