//! Whether claims or the kubelet may give a `dynamic` device out. It is never both.
//!
//! Claims may have the device while a reservation holds its ID. If they outlast the reservation,
//! the ID is retired in its place.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardgate_core::reservation::DeviceState;

use super::Conditions;
use crate::model::{Device, Reservation, Shard, Stage};
use crate::observe::Observed;
use crate::observe::cluster::find_pod;

/// How long the scheduler gets to see that a device is no longer published.
const WITHDRAWAL_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Custody {
    /// The UID of the last reservation, which stays in the checkpoint after its end.
    pub(crate) reservation: Option<String>,
    /// Whether claims may have the device.
    pub(crate) is_open: bool,
    /// How far its ID is retired for their sake.
    pub(crate) id: Stage,
    #[serde(skip)]
    unclaimed_since: Option<Duration>,
    #[serde(skip)]
    withdrawn_since: Option<Duration>,
}

/// Who has the ID of a `dynamic` device.
#[derive(Clone, Copy)]
pub(crate) enum IdHolder<'a> {
    Nobody,
    Reservation {
        uid: &'a str,
        name: &'a str,
        reservation: &'a Reservation,
    },
    /// One that the watch does not show has ended, or is newer than the watch.
    Pod {
        uid: &'a str,
        is_seen: bool,
    },
    Unknown,
}

impl Custody {
    pub(super) fn unreserved() -> Self {
        Self {
            reservation: None,
            is_open: false,
            id: Stage::Active,
            unclaimed_since: None,
            withdrawn_since: None,
        }
    }

    /// That of a device which was published without a reservation, as 0.2.0 did.
    pub(super) fn without_reservation() -> Self {
        Self { is_open: true, id: Stage::Retired, ..Self::unreserved() }
    }

    /// Whether claims have the device, or could get it.
    pub(crate) fn is_reserved(&self) -> bool {
        self.is_open || self.id != Stage::Active
    }

    pub(super) fn holder<'a>(&self, id: Option<&Shard>, observed: &'a Observed) -> IdHolder<'a> {
        let uid = if let Some(checkpoint) = &observed.checkpoint {
            let found = id.and_then(|id| checkpoint.assignments.iter().find(|it| it.holds(id)));
            let Some(assignment) = found else { return IdHolder::Nobody };
            &assignment.pod
        } else {
            // A reservation keeps its ID for as long as it lives.
            let last = self.reservation.as_ref().and_then(|uid| find_pod(&observed.pods, uid));
            let Some((uid, _)) = last else { return IdHolder::Unknown };
            uid
        };
        match find_pod(&observed.pods, uid) {
            Some((_, pod)) => match &pod.reservation {
                Some(reservation) => IdHolder::Reservation { uid, name: &pod.name, reservation },
                None => IdHolder::Pod { uid, is_seen: true },
            },
            None if self.reservation.as_ref() != Some(uid) => IdHolder::Pod { uid, is_seen: false },
            None if observed.pods.is_known() => IdHolder::Nobody,
            None => IdHolder::Unknown,
        }
    }

    pub(super) fn advance(
        &mut self,
        device: &Device,
        holder: IdHolder<'_>,
        conditions: &Conditions<'_>,
    ) {
        let Observed { dra, is_tainted, .. } = conditions.observed;
        let is_claimed = dra.is_claimed(device);
        match holder {
            IdHolder::Reservation { uid, reservation, .. } if !reservation.is_ending => {
                let is_open = is_claimed || !reservation.is_released;
                *self = Self { reservation: Some(uid.to_owned()), is_open, ..Self::unreserved() };
                return;
            }
            // Its grace period leaves time for the taint.
            IdHolder::Reservation { uid, .. } => {
                self.reservation = Some(uid.to_owned());
                if self.id != Stage::Retired {
                    self.id = match (is_claimed, is_tainted) {
                        (false, _) => Stage::Active,
                        (true, false) => Stage::Leaving,
                        (true, true) => Stage::Retired,
                    };
                }
            }
            IdHolder::Unknown if self.reservation.is_some() && self.is_open => return,
            _ if is_claimed || self.id == Stage::Leaving => self.id = Stage::Retired,
            _ if dra.is_published(device) == Some(true) => self.id = Stage::Retired,
            _ => {}
        }
        if self.id == Stage::Active {
            self.is_open = false;
        } else {
            self.follow_claims(device, holder, conditions);
        }
    }

    /// What the planner is told.
    pub(crate) fn state(
        &self,
        device: &Device,
        holder: IdHolder<'_>,
        observed: &Observed,
    ) -> DeviceState {
        match holder {
            IdHolder::Pod { is_seen: true, .. } => DeviceState::Whole,
            _ if self.is_open || observed.dra.is_in_use(device) => DeviceState::Reserved,
            IdHolder::Reservation { .. } => DeviceState::Withdrawn,
            _ if self.is_reserved() => DeviceState::Withdrawn,
            _ => DeviceState::Free,
        }
    }

    /// Does for a retired ID what the planner does for a reservation: withdraws the device once it
    /// has been empty for the settle period, or a pod waits for all of it, and only then gives it back.
    fn follow_claims(
        &mut self,
        device: &Device,
        holder: IdHolder<'_>,
        conditions: &Conditions<'_>,
    ) {
        let Observed { dra, now, .. } = conditions.observed;
        let is_claimed = dra.is_claimed(device);
        let hold = conditions.observed.hold_on(device);
        let is_wanted_whole = hold.is_some_and(|hold| hold.held_for.is_empty());
        let has_settled = conditions.has_settled(is_claimed, &mut self.unclaimed_since)
            || is_wanted_whole && !is_claimed;
        self.is_open = match holder {
            _ if has_settled => false,
            IdHolder::Pod { .. } => false,
            IdHolder::Unknown => self.is_open,
            IdHolder::Nobody | IdHolder::Reservation { .. } => true,
        };
        if !has_settled || dra.is_published(device) != Some(false) {
            self.withdrawn_since = None;
        } else if *now - *self.withdrawn_since.get_or_insert(*now) >= WITHDRAWAL_TIME {
            *self = Self { reservation: self.reservation.take(), ..Self::unreserved() };
        }
    }
}
