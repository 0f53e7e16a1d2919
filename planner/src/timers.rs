//! All that one pass hands on to the next. A new leader starts without it, and only waits longer.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

const FIRST_NODE_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_NODE_PAUSE: Duration = Duration::from_secs(60);
const FIRST_POD_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_POD_PAUSE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Timers {
    now: Duration,
    /// Since when each condition has held. One that a pass does not ask about is forgotten.
    current: BTreeMap<Condition, Duration>,
    earlier: BTreeMap<Condition, Duration>,
    /// By the name of a node on which a reservation was wasted.
    nodes: BTreeMap<String, Pause>,
    /// By the UID of a pod that the scheduler did not place where we expected.
    pods: BTreeMap<String, Setbacks>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Condition {
    /// These three name a reservation. Its device is empty, is withdrawn, or is not known.
    Idle(String),
    Withdrawn(String),
    Unlinked(String),
    /// The pod of this UID should get this place.
    Expected(String, Place),
    /// No scheduler has looked at the pod of this UID.
    Untried(String),
    /// The pod of this UID waits for a device that another holds whole.
    Stuck(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) node: String,
    /// Absent for all of the node.
    pub(crate) device: Option<String>,
}

#[derive(Default)]
struct Setbacks {
    refused: BTreeSet<Place>,
    pause: Pause,
}

#[derive(Default)]
struct Pause {
    until: Duration,
    length: Duration,
}

impl Timers {
    /// Whether time alone could change the next plan.
    pub fn are_running(&self) -> bool {
        !(self.current.is_empty() && self.nodes.is_empty() && self.pods.is_empty())
    }

    pub(crate) fn start_pass(&mut self, now: Duration) {
        self.now = now;
        self.earlier = mem::take(&mut self.current);
        self.nodes.retain(|_, pause| now < pause.until + LONGEST_NODE_PAUSE);
        self.pods.retain(|_, setbacks| now < setbacks.pause.until + LONGEST_POD_PAUSE);
    }

    /// Notes that the condition holds, and says whether it has for this long.
    pub(crate) fn has_lasted(&mut self, condition: Condition, time: Duration) -> bool {
        let since = self.earlier.get(&condition).copied().unwrap_or(self.now);
        self.current.insert(condition, since);
        self.now - since >= time
    }

    pub(crate) fn pause_node(&mut self, node: &str) {
        let pause = self.nodes.entry(node.to_owned()).or_default();
        pause.renew(self.now, FIRST_NODE_PAUSE, LONGEST_NODE_PAUSE);
    }

    pub(crate) fn is_node_paused(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|pause| self.now < pause.until)
    }

    pub(crate) fn is_pod_paused(&self, uid: &str) -> bool {
        self.pods.get(uid).is_some_and(|setbacks| self.now < setbacks.pause.until)
    }

    pub(crate) fn refused(&self, uid: &str) -> BTreeSet<Place> {
        self.pods.get(uid).map(|setbacks| setbacks.refused.clone()).unwrap_or_default()
    }

    /// A pod that can never run must not keep devices from others, so it gets ever fewer tries.
    pub(crate) fn refuse(&mut self, uid: &str, place: Place) {
        let setbacks = self.pods.entry(uid.to_owned()).or_default();
        if place.device.is_none() {
            setbacks.pause.renew(self.now, FIRST_POD_PAUSE, LONGEST_POD_PAUSE);
        } else {
            setbacks.pause.until = self.now;
        }
        setbacks.refused.insert(place);
    }

    /// Lets a pod that has run out of places try them all again, after a pause.
    pub(crate) fn forgive(&mut self, uid: &str) {
        if let Some(Setbacks { refused, pause }) = self.pods.get_mut(uid)
            && !refused.is_empty()
        {
            refused.clear();
            pause.renew(self.now, FIRST_POD_PAUSE, LONGEST_POD_PAUSE);
        }
    }
}

impl Pause {
    /// Each is twice as long as the last.
    fn renew(&mut self, now: Duration, first: Duration, longest: Duration) {
        if now >= self.until {
            self.length = (self.length * 2).clamp(first, longest);
            self.until = now + self.length;
        }
    }
}
