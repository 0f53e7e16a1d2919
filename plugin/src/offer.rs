//! One resource as the kubelet sees it. An offer never changes; a new one replaces it.

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher as _;
use std::sync::Arc;

use foldhash::quality::FixedState;
use shardgate_core::config::SameDevice;
use shardgate_core::text::quoted;

use crate::card::{Card, Served};
use crate::inject::Injection;
use crate::layout::Cut;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Offer {
    /// In the order of their indexes.
    pub(crate) members: Vec<Member>,
    /// By a hash of the ID. Keys on the heap would cost a cache miss for each of thousands.
    places: HashMap<u64, Place, FixedState>,
}

/// A card, and those of its shares that are in this resource.
#[derive(Debug, PartialEq)]
pub(crate) struct Member {
    pub(crate) card: Arc<Card>,
    /// Never empty.
    pub(crate) shares: Vec<Served>,
}

/// Where an ID stands in an [`Offer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) member: usize,
    pub(crate) position: usize,
}

/// The answer for one container.
#[derive(Debug, Default)]
pub(crate) struct Grant {
    pub(crate) delivery: Injection,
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
    #[error("a container can be held to only one quota; ask for 1, of a larger size if need be")]
    SeveralQuotas,
    #[error("{device} cannot be handed over: {cause}")]
    Undeliverable { device: String, cause: String },
}

/// Sorts the shares of all cards into resources.
pub(crate) fn offers(cards: &[Arc<Card>]) -> BTreeMap<String, Offer> {
    let mut offers: BTreeMap<String, Offer> = BTreeMap::new();
    for card in cards {
        let mut resources: BTreeMap<&str, Vec<Served>> = BTreeMap::new();
        for served in &card.shares {
            resources.entry(&served.share.terms.resource).or_default().push(served.clone());
        }
        for (resource, shares) in resources {
            offers
                .entry(resource.to_owned())
                .or_default()
                .add(Member { card: card.clone(), shares });
        }
    }
    offers
}

impl Offer {
    /// Good enough for advice: an unknown ID could share the hash of ours.
    pub(crate) fn likely_place(&self, id: &str) -> Option<Place> {
        self.places.get(&hash(id)).copied()
    }

    pub(crate) fn place(&self, id: &str) -> Option<Place> {
        self.likely_place(id)
            .filter(|it| self.members[it.member].shares[it.position].share.id == id)
    }

    pub(crate) fn healthy(&self) -> usize {
        self.members
            .iter()
            .map(|it| it.shares.iter().filter(|share| it.card.is_healthy(share)).count())
            .sum()
    }

    /// What a container that holds `ids` gets. It names each device once.
    pub(crate) fn allocate(&self, ids: &[String]) -> Result<Grant, Refusal> {
        let place = |id: &String| self.place(id).ok_or_else(|| Refusal::Unknown(id.clone()));
        let mut places = ids.iter().map(place).collect::<Result<Vec<_>, _>>()?;
        places.sort_unstable();
        places.dedup();
        let (mut grant, mut previous) = (Grant::default(), None);
        for Place { member, position } in &places {
            let Member { card, shares } = &self.members[*member];
            let (Served { share, delivery, .. }, device) =
                (&shares[*position], &card.layout.device);
            let is_repeat = previous.replace(member) == Some(member);
            match (&share.terms.cut, share.terms.policy.same_device) {
                (Cut::Slice(_) | Cut::Template(_), _) if places.len() > 1 => {
                    return Err(Refusal::SeveralQuotas);
                }
                (Cut::Ticket, SameDevice::Refuse) if is_repeat => {
                    return Err(Refusal::SameDevice(device.to_string()));
                }
                (Cut::Ticket, SameDevice::Allow) if is_repeat => continue,
                _ => grant.devices += 1,
            }
            match &**delivery {
                Ok(delivery) => grant.delivery.merge(delivery),
                Err(cause) => {
                    return Err(Refusal::Undeliverable {
                        device: device.to_string(),
                        cause: cause.clone(),
                    });
                }
            }
        }
        if grant.devices == 0 { Err(Refusal::Empty) } else { Ok(grant) }
    }

    fn add(&mut self, new: Member) {
        let member = self.members.len();
        let places = new.shares.iter().enumerate();
        self.places
            .extend(places.map(|(position, it)| (hash(&it.share.id), Place { member, position })));
        self.members.push(new);
    }
}

fn hash(id: &str) -> u64 {
    FixedState::default().hash_one(id)
}
