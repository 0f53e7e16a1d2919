//! All that the webhook has only if there is an API server.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use kube::api::ListParams;
use shardgate_core::resource::is_dns_subdomain;
use shardgate_daemon::config::Loaded;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::caches::Caches;
use crate::controllers::device_class::ClassController;
use crate::controllers::notices::Notices;
use crate::controllers::planner::{PlannerController, PlannerState};
use crate::controllers::registration::Registration;
use crate::controllers::templates::Templates;
use crate::controllers::{Controllers, last_good, memory_counter, seen_vendors};
use crate::metrics::Metrics;
use crate::review::Labels;
use crate::turns::Turns;

/// An ordinary pod may be waiting for the answer.
const FETCH_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct ClusterConnection {
    pub(crate) server: ApiServer,
    pub(crate) caches: Caches,
    pub(crate) notices: Notices,
    pub(crate) templates: Arc<Templates>,
    pub(crate) planner: watch::Receiver<PlannerState>,
    pub(crate) registration: Registration,
    pub(crate) turns: Turns,
}

impl ClusterConnection {
    /// Starts the watches and controllers. `owner` names our MutatingWebhookConfiguration.
    pub(crate) fn start(
        server: ApiServer,
        config: &watch::Receiver<Loaded>,
        config_map: Option<&String>,
        owner: String,
        metrics: &Metrics,
        controllers: &mut Controllers,
    ) -> Self {
        let client = &server.client;
        let registration = Registration::follow(&server, &owner);

        let (sender, support) = watch::channel(Default::default());
        let class = ClassController {
            server: server.clone(),
            config: config.clone(),
            registration: registration.clone(),
            support: sender,
        };
        controllers.spawn("the DeviceClass", class.run(controllers.shutdown.clone()));
        let templates =
            Arc::new(Templates::new(server.clone(), support.clone(), registration.clone()));
        let sweeping = templates.clone().keep_swept(controllers.shutdown.clone());
        controllers.spawn("claim templates", sweeping);
        let (notices, recording) = Notices::new(client.clone());
        controllers.spawn("warnings", recording);

        // The chart makes the ConfigMap of vendors, and grants its use, together with this one.
        let remembered = config_map.is_some().then(|| seen_vendors::follow(&server));
        let caches = Caches::follow(&server, support.clone(), remembered.clone(), controllers);
        let (state, planner) = watch::channel(PlannerState::default());
        let planning = PlannerController {
            server: server.clone(),
            config: config.clone(),
            support,
            state,
            caches: caches.clone(),
            metrics: metrics.planner.clone(),
        };
        controllers.spawn("the planner", planning.run(controllers.shutdown.clone()));
        let nodes = caches.nodes.clone();
        let counting = memory_counter::run(client.clone(), config.clone(), nodes.clone());
        controllers.spawn("the memory counter", counting);
        if let Some(remembered) = remembered {
            controllers.spawn("seen vendors", seen_vendors::run(client.clone(), remembered, nodes));
        }
        if let Some(name) = config_map {
            let copying = last_good::keep_copy(server.clone(), name.clone(), config.clone());
            controllers.spawn("the last good configuration", copying);
            let reporting =
                last_good::report_rejections(client.clone(), name.clone(), config.clone());
            controllers.spawn("rejected edits", reporting);
        }
        Self { server, caches, notices, templates, planner, registration, turns: Turns::default() }
    }

    /// Asks the API server, for a namespace that the watch cannot vouch for.
    pub(crate) async fn fetch_labels(&self, namespace: &str) -> Option<Labels> {
        if !is_dns_subdomain(namespace) {
            return None;
        }
        let api = Api::<Namespace>::all(self.server.client.clone());
        let named = ListParams::default().fields(&format!("metadata.name={namespace}"));
        let found = timeout(FETCH_TIMEOUT, api.list_metadata(&named)).await.ok()?.ok()?;
        Some(found.items.into_iter().next()?.metadata.labels.unwrap_or_default())
    }
}
