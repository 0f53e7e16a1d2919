//! What a container gets, whichever API delivers it.

use std::collections::BTreeSet;

use crate::edits::Edits;

/// For one device, or for all that a container holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Injection {
    /// The variable that the vendor's runtime reads, and the entries of its list.
    pub(crate) visible: Option<(&'static str, Vec<String>)>,
    pub(crate) cdi_devices: BTreeSet<String>,
    pub(crate) edits: Edits,
}

impl Injection {
    pub(crate) fn merge(&mut self, other: &Self) {
        if let Some((variable, entries)) = &other.visible {
            let (_, list) = self.visible.get_or_insert((variable, Vec::new()));
            for entry in entries {
                if !list.contains(entry) {
                    list.push(entry.clone());
                }
            }
        }
        self.cdi_devices.extend(other.cdi_devices.iter().cloned());
        self.edits.merge(&other.edits);
    }
}
