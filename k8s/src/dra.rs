//! Finds out whether a cluster can serve claims with sizes, and reads tenants' claim templates.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{
    CapacityRequirements, DeviceClaim, DeviceRequest, ExactDeviceRequest, ResourceClaimSpec,
    ResourceClaimTemplate, ResourceClaimTemplateSpec,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{ApiResource, DynamicObject, ObjectMeta, PostParams};
use kube::{Api, Client};
use serde_json::Value;
use shardgate_core::dra::capacity::MEMORY;
use shardgate_core::dra::{CLAIM_PREFIX, DRIVER};
use shardgate_core::problem::{Code, Problem};

use crate::api::{ApiError, call};

/// Why a cluster cannot serve `dynamic` devices.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", Problem::from(self.clone()))]
pub enum Unsupported {
    NoApi,
    GateOff,
    Unknown(String),
}

impl From<Unsupported> for Problem {
    fn from(unsupported: Unsupported) -> Self {
        let code = Code::DraUnavailable;
        match unsupported {
            Unsupported::NoApi => Self::new(
                code,
                "the cluster has no resource.k8s.io/v1",
                "`mode: dynamic` needs Kubernetes 1.36, or 1.34 with the feature gate \
                 DRAConsumableCapacity",
            ),
            Unsupported::GateOff => Self::new(
                code,
                "the API server drops the sizes from claims",
                "turn on the feature gate DRAConsumableCapacity there and in the scheduler, or \
                 run Kubernetes 1.36",
            ),
            Unsupported::Unknown(error) => Self::new(
                code,
                format!("the API server's support of DRA is unknown ({error})"),
                "check the chart's roles",
            ),
        }
    }
}

impl Unsupported {
    /// Interprets the failure of a dry run that creates an object of `resource.k8s.io/v1`.
    pub fn of_dry_run(error: ApiError) -> Self {
        if error.code() == Some(404) { Self::NoApi } else { Self::Unknown(error.to_string()) }
    }
}

/// Finds out by a dry run, because without the gate the API server drops fields and says nothing.
pub async fn probe(client: &Client, namespace: &str) -> Result<(), Unsupported> {
    let size = [(MEMORY.to_owned(), Quantity("1Mi".into()))];
    let exactly = Some(ExactDeviceRequest {
        device_class_name: DRIVER.into(),
        capacity: Some(CapacityRequirements { requests: Some(size.into()) }),
        ..Default::default()
    });
    let request = DeviceRequest { name: "probe".into(), exactly, first_available: None };
    let devices = Some(DeviceClaim { requests: Some(vec![request]), ..Default::default() });
    let sent = ResourceClaimTemplate {
        metadata: ObjectMeta { name: Some(format!("{CLAIM_PREFIX}probe")), ..Default::default() },
        spec: ResourceClaimTemplateSpec { metadata: None, spec: ResourceClaimSpec { devices } },
    };
    let api = Api::namespaced(client.clone(), namespace);
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let stored = call(api.create(&dry_run, &sent)).await.map_err(Unsupported::of_dry_run)?;
    if has_sizes(&stored) { Ok(()) } else { Err(Unsupported::GateOff) }
}

/// Whether any request of the template is for a part of a device.
pub fn has_sizes(template: &ResourceClaimTemplate) -> bool {
    let mut requests = template.spec.spec.devices.iter().flat_map(|it| &it.requests).flatten();
    requests.any(|request| {
        request.exactly.iter().any(|choice| choice.capacity.is_some())
            || request.first_available.iter().flatten().any(|choice| choice.capacity.is_some())
    })
}

/// The `devices` that these ResourceClaimTemplates ask for, by name, as far as they exist.
///
/// They stay JSON, because k8s-openapi would drop a newer field that changes what a claim costs.
pub async fn template_devices(
    client: &Client,
    namespace: &str,
    names: Vec<&str>,
) -> Result<BTreeMap<String, Value>, ApiError> {
    let kind = ApiResource::erase::<ResourceClaimTemplate>(&());
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &kind);
    let mut found = BTreeMap::new();
    // One at a time, since each can be large, and most pods name only one.
    for name in names {
        if let Some(template) = call(api.get_opt(name)).await? {
            found.insert(name.to_owned(), template.data["spec"]["spec"]["devices"].clone());
        }
    }
    Ok(found)
}
