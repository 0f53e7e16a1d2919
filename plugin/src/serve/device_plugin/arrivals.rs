//! Finds out which pod the kubelet is admitting, since its calls do not say.
//!
//! It admits pods in the order in which they were bound, and writes its checkpoint after each
//! container. A wrong answer only steers a pod to another of the free devices.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use shardgate_core::view::View;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::model::{Assignment, Reservation};
use crate::observe::assignments::read_checkpoint;
use crate::observe::cluster::LivePod;

/// How far our watch of the node's pods may be behind the kubelet's.
const WATCH_LAG: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Arrivals {
    pub(crate) pods: Option<watch::Receiver<View<LivePod>>>,
    pub(crate) plugin_dir: PathBuf,
}

impl Arrivals {
    /// The pod that is getting IDs of `resource`, if it is a reservation.
    pub(super) async fn reservation(&self, resource: &str) -> Option<Reservation> {
        let mut pods = self.pods.clone()?;
        let assignments = read_checkpoint(&self.plugin_dir).ok()?.assignments;
        let shown = pods.wait_for(|pods| next(pods, resource, &assignments).is_some());
        let pods = timeout(WATCH_LAG, shown).await.ok()?.ok()?;
        next(&pods, resource, &assignments)?.reservation.clone()
    }
}

fn next<'a>(
    pods: &'a View<LivePod>,
    resource: &str,
    assignments: &[Assignment],
) -> Option<&'a LivePod> {
    let waiting = pods.iter().filter_map(|(uid, pod)| {
        let arrival = pod.arrival.as_ref()?;
        let asked = arrival.resources.iter().filter(|name| *name == resource).count();
        let assigned = assignments.iter().filter(|it| it.pod == *uid && it.resource == resource);
        let containers = BTreeSet::from_iter(assigned.map(|it| &it.container));
        (containers.len() < asked).then_some((arrival.version, pod))
    });
    waiting.min_by_key(|(version, _)| *version).map(|(_, pod)| pod)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::cluster::Arrival;

    #[test]
    fn the_next_pod_is_the_first_that_was_bound_and_has_a_container_without_ids() {
        let pod = |name: &str, version, resources: &[&str]| {
            let resources = resources.iter().map(|name| name.to_string()).collect();
            let arrival = Some(Arrival { version, resources });
            (name.to_owned(), LivePod { name: name.to_owned(), arrival, ..LivePod::default() })
        };
        let pods = View::from_iter([
            pod("last", 100, &["gpu"]),
            pod("other", 8, &["npu"]),
            pod("pair", 9, &["gpu", "gpu"]),
            ("running".to_owned(), LivePod::default()),
        ]);
        let mut assignments = Vec::new();
        for (pod, container) in [("pair", "a"), ("pair", "b"), ("last", "a")] {
            assert_eq!(next(&pods, "gpu", &assignments).unwrap().name, pod);
            assignments.extend(["1", "2"].map(|id| Assignment {
                pod: pod.into(),
                container: container.into(),
                resource: "gpu".into(),
                id: id.into(),
            }));
        }
        assert_eq!(next(&pods, "gpu", &assignments), None);
    }
}
