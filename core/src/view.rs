//! What is known of the objects of one kind.

use std::collections::BTreeMap;
use std::sync::Arc;

/// The objects, by name.
#[derive(Clone, Debug, PartialEq)]
pub enum View<T> {
    /// No list has been answered yet.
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
}

impl<T> FromIterator<(String, T)> for View<T> {
    fn from_iter<I: IntoIterator<Item = (String, T)>>(objects: I) -> Self {
        Self::Known(Arc::new(objects.into_iter().collect()))
    }
}
