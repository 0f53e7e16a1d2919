//! Work on one node leaves the others alone.

use shardgate_tests::{assert_says, await_true};

use super::{Holder, Kind, WHOLE, await_offers, cluster, on};
use crate::SHARED;

#[test]
#[ignore = "needs a cluster"]
fn a_cordon_and_a_drain_touch_one_device_of_one_node() {
    let cluster = cluster();
    let serviced = cluster.node(2);
    let mut holders = Holder::start_all(&cluster, cluster.nodes());
    // A write of any kind changes this, such as a taint that comes and goes.
    let versions =
        || [1, 3].map(|it| cluster.node(it).object()["metadata"]["resourceVersion"].take());
    let before = versions();

    cluster.run("kubectl shardgate cordon node-2 nvidia/1");
    serviced.await_allocatable(SHARED, 0);
    cluster.create(&on(&serviced, Kind::Shared.pod("waits"))).unwrap();
    cluster.create(&Kind::Shared.pod("anywhere")).unwrap();
    assert_ne!(cluster.await_running("anywhere")["spec"]["nodeName"], "node-2");

    for kind in [Kind::Whole, Kind::Slice] {
        let name = kind.name_on(&serviced);
        let drain =
            format!("kubectl shardgate drain node-2 nvidia/{} --force --timeout 90s", kind as u8);
        let said = cluster.run(&drain);
        assert_says(&said, &[&format!("evicting pod default/{name}")]);
        assert_eq!(said.matches("evicting").count(), 1, "{said}");
        holders.retain(|holder| holder.name != name);
    }
    serviced.await_allocatable(WHOLE, 0);
    await_true("the slices of two nodes", || {
        let path = "{.items[*].spec.devices[*].attributes.uuid.string}";
        cluster.run(&format!("kubectl get resourceslices -o jsonpath='{path}' | wc -w")) == "2"
    });
    assert_eq!(cluster.get("pod waits")["status"]["phase"], "Pending");
    holders.iter().for_each(|holder| holder.assert_untouched(&cluster));
    assert_eq!(versions(), before, "another Node was written to");

    cluster.run("for index in 0 1 2; do kubectl shardgate uncordon node-2 nvidia/$index; done");
    await_offers(&serviced);
    Holder::running(&cluster, "waits".into(), Kind::Shared.card_on(&serviced));
}
