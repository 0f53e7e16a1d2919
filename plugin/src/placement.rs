//! Which of the free IDs a container should get. The kubelet takes this as advice.

use shardgate_core::config::Placement;

use crate::offer::Offer;

/// Picks `size` IDs, from as many different devices as there are.
///
/// It cannot fail, since an error would fail the pod for good: IDs that we do not know are
/// passed over, and the kubelet makes up any shortfall.
pub(crate) fn prefer(
    offer: &Offer,
    available: &[String],
    must_include: &[String],
    size: usize,
) -> Vec<String> {
    let mut pools: Vec<Pool> = offer.members.iter().map(|it| Pool::new(it.ids.len())).collect();
    for place in available.iter().filter_map(|id| offer.place(id)) {
        pools[place.member].free[place.position] = true;
    }
    let mut order: Vec<usize> = (0..pools.len()).collect();
    order.sort_by_cached_key(|member| {
        let free = pools[*member].free.iter().filter(|free| **free).count();
        match offer.members[*member].card.rule.policy.placement {
            Placement::Spread => pools[*member].free.len() - free,
            Placement::Pack => free,
        }
    });
    for place in must_include.iter().filter_map(|id| offer.place(id)) {
        pools[place.member].free[place.position] = false;
        pools[place.member].taken += 1;
    }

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
            let id = pool.take().map(|position| offer.members[*member].ids[position].clone());
            id.map(|id| chosen.push(id)).is_some()
        });
    }
    chosen
}

/// The IDs of one device, by position.
struct Pool {
    free: Vec<bool>,
    next: usize,
    /// By this container.
    taken: usize,
}

impl Pool {
    fn new(size: usize) -> Self {
        Self { free: vec![false; size], next: 0, taken: 0 }
    }

    /// Low numbers go first, so that a later cut in `shards` finds the high ones free.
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
    use std::sync::Arc;

    use proptest::prelude::*;
    use shardgate_core::config::Config;
    use shardgate_core::vendor::Vendor;

    use super::*;
    use crate::device::Device;
    use crate::edits::Lack;
    use crate::{offer, plan};

    /// Devices `a` to `d`, with four shards each.
    fn offer(placement: &str) -> Offer {
        let config = format!("devices: [{{shards: 4, placement: {placement}}}]");
        let config = Config::parse(config.as_bytes()).unwrap();
        let devices = (0..).zip("abcd".chars()).map(|(index, uuid)| {
            (Device::new(Vendor::Nvidia, index, uuid.into()), Err(Lack::Node(String::new())))
        });
        let cards =
            plan::plan(&config, devices.collect(), &Default::default(), &Default::default());
        let cards: Vec<_> = cards.unwrap().into_iter().map(Arc::new).collect();
        offer::offers(&cards).pop_first().unwrap().1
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
        let ids = |short: &str| -> Vec<String> {
            short.split_whitespace().map(|id| format!("{}::{}", &id[..1], &id[1..])).collect()
        };
        for (placement, available, must, size, expected) in cases {
            let chosen = prefer(&offer(placement), &ids(available), &ids(must), size);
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
            let chosen = prefer(&offer(&placement), &available, must, size);

            let devices = |ids: &[String]| BTreeSet::from_iter(ids.iter().map(|id| &id[..1])).len();
            prop_assert_eq!(BTreeSet::from_iter(&chosen).len(), size);
            prop_assert!(chosen.starts_with(must) && chosen.iter().all(|id| available.contains(id)));
            prop_assert_eq!(devices(&chosen), devices(&available).min(devices(must) + size - must.len()));
        }
    }
}
