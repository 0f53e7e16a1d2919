//! Each panel and each alias, on a real Prometheus that scrapes a node whose state is known.
//!
//! | Device | Holder | Reserves | Uses |
//! |---|---|---|---|
//! | 0 | `whole` | 40000 MiB and all cores | 20000 MiB, 80% |
//! | 1 | `alone` | 10000 MiB and all cores | 1000 MiB, idle |
//! | 2 | `hog` | 30000 MiB and 25% | 32000 MiB, 70%; the host has 200 MiB, 2% |
//! | 3 | None; it is unhealthy | | |

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;

use serde_json::{Value, json};
use shardgate_tests::{Cluster, Hardware, Setup, await_true, repository, yaml};

use crate::operator::await_words;
use crate::ops_ports::monitors_token;
use crate::{OURS, pod, slice};

const FILES: [&str; 3] = ["alerts.yaml", "rules.yaml", "aliases.yaml"];
const MIB: f64 = 1_048_576.0;
/// The seconds over which rates are taken. The story takes less, so a rate is a count over this.
const INTERVAL: f64 = 300.0;

/// The figures of one query's series, from the lowest.
type Figures = Vec<RangeInclusive<f64>>;

#[test]
#[ignore = "needs a cluster"]
fn each_panel_shows_the_true_figure() {
    let cluster = &Cluster::for_story(Setup::DEFAULT);
    cluster.node(1).install_cards(
        "nvidia",
        "10 a0 10 40000 ok\n11 a1 11 40000 ok\n12 a2 12 40000 ok\n13 a3 13 40000 sick",
    );
    cluster.create_runtime_classes();
    cluster.install("{preset: dynamic, plugin: {usage: true}, config: {devices: [{mode: dynamic, allocation: cdi, enforcer: {required: false}}]}}");
    cluster.await_allocatable("nvidia.com/gpu", 3);
    start_prometheus(cluster);
    await_true("the first scrapes", || figures(cluster, "count_over_time(up[1m]) > 2").len() == 3);
    run_holders(cluster);
    cluster.create(&slice("waits", 35000)).unwrap();

    let mut expected = panels();
    for panel in yaml(&read("dashboard.json"))["panels"].as_array().unwrap() {
        let title = panel["title"].as_str().unwrap();
        let targets = panel["targets"].as_array().unwrap();
        let of_targets = expected.remove(title).unwrap_or_else(|| panic!("{title} is not tested"));
        assert_eq!(targets.len(), of_targets.len(), "{title}");
        for (target, wanted) in targets.iter().zip(of_targets) {
            let query = target["expr"].as_str().unwrap();
            let query = query.replace("$__rate_interval", "5m").replace("$__range", "1h");
            await_figures(cluster, &query.replace("$node", "node-1"), &wanted);
            if query.contains("$node") {
                assert_eq!(figures(cluster, &query.replace("$node", "other")), [0.0; 0], "{title}");
            }
        }
    }
    assert!(expected.is_empty(), "{expected:?}");

    let rules = FILES.iter().flat_map(|name| items(&yaml(&read(name))["groups"]));
    let rules = Vec::from_iter(rules.flat_map(|group| items(&group["rules"])));
    let mut expected = records();
    for name in rules.iter().filter_map(|rule| rule["record"].as_str()) {
        await_figures(
            cluster,
            name,
            &expected.remove(name).unwrap_or_else(|| panic!("{name} is not tested")),
        );
    }
    // HAMi's panels for memory and utilisation find a node's devices through this join.
    let of_node =
        "and on (device_uuid) hami_gpu_memory_limit_bytes{node='node-1', device_index='2'}";
    await_figures(cluster, &format!("hami_host_gpu_utilization_ratio {of_node}"), &exactly([72.0]));
    await_figures(
        cluster,
        "DCGM_FI_DEV_FB_USED{gpu='0', Hostname='node-1', UUID=~'GPU-.*'}",
        &exactly([20000.0]),
    );
    let firing =
        rules.iter().filter(|rule| !figures(cluster, rule["expr"].as_str().unwrap()).is_empty());
    assert_eq!(
        Vec::from_iter(firing.filter_map(|rule| rule["alert"].as_str())),
        ["ShardgateDeviceUnhealthy", "ShardgateSliceOverrun"]
    );
    await_words(
        cluster,
        "status",
        &["█▒░░░░░░░░ 2%/25%", "▒▒▒▒▒▒▒▒▒▒ 0%/100%", "█████▒▒▒▒▒ 50%/100%"],
    );
    cluster.run("pkill --exact prometheus");
}

fn run_holders(cluster: &Cluster) {
    let part =
        |mib: u32, cores: u32| json!({"nvidia.com/gpumem": mib, "nvidia.com/gpucores": cores});
    let holders = [
        ("alone", 1, part(10000, 100)),
        ("hog", 2, part(30000, 25)),
        ("whole", 0, json!({"nvidia.com/gpu": 1})),
    ];
    for (name, index, limits) in holders {
        let mut holder = pod(name, limits);
        if index > 0 {
            holder["metadata"]["annotations"] = json!({"nvidia.com/devices": index.to_string()});
        }
        holder["spec"]["containers"][0]["image"] = json!("debian:13-slim");
        holder["spec"]["containers"][0]["command"] = json!(["sleep", format!("100{index}")]);
        cluster.create(&holder).unwrap();
        cluster.await_running(name);
    }
    cluster.run(&format!(
        "pid() {{ pgrep --full --exact \"sleep 100$1\"; }}
         printf '%s\\n' \"0 $(pid 0) 20000 80\" \"1 $(pid 1) 1000 0\" \"2 $(pid 2) 32000 70\" '2 1 200 2' >{}.processes",
        Hardware::of("nvidia").library.0
    ));
}

/// By title, with an entry for each of the panel's queries.
fn panels() -> BTreeMap<&'static str, Vec<Figures>> {
    let in_mib = |all: &[f64]| exactly(all.iter().map(|mib| mib * MIB));
    let counted = |counts: &[u32]| {
        Vec::from_iter(counts.iter().map(|it| near(f64::from(*it) / INTERVAL, 0.3)))
    };
    let day = 86400.0;
    BTreeMap::from([
        ("Healthy devices", vec![exactly([3.0])]),
        ("Unhealthy devices", vec![exactly([1.0])]),
        ("Memory", vec![exactly([0.5]), exactly([53200.0 / 160_000.0])]),
        ("Cores", vec![exactly([2.25 / 4.0]), exactly([1.52 / 4.0])]),
        ("Certificate expires in", vec![vec![89.0 * day..=90.0 * day]]),
        ("Shards held, by resource", vec![exactly([0.5])]),
        ("Shards held, by namespace", vec![exactly([3.0])]),
        ("Who holds which device", vec![exactly([1.0; 3])]),
        ("Faults", vec![exactly([0.0])]),
        ("Reviews", vec![counted(&[0, 0, 0, 4])]),
        ("Review time", vec![vec![1e-5..=1.0]; 2]),
        // Three pods get a claim, and all four a class, a toleration and variables. Each slice's
        // resources change twice, and once more if it has HAMi's names.
        ("Changes to pods", vec![counted(&[0, 0, 0, 0, 3, 4, 4, 4, 8])]),
        // Two reservations, two claims and one whole device.
        ("Allocations", vec![counted(&[0, 5])]),
        ("Registrations", vec![exactly([0.0])]),
        ("Retiring IDs", vec![exactly([0.0])]),
        (
            "Device memory, reserved and used",
            vec![exactly([0.0, 0.25, 0.75, 1.0]), exactly([0.0, 0.025, 0.5, 0.805])],
        ),
        (
            "Device cores, reserved and used",
            vec![exactly([0.0, 0.25, 1.0, 1.0]), exactly([0.0, 0.0, 0.72, 0.8])],
        ),
        ("Memory that is no container's", vec![in_mib(&[0.0, 0.0, 0.0, 200.0])]),
        ("Container memory", vec![in_mib(&[1000.0, 20000.0, 32000.0])]),
        ("Container memory, of what it asked for", vec![exactly([0.1, 0.5, 32.0 / 30.0])]),
        ("Container utilisation", vec![exactly([0.0, 0.7, 0.8])]),
        ("Slices that overrun", vec![exactly([1.0])]),
        ("Idle holders", vec![vec![1.0..=INTERVAL]]),
        ("Device-hours by namespace", vec![device_hours()]),
        ("Devices reserved for slices", vec![exactly([2.0])]),
        ("Reservations", vec![exactly([1.0, 2.0])]),
        ("Actions of the planner", vec![counted(&[0, 0, 0, 0, 0, 0, 0, 0, 3])]),
        ("Slices that wait", vec![exactly([1.0])]),
        ("Waiting time of slices", vec![vec![0.0..=30.0]; 2]),
        ("Evictions in 15 minutes", vec![exactly([0.0]); 2]),
    ])
}

/// By the name of each recording rule.
fn records() -> BTreeMap<&'static str, Figures> {
    let in_mib = |all: &[f64]| exactly(all.iter().map(|mib| mib * MIB));
    let used = [0.0, 1000.0, 20000.0, 32200.0];
    BTreeMap::from([
        ("namespace:shardgate_devices_held:sum", exactly([2.75])),
        ("namespace:shardgate_devices_idle:sum", exactly([1.0])),
        ("namespace:shardgate_device_hours:1h", device_hours()),
        ("DCGM_FI_DEV_GPU_UTIL", exactly([0.0, 0.0, 72.0, 80.0])),
        ("DCGM_FI_DEV_FB_USED", exactly(used)),
        ("DCGM_FI_DEV_FB_FREE", exactly([7800.0, 20000.0, 39000.0, 40000.0])),
        ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", exactly([0.0, 0.7, 0.8])),
        ("hami_gpu_memory_limit_bytes", in_mib(&[40000.0; 4])),
        ("hami_gpu_memory_allocated_bytes", in_mib(&[0.0, 10000.0, 30000.0, 40000.0])),
        ("hami_node_gpu_memory_allocated_ratio", exactly([0.0, 0.25, 0.75, 1.0])),
        ("hami_gpu_core_allocated_ratio", exactly([0.0, 25.0, 100.0, 100.0])),
        ("hami_gpu_shared_count", exactly([0.0, 1.0, 1.0, 1.0])),
        ("hami_host_gpu_memory_used_bytes", in_mib(&used)),
        ("hami_host_gpu_utilization_ratio", exactly([0.0, 0.0, 72.0, 80.0])),
        ("hami_vgpu_memory_used_bytes", in_mib(&[1000.0, 20000.0, 32000.0])),
        ("hami_vgpu_memory_limit_bytes", in_mib(&[10000.0, 30000.0, 40000.0])),
        ("hami_container_device_utilization_ratio", exactly([0.0, 70.0, 80.0])),
    ])
}

/// They are counted on the minute, and the holders have 2.75 devices for up to five minutes.
fn device_hours() -> Figures {
    vec![1.0 / 60.0..=5.0 * 2.75 / 60.0]
}

fn exactly(figures: impl IntoIterator<Item = f64>) -> Figures {
    figures.into_iter().map(|figure| near(figure, 1e-6)).collect()
}

fn near(figure: f64, error: f64) -> RangeInclusive<f64> {
    figure * (1.0 - error)..=figure * (1.0 + error)
}

#[track_caller]
fn await_figures(cluster: &Cluster, query: &str, wanted: &Figures) {
    let is_right = || {
        let found = figures(cluster, query);
        println!("{query}: {found:?}");
        found.len() == wanted.len()
            && wanted.iter().zip(&found).all(|(range, it)| range.contains(it))
    };
    // Device-hours can take a minute, which is all of one wait.
    if query.contains("1h") {
        await_true("half a minute", || {
            is_right() || !figures(cluster, "vector(time() % 60) > 50").is_empty()
        });
    }
    await_true(&format!("{query} to be {wanted:?}"), is_right);
}

fn figures(cluster: &Cluster, query: &str) -> Vec<f64> {
    let ask = "promtool query instant -o json http://127.0.0.1:9090 \"$(cat)\"";
    let series = cluster.try_run(ask, query).map_or(Vec::new(), |said| items(&yaml(&said)));
    let value = |series: &Value| series["value"][1].as_str().unwrap().parse::<f64>().unwrap();
    let mut figures = Vec::from_iter(series.iter().map(value));
    figures.sort_by(f64::total_cmp);
    figures
}

fn items(list: &Value) -> Vec<Value> {
    list.as_array().cloned().unwrap()
}

fn read(name: &str) -> String {
    fs::read_to_string(repository(&format!("manifests/chart/files/{name}"))).unwrap()
}

/// It has the jobs, labels and token that the chart's ServiceMonitor gives, and ends with the cluster.
fn start_prometheus(cluster: &Cluster) {
    let token = monitors_token(cluster);
    let job = |(name, port): (&str, u16)| {
        let ips = cluster.run(&format!("{OURS} get pods -l app.kubernetes.io/component={name} -o jsonpath='{{.items[*].status.podIP}}'"));
        let targets = Vec::from_iter(ips.split(' ').map(|ip| format!("{ip}:{port}")));
        json!({"job_name": format!("shardgate-{name}"), "honor_labels": true,
            "authorization": {"credentials": token},
            "static_configs": [{"targets": targets, "labels": {"node": "node-1"}}]})
    };
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": FILES.map(|name| repository(&format!("manifests/chart/files/{name}"))),
        "scrape_configs": ([("plugin", 8081), ("webhook", 8080)].map(job)),
    });
    let start = "cat >/run/prometheus.yaml; setsid --fork prometheus --config.file=/run/prometheus.yaml \
        --storage.tsdb.path=/run/prometheus --web.listen-address=127.0.0.1:9090 </dev/null >/run/prometheus.log 2>&1";
    cluster.try_run(start, &config.to_string()).unwrap();
}
