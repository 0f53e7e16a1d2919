//! What a container asks for, whichever project's names its author used.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::mem::discriminant;
use std::rc::Rc;

use shardgate_core::config::MemoryAmount;
use shardgate_core::resource::{self, Kind, VNPU_CORES, VNPU_MEMORY, VNPU_NUMBER};
use shardgate_core::text::quoted;
use shardgate_core::vendor::Vendor;

use crate::claim::{HeldClaim, Pick};

/// The last parts of the names that state amounts beside `<base>.sliced`.
pub(crate) const MEMORY_PERCENT: &str = "memory-percentage";
pub(crate) const MEMORY_MIB: &str = "memory-mib";
pub(crate) const CORES_PERCENT: &str = "cores-percentage";

/// Names and amounts as they stand in the pod.
pub(crate) type AsWritten<'a> = BTreeMap<&'a str, u64>;

/// All that one container asks of one vendor's devices.
pub(crate) struct DeviceRequest<'a> {
    pub(crate) vendor: Vendor,
    pub(crate) demand: Demand<'a>,
    pub(crate) picks: Vec<Pick>,
    /// The devices that an annotation such as `nvidia.com/devices` lists.
    pub(crate) listed: Option<ListedDevices>,
    /// The devices that GPUStack would like. A request that cannot have them takes any.
    pub(crate) preferred: Option<ListedDevices>,
    pub(crate) as_written: AsWritten<'a>,
}

pub(crate) enum Demand<'a> {
    /// Devices with no other holder.
    Whole { count: u64 },
    /// This much of each of `count` devices.
    Slice { count: u64, amounts: Amounts },
    /// Shards by the names that nodes offer, such as replicas, pre-cut sizes and partitions.
    Named(Vec<Resource<'a>>),
    /// A claim that the pod came with.
    Claimed(Rc<HeldClaim>),
    /// Nothing but the devices that an annotation lists.
    Listed,
}

/// An amount of an extended resource, with what its name means.
#[derive(Clone)]
pub(crate) struct Resource<'a> {
    pub(crate) name: String,
    pub(crate) count: u64,
    /// Absent for another project's name.
    pub(crate) vendor: Option<Vendor>,
    pub(crate) kind: Option<Kind<'a>>,
}

/// Of each device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Amounts {
    pub(crate) memory: MemoryAmount,
    /// Percent.
    pub(crate) cores: Option<u32>,
}

#[derive(Clone)]
pub(crate) struct ListedDevices {
    pub(crate) annotation: &'static str,
    /// Absent for the word `all`.
    pub(crate) indexes: Option<BTreeSet<u32>>,
}

impl<'a> DeviceRequest<'a> {
    pub(crate) fn new(vendor: Vendor, demand: Demand<'a>, as_written: AsWritten<'a>) -> Self {
        Self { vendor, demand, picks: Vec::new(), listed: None, preferred: None, as_written }
    }

    /// The author's own word for this request, for a message.
    pub(crate) fn spelling(&self) -> String {
        match &self.demand {
            Demand::Claimed(claim) => format!("the claim {}", quoted(&claim.name)),
            _ => quoted(self.as_written.keys().next().unwrap_or(&self.vendor.profile().base)),
        }
    }
}

impl<'a> Demand<'a> {
    /// Our names for it. Where no rule of ours slices, another plugin may serve those of a slice.
    pub(crate) fn into_resources(self, vendor: Vendor) -> Vec<Resource<'a>> {
        let base = vendor.profile().base;
        let amount = |key, number: u32| {
            Resource::new(vendor, resource::sliced(base, key), Kind::Need(key), number.into())
        };
        match self {
            Self::Named(resources) => resources,
            Self::Whole { count } => vec![Resource::new(vendor, base.into(), Kind::Whole, count)],
            Self::Slice { count, amounts } => {
                let slices = Resource::new(vendor, format!("{base}.sliced"), Kind::AnySlice, count);
                let memory = match amounts.memory {
                    MemoryAmount::Mib(mib) => amount(MEMORY_MIB, mib),
                    MemoryAmount::Part(hundredths) => amount(MEMORY_PERCENT, hundredths / 100),
                };
                let cores = amounts.cores.map(|cores| amount(CORES_PERCENT, cores));
                [slices, memory].into_iter().chain(cores).collect()
            }
            Self::Claimed(_) | Self::Listed => Vec::new(),
        }
    }

    /// How many devices it asks for and how much of each, unless it leaves that to a name.
    pub(crate) fn size(&self) -> Option<(u64, Amounts)> {
        match *self {
            Self::Whole { count } => Some((count, Amounts::WHOLE)),
            Self::Slice { count, amounts } => Some((count, amounts)),
            Self::Named(_) | Self::Claimed(_) | Self::Listed => None,
        }
    }
}

impl<'a> Resource<'a> {
    pub(crate) fn new(vendor: Vendor, name: String, kind: Kind<'a>, count: u64) -> Self {
        Self { name, count, vendor: Some(vendor), kind: Some(kind) }
    }

    /// Whether it only says how much of a device is meant. Alone, it gets a container nothing.
    pub(crate) fn is_amount(&self) -> bool {
        matches!(self.kind, Some(Kind::Need(_) | Kind::AnyPartition(_)))
            || [VNPU_CORES, VNPU_MEMORY].contains(&self.name.as_str())
    }

    /// Whether we know that it counts devices or their shards.
    pub(crate) fn counts_devices(&self) -> bool {
        self.kind.is_some() && !self.is_amount() || self.is_vnpu()
    }

    pub(crate) fn is_vnpu(&self) -> bool {
        self.name == VNPU_NUMBER
    }

    /// Whether it names one size or profile, as `nvidia.com/gpu.sliced.half` does.
    pub(crate) fn is_specific(&self) -> bool {
        matches!(self.kind, Some(Kind::Size(_) | Kind::Profile(_)))
    }
}

impl Amounts {
    pub(crate) const ALL_MEMORY: MemoryAmount = MemoryAmount::Part(100 * 100);
    pub(crate) const WHOLE: Self = Self { memory: Self::ALL_MEMORY, cores: Some(100) };

    /// Whether `memory` and `cores` are enough for these amounts. MiB and percent do not compare.
    pub(crate) fn fit_into(&self, memory: MemoryAmount, cores: u32) -> bool {
        discriminant(&memory) == discriminant(&self.memory)
            && memory >= self.memory
            && cores >= self.cores.unwrap_or(0)
    }
}

impl fmt::Display for Amounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} memory", self.memory)?;
        self.cores.map_or(Ok(()), |percent| write!(f, " and {percent}% cores"))
    }
}

/// Lists device indexes as the vendors' variables do: `0,1`.
pub(crate) fn join(indexes: &BTreeSet<u32>) -> String {
    Vec::from_iter(indexes.iter().map(u32::to_string)).join(",")
}
