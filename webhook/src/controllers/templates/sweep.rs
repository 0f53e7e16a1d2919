//! Keeps exactly those of our templates that a pod may need. A scheduled pod has its claims already.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::Api;
use kube::api::{DeleteParams, Preconditions};
use shardgate_core::view::View;
use shardgate_k8s::api::call;
use shardgate_k8s::objects::Pod;
use shardgate_k8s::retry::{Backoff, Next, changes, keep};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::views::{Lease, Views, WaitingPod, needed_by};
use super::{IDLE, Support, Templates};

const PERIOD: Duration = Duration::from_secs(5);
/// Lets one sweep cover a burst of pods, and the watch show the templates that reviews have written.
const LEAST_PAUSE: Duration = Duration::from_millis(200);
/// In one namespace's turn. Deletions get more, so that they keep up.
const MAX_WRITES: usize = 32;
const MAX_DELETIONS: usize = 64;

/// What one namespace gets of a sweep.
#[derive(Debug, Default, PartialEq)]
struct Chores {
    /// The name of each missing template, with that of a pod which describes it.
    missing: BTreeMap<String, String>,
    /// The name of each template that no pod needs, with its `resourceVersion`.
    unused: Vec<(String, Option<String>)>,
}

impl Templates {
    pub(crate) async fn keep_swept(self: Arc<Self>, shutdown: CancellationToken) {
        drop(self.support.clone().wait_for(|support| *support == Support::Fine).await);
        let (views, watching) = Views::follow(&self.server, self.advances.clone());
        let views = self.views.get_or_init(|| views);
        let sweep = || async {
            sleep(LEAST_PAUSE).await;
            self.advances.expire(Instant::now());
            let chores = chores(&views.templates.borrow(), &views.pods.borrow());
            let pause = if chores.is_empty() { PERIOD } else { Duration::ZERO };
            let mut outcome = Ok(Next::Within(pause));
            for (namespace, chores) in chores {
                // During an uninstall, a template that we wrote now would stay for ever.
                if shutdown.is_cancelled() && self.owner().is_none() {
                    break;
                }
                outcome = self.work_off(&namespace, chores).await.and(outcome);
            }
            outcome
        };
        let failure = "cannot keep the ResourceClaimTemplates up to date";
        let inputs = vec![changes(&views.pods)];
        tokio::join!(watching, keep(failure, Backoff::new(LEAST_PAUSE, PERIOD), inputs, sweep));
    }

    async fn work_off(&self, namespace: &str, chores: Chores) -> anyhow::Result<()> {
        for (name, resource_version) in chores.unused {
            // A review may have renewed it since, or another replica deleted it.
            let unchanged = Preconditions { resource_version, uid: None };
            let params = DeleteParams::default().preconditions(unchanged);
            match call(self.api(namespace).delete(&name, &params)).await {
                Err(error) if !matches!(error.code(), Some(404 | 409)) => return Err(error.into()),
                _ => {}
            }
        }
        let pods = Api::<Pod>::namespaced(self.server.client.clone(), namespace);
        let mut specs = BTreeMap::new();
        for (name, pod) in chores.missing {
            if !specs.contains_key(&name) {
                specs.extend(call(pods.get_opt(&pod)).await?.iter().flat_map(needed_by));
            }
            if let Some(spec) = specs.remove(&name) {
                self.write(namespace, &name, &spec).await?;
            }
        }
        Ok(())
    }
}

/// By namespace. There are none while either view is unknown.
fn chores(templates: &View<Option<Lease>>, pods: &View<WaitingPod>) -> BTreeMap<String, Chores> {
    let mut all = BTreeMap::<String, Chores>::new();
    if !templates.is_known() || !pods.is_known() {
        return all;
    }
    let stored =
        HashSet::<_>::from_iter(templates.iter().filter_map(|(key, _)| key.split_once('/')));
    let mut needed = HashSet::new();
    for (key, pod) in pods.iter() {
        let (namespace, pod_name) = key.split_once('/').unwrap_or_default();
        for name in &pod.templates {
            let template = (namespace, name.as_str());
            if needed.insert(template) && !stored.contains(&template) {
                let missing = &mut all.entry(namespace.to_owned()).or_default().missing;
                if missing.len() < MAX_WRITES {
                    missing.insert(name.clone(), pod_name.to_owned());
                }
            }
        }
    }
    for (key, lease) in templates.iter() {
        let template @ (namespace, name) = key.split_once('/').unwrap_or_default();
        if let Some(lease) = lease
            && !needed.contains(&template)
            && lease.used.elapsed().is_ok_and(|age| age > IDLE)
        {
            let unused = &mut all.entry(namespace.to_owned()).or_default().unused;
            if unused.len() < MAX_DELETIONS {
                unused.push((name.to_owned(), lease.version.clone()));
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn each_namespace_gets_a_bounded_turn_and_nothing_is_deleted_while_the_pods_are_unknown() {
        let old =
            |key: String| (key, Some(Lease { used: UNIX_EPOCH, version: None, has_sizes: true }));
        let unused = (0..1000).map(|number| format!("flood/old-{number}"));
        let templates = View::from_iter(unused.chain(["other/kept".into()]).map(old));
        let pod = |key: &str, templates: Vec<String>| {
            (key.to_owned(), WaitingPod { templates: templates.into(), devices: 1 })
        };
        let pods = View::from_iter([
            pod("flood/p", (0..1000).map(|number| number.to_string()).collect()),
            pod("other/q", vec!["kept".into(), "lost".into()]),
        ]);
        let all = chores(&templates, &pods);
        assert_eq!((all["flood"].missing.len(), all["flood"].unused.len()), (32, 64));
        let missing = [("lost".into(), "q".into())].into();
        assert_eq!(all["other"], Chores { missing, unused: Vec::new() });
        assert!(chores(&templates, &View::Pending).is_empty());
    }
}
