//! Which of the free IDs a container should get. The kubelet takes this as advice.

mod dynamic;
mod search;
#[cfg(test)]
mod tests;

use shardgate_core::config::Placement;

pub(crate) use self::dynamic::shortlist;
use self::search::Contender;
use super::resource::ServedResource;

/// Picks `size` IDs, from as many different devices as there are. [`search`] picks the devices.
///
/// An error would fail the pod for good, so there is none. We skip IDs that we do not know, and
/// the kubelet picks the rest if we return too few.
pub(crate) fn prefer(
    resource: &ServedResource,
    available: &[String],
    must_include: &[String],
    size: usize,
) -> Vec<String> {
    let mut pools: Vec<FreeIds> =
        resource.members.iter().map(|it| FreeIds::new(it.shards.len())).collect();
    for place in available.iter().filter_map(|id| resource.place(id)) {
        pools[place.member].free[place.position] = true;
    }
    for place in must_include.iter().filter_map(|id| resource.place(id)) {
        pools[place.member].free[place.position] = false;
        pools[place.member].taken += 1;
    }
    let candidates = Vec::from_iter(resource.members.iter().zip(&pools).map(|(member, pool)| {
        let free = pool.free.iter().filter(|free| **free).count();
        let cost = match member.shards[0].shard.terms.policy.placement {
            Placement::Spread => pool.free.len() - free,
            Placement::Pack => free,
        };
        Contender { device: &member.device.layout.device, free, cost, is_taken: pool.taken > 0 }
    }));
    let best = search::best_devices(&candidates, size.saturating_sub(must_include.len()));
    let mut order: Vec<usize> = (0..pools.len()).collect();
    order.sort_by_key(|member| (!best[*member], candidates[*member].cost));

    // In round n a device gives its nth shard, so none gives two before all have given one.
    let mut chosen = must_include.to_vec();
    let mut round = 0;
    while chosen.len() < size && !order.is_empty() {
        round += 1;
        order.retain(|member| {
            let pool = &mut pools[*member];
            if chosen.len() == size || pool.taken >= round {
                return true;
            }
            let id = pool
                .take()
                .map(|position| resource.members[*member].shards[position].shard.id.clone());
            id.map(|id| chosen.push(id)).is_some()
        });
    }
    chosen
}

/// The IDs of one device, by position.
struct FreeIds {
    free: Vec<bool>,
    next: usize,
    /// How many of them this container has been given.
    taken: usize,
}

impl FreeIds {
    fn new(size: usize) -> Self {
        Self { free: vec![false; size], next: 0, taken: 0 }
    }

    /// Low numbers go first, so that the high ones are free if `shards` is lowered later.
    fn take(&mut self) -> Option<usize> {
        let position = (self.next..self.free.len()).find(|position| self.free[*position])?;
        self.next = position + 1;
        self.taken += 1;
        Some(position)
    }
}
