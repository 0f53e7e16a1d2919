//! Another plugin that takes one of our resources. The kubelet tells neither of the other.

use serde_json::json;
use shardgate_tests::{Cluster, Rival};

use super::operator::await_words;
use super::{SHARED, installed, pod, simulated};

fn contested() -> (Cluster, Rival) {
    let cluster = installed(&simulated());
    cluster.await_allocatable(SHARED, 20);
    let rival = Rival::register(&cluster.plugin_dir(), SHARED);
    cluster.await_allocatable(SHARED, 1);
    await_words(&cluster, "doctor", &["serves nvidia.com/gpu.shared too"]);
    (cluster, rival)
}

#[test]
#[ignore = "needs a cluster"]
fn a_resource_that_another_plugin_took_comes_back() {
    let (cluster, rival) = contested();
    drop(rival);
    cluster.await_allocatable(SHARED, 20);
    cluster.create(&pod("after", json!({SHARED: 1}))).unwrap();
    cluster.await_running("after");
}

#[test]
#[ignore = "needs a cluster"]
fn a_new_list_of_ours_takes_the_resource_back() {
    let (cluster, _rival) = contested();
    cluster.run("kubectl shardgate cordon node-1 nvidia/0");
    cluster.await_allocatable(SHARED, 10);
    cluster.create(&pod("beside", json!({SHARED: 1}))).unwrap();
    cluster.await_running("beside");
}
