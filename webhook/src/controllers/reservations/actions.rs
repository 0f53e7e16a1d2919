//! Carries out one of the planner's actions.

use anyhow::Context as _;
use k8s_openapi::api::core::v1::{Pod, PodTemplate};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt as _};
use serde_json::{Value, json};
use shardgate_core::reservation::{NAME, RELEASED};
use shardgate_core::view::View;
use shardgate_k8s::api::{ApiError, call, merge_patch};
use shardgate_planner::objects::Reservation;
use shardgate_planner::{Action, shrunk};

/// A change that the watch of reservations has yet to show.
pub(super) struct Written {
    name: String,
    /// The version that it replaces. Absent for a new reservation.
    replaced: Option<String>,
}

impl Written {
    pub(super) fn is_shown_by(&self, view: &View<Option<Reservation>>) -> bool {
        let shown = view.get(&self.name).and_then(Option::as_ref);
        shown.map(|reservation| &reservation.version) != self.replaced.as_ref()
    }
}

/// An action on a pod that has changed or gone since the plan is left to the next plan.
pub(super) async fn apply(
    client: &Client,
    template: Option<&PodTemplate>,
    action: &Action<'_>,
) -> anyhow::Result<Option<Written>> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let (reservation, outcome) = match action {
        Action::Reserve(new) => {
            let template = template.with_context(|| format!("podtemplate/{NAME} is missing"))?;
            let created = call(pods.create(&PostParams::default(), &new.pod(template))).await;
            let name = created.context("cannot create a reservation")?.name_any();
            tracing::info!(reservation = name, resource = new.resource, node = new.node, "created");
            return Ok(Some(Written { name, replaced: None }));
        }
        Action::Replace(pod) => {
            let same = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
            let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
            let deleted =
                call(pods.delete(&pod.name, &DeleteParams::default().preconditions(same))).await;
            unless_outdated(deleted.map(drop)).context("cannot replace a pod")?;
            tracing::warn!(
                namespace = pod.namespace,
                pod = pod.name,
                "deleted a pod whose device was given out whole"
            );
            return Ok(None);
        }
        Action::Shrink(reservation) => {
            let patch = Patch::Strategic(shrunk());
            let params = PatchParams::default();
            let resized =
                call(pods.patch_subresource("resize", &reservation.name, &params, &patch));
            (reservation, resized.await.map(drop))
        }
        Action::Release(reservation) => {
            (reservation, mark(&pods, reservation, json!("true")).await)
        }
        Action::Keep(reservation) => (reservation, mark(&pods, reservation, Value::Null).await),
        Action::Delete(reservation) => {
            let resource_version = Some(reservation.version.clone());
            let same = Preconditions { uid: None, resource_version };
            let params = DeleteParams::default().grace_period(0).preconditions(same);
            (reservation, call(pods.delete(&reservation.name, &params)).await.map(drop))
        }
    };
    let Reservation { name, version, node, .. } = reservation;
    if outcome.is_ok() {
        tracing::info!(reservation = name, node, action = action.name(), "changed");
    }
    unless_outdated(outcome).with_context(|| format!("cannot {} {name}", action.name()))?;
    Ok(Some(Written { name: name.clone(), replaced: Some(version.clone()) }))
}

async fn mark(pods: &Api<Pod>, reservation: &Reservation, value: Value) -> Result<(), ApiError> {
    merge_patch(pods, &reservation.name, json!({"metadata": {"annotations": {RELEASED: value}}}))
        .await
}

fn unless_outdated(outcome: Result<(), ApiError>) -> Result<(), ApiError> {
    outcome
        .or_else(|error| if matches!(error.code(), Some(404 | 409)) { Ok(()) } else { Err(error) })
}
