//! Which holders may be evicted for being idle. Only the plugins' reports on the Nodes count.

use std::time::Duration;

use ahash::{HashMap, HashSet};
use shardgate_core::text::Interned;

use crate::timers::{Condition, Timers};
use crate::{Notice, REMINDER, Snapshot};

/// A holder that was idle before the setting or the leader came still gets a part of its warning.
const LONGEST_NOTICE: Duration = Duration::from_secs(300);

/// Returns their UIDs, and warns those that will be.
pub(crate) fn reclaimable<'a>(
    snapshot: &'a Snapshot,
    timers: &mut Timers,
    notices: &mut Vec<Notice<'a>>,
) -> HashSet<&'a Interned> {
    let mut reclaimable = HashSet::default();
    if snapshot.config.admission.reclaim_times().next().is_none() {
        return reclaimable;
    }
    let devices = snapshot.nodes.iter().flat_map(|(_, node)| &node.devices);
    for (uid, seconds) in HashMap::from_iter(devices.flat_map(|it| &it.idle_seconds)) {
        let Some(pod) = snapshot.pods.get(uid).filter(|pod| !pod.is_ending()) else { continue };
        let Some(limit) = snapshot.rules_for(pod).and_then(|it| it.reclaim_idle) else { continue };
        if *seconds < limit.warning().as_secs() {
            continue;
        }
        let idle = Condition::Idle(uid.clone());
        if timers.recurs(idle.clone(), Duration::ZERO, REMINDER) {
            notices.push(Notice::Idle(pod, limit));
        }
        let has_had_notice = timers.has_lasted(idle, LONGEST_NOTICE.min(limit.warning() / 2));
        if has_had_notice && *seconds >= limit.0.as_secs() {
            reclaimable.insert(uid);
        }
    }
    reclaimable
}
