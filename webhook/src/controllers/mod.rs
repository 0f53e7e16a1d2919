//! The loops that run beside the reviews, and write to the cluster.

pub(crate) mod device_class;
mod fair_queue;
pub(crate) mod last_good;
pub(crate) mod memory_counter;
pub(crate) mod notices;
pub(crate) mod planner;
pub(crate) mod registration;
pub(crate) mod seen_vendors;
pub(crate) mod templates;

use anyhow::anyhow;
use kube::runtime::events::Reporter;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

/// Every controller runs for as long as the process does. Dropping this stops them.
pub(crate) struct Controllers {
    tasks: JoinSet<&'static str>,
    /// Cancelled when the process has been asked to stop.
    pub(crate) shutdown: CancellationToken,
}

impl Controllers {
    pub(crate) fn new(shutdown: CancellationToken) -> Self {
        Self { tasks: JoinSet::new(), shutdown }
    }

    pub(crate) fn spawn(
        &mut self,
        name: &'static str,
        run: impl Future<Output = ()> + Send + 'static,
    ) {
        self.tasks.spawn(async move {
            run.await;
            name
        });
    }

    /// Waits until a controller ends or panics. The process must then exit, so that it is restarted.
    pub(crate) async fn failure(&mut self) -> anyhow::Error {
        match self.tasks.join_next().await {
            Some(Ok(name)) => {
                anyhow!("the controller for {name} has ended; please report this bug")
            }
            Some(Err(panic)) => {
                anyhow!("a controller has failed ({panic}); please report this bug")
            }
            None => std::future::pending().await,
        }
    }
}

fn reporter() -> Reporter {
    "shardgate-webhook".into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_controller_that_ends_or_panics_is_a_failure() {
        let mut controllers = Controllers::new(CancellationToken::new());
        controllers.spawn("waiting", std::future::pending());
        controllers.spawn("ending", async {});
        assert!(controllers.failure().await.to_string().contains("for ending has ended"));
        controllers.spawn("panicking", async { panic!("out of bounds") });
        assert!(controllers.failure().await.to_string().contains("out of bounds"));
    }
}
