//! What is known of the objects of one kind.

use std::collections::BTreeMap;
use std::sync::Arc;

/// The objects, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum View<T> {
    /// No list has been answered yet.
    #[default]
    Pending,
    /// The API server refused the latest list.
    Forbidden,
    /// The watch has broken, and these are the objects as last seen. They are the best guess, but
    /// nothing may be ended or given away because one is missing.
    Stale(Arc<BTreeMap<String, T>>),
    Known(Arc<BTreeMap<String, T>>),
}

impl<T> View<T> {
    /// The objects, even if they are stale. All methods but [`is_known`](Self::is_known) read these.
    pub fn last_seen(&self) -> Option<&Arc<BTreeMap<String, T>>> {
        match self {
            Self::Known(objects) | Self::Stale(objects) => Some(objects),
            Self::Pending | Self::Forbidden => None,
        }
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.last_seen()?.get(name)
    }

    pub fn is_known(&self) -> bool {
        matches!(self, Self::Known(_))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &T)> {
        self.last_seen().into_iter().flat_map(|objects| objects.iter())
    }

    /// For objects that are stored as `namespace/name`.
    pub fn in_namespace(&self, name: &str) -> impl Iterator<Item = &T> + use<'_, T> {
        let objects = self.last_seen();
        // `0` is the character after `/`, so this range is every key that starts `namespace/`.
        let keys = format!("{name}/")..format!("{name}0");
        objects.map(|objects| objects.range(keys)).into_iter().flatten().map(|(_, object)| object)
    }
}

impl<T> FromIterator<(String, T)> for View<T> {
    fn from_iter<I: IntoIterator<Item = (String, T)>>(objects: I) -> Self {
        Self::Known(Arc::new(objects.into_iter().collect()))
    }
}
