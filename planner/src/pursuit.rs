//! Takes the next step towards a place that has been chosen: a hold, a reservation or an eviction.
//! It gives the place up if the plugin or the scheduler does not follow.

use std::time::Duration;

use shardgate_core::hold::{Hold, Purpose};
use shardgate_core::reservation::DeviceState;

use crate::forecast::Forecast;
use crate::holds::is_confirmed;
use crate::objects::{Pod, Resources};
use crate::placement::{Judge, Placement};
use crate::preemption::Preemption;
use crate::request::NewReservation;
use crate::room::NodeRoom;
use crate::status::{Obstacle, Status};
use crate::timers::{Condition, PATIENCE, Place};
use crate::victims::{Clearance, Search, once_left};
use crate::waiting::Waiting;
use crate::{Eviction, turn};

/// The scheduler sets a new reservation aside for about this long after its first try. A device
/// that was freed sooner could go to a pod of any priority.
const FIRST_BACKOFF: Duration = Duration::from_secs(2);

pub(crate) struct Pursuits {
    pub(crate) evictions: Vec<Eviction>,
    pub(crate) reservations: Vec<NewReservation>,
    /// That of the waiting slices.
    lowest_priority: Option<i32>,
}

/// What has become of the room that is held for a pod.
pub(crate) enum Resumed<'a> {
    Pursued(Option<Status>),
    /// These pods must be evicted, or must end by themselves if the pod waits for its turn.
    NeedsVictims(Clearance<'a>, Hold),
    Lost,
}

impl Pursuits {
    pub(crate) fn new(waiting: &[&Pod]) -> Self {
        let slices = waiting.iter().filter(|pod| !pod.claims.is_empty());
        let lowest_priority = slices.map(|pod| pod.priority).min();
        Self { evictions: Vec::new(), reservations: Vec::new(), lowest_priority }
    }

    pub(crate) fn resume<'a>(
        &mut self,
        forecast: &mut Forecast<'_, 'a>,
        preemption: &Preemption<'a>,
        waiting: &Waiting<'a>,
        room: usize,
        hold: Hold,
    ) -> Resumed<'a> {
        let judge: Judge<'_> = &|room, position| {
            let is_held = hold.devices.contains(&room.devices[position].device.name);
            if is_held { forecast.judge(waiting, room, position) } else { None }
        };
        let search = Search { waiting, judge, rank: &|_| None, allows: &|_| true };
        if let Some(place) = search.on(forecast, room) {
            let is_free = Placement::find(&forecast.rooms[room], waiting, judge).is_some();
            if is_free && !expect(forecast, waiting, &place) {
                let setbacks = forecast.timers.setbacks_mut(&waiting.pod.uid);
                setbacks.has_wasted_victims |= hold.purpose == Purpose::Eviction;
                return Resumed::Pursued(Some(Status::NotEvicting(Obstacle::Stalled)));
            }
            return Resumed::Pursued(self.commit(forecast, waiting, &place, Some(hold)));
        }
        let place = match hold.purpose {
            Purpose::Placement => None,
            Purpose::Eviction => preemption.search_in(forecast, waiting, room, judge),
            Purpose::Turn { .. } => turn::search_in(forecast, waiting, room, judge),
        };
        // The victims' room is there, and something else has come between, such as a passing taint.
        // To look elsewhere at once would evict a second set.
        if hold.purpose == Purpose::Eviction
            && place.is_none()
            && has_devices(forecast, waiting, room, &hold, judge)
            && !forecast.timers.has_lasted(Condition::Blocked(waiting.pod.uid.clone()), PATIENCE)
        {
            forecast.holds.add(room, hold);
            return Resumed::Pursued(Some(Status::Evicting(
                forecast.rooms[room].node.name.clone(),
            )));
        }
        if let Purpose::Turn { until } = hold.purpose
            && forecast.timers.has_passed(Duration::from_secs(until))
        {
            forecast.timers.end_turn(&waiting.pod.uid);
            return Resumed::Pursued(None);
        }
        place.map_or(Resumed::Lost, |place| Resumed::NeedsVictims(place, hold))
    }

    /// For room that is free. Most of that needs no hold.
    pub(crate) fn place<'a>(
        &mut self,
        forecast: &mut Forecast<'_, 'a>,
        waiting: &Waiting<'a>,
        place: &Clearance<'a>,
    ) -> Option<Status> {
        if !expect(forecast, waiting, place) {
            return Some(Status::NotEvicting(Obstacle::Stalled));
        }
        let room = &forecast.rooms[place.room];
        let priority = waiting.pod.priority;
        let needs_hold = |position: usize| {
            let device = &room.devices[position];
            if waiting.is_for_whole_devices() {
                // Only a hold makes the plugin give a retired ID back early.
                return device.reservation.is_none();
            }
            waiting.is_spread()
                || forecast.holds.on(room, position).any(|hold| hold.min_priority > priority)
                // A pod of lower priority may be the first that the scheduler tries on it.
                || !device.is_published() && self.lowest_priority < Some(priority)
        };
        let is_needed = place.placement.positions().any(needs_hold);
        let hold = is_needed.then(|| place.hold(forecast, waiting, Purpose::Placement));
        self.commit(forecast, waiting, place, hold)
    }

    /// Evicts once nothing but the waiting pod could get the room. `stored` is its hold, if it has one.
    pub(crate) fn evict<'a>(
        &mut self,
        forecast: &mut Forecast<'_, 'a>,
        waiting: &Waiting<'a>,
        place: &Clearance<'a>,
        stored: Option<Hold>,
    ) -> Option<Status> {
        let uid = &waiting.pod.uid;
        let node = forecast.rooms[place.room].node;
        let hold = stored.unwrap_or_else(|| place.hold(forecast, waiting, Purpose::Eviction));
        let Placement { unreserved, unrequested, .. } = &place.placement;
        let timers = &mut forecast.timers;
        let has_reservations = *unrequested == 0
            && (unreserved.iter().all(|device| device.state != DeviceState::Whole)
                || timers.has_lasted(Condition::Requested(uid.clone()), FIRST_BACKOFF));
        if place.victims.is_empty() {
            // Enough pods are leaving anyway.
        } else if has_reservations && is_confirmed(node, &hold) {
            let victims = place.victims.iter().map(|it| (it.pod.clone(), it.ground())).collect();
            self.evictions.push(Eviction { waiting: waiting.pod.clone(), victims });
        } else if timers
            .has_lasted(Condition::Unconfirmed(uid.clone(), node.name.clone()), PATIENCE)
        {
            timers.refuse(uid, Place { node: node.name.clone(), device: None });
            return Some(Status::NotEvicting(Obstacle::Stalled));
        }
        let hold = (!hold.devices.is_empty()).then_some(hold);
        self.commit(forecast, waiting, place, hold)
    }

    fn commit<'a>(
        &mut self,
        forecast: &mut Forecast<'_, 'a>,
        waiting: &Waiting<'a>,
        place: &Clearance<'a>,
        hold: Option<Hold>,
    ) -> Option<Status> {
        self.reservations.extend(forecast.commit(waiting, place));
        let node = forecast.rooms[place.room].node.name.clone();
        let is_evicting = hold.as_ref().is_some_and(|hold| hold.purpose == Purpose::Eviction);
        hold.into_iter().for_each(|hold| forecast.holds.add(place.room, hold));
        if is_evicting {
            Some(Status::Evicting(node))
        } else {
            (!waiting.is_for_whole_devices()).then_some(Status::Placing(node))
        }
    }
}

/// Returns `false` once the pod has been expected there for too long.
fn expect(forecast: &mut Forecast<'_, '_>, waiting: &Waiting<'_>, place: &Clearance<'_>) -> bool {
    let node = forecast.rooms[place.room].node;
    // If we cannot read a selector, a stall may be about the device and not about the node.
    let doubtful = waiting.needs().zip(&place.placement.taken).find(|(need, _)| need.is_opaque());
    let device = doubtful.map(|(_, part)| node.devices[part.position].name.clone());
    let place = Place { node: node.name.clone(), device };
    let uid = &waiting.pod.uid;
    let has_stalled =
        forecast.timers.has_lasted(Condition::Expected(uid.clone(), place.clone()), PATIENCE);
    if has_stalled {
        forecast.timers.refuse(uid, place);
    }
    !has_stalled
}

/// Whether the held devices will have room for the pod, whatever else their node lacks.
fn has_devices(
    forecast: &Forecast<'_, '_>,
    waiting: &Waiting<'_>,
    room: usize,
    hold: &Hold,
    judge: Judge<'_>,
) -> bool {
    let mut room: NodeRoom<'_> = once_left(&forecast.rooms[room], &forecast.occupants[room]);
    let mut held = room.devices.iter().filter(|it| hold.devices.contains(&it.device.name));
    if waiting.is_for_whole_devices() {
        return held.all(|device| device.is_empty());
    }
    room.free = Resources::clone(&waiting.pod.requests);
    held.for_each(|it| room.free.add(&Resources::of_reservation(&it.device.resource)));
    Placement::find(&room, waiting, judge).is_some()
}
