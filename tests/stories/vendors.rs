//! Detection inside the shipped DaemonSet, and every vendor's spec in containerd.

use serde_json::json;
use shardgate_tests::{CARDS, Cluster, Hardware, Machine, Setup, VENDORS, assert_says, await_true};

use super::pod;

/// Each of these has DRM nodes, so each gets numbers and addresses of its own.
fn cards(position: usize) -> String {
    let place = |bus, minor| format!(" {bus}{position} {} ", 10 * position + minor);
    CARDS.replace(" 3b 5 ", &place(1, 5)).replace(" af 4 ", &place(2, 4))
}

/// The nodes that the second of [`cards`] must bring into a container.
fn expected_nodes(hardware: &Hardware, position: usize) -> Vec<String> {
    let minor = 10 * position + 4;
    // The Ascend 950 goes by logic id.
    let number = if hardware.vendor == "ascend" { 1 } else { minor };
    let own = hardware.card_nodes[1].replace('4', &number.to_string());
    let own = own.replace("D132", &format!("D{}", 128 + minor));
    let all = format!("{own} {}", hardware.control_nodes);
    let mut nodes = Vec::from_iter(all.split_whitespace().map(str::to_owned));
    nodes.sort();
    nodes
}

#[test]
#[ignore = "needs a cluster"]
fn containerd_puts_each_vendors_nodes_into_a_container() {
    let cluster = Cluster::for_story(Setup::DEFAULT);
    let machine = Machine::new("");
    let vendors = || VENDORS.iter().enumerate().filter(|(_, it)| it.vendor != "mthreads");
    for (position, hardware) in vendors() {
        machine.install(hardware.vendor, "", &cards(position));
        let nodes = expected_nodes(hardware, position).join(" ");
        cluster.node(1).add_device_nodes(&format!("{nodes} {}", hardware.card_nodes[0]));
    }
    // T-Head's nodes must have the minor numbers that its library gives. The first has not.
    machine.set_cards("thead", "a0 18 84 1024 ok\nb0 28 3 1024 ok");
    machine.compile(Hardware::of("ascend").library.0, "dcmi.c -DSECOND");
    machine.write("/usr/lib64/liburma.so", "urma");
    cluster.node(1).add_device_nodes("/dev/davinci_manager_docker /dev/ummu/tid");
    cluster.run("rm /dev/davinci_manager; mknod /dev/davinci_manager c 1 5");
    cluster.node(1).fit(&machine);
    let values = json!({"config": {"devices": [{"allocation": "cdi", "naming": "perDevice"}]}});
    cluster.install(&values.to_string());

    for (_, Hardware { vendor, resource, .. }) in vendors() {
        let index = if *vendor == "ascend" { 24 } else { 1 };
        cluster.create(&pod(vendor, json!({format!("{resource}{index}"): 1}))).unwrap();
    }
    for (position, hardware) in vendors() {
        let mut expected = expected_nodes(hardware, position);
        expected.extend((hardware.vendor == "ascend").then(|| "/dev/ummu/tid".to_owned()));
        cluster.await_running(hardware.vendor);
        assert_eq!(cluster.devices_inside(hardware.vendor), expected.join(" "));
    }
    assert_eq!(
        cluster.inside("ascend", "stat -c %T /dev/davinci_manager; cat /usr/lib64/liburma.so"),
        "3\nurma"
    );
    assert_eq!(
        cluster.inside("hygon", "ls /opt/hyhal; touch /opt/hyhal/x 2>/dev/null || echo ro"),
        "lib\nro"
    );
    cluster.await_allocatable("alibabacloud.com/ppu0", 0);

    // Health reaches the scheduler, and the reason an administrator.
    let library = Hardware::of("nvidia").library.0;
    cluster.run(&format!("sed -i '1s/ok/xid79/' {library}.cards"));
    cluster.await_allocatable("nvidia.com/gpu0", 0);
    let table = cluster.run(
        "kubectl -n shardgate-system exec daemonset/shardgate-plugin -- shardgate-plugin devices",
    );
    assert_says(&table, &["unhealthy: Xid 79", "/dev/alixpu_ppu0 with the minor number 84"]);

    // For a driver upgrade, nothing of ours may hold the library.
    let holders = format!("grep -l {library} /proc/[0-9]*/maps 2>/dev/null | wc -l || true");
    await_true("the probes of the plugin and its spare", || cluster.run(&holders) == "2");
    cluster.run("kubectl label node node-1 shardgate.dev/plugin=paused");
    await_true("the plugin to leave", || cluster.run(&holders) == "0");
}
