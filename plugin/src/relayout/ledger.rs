//! The IDs that the kubelet has been told of, and how they follow the layouts.
//!
//! What a device lists is always part of one layout, or else all tickets: other shares join only
//! once every listed one is wanted. So those in use never add up to more than the device.
//!
//! Nothing here does I/O or reads the clock.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::device::Device;
use crate::layout::{Cut, Layout, Share};

/// By [`Device::key`]. It is stored, since pods outlive us.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger(BTreeMap<String, Entry>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    device: Device,
    shares: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listed {
    #[serde(flatten)]
    pub(crate) share: Share,
    pub(crate) stage: Stage,
    #[serde(skip)]
    free_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Stage {
    Active,
    /// No longer wanted, but still healthy until the scheduler has been stopped.
    Leaving,
    /// Unhealthy, and listed until nobody has held it for a while.
    Retired,
}

/// What is known at one moment.
pub(crate) struct World<'a> {
    /// Whether a device without a layout is gone, and not just yet to be found.
    pub(crate) complete: bool,
    /// Whether no pod is on its way to this node.
    pub(crate) gate_closed: bool,
    pub(crate) is_held: &'a dyn Fn(&Share) -> bool,
    pub(crate) settle: Duration,
    pub(crate) now: Instant,
}

impl Ledger {
    /// What a node without history would list.
    pub(crate) fn fresh(layouts: &[Layout]) -> Self {
        let (settle, now) = (Duration::ZERO, Instant::now());
        let mut ledger = Self::default();
        ledger.advance(
            layouts,
            &World { complete: true, gate_closed: false, is_held: &|_| false, settle, now },
        );
        ledger
    }

    pub(crate) fn advance(&mut self, layouts: &[Layout], world: &World<'_>) {
        let present: BTreeMap<_, _> = layouts.iter().map(|it| (it.device.key(), it)).collect();
        for (key, layout) in &present {
            let device = Device { fault: None, ..layout.device.clone() };
            let shares = self.0.remove(key).map(|entry| entry.shares).unwrap_or_default();
            let shares = follow(shares, layout.wanted(), world);
            self.0.insert(key.clone(), Entry { device, shares });
        }
        // Nothing can be placed on a device that is gone, so there is nothing to wait for.
        for (_, entry) in
            self.0.iter_mut().filter(|it| world.complete && !present.contains_key(it.0))
        {
            entry.shares.retain(|it| it.stage != Stage::Retired || (world.is_held)(&it.share));
            entry.shares.iter_mut().for_each(|listed| listed.stage = Stage::Retired);
        }
        self.0.retain(|_, entry| !entry.shares.is_empty());
    }

    pub(crate) fn listed(&self, device: &Device) -> &[Listed] {
        self.0.get(&device.key()).map_or(&[], |entry| &entry.shares)
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.0.values().map(|entry| &entry.device)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Listed> {
        self.0.values().flat_map(|entry| &entry.shares)
    }
}

fn follow(mut listed: Vec<Listed>, wanted: Option<&[Share]>, world: &World<'_>) -> Vec<Listed> {
    let by_key: Option<HashMap<_, _>> =
        wanted.map(|all| all.iter().map(|it| (it.key(), it)).collect());
    listed.retain_mut(|it| {
        // A whole device and its first ticket have the same ID, and may have the same resource.
        let is_same = |wanted: &&&Share| wanted.terms.cut == it.share.terms.cut;
        match by_key
            .as_ref()
            .map(|all| all.get(&it.share.key()).filter(is_same).map(|it| (*it).clone()))
        {
            Some(Some(share)) => *it = Listed::active(share),
            None if it.stage == Stage::Active => {}
            _ if it.stage != Stage::Retired => {
                it.stage = if world.gate_closed { Stage::Retired } else { Stage::Leaving };
            }
            _ if (world.is_held)(&it.share) => it.free_since = None,
            _ => return world.now - *it.free_since.get_or_insert(world.now) < world.settle,
        }
        true
    });
    let Some(wanted) = wanted else { return listed };
    if listed.iter().all(|it| it.stage == Stage::Active) {
        return wanted.iter().cloned().map(Listed::active).collect();
    }
    // Tickets differ only in their number, so one need not wait for another.
    if listed.iter().map(|it| &it.share).chain(wanted).all(|it| it.terms.cut == Cut::Ticket) {
        let taken: HashSet<String> = listed.iter().map(|it| it.share.id.clone()).collect();
        listed.extend(
            wanted.iter().filter(|it| !taken.contains(&it.id)).cloned().map(Listed::active),
        );
    }
    listed
}

impl Listed {
    fn active(share: Share) -> Self {
        Self { share, stage: Stage::Active, free_since: None }
    }
}
