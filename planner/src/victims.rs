//! Chooses the pods that must leave one node before a waiting pod fits there: the fewest, of the
//! lowest rank.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use shardgate_core::hold::{Hold, Purpose};

use crate::Ground;
use crate::forecast::Forecast;
use crate::objects::{Amounts, Need, Pod, Resources};
use crate::occupants::Occupant;
use crate::placement::{Judge, Placement};
use crate::room::{Access, DeviceRoom, NodeRoom};
use crate::waiting::Waiting;

/// The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Idle,
    Priority(i32),
}

#[derive(Clone, Copy)]
pub(crate) struct Victim<'a> {
    pub(crate) pod: &'a Pod,
    pub(crate) rank: Rank,
    /// Its index among the node's occupants.
    pub(crate) occupant: usize,
    /// In thousandths of a device.
    size: u32,
}

/// A place, once its victims and the pods that are leaving anyway have gone.
pub(crate) struct Clearance<'a> {
    pub(crate) room: usize,
    pub(crate) placement: Placement<'a>,
    pub(crate) victims: Vec<Victim<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Search<'s, 'a> {
    pub(crate) waiting: &'s Waiting<'a>,
    pub(crate) judge: Judge<'s>,
    /// Returns `None` for a pod that must stay.
    pub(crate) rank: &'s dyn Fn(&Pod) -> Option<Rank>,
    /// Whether all of these may be evicted together.
    pub(crate) allows: &'s dyn Fn(&[Victim<'_>]) -> bool,
}

/// A search on one node.
struct NodeSearch<'s, 'a> {
    search: Search<'s, 'a>,
    /// Without the pods that are leaving.
    room: NodeRoom<'a>,
    occupants: &'s [Occupant<'a>],
}

impl<'a> Search<'_, 'a> {
    pub(crate) fn on(self, forecast: &Forecast<'_, 'a>, number: usize) -> Option<Clearance<'a>> {
        let room = &forecast.rooms[number];
        let occupants = &forecast.occupants[number];
        if !self.waiting.may_run_on(room.node) {
            return None;
        }
        let search = NodeSearch { search: self, room: once_left(room, occupants), occupants };
        let victims = search.victims()?;
        Some(Clearance { room: room.number, placement: search.place_without(&victims)?, victims })
    }
}

impl Victim<'_> {
    pub(crate) fn ground(&self) -> Ground {
        if self.rank == Rank::Idle { Ground::Idle } else { Ground::LowerPriority }
    }
}

impl Clearance<'_> {
    /// The highest among its victims.
    pub(crate) fn rank(&self) -> Option<Rank> {
        harm(&self.victims).0
    }

    pub(crate) fn has_cheaper_victims_than(&self, other: &Self) -> bool {
        (self.rank(), self.victims.len()) < (other.rank(), other.victims.len())
    }

    pub(crate) fn hold(
        &self,
        forecast: &Forecast<'_, '_>,
        waiting: &Waiting<'_>,
        purpose: Purpose,
    ) -> Hold {
        let mut positions = BTreeSet::from_iter(self.placement.positions());
        // A hold cannot keep a whole device from other whole-device pods, but it is still confirmed.
        if positions.is_empty() {
            let victims = self.victims.iter().map(|it| &forecast.occupants[self.room][it.occupant]);
            positions.extend(victims.flat_map(|it| &it.parts).map(|part| part.position));
        }
        let devices = &forecast.rooms[self.room].node.devices;
        let priority = waiting.pod.priority;
        // An idle victim's replacement may have a higher priority.
        let highest = self.victims.iter().map(|it| it.pod.priority).fold(priority, i32::max);
        let admits_equals = purpose == Purpose::Placement && !waiting.is_for_whole_devices();
        Hold {
            pod: waiting.pod.uid.clone(),
            priority,
            devices: positions.into_iter().map(|it| devices[it].name.clone()).collect(),
            min_priority: if admits_equals { priority } else { highest.saturating_add(1) },
            key: waiting.hold_selector().map(|selector| selector.key.clone()),
            purpose,
        }
    }

    /// The lowest is the best.
    pub(crate) fn cost(&self) -> impl Ord + use<> {
        let Placement { siblings, unreserved, .. } = &self.placement;
        let (rank, count, size) = harm(&self.victims);
        let oldest = self.victims.iter().map(|victim| victim.pod.bound).min();
        (rank, count, *siblings, size, unreserved.len(), Reverse(oldest))
    }
}

/// The room once the pods that are leaving have gone.
pub(crate) fn once_left<'a>(room: &NodeRoom<'a>, occupants: &[Occupant<'_>]) -> NodeRoom<'a> {
    let mut room = room.clone();
    occupants.iter().filter(|it| it.is_leaving).for_each(|it| it.vacate(&mut room));
    room
}

impl<'a> NodeSearch<'_, 'a> {
    fn victims(&self) -> Option<Vec<Victim<'a>>> {
        let fits = |victims: &[Victim<'a>]| self.place_without(victims).is_some();
        if fits(&[]) {
            return Some(Vec::new());
        }
        // A higher rank is touched only if all of the lower ones are not enough.
        let candidates = self.candidates();
        let ends = candidates.chunk_by(|a, b| a.rank == b.rank).scan(0, |end, tier| {
            *end += tier.len();
            Some(*end)
        });
        let mut victims =
            ends.map(|end| &candidates[..end]).filter(|it| fits(it)).find_map(|all| {
                // More may have to go, for their processors or memory.
                self.fewest(all, self.for_devices(all), fits)
            })?;
        victims.sort_by_key(|victim| (victim.rank, victim.size));
        for position in (0..victims.len()).rev() {
            let spared = victims.remove(position);
            if !fits(&victims) {
                victims.insert(position, spared);
            }
        }
        Some(victims)
    }

    /// By rank and then by size. Of two that are alike, the younger has less work to lose.
    fn candidates(&self) -> Vec<Victim<'a>> {
        let candidate = |(occupant, it): (usize, &Occupant<'a>)| {
            let pod = it.evictable()?;
            let rank = (self.search.rank)(pod)?;
            let devices = &self.room.node.devices;
            let parts = it.parts.iter().map(|it| it.amounts.fraction_of(&devices[it.position]));
            let victim = Victim { pod, rank, occupant, size: (parts.sum::<f64>() * 1e3) as u32 };
            (self.search.allows)(&[victim]).then_some(victim)
        };
        let mut all = Vec::from_iter(self.occupants.iter().enumerate().filter_map(candidate));
        all.sort_by_key(|victim| (victim.rank, victim.size, Reverse(victim.pod.bound)));
        all
    }

    /// Clears the cheapest device for each one that the pod needs, as far as that goes.
    fn for_devices(&self, candidates: &[Victim<'a>]) -> Vec<Victim<'a>> {
        let Waiting { pod, demands, .. } = self.search.waiting;
        let needs = demands.iter().map(|it| Vec::from_iter(it.needs.iter().map(Some)));
        let mut groups = Vec::from_iter(needs);
        if groups.is_empty() {
            let counts = self.room.devices.iter().map(|it| pod.requests.get(&it.device.resource));
            let count = counts.max().unwrap_or(0).clamp(0, self.room.devices.len() as i64);
            groups.push(vec![None; count as usize]);
        }
        let mut room = self.room.clone();
        let mut victims = Vec::new();
        for group in groups {
            let mut positions = Vec::from_iter(0..room.devices.len());
            for need in group {
                let options = positions.iter().filter_map(|position| {
                    Some((*position, self.clear(&room, *position, need, candidates, &victims)?))
                });
                let Some((position, more)) = options.min_by_key(|(_, all)| harm(all)) else {
                    break;
                };
                positions.retain(|other| *other != position);
                more[victims.len()..].iter().for_each(|it| self.vacate(it, &mut room));
                victims = more;
                let device = &mut room.devices[position];
                device.take(self.wanted_of(device, need).unwrap_or_default());
                if std::mem::replace(&mut device.access, Access::Reserved) != Access::Reserved {
                    room.free.subtract(&Resources::of_reservation(&device.device.resource));
                }
            }
        }
        victims
    }

    /// Adds to `chosen` the victims that make room on one device. No `need` means all of it.
    fn clear(
        &self,
        room: &NodeRoom<'a>,
        position: usize,
        need: Option<&Need>,
        candidates: &[Victim<'a>],
        chosen: &[Victim<'a>],
    ) -> Option<Vec<Victim<'a>>> {
        let device = room.devices[position];
        // A device that seems free may be spoken for.
        let is_taken = device.access != Access::Reserved
            && device.is_empty()
            && room.free.get(&device.device.resource) <= 0;
        if device.access > Access::Free || is_taken {
            return None;
        }
        (self.search.judge)(room, position)?;
        let mut here = candidates.to_vec();
        here.retain(|victim| self.occupants[victim.occupant].is_on(position));
        self.fewest(&here, chosen.to_vec(), |victims| {
            let gone =
                victims[chosen.len()..].iter().flat_map(|it| &self.occupants[it.occupant].parts);
            let gone = gone.filter(|part| part.position == position);
            let used = gone.fold(device.used, |used, part| used.minus(part.amounts));
            self.wanted_of(&DeviceRoom { used, ..device }, need).is_some()
        })
    }

    /// What the pod would take of a device, if that has room.
    fn wanted_of(&self, room: &DeviceRoom<'_>, need: Option<&Need>) -> Option<Amounts> {
        let Some(need) = need else {
            let is_wanted = self.search.waiting.pod.requests.get(&room.device.resource) > 0;
            return (is_wanted && room.is_empty()).then_some(Amounts::WHOLE);
        };
        need.on(room.device, room.used)
    }

    /// Adds candidates to `victims` until they suffice.
    ///
    /// It takes as few of the highest rank as will do beside all of the lower ranks, and then goes
    /// down. In a rank it takes the largest, until a smaller one is enough.
    fn fewest(
        &self,
        candidates: &[Victim<'a>],
        mut victims: Vec<Victim<'a>>,
        suffice: impl Fn(&[Victim<'a>]) -> bool,
    ) -> Option<Vec<Victim<'a>>> {
        let mut lower = candidates.to_vec();
        lower.retain(|it| victims.iter().all(|victim| victim.occupant != it.occupant));
        while let Some(top) = lower.last().map(|victim| victim.rank) {
            let mut tier = lower.split_off(lower.partition_point(|victim| victim.rank < top));
            while !suffice(&[&victims[..], &lower].concat()) {
                tier.retain(|it| (self.search.allows)(&[&victims[..], &[*it]].concat()));
                let enough =
                    tier.iter().position(|it| suffice(&[&victims[..], &lower, &[*it]].concat()));
                let largest = tier.iter().position(|it| it.size == tier[tier.len() - 1].size);
                victims.push(tier.remove(enough.or(largest)?));
            }
        }
        suffice(&victims).then_some(victims)
    }

    fn place_without(&self, victims: &[Victim<'a>]) -> Option<Placement<'a>> {
        let mut room = self.room.clone();
        victims.iter().for_each(|victim| self.vacate(victim, &mut room));
        Placement::find(&room, self.search.waiting, self.search.judge)
    }

    fn vacate(&self, victim: &Victim<'_>, room: &mut NodeRoom<'_>) {
        self.occupants[victim.occupant].vacate(room);
    }
}

/// The highest rank, the number and the size of these victims.
fn harm(victims: &[Victim<'_>]) -> (Option<Rank>, usize, u32) {
    let rank = victims.iter().map(|victim| victim.rank).max();
    (rank, victims.len(), victims.iter().map(|victim| victim.size).sum())
}
