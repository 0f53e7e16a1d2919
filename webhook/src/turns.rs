//! Lets the reviews of one namespace wait only for each other.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use shardgate_admission::{Denial, Refusal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Another namespace's review shares the workers and the API server with at most this many.
const AT_ONCE: usize = 4;
const MAX_OPEN: usize = 256;

/// A namespace is forgotten with its last review.
#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Turns {
    /// The turn lasts until the permit is dropped.
    pub(crate) async fn take(&self, namespace: &str) -> Result<OwnedSemaphorePermit, Denial> {
        let refusal = || {
            let cause =
                format!("this namespace is creating over {MAX_OPEN} accelerator pods at once");
            Refusal::NamespaceLimit.with(cause, "try again, with fewer at a time")
        };
        let queue = self.queue(namespace);
        if Arc::strong_count(&queue) > MAX_OPEN {
            return Err(refusal());
        }
        queue.acquire_owned().await.map_err(|_| refusal())
    }

    fn queue(&self, namespace: &str) -> Arc<Semaphore> {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|_, queue| queue.strong_count() > 0);
        queues.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::new(Semaphore::new(AT_ONCE));
            queues.insert(namespace.to_owned(), Arc::downgrade(&queue));
            queue
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;

    #[test]
    fn a_flood_waits_then_is_refused_and_another_namespace_goes_ahead() {
        let turns = Turns::default();
        let mut flood = Vec::from_iter((0..MAX_OPEN).map(|_| Box::pin(turns.take("flood"))));
        let served = Vec::from_iter(flood.iter_mut().filter_map(|it| it.now_or_never()));
        assert_eq!(served.iter().flatten().count(), AT_ONCE);
        let refusal = turns.take("flood").now_or_never().unwrap().unwrap_err();
        assert!(refusal.cause.contains("over 256"), "{refusal}");
        assert!(turns.take("other").now_or_never().unwrap().is_ok());
        drop(served);
        assert!(flood[AT_ONCE].as_mut().now_or_never().unwrap().is_ok());
    }
}
