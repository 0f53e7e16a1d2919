//! The cluster as it will be, once the pods that came earlier in the queue have their places.

use std::cmp::Reverse;

use shardgate_core::text::Interned;

use crate::Snapshot;
use crate::cost::{Rivals, cost};
use crate::holds::Holds;
use crate::neighbours::Neighbours;
use crate::objects::{Need, Pod};
use crate::occupants::{self, Occupant};
use crate::placement::Placement;
use crate::request::NewReservation;
use crate::room::{Access, NodeRoom, Rooms};
use crate::timers::Timers;
use crate::victims::Clearance;
use crate::waiting::Waiting;

pub(crate) struct Forecast<'f, 'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) rooms: &'f mut Rooms<'a>,
    pub(crate) holds: &'f mut Holds,
    pub(crate) timers: &'f mut Timers,
    /// By the number of the room.
    pub(crate) occupants: Vec<Vec<Occupant<'a>>>,
    pub(crate) neighbours: Neighbours<'a>,
    /// The victims so far, which their disruption budgets do not count yet.
    pub(crate) victims: Vec<&'a Pod>,
    /// The largest that each room had at the start. In a full cluster this rules out most nodes.
    gaps_mib: Vec<u64>,
    rivals: Rivals<'a>,
    replicas: Vec<ExpectedReplica<'a>>,
}

#[derive(PartialEq)]
struct ExpectedReplica<'a> {
    controller: &'a Option<Interned>,
    room: usize,
    position: usize,
}

impl<'f, 'a> Forecast<'f, 'a> {
    pub(crate) fn new(
        snapshot: &'a Snapshot,
        rooms: &'f mut Rooms<'a>,
        holds: &'f mut Holds,
        timers: &'f mut Timers,
        waiting: &[&'a Pod],
    ) -> Self {
        Self {
            occupants: occupants::of_rooms(snapshot, rooms, timers),
            neighbours: Neighbours::new(snapshot),
            victims: Vec::new(),
            gaps_mib: rooms.iter().map(NodeRoom::largest_gap_mib).collect(),
            rivals: Rivals::among(waiting.iter().copied().filter(|pod| !pod.claims.is_empty())),
            replicas: Vec::new(),
            snapshot,
            rooms,
            holds,
            timers,
        }
    }

    /// The [`Judge`](crate::placement::Judge) for one pod.
    pub(crate) fn judge(
        &self,
        waiting: &Waiting<'_>,
        room: &NodeRoom<'_>,
        position: usize,
    ) -> Option<usize> {
        let node = &room.node.name;
        let device = &room.devices[position];
        let is_outranked = room.preemptor > Some(waiting.pod.priority);
        let cannot_reserve = match device.access {
            _ if waiting.is_for_whole_devices() => false,
            Access::Free => is_outranked || self.timers.is_node_paused(node),
            Access::Requested => is_outranked,
            _ => false,
        };
        if cannot_reserve
            || waiting.was_refused(node, Some(&device.device.name))
            || !self.holds.admit(room, position, waiting.pod.priority)
        {
            return None;
        }
        Some(if waiting.is_spread() {
            self.siblings(waiting.pod, room.number, position)
        } else {
            0
        })
    }

    /// The best place that needs no pod to end.
    pub(crate) fn free_place(&self, waiting: &Waiting<'a>) -> Option<Clearance<'a>> {
        let judge = |room: &NodeRoom<'_>, position| self.judge(waiting, room, position);
        let least_mib = waiting.needs().map(Need::least_mib).max().unwrap_or(0);
        let rooms = self.rooms.iter().filter(|room| {
            self.gaps_mib[room.number] >= least_mib && waiting.may_run_on(room.node)
        });
        let options =
            rooms.filter_map(|room| Some((room, Placement::find(room, waiting, &judge)?)));
        let (room, placement) = if waiting.is_for_whole_devices() {
            options.min_by_key(|(room, Placement { releases, .. })| {
                let kept = releases.iter().filter(|it| room.devices[**it].is_kept()).count();
                let is_nominated =
                    waiting.unscheduled.nominated_node.as_ref() == Some(&room.node.name);
                (!is_nominated, kept, releases.len())
            })?
        } else {
            // Apart from its replicas, with the fewest new reservations, by its preference, by cost.
            let ranked = options.map(|(room, it)| {
                let preference = Reverse(waiting.constraints.preference_for(room.node));
                let rank = (it.siblings, it.unreserved.len(), it.unrequested, preference);
                (rank, cost(room, waiting.pod, &it, &self.rivals), (room, it))
            });
            ranked.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?.2
        };
        Some(Clearance { room: room.number, placement, victims: Vec::new() })
    }

    /// Counts a pod into its place. Returns the reservations that it needs.
    pub(crate) fn commit(
        &mut self,
        waiting: &Waiting<'a>,
        place: &Clearance<'a>,
    ) -> Vec<NewReservation> {
        for victim in &place.victims {
            self.occupants[place.room][victim.occupant].is_leaving = true;
            self.victims.push(victim.pod);
        }
        if waiting.is_spread() {
            let controller = &waiting.pod.controller;
            let replica = |position| ExpectedReplica { controller, room: place.room, position };
            self.replicas.extend(place.placement.positions().map(replica));
        }
        let room = &mut self.rooms[place.room];
        self.neighbours.add(waiting.pod, room.node);
        place.placement.commit(room, waiting)
    }

    fn siblings(&self, pod: &Pod, room: usize, position: usize) -> usize {
        let controller = &pod.controller;
        let staying = self.occupants[room].iter().filter(|it| !it.is_leaving && it.is_on(position));
        let there = staying.flat_map(|it| it.pod).filter(|other| other.controller == *controller);
        let here = ExpectedReplica { controller, room, position };
        there.count() + self.replicas.iter().filter(|other| **other == here).count()
    }
}
