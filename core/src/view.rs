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
    /// The objects as last seen. They are kept through an outage of the API server.
    Known(Arc<BTreeMap<String, T>>),
}

impl<T> View<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        match self {
            Self::Known(objects) => objects.get(name),
            Self::Pending | Self::Forbidden => None,
        }
    }

    pub fn is_known(&self) -> bool {
        matches!(self, Self::Known(_))
    }

    /// Yields nothing while the objects are unknown.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &T)> {
        let objects = if let Self::Known(objects) = self { Some(&**objects) } else { None };
        objects.into_iter().flatten()
    }

    /// For objects that are stored as `namespace/name`.
    pub fn in_namespace(&self, name: &str) -> impl Iterator<Item = &T> + use<'_, T> {
        let objects = if let Self::Known(objects) = self { Some(&**objects) } else { None };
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
