use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::plan::resource::resources;
use crate::plan::tests::plan_once;

/// Devices `a` to `d`, with four shards each and these appendices.
fn wired(placement: &str, appendices: [&str; 4]) -> ServedResource {
    let config = format!("devices: [{{shards: 4, placement: {placement}}}]");
    let entry = |((index, uuid), appendix)| {
        format!(
            "- {{manufacturer: nvidia, index: {index}, uuid: {uuid}, appendix: {{{appendix}}}}}\n"
        )
    };
    let inventory = String::from_iter(('a'..).enumerate().zip(appendices).map(entry));
    resources(&plan_once(&config, &inventory).plan.devices).pop_first().unwrap().1
}

fn resource(placement: &str) -> ServedResource {
    wired(placement, [""; 4])
}

fn ids(short: &str) -> Vec<String> {
    short.split_whitespace().map(|id| format!("{}::{}", &id[..1], &id[1..])).collect()
}

#[test]
fn several_devices_come_from_the_best_linked_set() {
    let resource =
        wired("spread", ["numa: 0", "numa: 1, peers: [3]", "numa: 0", "numa: 2, peers: [1]"]);
    let cases = [
        ("a1 a2 b1 c1 c2 d1", "", 1, "a1"),
        ("a1 a2 b1 c1 c2 d1", "", 2, "b1 d1"),
        ("a1 b1 c1", "", 2, "a1 c1"),
        ("a1 b1 c1 d1", "c1", 2, "c1 a1"),
    ];
    for (available, must, size, expected) in cases {
        assert_eq!(
            prefer(&resource, &ids(available), &ids(must), size),
            ids(expected),
            "{available}"
        );
    }
}

#[test]
fn follows_the_placement() {
    let cases = [
        ("spread", "a4 b2 b3 b4 c3 c4", "", 1, "b2"),
        ("pack", "a4 b2 b3 b4 c3 c4", "", 1, "a4"),
        ("spread", "a4 b1 b2 b3 b4", "", 2, "b1 a4"),
        ("pack", "a3 a4 b1 b2 b3 b4", "", 2, "a3 b1"),
        ("spread", "b4 b3 b2", "", 2, "b2 b3"),
        ("spread", "a1 a2 a3 a4 b4", "a3", 2, "a3 b4"),
        ("spread", "z1 a1", "", 2, "a1"),
    ];
    for (placement, available, must, size, expected) in cases {
        let chosen = prefer(&resource(placement), &ids(available), &ids(must), size);
        assert_eq!(chosen, ids(expected), "{placement} {available}");
    }
}

proptest! {
    #[test]
    fn uses_as_many_devices_as_it_can(
        placement in "spread|pack",
        available in prop::collection::hash_set("[a-d]::[1-4]", 1..14),
        (must, size) in (0..4usize, 1..14usize),
    ) {
        let available = Vec::from_iter(available);
        let size = size.min(available.len());
        let must = &available[..must.min(size)];
        let chosen = prefer(&resource(&placement), &available, must, size);

        let devices = |ids: &[String]| BTreeSet::from_iter(ids.iter().map(|id| &id[..1])).len();
        prop_assert_eq!(BTreeSet::from_iter(&chosen).len(), size);
        prop_assert!(chosen.starts_with(must) && chosen.iter().all(|id| available.contains(id)));
        prop_assert_eq!(devices(&chosen), devices(&available).min(devices(must) + size - must.len()));
    }
}

/// A device of a generated node. Its shards from 1 to `free` are free.
#[derive(Clone, Debug)]
struct Wiring {
    card: u8,
    numa: Option<u8>,
    peers: Vec<usize>,
    free: usize,
}

/// The node's one resource, and its free IDs.
fn node(rule: &str, devices: &[Wiring]) -> (ServedResource, Vec<String>) {
    let entry = |(index, Wiring { card, numa, peers, .. }): (usize, &Wiring)| {
        let numa = numa.map_or(-1, i16::from);
        let appendix = format!("{{bdf: c{card}, numa: {numa}, peers: {peers:?}}}");
        format!(
            "- {{manufacturer: nvidia, index: {index}, uuid: d{index}, memory: 99, appendix: {appendix}}}\n"
        )
    };
    let config = format!("{{slices: {{s: {{memory: 30%}}}}, devices: [{{{rule}}}]}}");
    let proposal = plan_once(&config, &String::from_iter(devices.iter().enumerate().map(entry)));
    let resource = resources(&proposal.plan.devices).pop_first().unwrap().1;
    let free = resource
        .members
        .iter()
        .zip(devices)
        .flat_map(|(it, device)| it.shards.iter().take(device.free));
    let free = free.map(|listed| listed.shard.id.clone()).collect();
    (resource, free)
}

fn devices_of(resource: &ServedResource, ids: &[String]) -> BTreeSet<usize> {
    ids.iter().map(|id| resource.place(id).unwrap().member).collect()
}

/// The pairs on one card, with a link and on one NUMA node, each counted `times(a, b)`.
fn pairs(devices: &[Wiring], times: impl Fn(usize, usize) -> usize) -> [usize; 3] {
    let mut counts = [0; 3];
    for (a, b) in (0..devices.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
        let (first, second) = (&devices[a], &devices[b]);
        let is_linked = first.peers.contains(&b) || second.peers.contains(&a);
        let ties = [
            first.card == second.card,
            is_linked,
            first.numa.is_some() && first.numa == second.numa,
        ];
        for (count, holds) in counts.iter_mut().zip(ties) {
            *count += if holds { times(a, b) } else { 0 };
        }
    }
    counts
}

fn wirings() -> impl Strategy<Value = Vec<Wiring>> {
    let wiring =
        (0..12u8, prop::option::of(0..3u8), prop::collection::vec(0..8usize, 0..3), 0..4usize);
    prop::collection::vec(
        wiring.prop_map(|(card, numa, peers, free)| Wiring { card, numa, peers, free }),
        1..9,
    )
}

proptest! {
    #[test]
    fn no_other_set_of_devices_is_better(
        devices in wirings(),
        (mode, shards) in prop::sample::select(&[
            ("mode: whole", 1),
            ("shards: 3", 3),
            ("mode: sliced, slices: [s, s, s], enforcer: {required: false}", 3),
        ][..]),
        placement in "spread|pack",
        (must, size) in (0..2usize, 1..6usize),
    ) {
        let (resource, available) = node(&format!("{mode}, placement: {placement}"), &devices);
        let size = size.min(devices_of(&resource, &available).len());
        let must = &available[..must.min(size)];
        let chosen = devices_of(&resource, &prefer(&resource, &available, must, size));

        let free = |device: usize| devices[device].free.min(shards);
        let merit = |set: &BTreeSet<usize>| {
            let left = |device| free(device) - usize::from(set.contains(&device));
            let fit = |device: &usize| if placement == "pack" { shards - free(*device) } else { free(*device) };
            let together = pairs(&devices, |a, b| usize::from(set.contains(&a) && set.contains(&b)));
            (together, set.iter().map(fit).sum::<usize>(), pairs(&devices, |a, b| left(a).min(left(b))))
        };
        let sets = (0..1 << devices.len())
            .map(|bits| BTreeSet::from_iter((0..devices.len()).filter(|device| bits >> device & 1 == 1)))
            .filter(|set| set.len() == size && set.iter().all(|device| free(*device) > 0))
            .filter(|set| set.is_superset(&devices_of(&resource, must)));
        prop_assert_eq!(Some(merit(&chosen)), sets.map(|set| merit(&set)).max());
    }
}

#[test]
fn partitions_come_from_the_fullest_card_that_has_enough() {
    // Eight cards of eight, all linked. The third has five partitions left, and the sixth three.
    let wiring = |index: usize| Wiring {
        card: (index / 8) as u8,
        numa: Some((index / 32) as u8),
        peers: (0..64).collect(),
        free: usize::from(!matches!(index, 16..19 | 40..45)),
    };
    let (resource, available) = node("mode: whole", &Vec::from_iter((0..64).map(wiring)));
    for (size, cards) in [(1, &[5][..]), (3, &[5]), (4, &[2]), (8, &[4]), (16, &[4, 6])] {
        let chosen = devices_of(&resource, &prefer(&resource, &available, &[], size));
        assert_eq!(chosen.len(), size);
        assert_eq!(
            Vec::from_iter(BTreeSet::from_iter(chosen.iter().map(|it| it / 8))),
            cards,
            "{size}"
        );
    }
}
