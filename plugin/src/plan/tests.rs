//! A node through a series of events, as a table.

use std::collections::BTreeSet;
use std::time::Duration;

use shardgate_core::config::Config;

use super::node::{History, NodeState, Plan, plan};
use crate::model::{Assignment, DeviceFiles, DeviceWithFiles, NodeFacts, Stage};
use crate::observe::discovery::inventory;
use crate::observe::host::HostFacts;

const ONE_GPU: &str = "[{manufacturer: nvidia, index: 0, uuid: a, memory: 1000}]";

fn devices(inventory: &str) -> Vec<DeviceWithFiles> {
    let devices = inventory::parse(inventory.as_bytes()).unwrap();
    devices.into_iter().map(|device| (device, Ok(DeviceFiles::default()))).collect()
}

pub(super) fn plan_once(config: &str, inventory: &str) -> Plan {
    let (config, devices) = (Config::parse(config.as_bytes()).unwrap(), devices(inventory));
    let (node, host) = (NodeFacts::default(), HostFacts::default());
    plan(&NodeState::idle(&config, &node, &host, &devices), History::default())
}

/// Each row is a pass, six seconds after the last: the rule, what else is true, and the outcome.
///
/// An outcome lists each shard as the end of its resource and its number, with `?` if it is leaving
/// and `!` if it is retired. Then come the codes, `awaited` and `rejected`, where they apply.
fn check(rows: &[(&str, &str, &str)]) {
    let config =
        |rule| format!("{{slices: {{big: {{memory: 2Gi, cores: 1%}}}}, devices: [{{{rule}}}]}}");
    let (mut in_use, mut history) = (Config::default(), History::default());
    for (pass, (rule, facts, expected)) in (0..).zip(rows) {
        let has = |word| facts.split(' ').any(|fact| fact == word);
        let held =
            facts.split(' ').filter_map(|fact| fact.split_once('=')).map(|(name, id)| Assignment {
                pod: "p".into(),
                resource: format!("nvidia.com/{name}"),
                id: id.into(),
                ..Default::default()
            });
        let (held, edit) = (Vec::from_iter(held), Config::parse(config(rule).as_bytes()).unwrap());
        let node = NodeFacts {
            cordon: Vec::from_iter(has("cordon").then(|| "0".into())),
            ..Default::default()
        };
        let (host, devices) =
            (HostFacts::default(), devices(if has("gone") { "[]" } else { ONE_GPU }));
        let state = NodeState {
            edit: Some(&edit),
            is_tainted: has("taint"),
            assignments: (!has("unreadable")).then_some(&held),
            claimed: &BTreeSet::from_iter(has("claim").then(|| "nvidia/a".to_owned())),
            now: Duration::from_secs(6 * pass),
            ..NodeState::idle(&in_use, &node, &host, &devices)
        };
        let mut plan = plan(&state, history);
        assert_eq!(outcome(&plan), *expected, "pass {pass}");
        if has("lost") {
            plan.history = History::default();
        }
        (history, in_use) =
            (plan.history, if plan.rejected_edit.is_none() { edit } else { in_use });
    }
}

fn outcome(plan: &Plan) -> String {
    let mut words = Vec::new();
    for device in &plan.devices {
        words.extend(device.shards.iter().map(|listed| {
            let (resource, id) = listed.shard.key();
            let mark = match listed.stage {
                Stage::Active => "",
                Stage::Leaving => "?",
                Stage::Retired => "!",
            };
            format!("{}{}{mark}", resource.rsplit(['/', '.']).next().unwrap(), &id[3..])
        }));
        words.extend(
            device
                .fault()
                .into_iter()
                .chain(device.layout.withheld())
                .map(|it| it.code.to_string()),
        );
    }
    words.extend((!plan.awaited_pods.is_empty()).then(|| "awaited".into()));
    words.extend(plan.rejected_edit.as_ref().map(|_| "rejected".into()));
    words.join(" ")
}

#[test]
fn a_new_layout_waits_for_the_taint_the_holders_and_the_settle_period() {
    check(&[
        ("shards: 2", "", "shared1 shared2"),
        ("mode: whole", "gpu.shared=a::2", "shared1? shared2?"),
        ("mode: whole", "gpu.shared=a::2 taint", "shared1! shared2!"),
        ("mode: whole", "gpu.shared=a::2", "shared1! shared2! awaited"),
        ("mode: whole", "unreadable", "shared1! shared2!"),
        ("mode: whole", "", "shared1! shared2!"),
        ("mode: whole", "", "shared1! shared2!"),
        ("mode: whole", "", "gpu1"),
    ]);
}

#[test]
fn a_device_is_never_both_dynamic_and_listed() {
    const DYNAMIC: &str = "mode: dynamic, shards: 2, enforcer: {required: false}";
    check(&[
        ("shards: 1", "", "shared1"),
        (DYNAMIC, "gpu.shared=a::1 taint", "shared1!"),
        (DYNAMIC, "gpu.shared=a::1", "shared1! awaited"),
        (DYNAMIC, "", "shared1!"),
        (DYNAMIC, "", "shared1!"),
        (DYNAMIC, "", "dev1 dev2"),
        (&DYNAMIC.replace('2', "1"), "claim", "dev1"),
        (DYNAMIC, "claim", "dev1 dev2"),
        ("shards: 1", "claim taint", "dev1! dev2!"),
        ("shards: 1", "claim", "dev1! dev2!"),
        ("shards: 1", "claim", "dev1! dev2!"),
        ("shards: 1", "claim lost", "dev1! dev2!"),
        ("shards: 1", "claim", "dev1!"),
        ("shards: 1", "", "dev1!"),
        ("shards: 1", "", "dev1!"),
        ("shards: 1", "", "shared1"),
    ]);
}

#[test]
fn dynamic_shards_are_stored_where_the_first_release_does_not_look() {
    let ledger = plan_once("devices: [{mode: dynamic}]", ONE_GPU).history.ledger;
    let stored = serde_json::json!(ledger);
    assert_eq!(stored["nvidia/a"]["shares"], serde_json::json!([]));
    assert_eq!(
        (ledger.all().count(), serde_json::from_value(stored).ok()),
        (1, Some(ledger.clone()))
    );
}

#[test]
fn hamis_ids_hold_every_device_of_the_vendor() {
    let two =
        "[{manufacturer: nvidia, index: 0, uuid: a}, {manufacturer: nvidia, index: 1, uuid: b}]";
    let (config, node, host, devices) =
        (Config::default(), NodeFacts::default(), HostFacts::default(), devices(two));
    for (id, held) in [("a", 1), ("a-3", 2)] {
        let assignments = [Assignment {
            pod: "p".into(),
            resource: "nvidia.com/gpu".into(),
            id: id.into(),
            ..Default::default()
        }];
        let state = NodeState {
            assignments: Some(&assignments),
            ..NodeState::idle(&config, &node, &host, &devices)
        };
        let planned = plan(&state, History::default()).devices;
        assert_eq!(planned.iter().filter(|device| device.foreign.is_some()).count(), held, "{id}");
    }
}

#[test]
fn replicas_come_and_go_one_by_one() {
    check(&[
        ("shards: 1", "", "shared1"),
        ("shards: 3", "", "shared1 shared2 shared3"),
        ("shards: 2", "taint", "shared1 shared2 shared3!"),
        ("shards: 3", "", "shared1 shared2 shared3"),
        ("shards: 3", "cordon", "shared1? shared2? shared3? cordoned"),
    ]);
}

#[test]
fn an_edit_that_would_break_a_device_is_rejected() {
    check(&[("shards: 1", "", "shared1"), ("mode: sliced, slices: [big]", "", "shared1 rejected")]);
}

#[test]
fn a_device_that_is_gone_or_held_from_another_plugin_is_unhealthy() {
    check(&[
        ("mode: whole", "gpu=a", "gpu1 held-by-other-plugin awaited"),
        ("mode: whole", "", "gpu1 held-by-other-plugin"),
        ("mode: whole", "", "gpu1"),
        ("mode: whole", "gone gpu=a::1", "gpu1! device-gone"),
        ("mode: whole", "gone", ""),
    ]);
}

#[test]
fn a_slice_is_reported_at_the_larger_of_its_shares() {
    let config = "
        slices: {busy: {memory: 100Mi, cores: 60%}, roomy: {memory: 500Mi, cores: 10%}}
        devices: [{mode: sliced, slices: [busy, roomy], enforcer: {required: false}}]";
    let costs = plan_once(config, ONE_GPU).injection.shard_mib;
    assert_eq!(costs["nvidia.com/gpu.sliced.busy"], 600);
    assert_eq!(costs["nvidia.com/gpu.sliced.roomy"], 500);
}

#[test]
fn reports_the_resources_that_come_with_no_device_node() {
    let report =
        plan_once("devices: [{allocation: env}]", "[{manufacturer: cambricon, index: 0, uuid: a}]");
    assert_eq!(Vec::from_iter(report.injection.by_variable_alone), ["cambricon.com/mlu.shared"]);
}
