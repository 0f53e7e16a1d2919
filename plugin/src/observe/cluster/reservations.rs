//! Wakes the reconciler for the node's reservations, since a slice is waiting for each new one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use shardgate_core::view::View;
use tokio::sync::watch;

use super::pod_cache::LivePod;
use crate::model::{Assignment, Reservation};

/// Only the checkpoint says which device a new reservation got, so it is read this often.
const POLL: Duration = Duration::from_millis(40);
const POLLING_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct ReservationWatch {
    pods: Option<watch::Receiver<View<LivePod>>>,
    /// By UID, as the latest pass saw them.
    seen: BTreeMap<String, Reservation>,
    poll_until: Option<Instant>,
}

impl ReservationWatch {
    pub(crate) fn new(pods: Option<watch::Receiver<View<LivePod>>>) -> Self {
        Self { pods, ..Self::default() }
    }

    /// Returns the node's pods for one pass, which has found these `assignments`.
    pub(crate) fn look(&mut self, assignments: &[Assignment]) -> View<LivePod> {
        let pods = self.pods.as_ref().map(|pods| pods.borrow().clone()).unwrap_or_default();
        let found = reservations(&pods);
        if found.keys().all(|uid| assignments.iter().any(|it| it.pod == *uid)) {
            self.poll_until = None;
        } else if found != self.seen {
            self.poll_until = Some(Instant::now() + POLLING_TIME);
        }
        self.seen = found;
        pods
    }

    /// Resolves when another pass could find something new.
    pub(crate) async fn changed(&mut self) {
        if self.poll_until.is_some_and(|until| Instant::now() < until) {
            return tokio::time::sleep(POLL).await;
        }
        if let Some(pods) = &mut self.pods
            && pods.wait_for(|pods| reservations(pods) != self.seen).await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}

fn reservations(pods: &View<LivePod>) -> BTreeMap<String, Reservation> {
    pods.iter().filter_map(|(uid, pod)| Some((uid.clone(), pod.reservation.clone()?))).collect()
}
