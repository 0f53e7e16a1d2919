//! One resource as the kubelet sees it. An offer never changes; a new one replaces it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use shardgate_core::config::SameDevice;
use shardgate_core::text::quoted;

use crate::handover::Delivery;
use crate::plan::Card;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Offer {
    /// In the order of their indexes.
    pub(crate) members: Vec<Member>,
    places: HashMap<String, Place>,
}

/// A card, and those of its IDs that are in this resource.
#[derive(Debug, PartialEq)]
pub(crate) struct Member {
    pub(crate) card: Arc<Card>,
    pub(crate) ids: Vec<String>,
}

/// Where an ID stands in an [`Offer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) member: usize,
    pub(crate) position: usize,
}

/// The answer for one container.
#[derive(Debug)]
pub(crate) struct Grant {
    pub(crate) delivery: Delivery,
    /// How many different devices its IDs name.
    pub(crate) devices: usize,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the request names no ID")]
    Empty,
    #[error("{} is not an ID that this node offers; create the pod again", quoted(.0))]
    Unknown(String),
    #[error(
        "two of the shards are of {0}, which `sameDevice: refuse` forbids; \
         ask for fewer, or create the pod again when more devices have room"
    )]
    SameDevice(String),
    #[error("{device} cannot be handed over: {cause}")]
    Undeliverable { device: String, cause: String },
}

/// Sorts the shares of all cards into resources.
pub(crate) fn offers(cards: &[Arc<Card>]) -> BTreeMap<String, Offer> {
    let mut offers: BTreeMap<String, Offer> = BTreeMap::new();
    for card in cards {
        let mut ids: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for share in card.shares() {
            ids.entry(share.resource).or_default().push(share.id.to_string());
        }
        for (resource, ids) in ids {
            offers.entry(resource).or_default().add(Member { card: card.clone(), ids });
        }
    }
    offers
}

impl Offer {
    pub(crate) fn place(&self, id: &str) -> Option<Place> {
        self.places.get(id).copied()
    }

    /// What a container that holds `ids` gets. It names each device once.
    pub(crate) fn allocate(&self, ids: &[String]) -> Result<Grant, Refusal> {
        let place = |id: &String| self.place(id).ok_or_else(|| Refusal::Unknown(id.clone()));
        let mut places = ids.iter().map(place).collect::<Result<Vec<_>, _>>()?;
        places.sort_unstable();
        let mut grant = Grant { delivery: Delivery::default(), devices: 0 };
        for shards in places.chunk_by(|a, b| a.member == b.member) {
            let Card { device, rule, delivery, .. } = &*self.members[shards[0].member].card;
            if shards.len() > 1 && rule.policy.same_device == SameDevice::Refuse {
                return Err(Refusal::SameDevice(device.to_string()));
            }
            let delivery = delivery.as_ref().map_err(|cause| Refusal::Undeliverable {
                device: device.to_string(),
                cause: cause.clone(),
            })?;
            grant.delivery.merge(delivery);
            grant.devices += 1;
        }
        if grant.devices == 0 { Err(Refusal::Empty) } else { Ok(grant) }
    }

    fn add(&mut self, new: Member) {
        let member = self.members.len();
        let places = new.ids.iter().enumerate();
        self.places.extend(places.map(|(position, id)| (id.clone(), Place { member, position })));
        self.members.push(new);
    }
}
