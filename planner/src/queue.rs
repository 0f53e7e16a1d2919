//! Goes through the waiting pods in the scheduler's order, and takes for each the first of these:
//!
//! 1. The room that is held for it, if no pod has to be evicted for that any more.
//! 2. Room that is free.
//! 3. Room that victims leave.
//! 4. A Pending reservation, and after a wait a hold on a device whose pods have overtaken it.
//!
//! Pods that wait for whole devices take their turn too, since a reservation outranks them and
//! would otherwise take what is theirs.

use std::time::Duration;

use ahash::HashSet;
use shardgate_core::hold::{Hold, Purpose};
use shardgate_core::text::Interned;

use crate::forecast::Forecast;
use crate::objects::Pod;
use crate::preemption::Preemption;
use crate::pursuit::{Pursuits, Resumed};
use crate::request::NewReservation;
use crate::status::{Obstacle, Status};
use crate::timers::{Condition, PATIENCE};
use crate::unpinned::{AwaitedDevice, Unpinned};
use crate::victims::Clearance;
use crate::waiting::Waiting;
use crate::{Action, NOTICE_DELAY, Notice, Plan, REMINDER, turn};

struct Queue<'f, 'a> {
    forecast: Forecast<'f, 'a>,
    preemption: Preemption<'a>,
    pursuits: Pursuits,
    unpinned: Unpinned<'a>,
    /// The namespaces of which a pod has a hold for its turn. Each gets only one at a time.
    turns: HashSet<&'a Interned>,
    /// A pod that is like one of these needs no search of its own.
    unplaced: Vec<Unplaced<'a>>,
}

struct Unplaced<'a> {
    waiting: Waiting<'a>,
    obstacle: Obstacle,
    wish: Option<AwaitedDevice<'a>>,
}

/// Adds the evictions and notices to `plan`. Returns the reservations that should be Pending.
pub(crate) fn serve<'a>(
    forecast: Forecast<'_, 'a>,
    pods: &[&'a Pod],
    reclaimable: HashSet<&'a Interned>,
    plan: &mut Plan<'a>,
) -> Vec<NewReservation> {
    let snapshot = forecast.snapshot;
    let mut queue = Queue {
        preemption: Preemption::new(&forecast.occupants, reclaimable),
        pursuits: Pursuits::new(pods),
        unpinned: Unpinned::new(&snapshot.config),
        turns: HashSet::default(),
        unplaced: Vec::new(),
        forecast,
    };
    for pod in pods {
        let held = queue.forecast.holds.take(&pod.uid);
        let setbacks = queue.forecast.timers.setbacks(&pod.uid);
        let waiting = Waiting::new(snapshot, &queue.forecast.neighbours, pod, setbacks);
        let Some(status) = waiting.and_then(|waiting| queue.serve(waiting, held)) else { continue };
        let is_urgent = matches!(status, Status::Evicting(_));
        let delay = if is_urgent { Duration::ZERO } else { NOTICE_DELAY };
        let condition = Condition::Waiting(pod.uid.clone(), status.clone());
        if queue.forecast.timers.recurs(condition, delay, REMINDER) {
            plan.notices.push(Notice::Waiting(pod, status));
        }
    }
    let Pursuits { evictions, reservations, .. } = queue.pursuits;
    plan.actions.extend(evictions.into_iter().map(Action::Evict));
    reservations.into_iter().chain(queue.unpinned.into_reservations()).collect()
}

impl<'a> Queue<'_, 'a> {
    /// Returns `None` if there is nothing to tell the pod's author.
    fn serve(&mut self, waiting: Waiting<'a>, held: Option<(usize, Hold)>) -> Option<Status> {
        let Self { forecast, preemption, pursuits, .. } = self;
        let uid = &waiting.pod.uid;
        // It may name a scheduler that does not exist.
        if waiting.is_untried()
            && forecast.timers.has_lasted(Condition::Untried(uid.clone()), PATIENCE)
        {
            return None;
        }
        if waiting.unscheduled.nominated_node.is_none() && forecast.timers.is_pod_paused(uid) {
            return Some(Status::NotEvicting(Obstacle::Stalled));
        }
        let mut alike = self.unplaced.iter().filter(|other| waiting.is_like(&other.waiting));
        if let (None, Some(Unplaced { obstacle, wish, .. })) = (&held, alike.next()) {
            forecast.timers.forgive(uid);
            wish.iter().for_each(|wish| self.unpinned.add(&waiting.pod.namespace, wish));
            return Some(Status::NotEvicting(*obstacle));
        }
        if waiting.is_for_whole_devices() && contend(forecast, &waiting) {
            self.unplaced.retain(|other| other.wish.is_none());
        }

        let mut unfinished = None;
        if let Some((room, hold)) = held {
            match pursuits.resume(forecast, preemption, &waiting, room, hold) {
                Resumed::Pursued(status) => return status,
                Resumed::NeedsVictims(place, hold) => unfinished = Some((place, hold)),
                Resumed::Lost => {}
            }
        }
        if let Some(place) = forecast.free_place(&waiting) {
            return pursuits.place(forecast, &waiting, &place);
        }
        if waiting.is_for_whole_devices() && leave_to_scheduler(forecast, &waiting) {
            return None;
        }
        let found = preemption.search(forecast, &waiting);
        // It stays with its hold, unless another place now does less harm.
        if let Some((place, hold)) =
            unfinished.take_if(|(_, hold)| hold.purpose == Purpose::Eviction)
            && !found.as_ref().is_ok_and(|other| other.has_cheaper_victims_than(&place))
        {
            return pursuits.evict(forecast, &waiting, &place, Some(hold));
        }
        match found {
            Ok(place) => pursuits.evict(forecast, &waiting, &place, None),
            Err(obstacle) => Some(self.wait(waiting, obstacle, unfinished)),
        }
    }

    /// `turn` is the hold that the pod has for its turn.
    fn wait(
        &mut self,
        waiting: Waiting<'a>,
        obstacle: Obstacle,
        turn: Option<(Clearance<'a>, Hold)>,
    ) -> Status {
        let pod = waiting.pod;
        self.forecast.timers.forgive(&pod.uid);
        let wish = self.unpinned.wish_of(&waiting, self.forecast.rooms);
        wish.iter().for_each(|wish| self.unpinned.add(&pod.namespace, wish));
        let status = self.hold_turn(&waiting, turn).unwrap_or(Status::NotEvicting(obstacle));
        self.unplaced.push(Unplaced { waiting, obstacle, wish });
        status
    }

    fn hold_turn(
        &mut self,
        waiting: &Waiting<'a>,
        turn: Option<(Clearance<'a>, Hold)>,
    ) -> Option<Status> {
        let forecast = &mut self.forecast;
        let pod = waiting.pod;
        if self.turns.contains(&pod.namespace)
            || !forecast.timers.has_passed(pod.created + turn::WAIT)
        {
            return None;
        }
        let (place, hold) = turn.or_else(|| {
            let place = turn::search(forecast, waiting)?;
            let until = turn::deadline(pod, forecast.timers.now()).as_secs();
            let hold = place.hold(forecast, waiting, Purpose::Turn { until });
            Some((place, hold))
        })?;
        self.turns.insert(&pod.namespace);
        forecast.holds.add(place.room, hold);
        Some(Status::WaitingForTurn(forecast.rooms[place.room].node.name.clone()))
    }
}

/// Marks the nodes whose whole devices the pod waits for. Returns whether any was unmarked.
fn contend(forecast: &mut Forecast<'_, '_>, waiting: &Waiting<'_>) -> bool {
    let mut has_marked = false;
    for room in forecast.rooms.iter_mut().filter(|room| !room.is_contended) {
        room.is_contended =
            waiting.may_run_on(room.node) && room.node.allocatable.covers(&waiting.pod.requests);
        has_marked |= room.is_contended;
    }
    has_marked
}

/// If the scheduler is preempting for the pod, or may be about to, this keeps slices out of its way.
fn leave_to_scheduler(forecast: &mut Forecast<'_, '_>, waiting: &Waiting<'_>) -> bool {
    if let Some(node) = &waiting.unscheduled.nominated_node {
        if let Some(room) = forecast.rooms.get_mut(node) {
            room.free.subtract(&waiting.pod.requests);
        }
        return true;
    }
    if waiting.is_untried() {
        for room in forecast.rooms.iter_mut().filter(|room| waiting.may_run_on(room.node)) {
            room.preemptor = room.preemptor.max(Some(waiting.pod.priority));
        }
    }
    waiting.is_untried()
}
