//! What a container gets, whichever API delivers it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::model::Edits;

/// For one device, or for all that a container holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Injection {
    /// The variable that the vendor's runtime reads, and the entries of its list.
    pub(super) visible: Option<(&'static str, Vec<String>)>,
    pub(crate) cdi_devices: BTreeSet<String>,
    pub(crate) edits: Edits,
    /// Our path of a directory that each new holder must find empty.
    pub(crate) accounting: Option<PathBuf>,
}

impl From<Edits> for Injection {
    fn from(edits: Edits) -> Self {
        Self { edits, ..Self::default() }
    }
}

impl Injection {
    /// Every variable to set, including the list of devices.
    pub(crate) fn variables(&self) -> BTreeMap<String, String> {
        let list = self.visible.iter().map(|(name, entries)| (name.to_string(), entries.join(",")));
        self.edits.env.clone().into_iter().chain(list).collect()
    }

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
        self.accounting = self.accounting.take().or_else(|| other.accounting.clone());
    }
}
