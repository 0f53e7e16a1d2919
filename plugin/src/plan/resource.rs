//! One name that is served to the kubelet, with its shards. It never changes: a new one replaces it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use shardgate_core::config::SameDevice;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::quoted;
use shardgate_proto::{self as proto, HEALTHY, UNHEALTHY};

use super::device::{PlannedDevice, PlannedShard};
use super::inject::Injection;
use crate::model::{Device, ShardKind};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct ServedResource {
    /// In the order of their indexes.
    pub(crate) members: Vec<Member>,
    /// By ID.
    places: HashMap<String, IdPlace>,
}

/// A device, and those of its shards that are in this resource.
#[derive(Debug, PartialEq)]
pub(crate) struct Member {
    pub(crate) device: Arc<PlannedDevice>,
    /// Never empty.
    pub(crate) shards: Vec<PlannedShard>,
}

/// Where an ID stands in a [`ServedResource`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct IdPlace {
    pub(super) member: usize,
    pub(super) position: usize,
}

/// The answer for one container.
#[derive(Debug, Default)]
pub(crate) struct Grant {
    pub(crate) injection: Injection,
    /// How many different devices its IDs name.
    pub(crate) devices: usize,
}

/// Sorts the shards of all devices into the resources of the kubelet's device-plugin API.
pub(crate) fn resources(devices: &[Arc<PlannedDevice>]) -> BTreeMap<String, ServedResource> {
    let mut resources: BTreeMap<String, ServedResource> = BTreeMap::new();
    for device in devices {
        let mut by_name: BTreeMap<&str, Vec<PlannedShard>> = BTreeMap::new();
        for listed in &device.offer.shards {
            by_name.entry(&listed.shard.terms.resource).or_default().push(listed.clone());
        }
        for (name, shards) in by_name {
            resources
                .entry(name.to_owned())
                .or_default()
                .add(Member { device: device.clone(), shards });
        }
    }
    resources
}

/// How an ID appears in the list that the kubelet reads.
pub(crate) fn list_entry(id: &str, device: &Device, is_healthy: bool) -> proto::Device {
    let nodes =
        Vec::from_iter(device.numa_nodes.iter().map(|id| proto::NumaNode { id: (*id).into() }));
    proto::Device {
        id: id.to_owned(),
        health: if is_healthy { HEALTHY } else { UNHEALTHY }.to_owned(),
        topology: (!nodes.is_empty()).then_some(proto::TopologyInfo { nodes }),
    }
}

impl ServedResource {
    pub(super) fn place(&self, id: &str) -> Option<IdPlace> {
        self.places.get(id).copied()
    }

    pub(crate) fn healthy(&self) -> usize {
        let count =
            |it: &Member| it.shards.iter().filter(|shard| it.device.is_healthy(shard)).count();
        self.members.iter().map(count).sum()
    }

    /// The devices that these IDs name.
    pub(crate) fn devices(&self, ids: &[String]) -> Vec<&Device> {
        let places = ids.iter().filter_map(|id| self.place(id));
        places.map(|place| &self.members[place.member].device.layout.device).collect()
    }

    /// What a container that holds `ids` gets. It names each device once.
    pub(crate) fn allocate(&self, ids: &[String]) -> Result<Grant, Problem> {
        let unknown = |id| {
            let cause = format!("{} is not an ID that this node offers", quoted(id));
            Problem::new(Code::UnknownId, cause, "create the pod again")
        };
        let places = ids.iter().map(|id| self.place(id).ok_or_else(|| unknown(id)));
        let mut places = places.collect::<Result<Vec<_>, _>>()?;
        places.sort_unstable();
        places.dedup();
        let mut grant = Grant::default();
        let mut previous = None;
        for IdPlace { member, position } in &places {
            let PlannedShard { shard, injection, .. } = &self.members[*member].shards[*position];
            let device = &self.members[*member].device.layout.device;
            let is_repeat = previous.replace(member) == Some(member);
            match (&shard.terms.kind, shard.terms.policy.same_device) {
                (ShardKind::Slice(_) | ShardKind::Template(_), _) if places.len() > 1 => {
                    return Err(Problem::new(
                        Code::SeveralQuotas,
                        "a container can be held to only one quota",
                        "ask for 1, of a larger size if need be",
                    ));
                }
                (ShardKind::Replica, SameDevice::Refuse) if is_repeat => {
                    let cause = format!(
                        "two of the shards are of {device}, which `sameDevice: refuse` forbids"
                    );
                    let remedy =
                        "ask for fewer, or create the pod again when more devices have room";
                    return Err(Problem::new(Code::SameDevice, cause, remedy));
                }
                (ShardKind::Replica, SameDevice::Allow) if is_repeat => continue,
                _ => grant.devices += 1,
            }
            match &**injection {
                Ok(injection) => grant.injection.merge(injection),
                Err(why) => {
                    return Err(why.clone().context(format!("{device} cannot be injected")));
                }
            }
        }
        if grant.devices == 0 {
            Err(Problem::new(Code::UnknownId, "the request names no ID", "ask for at least one"))
        } else {
            Ok(grant)
        }
    }

    fn add(&mut self, new: Member) {
        let member = self.members.len();
        let places = new.shards.iter().enumerate();
        self.places.extend(
            places.map(|(position, it)| (it.shard.id.clone(), IdPlace { member, position })),
        );
        self.members.push(new);
    }
}
