//! All that one pass hands on to the next. A new leader starts without it, and only waits longer.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use ahash::HashMap;
use shardgate_core::text::Interned;

use crate::explanations::Explanation;
use crate::status::Status;
use crate::stuck::Impasse;

/// How long the scheduler gets to use a place, before we take it that it knows better.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);
const FIRST_NODE_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_NODE_PAUSE: Duration = Duration::from_secs(60);
const FIRST_POD_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_POD_PAUSE: Duration = Duration::from_secs(600);
/// How long a pod whose eviction was refused is no victim.
const SPARING_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Timers {
    /// The times of this pass and of the one before.
    now: Duration,
    before: Duration,
    due: Option<Duration>,
    /// Since when each condition has held. One that a pass does not ask about is forgotten.
    current: HashMap<Condition, Duration>,
    earlier: HashMap<Condition, Duration>,
    /// By the name of a node on which a reservation was wasted.
    nodes: HashMap<Interned, Pause>,
    /// By the UID of a pod that did not get the place that we expected.
    pods: HashMap<Interned, Setbacks>,
    /// By UID, until when.
    spared: HashMap<Interned, Duration>,
    /// By the UID of a pod that is unschedulable.
    pub(crate) explanations: HashMap<Interned, Explanation>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Condition {
    /// These three name a reservation. Its device is empty, is withdrawn, or is not known.
    Empty(Interned),
    Withdrawn(Interned),
    Unlinked(Interned),
    /// The node of this name has this version of its holds.
    Unrenewed(Interned, u64),
    /// The claim of this key lacks a size of device.
    Narrow(String),
    /// The others name a pod by its UID. This one should get this place.
    Expected(Interned, Place),
    /// No scheduler has looked at it.
    Untried(Interned),
    /// It cannot start.
    Stuck(Interned, Impasse),
    /// Its hold or its reservations on this node are not in place yet.
    Unconfirmed(Interned, Interned),
    /// The reservations for its victims' devices are Pending.
    Requested(Interned),
    /// Its held devices have room, and something else keeps it from their node.
    Blocked(Interned),
    /// It has been idle for long enough to be warned.
    Idle(Interned),
    Waiting(Interned, Status),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    pub(crate) node: Interned,
    /// Absent for all of the node.
    pub(crate) device: Option<Interned>,
}

#[derive(Clone, Default)]
pub(crate) struct Setbacks {
    pub(crate) refused: BTreeSet<Place>,
    /// Whether pods were evicted for it in vain.
    pub(crate) has_wasted_victims: bool,
    /// When it last gave up waiting for its turn.
    pub(crate) turn_ended: Option<Duration>,
    pause: Pause,
}

#[derive(Clone, Default)]
struct Pause {
    until: Duration,
    length: Duration,
}

impl Timers {
    /// When time alone could change the plan.
    pub fn due(&self) -> Option<Duration> {
        let pauses = self.nodes.values().chain(self.pods.values().map(|it| &it.pause));
        let forgotten = self.pods.values().map(|it| it.pause.until + LONGEST_POD_PAUSE);
        let ends = pauses.map(|it| it.until).chain(forgotten).chain(self.spared.values().copied());
        ends.filter(|end| *end > self.now).chain(self.due).min()
    }

    /// Makes the next plans do without a victim whose eviction was refused.
    pub fn spare(&mut self, uid: &Interned) {
        self.spared.insert(uid.clone(), self.now + SPARING_TIME);
        self.plan_again();
    }

    pub(crate) fn plan_again(&mut self) {
        self.due = Some(self.now);
    }

    pub(crate) fn start_pass(&mut self, now: Duration, is_waiting: impl Fn(&str) -> bool) {
        self.before = mem::replace(&mut self.now, now);
        self.due = None;
        self.earlier = mem::take(&mut self.current);
        self.spared.retain(|_, until| now < *until);
        self.nodes.retain(|_, pause| now < pause.until + LONGEST_NODE_PAUSE);
        self.explanations.retain(|uid, _| is_waiting(uid));
        self.pods.retain(|uid, setbacks| {
            if now >= setbacks.pause.until + LONGEST_POD_PAUSE {
                *setbacks = Setbacks { turn_ended: setbacks.turn_ended, ..Setbacks::default() };
            }
            is_waiting(uid)
        });
    }

    pub(crate) fn now(&self) -> Duration {
        self.now
    }

    /// If not, there will be a pass at that moment.
    pub(crate) fn has_passed(&mut self, moment: Duration) -> bool {
        if self.now < moment {
            self.due = Some(self.due.map_or(moment, |due| due.min(moment)));
        }
        self.now >= moment
    }

    /// Notes that the condition holds, and says whether it has for this long.
    pub(crate) fn has_lasted(&mut self, condition: Condition, time: Duration) -> bool {
        let since = self.note(condition);
        self.has_passed(since + time)
    }

    /// Notes that the condition holds. This is true in one pass once it has lasted for `first`, and
    /// in one more after each `period`.
    pub(crate) fn recurs(
        &mut self,
        condition: Condition,
        first: Duration,
        period: Duration,
    ) -> bool {
        let is_new = !self.earlier.contains_key(&condition);
        let start = self.note(condition) + first;
        let rounds_at = |moment: Duration| match moment.checked_sub(start) {
            Some(age) => age.div_duration_f64(period) as u32 + 1,
            None => 0,
        };
        let rounds = rounds_at(self.now);
        self.has_passed(start + period * rounds);
        rounds > if is_new { 0 } else { rounds_at(self.before) }
    }

    pub(crate) fn is_spared(&self, uid: &Interned) -> bool {
        self.spared.contains_key(uid)
    }

    pub(crate) fn spares_some(&self) -> bool {
        !self.spared.is_empty()
    }

    pub(crate) fn end_turn(&mut self, uid: &Interned) {
        self.setbacks_mut(uid).turn_ended = Some(self.now);
    }

    pub(crate) fn pause_node(&mut self, node: &Interned) {
        let pause = self.nodes.entry(node.clone()).or_default();
        pause.renew(self.now, FIRST_NODE_PAUSE, LONGEST_NODE_PAUSE);
    }

    pub(crate) fn is_node_paused(&self, node: &Interned) -> bool {
        self.nodes.get(node).is_some_and(|pause| self.now < pause.until)
    }

    pub(crate) fn is_pod_paused(&self, uid: &Interned) -> bool {
        self.pods.get(uid).is_some_and(|setbacks| self.now < setbacks.pause.until)
    }

    pub(crate) fn setbacks(&self, uid: &Interned) -> Setbacks {
        self.pods.get(uid).cloned().unwrap_or_default()
    }

    pub(crate) fn setbacks_mut(&mut self, uid: &Interned) -> &mut Setbacks {
        self.pods.entry(uid.clone()).or_default()
    }

    /// A pod that can never run must not keep devices from others, so it gets ever fewer tries.
    pub(crate) fn refuse(&mut self, uid: &Interned, place: Place) {
        let now = self.now;
        let setbacks = self.setbacks_mut(uid);
        if place.device.is_none() {
            setbacks.pause.renew(now, FIRST_POD_PAUSE, LONGEST_POD_PAUSE);
        } else {
            setbacks.pause.until = now;
        }
        setbacks.refused.insert(place);
        self.plan_again();
    }

    /// Lets a pod that has run out of places try them all again, after a pause.
    pub(crate) fn forgive(&mut self, uid: &Interned) {
        if let Some(Setbacks { refused, pause, .. }) = self.pods.get_mut(uid)
            && !refused.is_empty()
        {
            refused.clear();
            pause.renew(self.now, FIRST_POD_PAUSE, LONGEST_POD_PAUSE);
        }
    }

    fn note(&mut self, condition: Condition) -> Duration {
        let since = self.earlier.get(&condition).copied().unwrap_or(self.now);
        self.current.insert(condition, since);
        since
    }
}

impl Setbacks {
    pub(crate) fn is_clear(&self) -> bool {
        self.refused.is_empty() && !self.has_wasted_victims && self.turn_ended.is_none()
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
