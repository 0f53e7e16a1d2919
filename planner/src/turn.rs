//! Keeps a large pod from being starved by small ones.
//!
//! A pod has lost its turn if it would fit but for pods that were behind it in the queue. Holding
//! their device until they have ended gives it that turn back, and evicts nobody.

use std::time::Duration;

use shardgate_core::reservation::DeviceState;

use crate::forecast::Forecast;
use crate::objects::Pod;
use crate::placement::Judge;
use crate::preemption::ENOUGH_NODES;
use crate::room::NodeRoom;
use crate::victims::{Clearance, Rank, Search};
use crate::waiting::Waiting;

/// How long a pod waits before a device is held for it.
pub(crate) const WAIT: Duration = Duration::from_secs(30);
const SHORTEST_HOLD: Duration = Duration::from_secs(60);
const LONGEST_HOLD: Duration = Duration::from_secs(12 * 3600);

/// The pods on the device may never end, so the hold lasts only as long as the pod has waited. A
/// later one is then longer, which suits pods that take hours.
pub(crate) fn deadline(pod: &Pod, now: Duration) -> Duration {
    now + now.saturating_sub(pod.created).clamp(SHORTEST_HOLD, LONGEST_HOLD)
}

/// The place whose `victims`, which only have to end by themselves, are the fewest.
pub(crate) fn search<'a>(
    forecast: &Forecast<'_, 'a>,
    waiting: &Waiting<'a>,
) -> Option<Clearance<'a>> {
    let judge = |room: &NodeRoom<'_>, position| {
        let is_held = forecast.holds.on(room, position).next().is_some();
        if is_held { None } else { forecast.judge(waiting, room, position) }
    };
    let rooms = 0..forecast.occupants.len();
    let options = rooms.filter_map(|room| search_in(forecast, waiting, room, &judge));
    options.take(ENOUGH_NODES).min_by_key(|place| place.victims.len())
}

pub(crate) fn search_in<'a>(
    forecast: &Forecast<'_, 'a>,
    waiting: &Waiting<'a>,
    room: usize,
    judge: Judge<'_>,
) -> Option<Clearance<'a>> {
    let occupants = &forecast.occupants[room];
    if !occupants.iter().flat_map(|it| it.pod).any(|pod| has_overtaken(pod, waiting)) {
        return None;
    }
    let search = Search {
        waiting,
        // A hold keeps only slices out.
        judge: &|room, position| match room.devices[position].device.state {
            DeviceState::Whole => None,
            _ => judge(room, position),
        },
        rank: &|pod| has_overtaken(pod, waiting).then_some(Rank::Priority(0)),
        allows: &|_| true,
    };
    let place = search.on(forecast, room)?;
    let is_on_its_devices =
        |occupant: usize| place.placement.positions().any(|it| occupants[occupant].is_on(it));
    let is_of_use = place.placement.positions().next().is_some()
        && place.victims.iter().all(|victim| is_on_its_devices(victim.occupant));
    is_of_use.then_some(place)
}

/// Those that outlasted an earlier hold are taken to be there for good.
fn has_overtaken(other: &Pod, Waiting { pod, setbacks, .. }: &Waiting<'_>) -> bool {
    let is_behind = other.priority < pod.priority
        || other.priority == pod.priority && other.created > pod.created;
    is_behind && other.bound >= setbacks.turn_ended.unwrap_or(pod.created)
}
