//! Picks the devices for one container. The best set of devices is the one that, in this order:
//!
//! 1. has the closest pairs: partitions of one card, then linked devices, then NUMA neighbours;
//! 2. suits the rule's `placement` best;
//! 3. leaves the closest pairs for later containers. A pair counts once for each container that
//!    could still get a shard of both.
//!
//! For example, if one NUMA node has four free devices and the other two, a request for one or two
//! is served from the second, so that a request for four still fits on the first.

use std::cmp::Reverse;

use crate::model::Device;

/// Every set is tried if there are at most as many as of 8 devices among 16.
const MAX_SETS: usize = 12_870;
/// Beyond that, sets are grown greedily, from as many first devices as these steps allow.
const MAX_STEPS: usize = 1 << 22;

/// Each weight is more than the sum of the next one over all pairs of 256 devices.
const SAME_CARD: u64 = 1 << 32;
const LINKED: u64 = 1 << 16;
const SAME_NUMA_NODE: u64 = 1;

pub(super) struct Contender<'a> {
    pub(super) device: &'a Device,
    pub(super) free: usize,
    /// How badly it suits the rule's `placement`.
    pub(super) cost: usize,
    /// Whether the container already has one of its shards.
    pub(super) is_taken: bool,
}

/// Adds up to `count` devices to those that are taken, and returns which are taken then.
pub(super) fn best_devices(candidates: &[Contender<'_>], count: usize) -> Vec<bool> {
    let is_open =
        |position: &usize| !candidates[*position].is_taken && candidates[*position].free > 0;
    let open = Vec::from_iter((0..candidates.len()).filter(is_open));
    if count >= open.len() {
        return candidates.iter().map(|it| it.is_taken || it.free > 0).collect();
    }
    let row =
        |a: &Contender<'_>| candidates.iter().map(|b| closeness(a.device, b.device)).collect();
    let search = Search { candidates, closeness: candidates.iter().map(row).collect() };
    let start = Selection {
        taken: candidates.iter().map(|it| it.is_taken).collect(),
        free: candidates.iter().map(|it| it.free).collect(),
        score: Score::default(),
    };
    let best = if has_few_sets(open.len(), count) {
        search.exhaustive(start, &open, count)
    } else {
        search.greedy(&start, &open, count)
    };
    best.map(|selection| selection.taken).unwrap_or(vec![false; candidates.len()])
}

fn closeness(a: &Device, b: &Device) -> u64 {
    let ties = [
        (a.pci_address.is_some() && a.pci_address == b.pci_address, SAME_CARD),
        (a.peers.contains(&b.index) || b.peers.contains(&a.index), LINKED),
        (a.numa_nodes.iter().any(|node| b.numa_nodes.contains(node)), SAME_NUMA_NODE),
    ];
    ties.into_iter()
        .filter(|(holds, _)| *holds && a.index != b.index)
        .map(|(_, weight)| weight)
        .sum()
}

fn has_few_sets(devices: usize, count: usize) -> bool {
    let next =
        |sets: usize, step| Some(sets * (devices - step) / (step + 1)).filter(|it| *it <= MAX_SETS);
    (0..count.min(devices - count)).try_fold(1, next).is_some()
}

/// The least is the best.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    closeness: Reverse<u64>,
    cost: usize,
    /// The closeness of the pairs that later containers lose.
    loss: u64,
}

#[derive(Clone)]
struct Selection {
    taken: Vec<bool>,
    free: Vec<usize>,
    score: Score,
}

struct Search<'a> {
    candidates: &'a [Contender<'a>],
    closeness: Vec<Vec<u64>>,
}

impl Search<'_> {
    fn exhaustive(&self, selection: Selection, open: &[usize], count: usize) -> Option<Selection> {
        if count == 0 {
            return Some(selection);
        }
        let starting_with = |first: usize| {
            self.exhaustive(self.add(&selection, open[first]), &open[first + 1..], count - 1)
        };
        (0..=open.len() - count).filter_map(starting_with).min_by_key(|it| it.score)
    }

    /// Taking the least loss at each step would scatter a large set over nearly full cards, so each
    /// set is also grown towards the most room.
    fn greedy(&self, start: &Selection, open: &[usize], count: usize) -> Option<Selection> {
        let grow = |first: usize, towards_room: bool| {
            (1..count).try_fold(self.add(start, first), |selection, _| {
                let rest = open.iter().filter(|device| !selection.taken[**device]);
                let next = rest.min_by_key(|device| {
                    let score = self.score_with(&selection, **device);
                    Score {
                        loss: if towards_room { u64::MAX - score.loss } else { score.loss },
                        ..score
                    }
                })?;
                Some(self.add(&selection, *next))
            })
        };
        let starts = (MAX_STEPS / (2 * count * open.len() * self.candidates.len())).max(1);
        let firsts = open.iter().step_by(open.len().div_ceil(starts));
        let sets = firsts.flat_map(|first| [grow(*first, false), grow(*first, true)]);
        sets.flatten().min_by_key(|it| it.score)
    }

    fn add(&self, selection: &Selection, device: usize) -> Selection {
        let mut larger =
            Selection { score: self.score_with(selection, device), ..selection.clone() };
        larger.taken[device] = true;
        larger.free[device] -= 1;
        larger
    }

    fn score_with(&self, Selection { taken, free, score }: &Selection, device: usize) -> Score {
        let mut score = Score { cost: score.cost + self.candidates[device].cost, ..*score };
        for (other, closeness) in self.closeness[device].iter().enumerate() {
            if taken[other] {
                score.closeness.0 += closeness;
            }
            // A pair serves as many containers as its fuller device has free shards.
            if free[device] <= free[other] {
                score.loss += closeness;
            }
        }
        score
    }
}
