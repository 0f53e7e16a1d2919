//! The resources of one container that no reader has taken yet.

use std::collections::BTreeMap;

use shardgate_core::config::MemoryAmount;
use shardgate_core::text::quoted;

use crate::context::Context;
use crate::denial::Flaw;
use crate::pod::PodContainer;
use crate::request::AsWritten;

/// Under 16 TiB. More can only be bytes, written with a suffix as in `4Gi`.
const MAX_MIB: u32 = (1 << 24) - 1;

pub(super) struct Unread<'a>(BTreeMap<&'a str, Stated<'a>>);

/// The amount under one name, and the names that the author gave it before any `rewrite`.
#[derive(Default)]
pub(super) struct Stated<'a> {
    pub(super) count: u64,
    pub(super) as_written: AsWritten<'a>,
}

impl<'a> Unread<'a> {
    pub(super) fn of(context: &Context<'a>, container: PodContainer<'a>) -> Result<Self, Flaw> {
        let mut unread = BTreeMap::new();
        for (name, amount) in container.spec.amounts() {
            if context.reads(name) {
                let count = amount.whole().ok_or_else(|| {
                    let cause = format!("needs a whole number for {}", quoted(name));
                    Flaw::new(cause, "write one such as 1")
                })?;
                unread.insert(name, Stated { count, as_written: [(name, count)].into() });
            }
        }
        Ok(Self(unread))
    }

    pub(super) fn counts(&self) -> impl Iterator<Item = (&'a str, u64)> {
        self.0.iter().map(|(name, stated)| (*name, stated.count))
    }

    /// The names whose amount is not 0.
    pub(super) fn requested(&self) -> Vec<&'a str> {
        self.counts().filter(|(_, count)| *count > 0).map(|(name, _)| name).collect()
    }

    pub(super) fn get(&self, name: &str) -> Option<&Stated<'a>> {
        self.0.get(name)
    }

    pub(super) fn count_of(&self, name: &str) -> Option<u64> {
        self.get(name).map(|stated| stated.count)
    }

    pub(super) fn asks_for(&self, name: &str) -> bool {
        self.count_of(name) > Some(0)
    }

    pub(super) fn take(&mut self, name: &str) -> Option<Stated<'a>> {
        self.0.remove(name)
    }

    /// A container that asks for both names gets the sum.
    pub(super) fn rename(&mut self, from: &str, to: &'a str) {
        let moved = self.take(from).unwrap_or_default();
        let sum = self.0.entry(to).or_default();
        sum.count = sum.count.saturating_add(moved.count);
        sum.as_written.extend(moved.as_written);
    }
}

impl Stated<'_> {
    pub(super) fn percent(&self) -> Result<u32, Flaw> {
        self.up_to(100, "write a percentage, like 30")
    }

    pub(super) fn part_of_memory(&self) -> Result<MemoryAmount, Flaw> {
        Ok(MemoryAmount::Part(self.percent()? * 100))
    }

    pub(super) fn memory(&self, mib_per_unit: u32) -> Result<MemoryAmount, Flaw> {
        // A suffix, as in `8Gi`, has made bytes of it.
        let meant = (self.count >> 20) / u64::from(mib_per_unit);
        let unit =
            if mib_per_unit == 1 { "MiB".into() } else { format!("units of {mib_per_unit} MiB") };
        let remedy =
            format!("write {unit} without a suffix, like {}", meant.clamp(1, MAX_MIB.into()));
        let units = self.up_to(MAX_MIB / mib_per_unit, &remedy)?;
        Ok(MemoryAmount::Mib(units * mib_per_unit))
    }

    fn up_to(&self, most: u32, remedy: &str) -> Result<u32, Flaw> {
        let number = u32::try_from(self.count).ok().filter(|number| (1..=most).contains(number));
        number.ok_or_else(|| {
            let name = self.as_written.keys().next().copied().unwrap_or_default();
            Flaw::new(format!("needs a whole number from 1 to {most} for {}", quoted(name)), remedy)
        })
    }
}
