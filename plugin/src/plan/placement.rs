//! Which of the free IDs a container should get. The kubelet takes this as advice.

use std::cmp::Reverse;

use shardgate_core::config::Placement;

use super::resource::Resource;

/// Picks `size` IDs, from as many different devices as there are.
///
/// An error would fail the pod for good, so there is none. We skip IDs that we do not know, and
/// the kubelet picks the rest if we return too few.
pub(crate) fn prefer(
    resource: &Resource,
    available: &[String],
    must_include: &[String],
    size: usize,
) -> Vec<String> {
    let mut pools: Vec<Pool> =
        resource.members.iter().map(|it| Pool::new(it.shards.len())).collect();
    for place in available.iter().filter_map(|id| resource.place(id)) {
        pools[place.member].free[place.position] = true;
    }
    let mut order: Vec<usize> = (0..pools.len()).collect();
    order.sort_by_cached_key(|member| {
        let free = pools[*member].free.iter().filter(|free| **free).count();
        match resource.members[*member].shards[0].shard.terms.policy.placement {
            Placement::Spread => pools[*member].free.len() - free,
            Placement::Pack => free,
        }
    });
    for place in must_include.iter().filter_map(|id| resource.place(id)) {
        pools[place.member].free[place.position] = false;
        pools[place.member].taken += 1;
    }

    let held = Vec::from_iter(order.iter().copied().filter(|member| pools[*member].taken > 0));
    let others =
        order.iter().copied().filter(|it| pools[*it].taken == 0 && pools[*it].free.contains(&true));
    let best = best_linked(
        resource,
        held,
        Vec::from_iter(others),
        size.saturating_sub(must_include.len()),
    );
    order.sort_by_key(|member| !best.contains(member));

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

/// Adds `count` of `others` to `held`. It prefers fast links, then shared NUMA nodes, then their order.
fn best_linked(
    resource: &Resource,
    held: Vec<usize>,
    others: Vec<usize>,
    count: usize,
) -> Vec<usize> {
    /// No real node has more devices. With more, only this many are tried as the first of a set.
    const MAX_STARTS: usize = 16;
    if count >= others.len() || held.len() + count < 2 {
        return Vec::new();
    }
    let device = |member: &usize| &resource.members[*member].device.layout.device;
    let closeness = |new: &usize, set: &[usize]| {
        let (new, set) = (device(new), set.iter().map(device));
        let linked = set.clone().filter(|it| it.peers.contains(&new.index)).count();
        (
            linked,
            set.filter(|it| it.numa_nodes.iter().any(|it| new.numa_nodes.contains(it))).count(),
        )
    };
    let grow = |start: usize| {
        let (mut set, mut rest, mut score) = (held.clone(), others.clone(), (0, 0));
        let mut next = Some(start);
        while let Some(position) = next.filter(|_| set.len() < held.len() + count) {
            let (links, neighbours) = closeness(&rest[position], &set);
            score = (score.0 + links, score.1 + neighbours);
            set.push(rest.remove(position));
            next = (0..rest.len()).min_by_key(|it| Reverse(closeness(&rest[*it], &set)));
        }
        (score, set)
    };
    let sets = (0..others.len().min(MAX_STARTS)).map(grow);
    sets.min_by_key(|(score, _)| Reverse(*score)).map(|(_, set)| set).unwrap_or_default()
}

/// The IDs of one device, by position.
struct Pool {
    free: Vec<bool>,
    next: usize,
    /// How many of them this container has been given.
    taken: usize,
}

impl Pool {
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::plan::resource::resources;
    use crate::plan::tests::plan_once;

    /// Devices `a` to `d`, with four shards each and these appendices.
    fn wired(placement: &str, appendices: [&str; 4]) -> Resource {
        let config = format!("devices: [{{shards: 4, placement: {placement}}}]");
        let entry = |((index, uuid), appendix)| {
            format!(
                "- {{manufacturer: nvidia, index: {index}, uuid: {uuid}, appendix: {{{appendix}}}}}\n"
            )
        };
        let inventory = String::from_iter(('a'..).enumerate().zip(appendices).map(entry));
        let devices = plan_once(&config, &inventory).devices.into_iter().map(std::sync::Arc::new);
        resources(&Vec::from_iter(devices)).pop_first().unwrap().1
    }

    fn resource(placement: &str) -> Resource {
        wired(placement, [""; 4])
    }

    fn ids(short: &str) -> Vec<String> {
        short.split_whitespace().map(|id| format!("{}::{}", &id[..1], &id[1..])).collect()
    }

    #[test]
    fn several_devices_come_from_the_best_linked_set() {
        let resource =
            wired("spread", ["numa: 0", "numa: 1, peers: [3]", "numa: 0", "numa: 2, peers: [1]"]);
        let cases = [
            ("a1 a2 b1 c1 c2 d1", "", 1, "a1"),
            ("a1 a2 b1 c1 c2 d1", "", 2, "b1 d1"),
            ("a1 b1 c1", "", 2, "a1 c1"),
            ("a1 b1 c1 d1", "c1", 2, "c1 a1"),
        ];
        for (available, must, size, expected) in cases {
            assert_eq!(
                prefer(&resource, &ids(available), &ids(must), size),
                ids(expected),
                "{available}"
            );
        }
    }

    #[test]
    fn follows_the_placement() {
        let cases = [
            ("spread", "a4 b2 b3 b4 c3 c4", "", 1, "b2"),
            ("pack", "a4 b2 b3 b4 c3 c4", "", 1, "a4"),
            ("spread", "a4 b1 b2 b3 b4", "", 2, "b1 a4"),
            ("pack", "a3 a4 b1 b2 b3 b4", "", 2, "a3 b1"),
            ("spread", "b4 b3 b2", "", 2, "b2 b3"),
            ("spread", "a1 a2 a3 a4 b4", "a3", 2, "a3 b4"),
            ("spread", "z1 a1", "", 2, "a1"),
        ];
        for (placement, available, must, size, expected) in cases {
            let chosen = prefer(&resource(placement), &ids(available), &ids(must), size);
            assert_eq!(chosen, ids(expected), "{placement} {available}");
        }
    }

    proptest! {
        #[test]
        fn uses_as_many_devices_as_it_can(
            placement in "spread|pack",
            available in prop::collection::hash_set("[a-d]::[1-4]", 1..14),
            (must, size) in (0..4usize, 1..14usize),
        ) {
            let available = Vec::from_iter(available);
            let size = size.min(available.len());
            let must = &available[..must.min(size)];
            let chosen = prefer(&resource(&placement), &available, must, size);

            let devices = |ids: &[String]| BTreeSet::from_iter(ids.iter().map(|id| &id[..1])).len();
            prop_assert_eq!(BTreeSet::from_iter(&chosen).len(), size);
            prop_assert!(chosen.starts_with(must) && chosen.iter().all(|id| available.contains(id)));
            prop_assert_eq!(devices(&chosen), devices(&available).min(devices(must) + size - must.len()));
        }
    }
}
