//! Why a pod does not fit, and how many would.

use super::*;
use crate::Capacity;
use crate::fit::{Candidate, Fit, Verdict};

impl Cluster {
    fn judged<T>(&self, name: &str, ask: impl for<'a> Fn(&Fit<'a>, &'a Candidate) -> T) -> T {
        let snapshot = self.snapshot();
        let pod = Pod::new(from_value(self.pods[name].clone()).unwrap());
        let candidate = Candidate::stored(pod, &snapshot);
        ask(&Fit::new(&snapshot), &candidate)
    }

    fn why(&self, name: &str) -> String {
        match self.judged(name, |fit, candidate| fit.verdict(candidate)) {
            Verdict::Fits(node) => format!("fits {node}"),
            Verdict::Misfit(misfit) => misfit.problem.to_string(),
            Verdict::Unknown => "unknown".to_owned(),
        }
    }

    fn headroom(&self, name: &str) -> String {
        let by_node = self.judged(name, |fit, candidate| fit.headroom(candidate)).by_node;
        Vec::from_iter(by_node.iter().map(|(node, count)| format!("{node}={count}"))).join(" ")
    }

    /// A pod with a claim for each of these sizes.
    fn with_claims(&mut self, name: &str, sizes: &[u64]) {
        let names = Vec::from_iter((0..sizes.len()).map(|number| format!("{name}-{number}")));
        for (claim, mib) in names.iter().zip(sizes) {
            self.slice(claim, *mib);
            self.pods.remove(claim);
        }
        let entries = names.iter().map(|it| json!({"name": it, "resourceClaimName": it}));
        self.waiting(name, json!({}))["spec"]["resourceClaims"] = entries.collect();
    }

    fn on_devices(&mut self, name: &str, count: usize) {
        let requests = &mut self.claims.get_mut(name).unwrap()["spec"]["devices"]["requests"];
        *requests = json!(vec![requests[0].clone(); count]);
    }

    fn consumed(&mut self, name: &str) -> &mut Value {
        let allocation = &mut self.claims.get_mut(name).unwrap()["status"]["allocation"];
        &mut allocation["devices"]["results"][0]["consumedCapacity"]
    }
}

/// Node a has two devices and b has one. The pod `p` waits for 600 MiB.
#[track_caller]
fn check(expected: &str, spoil: impl FnOnce(&mut Cluster)) {
    let mut cluster = Cluster::new(&[("a", 2), ("b", 1)]);
    cluster.slice("p", 600);
    spoil(&mut cluster);
    assert_eq!(cluster.why("p"), expected);
}

fn fill_all(cluster: &mut Cluster, mib: [u64; 3]) {
    for (device, mib) in ["a0", "a1", "b0"].into_iter().zip(mib) {
        cluster.fill(device, &[(mib, 0)]);
    }
}

#[test]
fn each_lack_of_room_is_named_with_its_figures() {
    check("fits a", |_| {});
    check(
        "the pod needs 600 MiB on one device; the largest gap is 550, on b (of 3 devices: 3 short \
         of free memory); ask for at most 550 MiB, or wait for other pods to end",
        |it| fill_all(it, [500, 700, 450]),
    );
    check(
        "the pod needs 50% of one device's cores; the most that is free beside its memory is 20%, \
         on a (of 3 devices: 1 short of free cores, 2 short of free memory); ask for at most 20% \
         of the cores, or wait for other pods to end",
        |it| {
            fill_all(it, [100, 700, 700]);
            it.consumed("a0-0")["cores"] = json!("80");
            it.request("p")["capacity"]["requests"]["cores"] = json!("50");
        },
    );
    check(
        "the devices with room have their most holders, which is 10 on b (of 3 devices: 1 with too \
         many holders, 2 taken whole); wait for other pods to end, or ask an administrator to \
         raise `shards`",
        |it| {
            it.run_whole("x", "a0");
            it.run_whole("y", "a1");
            it.fill("b0", &[(1, 0); 10]);
        },
    );
    check(
        "the pod needs room on 2 devices of one node; the most is 1, on a (of 3 devices: 1 with \
         too few free to a node, 1 short of free memory, 1 with too few to a node); ask for 1 or \
         fewer, or wait for other pods to end",
        |it| {
            it.fill("a0", &[(500, 0)]);
            it.on_devices("p", 2);
        },
    );
    check(
        "the pod needs 1 of cpu; b has its devices free, but only 0.5 of cpu (of 3 devices: 3 \
         short of other free resources); lower its request for cpu, or wait for other pods to end",
        |it| {
            for (node, cpu) in [("a", "8"), ("b", "7500m")] {
                it.waiting(node, json!({"cpu": cpu}));
                it.run(node, node);
            }
        },
    );
    check(
        "the pod needs 2 of nvidia.com/gpu on one node; the most that is free is 1, on a (of 2 \
         nodes: 1 with too few free to a node, 1 with too few to a node); ask for 1 or fewer, or \
         wait for other pods to end",
        |it| {
            it.fill("a0", &[(1, 0)]);
            it.whole("p", 2);
        },
    );
}

#[test]
fn the_size_that_is_suggested_is_the_largest_that_would_run() {
    fn resize(cluster: &mut Cluster, device: &str, mib: u64) {
        cluster.device(device)["memoryMib"] = json!(mib);
        cluster.device(device)["slices"]["memoryMib"] = json!(mib);
    }
    let taint = json!({"taints": [{"key": "dedicated", "effect": "NoSchedule"}]});
    let suggested = |spoil: &dyn Fn(&mut Cluster)| {
        let mut cluster = Cluster::new(&[("a", 2), ("b", 1)]);
        cluster.slice("p", 600);
        resize(&mut cluster, "a0", 400);
        resize(&mut cluster, "b0", 500);
        cluster.fill("a1", &[(900, 0)]);
        spoil(&mut cluster);
        let why = cluster.why("p");
        let mib = why.split("at most ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        cluster.slice("q", mib);
        assert!(
            why.contains(&format!("{mib}, on {}", &cluster.why("q")["fits ".len()..])),
            "{why}"
        );
        mib
    };
    assert_eq!(suggested(&|_| {}), 500);
    assert_eq!(suggested(&|it| it.node("b")["spec"] = taint.clone()), 400);
    assert_eq!(suggested(&|it| it.device("b0")["usable"] = json!(false)), 400);
    assert_eq!(suggested(&|it| _ = it.run_whole("x", "b0")), 400);
    assert_eq!(suggested(&|it| it.fill("b0", &[(50, 0)])), 450);
    check(
        "the pod needs 3000 MiB on one device; the largest that it may use has 1000, on a (of 3 \
         devices: 3 too small); ask for at most 1000 MiB",
        |it| {
            it.slice("p", 3000);
            resize(it, "b0", 2000);
            it.node("b")["spec"] = taint.clone();
        },
    );
}

#[test]
fn a_pod_that_no_ending_pod_would_help_is_not_told_to_wait_for_one() {
    check(
        "the pod needs 1001 MiB on one device; the largest that it may use has 1000, on a (of 3 \
         devices: 3 too small); ask for at most 1000 MiB",
        |it| _ = it.slice("p", 1001),
    );
    check(
        "the devices that would suit the pod, as on a, are unhealthy or cordoned (of 3 devices: 3 \
         out of service); ask an administrator to run `kubectl shardgate doctor`",
        |it| {
            ["a0", "a1", "b0"].into_iter().for_each(|name| it.device(name)["usable"] = json!(false))
        },
    );
    check(
        "b would suit the pod, but has the taint dedicated (of 3 devices: 1 tainted, 2 not \
         selected); add a toleration for it, if the node is meant for you",
        |it| {
            let taint = json!({"key": "dedicated", "value": "secret-team", "effect": "NoSchedule"});
            it.node("b")["spec"] = json!({"taints": [taint]});
            it.pod("p")["spec"]["nodeSelector"] = json!({"host": "b"});
        },
    );
    check(
        "the pod's nodeSelector, affinity or volumes allow no node that has its devices (of 3 \
         devices: 3 not selected); correct or remove that constraint",
        |it| it.pod("p")["spec"]["nodeSelector"] = json!({"host": "c"}),
    );
    check(
        "on the nodes that the pod selects, no device has a UUID among \"a0\" (of 3 devices: 1 not \
         picked, 2 not selected); change or remove the pick (the models are T4)",
        |it| {
            let pick =
                json!({"cel": {"expression": Selector::Uuids(vec!["a0".into()]).to_string()}});
            it.request("p")["selectors"].as_array_mut().unwrap().push(pick);
            it.pod("p")["spec"]["nodeSelector"] = json!({"host": "b"});
        },
    );
    check(r#"no node offers "nvidia.com/gpumemory"; did you mean nvidia.com/gpumem?"#, |it| {
        it.waiting("p", json!({GPU: "1", "nvidia.com/gpumemory": "600"}));
    });
    check(
        "no node has a dynamic nvidia device; ask an administrator for a node that has it",
        |it| {
            it.nodes.clear();
        },
    );
}

#[test]
fn claims_fit_together_if_any_arrangement_does() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.fill("a1", &[(300, 0)]);
    // The largest must leave the reserved device, which is tried first, to the two others.
    cluster.with_claims("p", &[350, 600, 350, 400]);
    assert_eq!(cluster.why("p"), "fits a");
    cluster.with_claims("p", &[600, 600, 450]);
    assert_eq!(
        cluster.why("p"),
        "the pod's containers need 600 MiB + 600 MiB + 450 MiB at once; the devices of a have 2000 \
         MiB, and cannot hold them all (of 2 devices: 2 too small); ask for less, or move a \
         container into a pod of its own"
    );
}

#[test]
fn conditions_that_read_alike_are_counted_together() {
    let mut cluster = Cluster::new(&[("a", 2)]);
    cluster.device("a0")["slices"]["memoryMib"] = json!(100);
    cluster.with_claims("p", &[600, 600]);
    let why = cluster.why("p");
    assert!(why.contains("(of 2 devices: 2 too small)"), "{why}");
}

#[test]
fn counts_the_pods_that_would_fit() {
    let mut cluster = Cluster::new(&[("a", 2), ("b", 1)]);
    cluster.fill("a0", &[(500, 0)]);
    cluster.slice("p", 300);
    assert_eq!(cluster.headroom("p"), "a=4 b=3");
    cluster.slice("p", 1);
    assert_eq!(cluster.headroom("p"), "a=7 b=8", "each takes a processor");
    cluster.whole("whole", 1);
    assert_eq!(cluster.headroom("whole"), "a=1 b=1");

    let term = json!({"labelSelector": {"matchLabels": {"app": "p"}}, "topologyKey": "host"});
    cluster.pod("p")["metadata"]["labels"] = json!({"app": "p"});
    cluster.pod("p")["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    assert_eq!(cluster.headroom("p"), "a=1 b=1");
}

#[test]
fn a_device_on_its_way_back_counts_as_room() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.hold("old", "a0");
    cluster.pod("old")["metadata"]["deletionTimestamp"] = json!(cluster.time(1));
    cluster.device("a0")["state"] = json!("withdrawn");
    cluster.slice("p", 600);
    cluster.whole("whole", 1);
    assert_eq!([cluster.why("p"), cluster.why("whole")], ["fits a"; 2]);
}

#[test]
fn an_author_is_told_once_for_each_change_and_never_to_wait_in_vain() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.fill("a0", &[(700, 0)]);
    cluster.slice("waits", 600);
    cluster.slice("huge", 2000);
    let told_after = |cluster: &mut Cluster, seconds| {
        cluster.after(seconds);
        let notices = std::mem::take(&mut cluster.notices).into_iter();
        Vec::from_iter(notices.map(|it| it.split([',', '(']).next().unwrap().to_owned()))
    };
    assert_eq!(told_after(&mut cluster, 0), [""; 0]);
    assert_eq!(
        told_after(&mut cluster, 3),
        [
            "huge: the pod needs 2000 MiB on one device; the largest that it may use has 1000",
            "waits: the pod needs 600 MiB on one device; the largest gap is 300",
            "waits: Shardgate evicts nothing",
        ]
    );
    assert_eq!(told_after(&mut cluster, 10), [""; 0]);
    cluster.consumed("a0-0")["memory"] = json!("800Mi");
    assert_eq!(
        told_after(&mut cluster, 10),
        ["waits: the pod needs 600 MiB on one device; the largest gap is 200"]
    );
}

#[test]
fn an_author_is_told_what_an_administrator_is() {
    const LINK: &str = "example.com/link";
    const SHARED: &str = "nvidia.com/gpu.shared";
    let mut cluster = Cluster::new(&[("a", 1), ("sick", 0), ("linked", 0)]);
    cluster.node("sick")["status"]["capacity"] = json!({SHARED: "4"});
    cluster.node("linked")["status"]["allocatable"][LINK] = json!("1");
    cluster.waiting("p", json!({SHARED: "1"}));
    cluster.waiting("q", json!({GPU: "1", LINK: "1"}));
    cluster.after(0);
    cluster.after(3);
    for (pod, words) in [("p", "unhealthy"), ("q", "beside the pod's other requests")] {
        let why = cluster.why(pod);
        assert!(why.contains(words), "{why}");
        assert!(cluster.notices.contains(&format!("{pod}: {why}")), "{:#?}", cluster.notices);
    }
}

#[test]
fn a_cordoned_device_hides_no_shard_of_another_mode() {
    let mut cluster = Cluster::new(&[("a", 1)]);
    cluster.device("a0")["usable"] = json!(false);
    cluster.device("a0")["unlisted"] = json!(true);
    let snapshot = cluster.snapshot();
    let pools = Fit::new(&snapshot).capacity().into_values().flatten();
    let counts = pools.map(|(_, it)| (it.total, it.out_of_service, it.free));
    assert_eq!(Vec::from_iter(counts), [(1, 0, 1), (1, 1, 0)]);
}

#[test]
fn capacity_counts_each_mode_and_no_room_that_is_out_of_service() {
    let mut cluster = Cluster::new(&[("a", 4), ("b", 1), ("c", 0)]);
    cluster.fill("a0", &[(300, 0)]);
    cluster.run_whole("x", "a1");
    cluster.device("a2")["usable"] = json!(false);
    cluster.node("b")["spec"] = json!({"unschedulable": true});
    let report = json!({"shards": {GPU: [{"model": "L4", "memoryMib": 500}]}});
    cluster.node("c")["metadata"]["annotations"] =
        json!({"shardgate.dev/injection": report.to_string()});
    cluster.node("c")["status"]["capacity"] = json!({GPU: "4"});
    cluster.node("c")["status"]["allocatable"][GPU] = json!("3");
    cluster.whole("y", 1);
    cluster.run("y", "c");

    let snapshot = cluster.snapshot();
    let rows = Fit::new(&snapshot).capacity().into_iter().map(|(pool, nodes)| {
        let mut sum = Capacity::default();
        nodes.iter().for_each(|(_, capacity)| sum.add(capacity));
        let Capacity { total, out_of_service, free, memory_mib, free_memory_mib, largest_gap } =
            sum;
        let (gap, node) = largest_gap.unwrap();
        let memory = format!("{} of {} MiB", free_memory_mib.unwrap(), memory_mib.unwrap());
        format!(
            "{}: {free} of {total}, {out_of_service} out, {memory}, {gap} on {node}",
            pool.model
        )
    });
    assert_eq!(
        Vec::from_iter(rows),
        [
            "L4: 2 of 4, 1 out, 1000 of 2000 MiB, 500 on c",
            "T4: 1 of 5, 2 out, 1700 of 5000 MiB, 1000 on a"
        ]
    );
}
