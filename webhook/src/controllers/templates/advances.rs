//! Counts the templates that reviews have written for pods which are not stored yet.
//!
//! A quota, or another webhook, can refuse a pod after we have passed it, and nothing tells us.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::IDLE;

const MAX_PER_NAMESPACE: usize = 16;

/// When each was written, by namespace and name.
#[derive(Default)]
pub(super) struct Advances(Mutex<HashMap<String, HashMap<String, Instant>>>);

impl Advances {
    /// Counts all of these templates, or none if the namespace would have too many.
    pub(super) fn take(&self, namespace: &str, names: &[&str], now: Instant) -> bool {
        let mut all = self.all();
        let own = all.entry(namespace.to_owned()).or_default();
        let new = names.iter().filter(|name| !own.contains_key(**name)).count();
        let fits = own.len() + new <= MAX_PER_NAMESPACE;
        if fits {
            own.extend(names.iter().map(|name| (name.to_string(), now)));
        }
        fits
    }

    /// For templates that a stored pod names, or that could not be written.
    pub(super) fn settle(&self, namespace: &str, names: &[impl AsRef<str>]) {
        if let Some(own) = self.all().get_mut(namespace) {
            names.iter().for_each(|name| _ = own.remove(name.as_ref()));
        }
    }

    /// Forgets those that the sweep deletes by now.
    pub(super) fn expire(&self, now: Instant) {
        self.all().retain(|_, own| {
            own.retain(|_, written| now < *written + IDLE);
            !own.is_empty()
        });
    }

    fn all(&self) -> MutexGuard<'_, HashMap<String, HashMap<String, Instant>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stored_pod_or_time_makes_room_in_a_namespace() {
        let advances = Advances::default();
        let now = Instant::now();
        let take = |namespace, name: &str| advances.take(namespace, &[name], now);
        assert_eq!((0..100).filter(|number| take("a", &number.to_string())).count(), 16);
        assert!(take("a", "0") && take("b", "new"));
        advances.settle("a", &["0"]);
        assert!(!advances.take("a", &["x", "y"], now));
        assert!(take("a", "x") && !take("a", "y"));
        advances.expire(now + IDLE);
        assert!(take("a", "y"));
    }
}
