//! What tenants can and cannot do, and what they are told.

mod authors;
mod budget;
mod stored;

use shardgate_tests::{Cluster, yaml};

use super::guards::create_namespaces;
use super::{installed, simulated};

const CONFIG: &str = "
admission:
  memoryQuota: true
  dialects: [hami]
  privilege: {scope: pod}
  overrides: [{namespaceSelector: {matchLabels: {team: trusted}}, privilege: {action: keep}}]
slices: {small: {memory: 1Gi, cores: 1%}, medium: {memory: 2Gi, cores: 2%}}
devices:
  - {match: {vendor: nvidia, index: 0}, mode: sliced, slices: [small, small, medium], enforcer: {required: false}, allocation: cdi}
  - {match: {vendor: nvidia, index: 1}, shards: 20, allocation: cdi}
  - {match: {vendor: nvidia}, mode: whole, allocation: cdi}
  - {shards: 64, allocation: cdi}
";

fn cluster() -> Cluster {
    let mut values = simulated();
    values["config"] = yaml(CONFIG);
    let cluster = installed(&values);
    cluster.await_allocatable("nvidia.com/gpu", 1);
    create_namespaces(&cluster, &["team", "budget"]);
    cluster
}

#[test]
#[ignore = "needs a cluster"]
fn guards_hold_on_the_stored_pod() {
    let cluster = cluster();
    stored::no_other_webhook_opens_a_way_in(&cluster);
    stored::each_row_of_the_vendors_tables_is_guarded(&cluster);
    stored::an_update_adds_no_way_in(&cluster);
    stored::a_label_picks_the_namespaces_rules(&cluster);
    stored::a_pod_is_not_trapped_while_the_webhook_is_down(&cluster);
}

#[test]
#[ignore = "needs a cluster"]
fn a_budget_holds_and_authors_learn_what_happened() {
    let cluster = cluster();
    authors::a_deployments_author_learns_of_a_dropped_privilege(&cluster);
    budget::a_quota_admits_exactly_its_memory(&cluster);
    authors::a_viewer_learns_why_a_pod_waits(&cluster);
    budget::the_counter_returns_and_is_all_that_the_webhook_may_change(&cluster);
}
