//! Our MutatingWebhookConfiguration. It owns what we create, so an uninstall deletes all of that.

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Api, Resource as _};
use shardgate_core::view::View;
use shardgate_k8s::watch::ApiServer;
use tokio::sync::watch;

#[derive(Clone)]
pub(crate) struct Registration(pub(crate) watch::Receiver<View<Option<OwnerReference>>>);

impl Registration {
    pub(crate) fn follow(server: &ApiServer, name: &str) -> Self {
        let all = Api::<MutatingWebhookConfiguration>::all(server.client.clone());
        Self(server.follow_named(all, name, |registration| registration.owner_ref(&())))
    }

    #[cfg(test)]
    pub(crate) fn unknown() -> Self {
        Self(watch::channel(View::Pending).1)
    }

    pub(crate) fn as_owner(&self) -> Option<OwnerReference> {
        self.0.borrow().iter().find_map(|(_, owner)| owner.clone())
    }
}
