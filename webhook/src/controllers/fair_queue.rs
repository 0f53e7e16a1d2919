//! A queue in which the namespaces take turns, so that one's backlog does not delay another.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

/// Its clones share the items. Only one of them may pop.
pub(crate) struct FairQueue<T>(Arc<Shared<T>>);

struct Shared<T> {
    /// The namespaces that have items, in the order of their turns.
    namespaces: Mutex<VecDeque<(String, VecDeque<T>)>>,
    max_per_namespace: usize,
    pushed: Notify,
}

impl<T> FairQueue<T> {
    pub(crate) fn new(max_per_namespace: usize) -> Self {
        Self(Arc::new(Shared {
            namespaces: Mutex::default(),
            max_per_namespace,
            pushed: Notify::new(),
        }))
    }

    /// Drops the item if its namespace has too many.
    pub(crate) fn push(&self, namespace: &str, item: T) {
        let mut namespaces = self.namespaces();
        match namespaces.iter_mut().find(|(name, _)| name == namespace) {
            Some((_, items)) if items.len() >= self.0.max_per_namespace => {}
            Some((_, items)) => items.push_back(item),
            None => namespaces.push_back((namespace.to_owned(), [item].into())),
        }
        self.0.pushed.notify_one();
    }

    pub(crate) async fn pop(&self) -> T {
        loop {
            match self.try_pop() {
                Some(item) => return item,
                None => self.0.pushed.notified().await,
            }
        }
    }

    fn try_pop(&self) -> Option<T> {
        let mut namespaces = self.namespaces();
        let (name, mut items) = namespaces.pop_front()?;
        let item = items.pop_front();
        if !items.is_empty() {
            namespaces.push_back((name, items));
        }
        item
    }

    fn namespaces(&self) -> MutexGuard<'_, VecDeque<(String, VecDeque<T>)>> {
        self.0.namespaces.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Clone for FairQueue<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_namespace_neither_crowds_out_nor_delays_another() {
        let queue = FairQueue::new(3);
        (1..100).for_each(|item| queue.push("flood", item));
        queue.push("other", 0);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.try_pop())), [1, 0, 2, 3]);
    }
}
