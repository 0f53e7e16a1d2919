//! What becomes of the reservations that exist.
//!
//! A bound one is released once its device is empty. The plugin then withdraws the device, and only
//! after that is the reservation deleted.

use std::time::Duration;

use shardgate_core::reservation::DeviceState;
use shardgate_core::text::Interned;

use crate::objects::{Phase, Reservation};
use crate::request::NewReservation;
use crate::room::{Access, DeviceRoom, Rooms};
use crate::timers::{Condition, PATIENCE, Timers};
use crate::{Action, Snapshot};

/// How long the scheduler gets to store an allocation that it made before a device was withdrawn.
const WITHDRAWAL_TIME: Duration = Duration::from_secs(1);

/// Slows the reservations on a node whose kubelet refuses them.
pub(crate) fn note_failures(snapshot: &Snapshot, timers: &mut Timers) {
    let failed = snapshot.reservations().filter(|reservation| reservation.phase == Phase::Failed);
    failed.flat_map(|reservation| &reservation.node).for_each(|node| timers.pause_node(node));
}

pub(crate) fn of_bound(snapshot: &Snapshot, rooms: &Rooms<'_>, timers: &mut Timers) -> Vec<Action> {
    let settle_period = snapshot.config.node.settle_period.0;
    let mut actions = Vec::new();
    for reservation in snapshot.reservations() {
        let Some(node) = &reservation.node else { continue };
        let linked = rooms.get(node).and_then(|room| room.linked_to(reservation));
        let action = match linked {
            Some(room) if reservation.phase != Phase::Failed => {
                of_linked(reservation, room, settle_period, timers)
            }
            _ => of_unlinked(reservation, node, timers),
        };
        // The scheduler counts the larger of the requests in the spec and in the status. With none
        // in the status, it would bind the waiting pod before the kubelet has room for it.
        let can_shrink = reservation.is_carrying
            && reservation.reports_requests
            && reservation.phase == Phase::Live;
        actions.extend(action.or(can_shrink.then(|| Action::Shrink(reservation.clone()))));
    }
    actions
}

/// Makes the Pending reservations those that are `wanted`.
pub(crate) fn of_pending(snapshot: &Snapshot, mut wanted: Vec<NewReservation>) -> Vec<Action> {
    let mut actions = Vec::new();
    for reservation in snapshot.reservations().filter(|it| it.node.is_none()) {
        match wanted.iter().position(|new| reservation.key.as_deref() == Some(&new.key)) {
            Some(position) if reservation.phase == Phase::Live => drop(wanted.remove(position)),
            _ => actions.push(Action::Delete(reservation.clone())),
        }
    }
    actions.extend(wanted.into_iter().map(Action::Reserve));
    actions
}

fn of_linked(
    reservation: &Reservation,
    room: &DeviceRoom<'_>,
    settle_period: Duration,
    timers: &mut Timers,
) -> Option<Action> {
    if !room.is_empty() {
        return (reservation.phase == Phase::Released).then(|| Action::Keep(reservation.clone()));
    }
    let name = reservation.name.clone();
    if reservation.phase == Phase::Live {
        let is_due = room.access != Access::Reserved
            || timers.has_lasted(Condition::Empty(name), settle_period);
        return is_due.then(|| Action::Release(reservation.clone()));
    }
    let is_over = room.device.state == DeviceState::Withdrawn
        && timers.has_lasted(Condition::Withdrawn(name), WITHDRAWAL_TIME);
    is_over.then(|| Action::Delete(reservation.clone()))
}

/// No device depends on it. If it is ending, the plugin has retired the device's ID in its place.
fn of_unlinked(reservation: &Reservation, node: &Interned, timers: &mut Timers) -> Option<Action> {
    let unlinked = Condition::Unlinked(reservation.name.clone());
    let is_over = match reservation.phase {
        Phase::Ending | Phase::Failed => true,
        // Its device has left `mode: dynamic`.
        Phase::Released => timers.has_lasted(unlinked, WITHDRAWAL_TIME),
        // It may have got a device of another mode.
        Phase::Live => timers.has_lasted(unlinked, PATIENCE),
    };
    if is_over && reservation.phase == Phase::Live {
        timers.pause_node(node);
    }
    is_over.then(|| Action::Delete(reservation.clone()))
}
