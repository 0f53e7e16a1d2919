//! Another plugin that takes one of our resources. The kubelet tells neither of the other.

use serde_json::json;
use shardgate_tests::Rival;

use super::operator::await_words;
use super::{SHARED, installed, pod, simulated};

#[test]
#[ignore = "needs a cluster"]
fn a_resource_that_another_plugin_took_comes_back() {
    let cluster = installed(&simulated());
    cluster.await_allocatable(SHARED, 20);
    let rival = Rival::register(&cluster.plugin_dir(), SHARED);
    cluster.await_allocatable(SHARED, 1);
    await_words(&cluster, "doctor", &["serves nvidia.com/gpu.shared too"]);
    drop(rival);
    cluster.await_allocatable(SHARED, 20);
    cluster.create(&pod("after", json!({SHARED: 1}))).unwrap();
    cluster.await_running("after");
}

#[test]
#[ignore = "needs a cluster"]
fn our_ids_never_lead_to_another_plugin() {
    let cluster = installed(&simulated());
    cluster.await_allocatable(SHARED, 20);
    let _rival = Rival::register(&cluster.plugin_dir(), SHARED);
    await_words(&cluster, "doctor", &["serves nvidia.com/gpu.shared too"]);
    cluster.run("kubectl shardgate cordon node-1 nvidia/0");
    cluster.await_allocatable(SHARED, 10);
    cluster.create(&pod("beside", json!({SHARED: 1}))).unwrap();
    cluster.await_running("beside");
}
