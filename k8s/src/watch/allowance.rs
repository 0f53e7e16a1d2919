//! Limits how much of one view a namespace may fill.

use std::collections::{BTreeSet, HashMap};

/// Enough for the most waiting pods that admission allows, at their usual size.
pub(super) const MIB: usize = 16;

#[derive(Default)]
pub(super) struct Allowances {
    /// In bytes.
    used: HashMap<String, usize>,
    /// The namespaces of which an object has been left out.
    pub(super) exceeded: BTreeSet<String>,
}

impl Allowances {
    /// Replaces an object's cost. Returns `false` if the object must be left out.
    pub(super) fn charge(&mut self, namespace: String, old: usize, new: usize) -> bool {
        let others = self.used.remove(&namespace).unwrap_or(0).saturating_sub(old);
        let fits = others + new <= MIB << 20;
        if !fits {
            self.exceeded.insert(namespace.clone());
        }
        let used = if fits { others + new } else { others };
        self.used.extend((used > 0).then_some((namespace, used)));
        fits
    }

    /// Whether a new list would bring in objects that were left out.
    pub(super) fn has_room_again(&self) -> bool {
        self.exceeded.iter().any(|name| self.used.get(name).is_none_or(|used| *used < MIB << 19))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_namespace_loses_only_its_own_costly_objects_until_half_is_free() {
        let mut allowances = Allowances::default();
        let mut charge = |name: &str, old: usize, new: usize| {
            (allowances.charge(name.into(), old << 20, new << 20), allowances.has_room_again())
        };
        assert_eq!(charge("a", 0, 9), (true, false));
        assert_eq!(charge("a", 0, 7), (true, false));
        assert_eq!(charge("a", 0, 1), (false, false));
        assert_eq!(charge("a", 0, 0), (true, false));
        assert_eq!(charge("b", 0, 16), (true, false));
        assert_eq!(charge("a", 7, 6), (true, false));
        assert_eq!(charge("a", 9, 0), (true, true));
    }
}
