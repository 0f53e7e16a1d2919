//! A node through a series of events, as a table.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shardgate_core::config::{Allocation, Config};
use shardgate_core::problem::{Code, Problem};

use super::ledger::Ledger;
use super::node::{History, Proposal, plan};
use crate::model::{Assignment, DeviceFiles, DeviceWithFiles, Stage, WriteFailure};
use crate::observe::Observed;
use crate::observe::assignments::Checkpoint;
use crate::observe::discovery::inventory;
use crate::report::describe;

const ONE_GPU: &str = "[{manufacturer: nvidia, index: 0, uuid: a, memory: 1000}]";
const DYNAMIC: &str = "mode: dynamic, shards: 2, enforcer: {required: false}";

fn devices(inventory: &str) -> Vec<DeviceWithFiles> {
    let devices = inventory::parse(inventory.as_bytes()).unwrap();
    devices.into_iter().map(|device| (device, Ok(DeviceFiles::default()))).collect()
}

fn idle(config: &str, inventory: &str) -> Observed {
    Observed::idle(Config::parse(config.as_bytes()).unwrap(), devices(inventory))
}

pub(super) fn plan_once(config: &str, inventory: &str) -> Proposal {
    plan(&idle(config, inventory), &History::default())
}

/// Each row is a pass, six seconds after the last: the rule, what else is true, and the outcome.
///
/// An outcome lists each shard as the end of its resource and its number, with `?` if it is leaving
/// and `!` if it is retired. A capacity is `claims` and its number of holders. Then come the codes,
/// `awaited` and `rejected`, where they apply.
fn check(rows: &[(&str, &str, &str)]) {
    let config =
        |rule| format!("{{slices: {{big: {{memory: 2Gi, cores: 1%}}}}, devices: [{{{rule}}}]}}");
    let mut in_use = Arc::new(Config::default());
    let mut history = History::default();
    for (pass, (rule, facts, expected)) in (0..).zip(rows) {
        let has = |word| facts.split(' ').any(|fact| fact == word);
        let held =
            facts.split(' ').filter_map(|fact| fact.split_once('=')).map(|(name, id)| Assignment {
                pod: "p".into(),
                resource: format!("nvidia.com/{name}"),
                id: id.into(),
                ..Default::default()
            });
        let checkpoint = Checkpoint { assignments: held.collect(), ..Checkpoint::default() };
        let edit = Arc::new(Config::parse(config(rule).as_bytes()).unwrap());
        let mut observed = Observed {
            edit: Some(edit.clone()),
            is_tainted: has("taint"),
            checkpoint: (!has("unreadable")).then_some(checkpoint),
            now: Duration::from_secs(6 * pass),
            ..Observed::idle(in_use.clone(), devices(if has("gone") { "[]" } else { ONE_GPU }))
        };
        observed.node.cordon.extend(has("cordon").then(|| "0".into()));
        observed.dra.devices_in_use.extend(has("claim").then(|| "nvidia/a".into()));
        let proposal = plan(&observed, &history);
        assert_eq!(outcome(&proposal), *expected, "pass {pass}");
        let needs_taint = proposal.plan.devices.iter().any(|device| device.needs_taint());
        assert_eq!(needs_taint, expected.contains('?'), "pass {pass}");
        history = if has("lost") { History::default() } else { proposal.history };
        if has("restart") {
            history.ledger = serde_json::from_value(json!(history.ledger)).unwrap();
        }
        if proposal.rejected_edit.is_none() {
            in_use = edit;
        }
    }
}

fn outcome(proposal: &Proposal) -> String {
    let mut words = Vec::new();
    for device in &proposal.plan.devices {
        words.extend(device.offer.capacity().map(|capacity| {
            format!(
                "claims{}{}",
                capacity.terms.holders,
                if capacity.is_retired { "!" } else { "" }
            )
        }));
        words.extend(device.offer.shards().iter().map(|listed| {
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
    words.extend((!proposal.awaited_pods.is_empty()).then(|| "awaited".into()));
    words.extend(proposal.rejected_edit.as_ref().map(|_| "rejected".into()));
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
    check(&[
        ("shards: 1", "", "shared1"),
        (DYNAMIC, "gpu.shared=a::1 taint", "shared1!"),
        (DYNAMIC, "gpu.shared=a::1", "shared1! awaited"),
        (DYNAMIC, "", "shared1!"),
        (DYNAMIC, "", "shared1!"),
        (DYNAMIC, "", "claims2"),
        (&DYNAMIC.replace('2', "1"), "claim", "claims1"),
        (DYNAMIC, "claim", "claims2"),
        ("shards: 1", "claim restart", "claims2!"),
        ("shards: 1", "claim", "claims2!"),
        ("shards: 1", "claim", "claims2!"),
        ("shards: 1", "claim lost", "claims2!"),
        ("shards: 1", "claim", "claims1!"),
        ("shards: 1", "", "claims1!"),
        ("shards: 1", "", "claims1!"),
        ("shards: 1", "", "shared1"),
    ]);
}

#[test]
fn capacity_retires_without_the_taint() {
    check(&[
        (DYNAMIC, "restart", "claims2"),
        (DYNAMIC, "cordon claim", "claims2! cordoned"),
        (DYNAMIC, "claim", "claims2"),
        ("mode: dynamic", "claim", "claims2!"),
        ("mode: dynamic", "", "claims2!"),
        ("mode: dynamic", "", "claims2!"),
        ("mode: dynamic", "", "claims1"),
        ("mode: dynamic", "gone claim", "claims1! device-gone"),
        ("mode: dynamic", "gone claim", "claims1! device-gone"),
        ("mode: dynamic", "gone", ""),
    ]);
}

#[test]
fn the_capacity_that_a_release_stored_as_shards_is_read() {
    let text = std::fs::read_to_string("../tests/stored/0.2.0/state/ledger.json").unwrap();
    for (stage, is_retired) in [("active", false), ("leaving", true), ("retired", true)] {
        let ledger: Ledger = serde_json::from_str(&text.replace("active", stage)).unwrap();
        assert_eq!([ledger.devices().count(), ledger.shards().count()], [7, 10]);
        let listed = ledger.devices().find_map(|device| ledger.listing(device).capacity()).unwrap();
        assert_eq!((listed.terms.holders, listed.is_retired), (2, is_retired));
        assert_eq!(listed.terms.allocation, Allocation::Opaque);
        assert_eq!(listed.terms.whole.as_ref().unwrap().memory_mib, 65536);
        assert_eq!(serde_json::from_value::<Ledger>(json!(ledger)).unwrap(), ledger);
    }
}

#[test]
fn capacity_keeps_its_size_while_it_is_not_published() {
    fn problem(code: Code) -> Problem {
        Problem::usual(code, "it is broken")
    }
    let damages: [fn(&mut Observed); 4] = [
        |it| it.devices[0].0.fault = Some(problem(Code::Xid)),
        |it| it.host.cdi_off = Some("containerd has CDI off".into()),
        |it| it.dra.problem = Some(problem(Code::DraUnavailable)),
        |it| {
            let cdi_devices = Some(["shardgate.dev/amd=a".to_owned()].into());
            it.unwritten.push(WriteFailure { cdi_devices, problem: problem(Code::FileUnwritable) });
        },
    ];
    let config = format!("devices: [{{{DYNAMIC}, allocation: cdi}}]");
    let inventory = ONE_GPU.replace("nvidia", "amd");
    let healthy = plan_once(&config, &inventory);
    assert_eq!(json!(healthy.injection.dynamic_mib), json!({"amd": [1000]}));
    assert_eq!(json!(healthy.injection).get("publishedMib"), None);
    for (row, damage) in damages.iter().enumerate() {
        let mut observed = idle(&config, &inventory);
        damage(&mut observed);
        let report = json!(plan(&observed, &healthy.history).injection);
        assert_eq!(report["dynamicMib"], json!({"amd": [1000]}), "{row}");
        assert_eq!(report["publishedMib"], json!({}), "{row}");
    }
}

#[test]
fn cordoned_capacity_is_leaving_until_it_is_withdrawn() {
    let config = format!("devices: [{{{DYNAMIC}}}]");
    let history = plan_once(&config, ONE_GPU).history;
    let mut observed = idle(&config, ONE_GPU);
    observed.node.cordon.push("0".into());
    let name = observed.devices[0].0.published_name();
    for (published, expected) in
        [(None, true), (Some([name].into()), true), (Some([].into()), false)]
    {
        observed.dra.published = published;
        let proposal = plan(&observed, &history);
        assert_eq!(describe(&proposal.plan.devices[0]).leaving, expected);
        assert!(proposal.injection.dynamic_mib.is_empty());
    }
}

#[test]
fn hamis_ids_hold_every_device_of_the_vendor() {
    let two =
        "[{manufacturer: nvidia, index: 0, uuid: a}, {manufacturer: nvidia, index: 1, uuid: b}]";
    for (id, held) in [("a", 1), ("a-3", 2)] {
        let assignments = vec![Assignment {
            pod: "p".into(),
            resource: "nvidia.com/gpu".into(),
            id: id.into(),
            ..Default::default()
        }];
        let checkpoint = Some(Checkpoint { assignments, ..Checkpoint::default() });
        let proposal = plan(&Observed { checkpoint, ..idle("", two) }, &History::default());
        let planned = &proposal.plan.devices;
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
