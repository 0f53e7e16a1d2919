//! The memory and cores that a container states beside `<base>.sliced`.

use std::fmt;

use shardgate_core::config::MemoryAmount;
use shardgate_core::resource::{self, Kind};

use super::draft::ContainerDraft;
use crate::pod::amount;

pub(crate) const PERCENT: &str = "memory-percentage";
pub(crate) const MIB: &str = "memory-mib";
pub(crate) const CORES: &str = "cores-percentage";
/// 16 TiB. More can only be bytes, written with a suffix as in `4Gi`.
const MAX_MIB: u32 = 1 << 24;

/// Of each device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Amounts {
    pub(crate) memory: MemoryAmount,
    /// Percent.
    pub(crate) cores: Option<u32>,
}

impl Amounts {
    pub(crate) const ALL_MEMORY: MemoryAmount = MemoryAmount::Part(100 * 100);
    pub(crate) const WHOLE: Self = Self { memory: Self::ALL_MEMORY, cores: Some(100) };

    pub(crate) fn read(container: &ContainerDraft<'_>, base: &str) -> Result<Self, String> {
        let read = |key, most| whole_number(container, &resource::sliced(base, key), most);
        let cores = read(CORES, 100)?;
        let mib = read(MIB, MAX_MIB)
            .map_err(|problem| problem + "; write MiB without a unit, like 3000")?;
        let asks_for_slice =
            container.names().any(|name| Kind::of(base, name) == Some(Kind::AnySlice));
        let memory = match (read(PERCENT, 100)?, mib) {
            (Some(percent), None) if asks_for_slice => MemoryAmount::Part(percent * 100),
            (None, Some(mib)) if asks_for_slice => MemoryAmount::Mib(mib),
            _ => {
                let amounts = format!("either .sliced.{PERCENT} or .sliced.{MIB}");
                return Err(format!("must name a size, or give {base}.sliced: 1 and {amounts}"));
            }
        };
        Ok(Self { memory, cores })
    }

    /// Whether `memory` and `cores` are enough for these amounts. MiB and percent do not compare.
    pub(crate) fn fit_into(&self, memory: MemoryAmount, cores: u32) -> bool {
        std::mem::discriminant(&memory) == std::mem::discriminant(&self.memory)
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

/// Reads a resource's amount, if the container has it.
pub(crate) fn whole_number(
    container: &ContainerDraft<'_>,
    name: &str,
    most: u32,
) -> Result<Option<u32>, String> {
    match container.resources.get(name).map(amount) {
        None => Ok(None),
        Some(Some(n)) if n.fract() == 0.0 && (1.0..=most.into()).contains(&n) => Ok(Some(n as u32)),
        Some(_) => Err(format!("needs a whole number from 1 to {most} for {name}")),
    }
}
