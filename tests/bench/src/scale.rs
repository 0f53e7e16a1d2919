//! A busy node with `dynamic` and usage on, and then a cluster that grows around it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use kube::Client;
use serde_json::{Value, json};
use shardgate_tests::{Cluster, Hardware, Machine, RUNTIME, Setup, Usage, await_true};

use crate::report::{Samples, Target, figure, heading, mib, resident, row};
use crate::sampling::{CARDS, CONTAINERS, install_cards};
use crate::{api, nodes, on_node};

const SIZES: [usize; 2] = [500, nodes::COUNT];
const REST: Duration = Duration::from_secs(30);
/// Each of the two webhook replicas tests the feature gate by a dry run, once in that time.
const GATE_TESTS: u64 = 2;
const AUDIT_LOG: &str = "/run/audit.log";
/// Followed by a path. It asks from the plugin's own loopback, so the answer names pods.
const PLUGIN_GET: &str = "kubectl -n shardgate-system exec -q daemonset/shardgate-plugin -- wget -qO- http://127.0.0.1:8081";

pub(crate) fn measure() {
    let cluster = Cluster::start(Setup::DEFAULT.with_stock_clocks());
    let machine = Machine::new("");
    install_cards(&machine);
    cluster.simulate_cards();
    cluster.node(1).add_device_nodes(&format!("/dev/nvidia{{0..{CARDS}}}"));
    cluster.node(1).fit(&machine);
    audit_our_requests(&cluster);
    cluster.install("{preset: dynamic, plugin: {usage: true}}");
    fill_the_node(&cluster);

    // Kubernetes allows 30 pods for each of 5,000 Nodes, so not every node can be that full.
    cluster.run("kubectl delete pods -l spare=true");
    let templates = || cluster.run("kubectl get resourceclaimtemplates -o name");
    sleep(REST);
    await_true("the templates to go", || templates().is_empty());
    cluster.run(&format!(
        "{PLUGIN_GET}/v1/status >/run/status.json
         setsid --fork shardgate-bench on-node kubelet /run/status.json </dev/null >/run/kubelets.log 2>&1"
    ));
    // Otherwise the controllers would spend both cores on Nodes that never report.
    cluster.run_on_control_plane("pkill -STOP --full '^kube-controller-manager'");
    for size in SIZES {
        heading(&format!("With {size} Nodes, each with {CARDS} devices and as many holders"));
        on_node(&cluster, &format!("add-nodes {size} --like-this-one"), "");
        let before = requests(&cluster);
        sleep(REST);
        let more = (requests(&cluster) - before).saturating_sub(GATE_TESTS);
        let rate = more as f64 / REST.as_secs_f64();
        row("Our requests at rest, other than periodic ones", rate, "/s", Target::AtMost(0.0));
        println!("  {}", on_node(&cluster, "admit", ""));
        figure("The leading webhook's peak memory", largest_webhook_mib(&cluster), "MiB");
        measure_capacity(&cluster, size);
        for command in ["status", "doctor", "top -A"] {
            let began = Instant::now();
            let said = cluster.run(&format!("kubectl-shardgate {command}"));
            figure(command, began.elapsed().as_secs_f64(), "s");
            let is_whole =
                said.lines().count() > size * CARDS || said.contains(&format!("on {size} nodes"));
            assert!(is_whole, "{said}");
        }
    }
}

/// Every node has copied the real one's devices, which are all reserved and have no claims there.
fn measure_capacity(cluster: &Cluster, size: usize) {
    let time = |command: &str, words: &str| {
        let mut times = Samples::default();
        for _ in 0..5 {
            let began = Instant::now();
            let said = cluster.run(&format!("kubectl-shardgate {command} || true"));
            times.add(began.elapsed().as_secs_f64());
            assert!(said.contains(words), "{said}");
        }
        times.median()
    };
    let all = format!(" of {} ", size * CARDS);
    row("capacity, p50", time("capacity", &all), "s", Target::Under(3.0));
    let fit = time("capacity --fit nvidia.com/gpumem=8192", "would fit now");
    row("capacity --fit, p50", fit, "s", Target::Under(3.0));
}

fn largest_webhook_mib(cluster: &Cluster) -> f64 {
    let pids = cluster.run("pgrep --full '^shardgate-webhook serve'");
    let usage = |pid| Usage::at(cluster.node(1).path(&format!("/proc/{pid}")).to_str().unwrap());
    mib(pids.lines().map(|pid| usage(pid).peak_kib).max().unwrap())
}

/// The time that the webhook adds to a dry run. This runs on the cluster's node.
pub(crate) fn admit() {
    let client = RUNTIME.block_on(Client::try_default()).unwrap();
    let (pod, mut times) = (slice("trial"), [Samples::default(), Samples::default()]);
    for _ in 0..1000 {
        for (pods, times) in [api::UNGUARDED_PODS, api::PODS].into_iter().zip(&mut times) {
            let path = format!("{pods}?dryRun=All");
            let stored = RUNTIME.block_on(times.time(api::post(&client, &path, &pod))).unwrap();
            assert_eq!(stored.contains("resourceClaimTemplateName"), pods == api::PODS);
        }
    }
    figure("Admission of a slice, p50", times[1].median() - times[0].median(), "ms more");

    let huge = api::pod("trial", &json!({"nvidia.com/gpumem": 1_000_000}));
    let mut of_misfit = Samples::default();
    for _ in 0..100 {
        let path = format!("{}?dryRun=All", api::PODS);
        let stored = RUNTIME.block_on(of_misfit.time(api::post(&client, &path, &huge))).unwrap();
        assert!(stored.contains("the largest that it may use has"), "{stored}");
    }
    figure("  of one that fits no node", of_misfit.median() - times[0].median(), "ms more");
}

fn slice(name: &str) -> Value {
    api::pod(name, &json!({"nvidia.com/gpu.sliced": 1, "nvidia.com/gpu.sliced.memory-mib": 8192}))
}

fn fill_the_node(cluster: &Cluster) {
    cluster.await_allocatable("nvidia.com/gpu", CARDS as u32);
    let holder = |number: usize| {
        let mut pod = slice(&format!("holder-{number}"));
        let index = (number % CARDS).to_string();
        pod["metadata"]["annotations"] = json!({"nvidia.com/devices": index});
        pod["metadata"]["labels"] = json!({"spare": (number >= CARDS).to_string()});
        pod["spec"]["terminationGracePeriodSeconds"] = json!(1);
        pod["spec"]["containers"][0]["command"] = json!(["sleep", format!("9999{index}")]);
        pod
    };
    let items = Vec::from_iter((0..CONTAINERS).map(holder));
    cluster.create(&json!({"apiVersion": "v1", "kind": "List", "items": items})).unwrap();
    cluster.run("kubectl wait --for=condition=Ready pods --all --timeout=180s");
    cluster.run(&format!(
        "pgrep --list-full --full '^sleep 9999.$' | sed -E 's/ sleep 9999(.)/ \\1/; s/(.*) (.)/\\2 \\1 1000 5/' >{}.processes",
        Hardware::of("nvidia").library.0
    ));
    await_true("a figure for each holder", || {
        cluster.run("kubectl-shardgate top").matches(" 1000 MiB").count() == CONTAINERS
    });
    let ip = cluster.run("kubectl -n shardgate-system get pods -l app.kubernetes.io/component=plugin -o jsonpath={..podIP}");
    let scrapes = cluster.run(&format!(
        r#"kubectl create clusterrolebinding scraper --clusterrole shardgate-ops-reader --serviceaccount default:default
           header="Authorization: Bearer $(kubectl create token default)"
           for _ in $(seq 10); do sleep 1; busybox wget -qO- --header "$header" http://{ip}:8081/metrics; done"#
    ));
    assert!(scrapes.contains("holder-0"));
    heading(&format!(
        "The plugin with `dynamic` and usage on, {CARDS} devices and {CONTAINERS} holders"
    ));
    resident("Resident memory", cluster.usage("shardgate-plugin serve"), Target::Under(24.0));
    let probe = cluster.usage("[^ ]+ probe nvidia");
    figure("Its probe, which shares the binary's pages", mib(probe.peak_kib), "MiB");
    figure("  its own, and no cache of files", mib(probe.anonymous_kib), "MiB");
}

fn audit_our_requests(cluster: &Cluster) {
    let ours =
        json!({"level": "Metadata", "userGroups": ["system:serviceaccounts:shardgate-system"]});
    let lease = json!({"level": "None", "resources": [{"group": "coordination.k8s.io"}]});
    let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [lease, ours]});
    cluster.run_on_control_plane(&format!("echo '{policy}' >/run/audit.json"));
    cluster.restart_with(
        "apiserver",
        &["--audit-policy-file=/run/audit.json", &format!("--audit-log-path={AUDIT_LOG}")],
    );
    await_true("the API server", || cluster.try_run("kubectl get --raw /readyz", "").is_ok());
}

/// So far, without watches and the Lease. This fails if the log has none at all.
fn requests(cluster: &Cluster) -> u64 {
    cluster
        .run_on_control_plane(&format!(
            r#"grep --count --invert-match '"verb":"watch"' {AUDIT_LOG}"#
        ))
        .parse()
        .unwrap()
}
