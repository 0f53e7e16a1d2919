//! Decides which `dynamic` devices to reserve for slices, and when to give them back. It does no
//! I/O and reads no clock.
//!
//! [`plan`] works out each node's `room`, and goes through the `queue` of waiting pods as the
//! scheduler would. That shows which devices are needed. The `lifecycle` then says what that means
//! for the reservations that exist.
//!
//! The planner only guesses what the scheduler will do. A wrong guess costs time, and never gives
//! a device out twice: the scheduler counts the reservations, and the plugin publishes only their
//! devices.

mod constraints;
mod cost;
mod lifecycle;
mod neighbours;
pub mod objects;
mod queue;
mod request;
mod room;
#[cfg(test)]
mod tests;
mod timers;
mod unpinned;

use std::sync::Arc;
use std::time::Duration;

use shardgate_core::config::Config;
use shardgate_core::view::View;

use self::objects::{Claim, Node, Pod, Reservation, Volume, VolumeClaim};
pub use self::request::{NewReservation, shrunk};
pub use self::timers::Timers;

/// The cluster at one moment.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub config: Arc<Config>,
    pub nodes: View<Arc<Node>>,
    /// Those that have not ended, by UID.
    pub pods: View<Arc<Pod>>,
    /// The pods of our namespace, of which only the reservations are kept.
    pub reservations: View<Option<Reservation>>,
    /// These two are by [`objects::key`].
    pub claims: View<Arc<Claim>>,
    pub volume_claims: View<VolumeClaim>,
    pub volumes: View<Volume>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action<'a> {
    Reserve(NewReservation),
    /// Gives up the processors and memory that it carried for a waiting pod.
    Shrink(&'a Reservation),
    /// Asks the plugin to withdraw its device.
    Release(&'a Reservation),
    /// Takes that back.
    Keep(&'a Reservation),
    /// Without a grace period, since no claim depends on it.
    Delete(&'a Reservation),
    /// Deletes a pod that cannot start, so that its controller makes another.
    Replace(&'a Pod),
}

/// `now` may count from any moment. Nothing is done until all of the snapshot is known.
pub fn plan<'a>(snapshot: &'a Snapshot, timers: &mut Timers, now: Duration) -> Vec<Action<'a>> {
    timers.start_pass(now);
    if !snapshot.is_known() || snapshot.is_quiet() {
        return Vec::new();
    }
    let mut rooms = room::of_nodes(snapshot);
    lifecycle::note_failures(snapshot, timers);
    let wanted = queue::serve(snapshot, &mut rooms, timers);
    let mut actions = lifecycle::of_bound(snapshot, &rooms, timers);
    actions.extend(lifecycle::of_pending(snapshot, wanted));
    actions.extend(lifecycle::of_stuck_pods(snapshot, timers));
    actions
}

impl Snapshot {
    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> {
        self.reservations.iter().filter_map(|(_, reservation)| reservation.as_ref())
    }

    /// Whether there is nothing to plan for.
    fn is_quiet(&self) -> bool {
        self.reservations().next().is_none()
            && self.claims.iter().all(|(_, claim)| !claim.is_ours())
    }

    fn is_known(&self) -> bool {
        self.nodes.is_known()
            && self.pods.is_known()
            && self.reservations.is_known()
            && self.claims.is_known()
            && self.volume_claims.is_known()
            && self.volumes.is_known()
    }

    fn claims_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Claim> {
        pod.claims.iter().filter_map(|key| self.claims.get(key)).map(|claim| &**claim)
    }
}

impl Action<'_> {
    /// The values of [`name`](Self::name).
    pub const NAMES: [&'static str; 6] =
        ["reserve", "shrink", "release", "keep", "delete", "replace"];

    pub fn name(&self) -> &'static str {
        match self {
            Self::Reserve(_) => "reserve",
            Self::Shrink(_) => "shrink",
            Self::Release(_) => "release",
            Self::Keep(_) => "keep",
            Self::Delete(_) => "delete",
            Self::Replace(_) => "replace",
        }
    }
}
