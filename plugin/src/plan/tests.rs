//! A node through a series of events, as a table.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shardgate_core::config::{Allocation, Config};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::reservation::{DeviceState, DynamicDevice};

use super::ledger::Ledger;
use super::node::{History, Proposal, plan};
use super::placement::shortlist;
use super::resources;
use crate::model::{Assignment, DeviceFiles, DeviceWithFiles, Reservation, Stage, WriteFailure};
use crate::observe::Observed;
use crate::observe::assignments::Checkpoint;
use crate::observe::cluster::LivePod;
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
/// and `!` if it is retired. A capacity is `claims`, its number of holders, `+` if claims may have
/// it, and what the planner is told. Then come the codes, `awaited` and `rejected`, where they apply.
///
/// The holder of an ID has ended, unless a fact says what it is now. It is the reservation `r`, or
/// after the fact `pod` another pod.
fn check(rows: &[(&str, &str, &str)]) {
    let config =
        |rule| format!("{{slices: {{big: {{memory: 2Gi, cores: 1%}}}}, devices: [{{{rule}}}]}}");
    let mut in_use = Arc::new(Config::default());
    let mut history = History::default();
    for (pass, (rule, facts, expected)) in (0..).zip(rows) {
        let has = |word| facts.split(' ').any(|fact| fact == word);
        let holder = if has("pod") { "p" } else { "r" };
        let held =
            facts.split(' ').filter_map(|fact| fact.split_once('=')).map(|(name, id)| Assignment {
                pod: holder.into(),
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
        observed.dra.claimed.extend(has("claim").then(|| "nvidia/a".into()));
        let name = devices(ONE_GPU)[0].0.published_name();
        observed.dra.published =
            Some(has("published").then_some((name, None)).into_iter().collect());
        let reservation = (!has("pod")).then(|| Reservation {
            is_released: has("released"),
            is_ending: has("ending"),
            wanted: None,
        });
        let pod = LivePod { name: holder.into(), reservation, ..LivePod::default() };
        if !has("no-pods") {
            let is_live = has("live") || has("released") || has("ending");
            observed.pods = is_live.then(|| (holder.to_owned(), pod)).into_iter().collect();
        }
        let proposal = plan(&observed, &history);
        assert_eq!(outcome(&proposal), *expected, "pass {pass}");
        let needs_taint = proposal.plan.devices.iter().any(|device| device.needs_taint());
        assert_eq!(needs_taint, expected.contains('?'), "pass {pass}");
        if proposal.plan.devices.iter().any(|device| device.is_reserved()) && !has("pod") {
            assert_eq!(proposal.plan.holdings, [], "pass {pass}");
        }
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
        if let Some(capacity) = &device.offer.capacity {
            let retired = if capacity.is_retired { "!" } else { "" };
            let open = if capacity.is_open { "+" } else { "" };
            words.push(format!("claims{}{retired}{open}", capacity.terms.holders));
            let DynamicDevice { state, reservation, .. } = &proposal.dynamic[0];
            words.push(format!("{state:?}").to_lowercase());
            words.extend(reservation.as_ref().map(|name| format!("by {name}")));
        }
        words.extend(device.offer.shards.iter().map(|listed| {
            let (resource, id) = listed.shard.key();
            let of_claims = device.offer.capacity.as_ref().map_or(Stage::Active, |it| it.id);
            let stage = if listed.stage == Stage::Active { of_claims } else { listed.stage };
            assert!(stage != Stage::Retired || !device.is_healthy(listed));
            let mark = match stage {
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
fn a_dynamic_device_is_open_to_claims_only_while_a_reservation_holds_it() {
    check(&[
        ("mode: whole", "gpu=a::1 pod live", "gpu1"),
        (DYNAMIC, "gpu=a::1 pod live", "claims2 whole gpu1"),
        (DYNAMIC, "gpu=a::1 pod", "claims2 free gpu1"),
        (DYNAMIC, "gpu=a::1", "claims2 free gpu1"),
        (DYNAMIC, "gpu=a::1 live restart", "claims2+ reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 published claim no-pods", "claims2+ reserved gpu1"),
        (DYNAMIC, "published claim unreadable", "claims2+ reserved gpu1"),
        (DYNAMIC, "live published claim unreadable", "claims2+ reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 released published claim", "claims2+ reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 released published", "claims2 reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 released", "claims2 withdrawn by r gpu1"),
        (DYNAMIC, "gpu=a::1", "claims2 free gpu1"),
        ("mode: whole", "", "gpu1"),
    ]);
}

#[test]
fn claims_that_outlast_their_reservation_keep_the_id_retired() {
    check(&[
        (DYNAMIC, "gpu=a::1 live", "claims2+ reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 ending published claim", "claims2+ reserved by r gpu1?"),
        (DYNAMIC, "gpu=a::1 ending published claim taint", "claims2+ reserved gpu1!"),
        (DYNAMIC, "gpu=a::1 published claim restart", "claims2+ reserved gpu1!"),
        (DYNAMIC, "published claim lost", "claims2+ reserved gpu1!"),
        ("mode: whole", "published claim", "claims1!+ reserved"),
        (DYNAMIC, "", "claims1!+ reserved"),
        (DYNAMIC, "", "claims1!+ reserved"),
        (DYNAMIC, "", "claims2 free gpu1"),
    ]);
}

#[test]
fn after_a_forced_deletion_the_id_returns_only_once_the_device_is_withdrawn() {
    check(&[
        (DYNAMIC, "gpu=a::1 live", "claims2+ reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 published", "claims2+ reserved gpu1!"),
        (DYNAMIC, "gpu=a::1 published", "claims2+ reserved gpu1!"),
        (DYNAMIC, "gpu=a::1 published", "claims2 reserved gpu1!"),
        (DYNAMIC, "gpu=a::1 published", "claims2 reserved gpu1!"),
        (DYNAMIC, "gpu=a::1", "claims2 withdrawn gpu1!"),
        (DYNAMIC, "gpu=a::1", "claims2 free gpu1"),
    ]);
}

#[test]
fn an_empty_device_is_withdrawn_without_the_taint_when_its_reservation_is_evicted() {
    check(&[
        (DYNAMIC, "gpu=a::1 live", "claims2+ reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 ending published", "claims2 reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 ending", "claims2 withdrawn by r gpu1"),
    ]);
}

#[test]
fn a_claim_that_comes_too_late_waits_for_the_pod_that_has_its_device_whole() {
    check(&[
        (DYNAMIC, "gpu=a::1 pod live claim", "claims2 whole gpu1! awaited"),
        (DYNAMIC, "gpu=a::1 pod claim", "claims2 reserved gpu1! awaited"),
        (DYNAMIC, "claim", "claims2+ reserved gpu1!"),
    ]);
}

#[test]
fn a_device_is_never_both_dynamic_and_shared() {
    check(&[
        ("shards: 1", "", "shared1"),
        (DYNAMIC, "gpu.shared=a::1 taint", "shared1!"),
        (DYNAMIC, "gpu.shared=a::1", "shared1! awaited"),
        (DYNAMIC, "", "shared1!"),
        (DYNAMIC, "", "shared1!"),
        (DYNAMIC, "", "claims2 free gpu1"),
        (&DYNAMIC.replace('2', "1"), "claim", "claims1+ reserved gpu1!"),
        (DYNAMIC, "claim", "claims2+ reserved gpu1!"),
        ("shards: 1", "claim restart taint", "claims2!+ reserved gpu1!"),
        ("shards: 1", "claim", "claims2!+ reserved gpu1!"),
        ("shards: 1", "claim lost", "claims2!+ reserved gpu1!"),
        ("shards: 1", "claim", "claims1!+ reserved"),
        ("shards: 1", "", "claims1!+ reserved"),
        ("shards: 1", "", "claims1!+ reserved"),
        ("shards: 1", "", "shared1"),
    ]);
}

#[test]
fn claims_drain_before_their_terms_change_or_their_device_goes() {
    check(&[
        (DYNAMIC, "gpu=a::1 live claim", "claims2+ reserved by r gpu1"),
        (DYNAMIC, "gpu=a::1 live claim cordon", "claims2!+ reserved by r gpu1? cordoned"),
        (DYNAMIC, "gpu=a::1 live claim", "claims2+ reserved by r gpu1"),
        ("mode: dynamic", "gpu=a::1 live claim", "claims2!+ reserved by r gpu1"),
        ("mode: dynamic", "gpu=a::1 live", "claims2!+ reserved by r gpu1"),
        ("mode: dynamic", "gpu=a::1 live", "claims2!+ reserved by r gpu1"),
        ("mode: dynamic", "gpu=a::1 live", "claims1+ reserved by r gpu1"),
        ("mode: dynamic", "gone claim", "claims1!+ reserved gpu1! device-gone"),
        ("mode: dynamic", "gone claim", "claims1!+ reserved device-gone"),
        ("mode: dynamic", "gone", ""),
    ]);
}

#[test]
fn dynamic_devices_join_the_whole_ones_whatever_their_claims_are_injected_by() {
    let config = "devices:
      - {match: {index: 0}, mode: dynamic, allocation: opaque}
      - {match: {index: 1}, mode: whole, allocation: env, placement: pack}
      - {mode: dynamic, allocation: cdi}";
    let gpu = |index| json!({"manufacturer": "amd", "index": index, "uuid": format!("u{index}")});
    let plan = plan_once(config, &json!([gpu(0), gpu(1), gpu(2)]).to_string()).plan;
    assert_eq!(plan.mistake(), None);
    let resource = &resources(&plan.devices)["amd.com/gpu"];
    let mut shards = resource.members.iter().map(|member| &member.shards[0].shard);
    assert!(shards.all(|shard| shard.terms.policy.allocation == Allocation::Env));

    let ids = ["u0::1", "u1::1", "u2::1"].map(str::to_owned);
    let wanting = |index: Option<usize>| Reservation {
        wanted: index.map(|index| plan.devices[index].layout.device.published_name()),
        ..Reservation::default()
    };
    for (size, reservation, claimed, expected) in [
        (1, None, 9, "u1::1"),
        (1, Some(wanting(Some(2))), 9, "u2::1"),
        (1, Some(wanting(Some(2))), 2, "u0::1"),
        (1, Some(wanting(None)), 9, "u0::1 u2::1"),
        (1, Some(wanting(None)), 0, "u2::1"),
        (2, None, 2, "u1::1 u0::1"),
        (3, None, 0, "u1::1 u2::1 u0::1"),
    ] {
        let best =
            shortlist(resource, &ids, size, reservation.as_ref(), |device| device.index == claimed);
        assert_eq!(best.join(" "), expected);
    }
}

#[test]
fn dynamic_devices_get_a_name_of_their_own_where_the_plain_one_means_replicas() {
    let config = "devices: [{match: {index: 7}, resource: nvidia.com/gpu}, {mode: dynamic}]";
    let proposal = plan_once(config, ONE_GPU);
    assert_eq!(*proposal.dynamic[0].resource, "nvidia.com/gpu.dynamic");
    assert!(resources(&proposal.plan.devices).contains_key("nvidia.com/gpu.dynamic"));
}

#[test]
fn the_capacity_that_a_release_stored_as_shards_is_read() {
    let text = std::fs::read_to_string("../tests/stored/0.2.0/state/ledger.json").unwrap();
    for (stage, is_retired) in [("active", false), ("leaving", true), ("retired", true)] {
        let ledger: Ledger = serde_json::from_str(&text.replace("active", stage)).unwrap();
        assert_eq!([ledger.devices().count(), ledger.shards().count()], [7, 10]);
        let listed =
            ledger.devices().find_map(|device| ledger.listing(device).capacity.as_ref()).unwrap();
        assert_eq!((listed.terms.holders, listed.is_retired), (2, is_retired));
        assert_eq!((listed.custody.is_open, listed.custody.id), (true, Stage::Retired));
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
    let mut observed = idle(&config, ONE_GPU);
    observed.dra.claimed.insert("nvidia/a".into());
    let history = plan(&observed, &History::default()).history;
    observed.is_tainted = true;
    observed.node.cordon.push("0".into());
    let name = observed.devices[0].0.published_name();
    for (published, expected) in
        [(None, true), (Some([(name, None)].into()), true), (Some([].into()), false)]
    {
        observed.dra.published = published;
        let proposal = plan(&observed, &history);
        assert_eq!(describe(&proposal.plan.devices[0]).leaving, expected);
        assert!(proposal.injection.dynamic_mib.is_empty());
    }
}

#[test]
fn a_cordoned_device_that_lists_nothing_is_still_told_to_the_planner() {
    let mut observed = idle(&format!("devices: [{{{DYNAMIC}}}]"), ONE_GPU);
    let in_service = plan(&observed, &History::default()).dynamic.remove(0);
    observed.node.cordon.push("0".into());
    let state = DeviceState::Withdrawn;
    let expected = DynamicDevice { is_usable: false, is_unlisted: true, state, ..in_service };
    assert_eq!(plan(&observed, &History::default()).dynamic, [expected]);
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
