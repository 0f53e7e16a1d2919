//! One ID that we advertise: a whole device, a replica, a slice or a partition.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardgate_core::config::{Policy, Slicing};
use shardgate_core::vendor::templates;

use super::device::Device;
use super::quota::Quota;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub(crate) id: String,
    #[serde(flatten)]
    pub(crate) terms: Arc<Terms>,
}

/// What an ID stands for. The replicas of one device share one of these.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) resource: String,
    #[serde(rename = "cut")]
    pub(crate) kind: ShardKind,
    pub(crate) policy: Policy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum ShardKind {
    Whole,
    /// A shard with no limits.
    #[serde(rename = "ticket")]
    Replica,
    Slice(Quota),
    /// An Ascend template, by name.
    Template(String),
    /// A MIG instance, by UUID.
    Mig(String),
    /// A replica whose chip and quota Volcano decides for each pod.
    Scheduled(Vnpu),
}

/// How a chip in `scheduled` mode is sliced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Vnpu {
    pub(crate) slicing: Slicing,
    /// The enforcer's path. Hard slicing needs none, and soft slicing without one only counts.
    pub(crate) library: Option<String>,
}

/// How far a listed shard is on its way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Stage {
    Active,
    /// The layout no longer has it. It stays healthy until the taint has stopped the scheduler.
    Leaving,
    /// It is unhealthy, and stays listed until nobody has held it for the settle period.
    Retired,
}

impl ShardKind {
    /// Whether this is the same shard as an earlier one with its ID. A slice's ID fixes its size, so
    /// its memory can differ only by what the driver reserves.
    pub(crate) fn continues(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Slice(now), Self::Slice(then)) => {
                now.cores == then.cores && now.enforcement == then.enforcement
            }
            _ => self == earlier,
        }
    }

    /// The memory that one such shard stands for. A replica has no limit, and counts as an equal share.
    pub(crate) fn memory_mib(&self, device: &Device, replicas: u64) -> Option<u64> {
        let device_mib = device.memory_mib?;
        match self {
            Self::Whole | Self::Scheduled(_) => Some(device_mib),
            Self::Template(name) if name == templates::FULL => Some(device_mib),
            Self::Replica => Some(device_mib.div_ceil(replicas.max(1))),
            Self::Slice(quota) => Some(quota.memory_mib),
            Self::Mig(uuid) => device.mig.iter().flatten().find(|it| it.uuid == *uuid)?.memory_mib,
            Self::Template(name) => {
                let chip = templates::chip(&device.model)?;
                let (_, cores, _) = chip.templates.iter().find(|it| it.0 == name)?;
                Some(device_mib.saturating_mul((*cores).into()) / u64::from(chip.ai_cores))
            }
        }
    }
}

impl Shard {
    pub(crate) fn new(id: String, resource: String, kind: ShardKind, policy: Policy) -> Self {
        Self { id, terms: Arc::new(Terms { resource, kind, policy }) }
    }

    /// The resource and ID by which the kubelet knows it.
    pub(crate) fn key(&self) -> (&str, &str) {
        (&self.terms.resource, &self.id)
    }
}
