//! Decides whether pods may be evicted for a waiting one, and on which node that does the least harm.

use ahash::HashSet;
use shardgate_core::config::AdmissionMode;
use shardgate_core::text::Interned;

use crate::forecast::Forecast;
use crate::objects::{Budget, Pod, Stage};
use crate::occupants::Occupant;
use crate::placement::{Judge, Placement};
use crate::room::NodeRoom;
use crate::status::Obstacle;
use crate::victims::{Clearance, Rank, Search, Victim};
use crate::waiting::Waiting;

/// Like the scheduler, we stop looking for fewer victims once this many nodes would do. We never stop
/// looking for victims of a lower rank.
pub(crate) const ENOUGH_NODES: usize = 100;
/// Only Kubernetes' own system classes are above this, and the chart's policy protects their pods.
const HIGHEST_USER_PRIORITY: i32 = 1_000_000_000;

pub(crate) struct Preemption<'a> {
    /// The UIDs of the pods that have been idle for long enough.
    reclaimable: HashSet<&'a Interned>,
    /// The rooms' numbers, by the lowest rank in each. A pod that is leaving has none.
    rooms: Vec<(Option<Rank>, usize)>,
    lowest_priority: Option<i32>,
}

impl<'a> Preemption<'a> {
    pub(crate) fn new(occupants: &[Vec<Occupant<'_>>], reclaimable: HashSet<&'a Interned>) -> Self {
        let rank = |occupant: &Occupant<'_>| match occupant.pod {
            Some(pod) if reclaimable.contains(&pod.uid) => Some(Rank::Idle),
            Some(pod) if !occupant.is_leaving => Some(Rank::Priority(pod.priority)),
            _ => None,
        };
        let lowest = |(room, all): (usize, &Vec<_>)| Some((all.iter().map(rank).min()?, room));
        let mut rooms = Vec::from_iter(occupants.iter().enumerate().filter_map(lowest));
        rooms.sort();
        let priorities = occupants.iter().flatten().flat_map(|it| it.pod).map(|pod| pod.priority);
        Self { lowest_priority: priorities.min(), rooms, reclaimable }
    }

    /// The best place on any node. It has no victims if pods that are leaving anyway make the room.
    pub(crate) fn search(
        &self,
        forecast: &Forecast<'_, 'a>,
        waiting: &Waiting<'a>,
    ) -> Result<Clearance<'a>, Obstacle> {
        self.check(forecast, waiting)?;
        let search = Search {
            waiting,
            judge: &|room, position| forecast.judge(waiting, room, position),
            rank: &|pod| self.rank(forecast, waiting, pod),
            allows: &|victims| are_unprotected(forecast, victims),
        };
        let outcome = self.best(forecast, search);
        let unprotected = Search { allows: &|_| true, ..search };
        if matches!(outcome, Err(Obstacle::NotEnough))
            && (forecast.snapshot.budgets.iter().next().is_some() || forecast.timers.spares_some())
            && self.best(forecast, unprotected).is_ok()
        {
            return Err(Obstacle::Protected);
        }
        outcome
    }

    /// The place in one room, on the devices that `judge` allows.
    pub(crate) fn search_in(
        &self,
        forecast: &Forecast<'_, 'a>,
        waiting: &Waiting<'a>,
        room: usize,
        judge: Judge<'_>,
    ) -> Option<Clearance<'a>> {
        self.check(forecast, waiting).ok()?;
        let rank = &|pod: &Pod| self.rank(forecast, waiting, pod);
        let search = Search { waiting, judge, rank, allows: &|it| are_unprotected(forecast, it) };
        let is_forbidden =
            forecast.neighbours.forbidden_to(waiting.pod).include(forecast.rooms[room].node);
        if is_forbidden { None } else { search.on(forecast, room) }
    }

    fn check(&self, forecast: &Forecast<'_, '_>, waiting: &Waiting<'_>) -> Result<(), Obstacle> {
        let has_idle = !self.reclaimable.is_empty();
        let has_lower = self.lowest_priority.is_some_and(|lowest| lowest < waiting.pod.priority);
        if !has_idle && !has_lower {
            Err(Obstacle::NoVictims)
        } else if !waiting.unscheduled.may_preempt {
            Err(Obstacle::PolicyNever)
        } else if !has_idle && !forecast.snapshot.config.admission.preempts() {
            Err(Obstacle::SwitchedOff)
        } else if waiting.unscheduled.nominated_node.is_some() {
            Err(Obstacle::LeftToScheduler)
        } else if waiting.setbacks.has_wasted_victims {
            Err(Obstacle::Stalled)
        } else {
            waiting.doubt.map_or(Ok(()), |doubt| Err(Obstacle::Unjudged(doubt)))
        }
    }

    fn rank(&self, forecast: &Forecast<'_, '_>, waiting: &Waiting<'_>, pod: &Pod) -> Option<Rank> {
        let snapshot = forecast.snapshot;
        let rank = if self.reclaimable.contains(&pod.uid) {
            Rank::Idle
        } else if pod.priority < waiting.pod.priority && snapshot.config.admission.preempts() {
            Rank::Priority(pod.priority)
        } else {
            return None;
        };
        let is_enforced = snapshot.rules_for(pod)?.mode == AdmissionMode::Enforce;
        let is_needed = waiting.pod.rules.iter().any(|rule| rule.needs(pod));
        (is_enforced && !is_needed && pod.priority <= HIGHEST_USER_PRIORITY).then_some(rank)
    }

    fn best(
        &self,
        forecast: &Forecast<'_, 'a>,
        search: Search<'_, 'a>,
    ) -> Result<Clearance<'a>, Obstacle> {
        let waiting = search.waiting;
        let forbidden = forecast.neighbours.forbidden_to(waiting.pod);
        let mut best: Result<Clearance<'_>, _> = Err(Obstacle::NotEnough);
        let mut found = 0;
        for &(lowest, number) in &self.rooms {
            let is_over = match &best {
                Ok(best) => lowest > best.rank() || lowest == best.rank() && found >= ENOUGH_NODES,
                Err(_) => lowest >= Some(Rank::Priority(waiting.pod.priority)),
            };
            if is_over {
                break;
            }
            let room = &forecast.rooms[number];
            if forbidden.include(room.node) {
                continue;
            }
            let Some(option) = search.on(forecast, number) else { continue };
            if is_for_the_scheduler(room, waiting, &option) {
                best = best.or(Err(Obstacle::LeftToScheduler));
                continue;
            }
            found += 1;
            if !best.as_ref().is_ok_and(|best| best.cost() <= option.cost()) {
                best = Ok(option);
            }
        }
        best
    }
}

/// Whether only resources that the scheduler counts are lacking. It would choose victims of its own.
fn is_for_the_scheduler(room: &NodeRoom<'_>, waiting: &Waiting<'_>, place: &Clearance<'_>) -> bool {
    let Placement { taken, releases, .. } = &place.placement;
    let mut parts =
        waiting.needs().zip(taken).map(|(need, part)| (need, &room.devices[part.position]));
    !place.victims.is_empty()
        && place.victims.iter().all(|victim| victim.rank != Rank::Idle)
        && releases.is_empty()
        && !waiting.is_spread()
        && parts.all(|(need, it)| it.is_published() && need.on(it.device, it.used).is_some())
}

/// Whether the Eviction API would let all of them go. Evicting only some would be useless.
fn are_unprotected(forecast: &Forecast<'_, '_>, victims: &[Victim<'_>]) -> bool {
    let counts_against = |budget: &Budget, namespace: &Interned, pod: &Pod| {
        pod.stage != Stage::Pending && pod.namespace == *namespace && budget.covers(pod)
    };
    victims.iter().all(|Victim { pod, .. }| {
        let budgets = forecast.snapshot.budgets.in_namespace(&pod.namespace);
        let budgets = Vec::from_iter(budgets.filter(|it| counts_against(it, &pod.namespace, pod)));
        let is_within = |budget: &Budget| {
            let all = victims.iter().map(|it| it.pod).chain(forecast.victims.iter().copied());
            all.filter(|other| counts_against(budget, &pod.namespace, other)).count()
                <= budget.allowed
        };
        // It refuses every pod that has more than one budget.
        !forecast.timers.is_spared(&pod.uid)
            && budgets.len() <= 1
            && budgets.into_iter().all(is_within)
    })
}
