//! The five calls of the device plugin API. Each decodes, asks the resource, and encodes.
//!
//! The kubelet sets no deadline on them and admits one pod at a time, so none may wait
//! without a deadline of ours. Only `scheduled` and `dynamic` devices wait at all.

use std::sync::Arc;

use futures_util::StreamExt as _;
use futures_util::stream::BoxStream;
use shardgate_core::problem::{Code, Problem};
use shardgate_proto as proto;
use shardgate_proto::device_plugin_server::DevicePlugin;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::Arrivals;
use crate::apply::writable;
use crate::model::{Device, Mount, ShardKind};
use crate::plan::inject::Injection;
use crate::plan::{Member, ServedResource, list_entry, placement};
use crate::serve::volcano::Volcano;
use crate::serve::{EndpointState, Interlock};

pub(super) const OPTIONS: proto::DevicePluginOptions = proto::DevicePluginOptions {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};

#[derive(Clone)]
pub(super) struct PluginService {
    pub(super) state: Arc<EndpointState>,
    pub(super) peers: Peers,
    pub(super) updates: watch::Receiver<Arc<ServedResource>>,
    pub(super) streams: watch::Sender<Streams>,
    /// Ends the open streams. Each server has a child token of its own.
    pub(super) stop: CancellationToken,
}

/// What the services of all resources share.
#[derive(Clone)]
pub(crate) struct Peers {
    pub(crate) volcano: Arc<Volcano>,
    pub(crate) interlock: Interlock,
    pub(crate) arrivals: Arrivals,
}

/// Counts of `ListAndWatch` streams.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Streams {
    pub(super) open: usize,
    pub(super) ever: usize,
}

type PluginReply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for PluginService {
    type ListAndWatchStream = BoxStream<'static, Result<proto::ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<proto::Empty>,
    ) -> PluginReply<proto::DevicePluginOptions> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(
        &self,
        _: Request<proto::Empty>,
    ) -> PluginReply<Self::ListAndWatchStream> {
        self.streams.send_modify(|it| *it = Streams { open: it.open + 1, ever: it.ever + 1 });
        let open = OpenStream(self.streams.clone());
        let lists = WatchStream::new(self.updates.clone()).map(move |resource| {
            let _counted = &open;
            Ok(device_list(&resource))
        });
        Ok(Response::new(lists.take_until(self.stop.clone().cancelled_owned()).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<proto::PreferredAllocationRequest>,
    ) -> PluginReply<proto::PreferredAllocationResponse> {
        let resource = self.updates.borrow().clone();
        let is_dynamic = resource.members.iter().any(|it| it.device.offer.capacity.is_some());
        let reservation = if is_dynamic {
            self.peers.arrivals.reservation(&self.state.resource).await
        } else {
            None
        };
        let is_claimed = |device: &Device| self.peers.interlock.is_claimed(device);
        let prefer = |request: &proto::ContainerPreferredAllocationRequest| {
            let size = usize::try_from(request.size).unwrap_or_default();
            let best = placement::shortlist(
                &resource,
                &request.available,
                size,
                reservation.as_ref(),
                is_claimed,
            );
            let ids = placement::prefer(&resource, &best, &request.must_include, size);
            proto::ContainerPreferredAllocationResponse { ids }
        };
        let container_responses = request.get_ref().container_requests.iter().map(prefer).collect();
        Ok(Response::new(proto::PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(
        &self,
        request: Request<proto::AllocateRequest>,
    ) -> PluginReply<proto::AllocateResponse> {
        let resource = self.updates.borrow().clone();
        let containers = &request.get_ref().container_requests;
        let is_scheduled =
            |member: &Member| matches!(member.shards[0].shard.terms.kind, ShardKind::Scheduled(_));
        let container_responses = if resource.members.iter().any(is_scheduled) {
            vec![self.answer(self.grant_as_scheduled(&resource, containers).await)?]
        } else {
            let granted = containers.iter().map(|container| self.grant(&resource, &container.ids));
            granted.map(|outcome| self.answer(outcome)).collect::<Result<_, _>>()?
        };
        Ok(Response::new(proto::AllocateResponse { container_responses }))
    }

    async fn pre_start_container(
        &self,
        _: Request<proto::PreStartContainerRequest>,
    ) -> PluginReply<proto::PreStartContainerResponse> {
        // All that a container needs was in the answer to Allocate.
        Ok(Response::new(proto::PreStartContainerResponse {}))
    }
}

impl PluginService {
    async fn grant_as_scheduled(
        &self,
        resource: &ServedResource,
        containers: &[proto::ContainerAllocateRequest],
    ) -> Result<Injection, Problem> {
        let injection = match containers {
            [only] => self.peers.volcano.allocate(resource, only.ids.len()).await,
            _ => Err(anyhow::anyhow!("a request must be for exactly one container")),
        };
        injection.map_err(|error| {
            let remedy = "create the pod again, so that Volcano decides anew";
            Problem::new(Code::SchedulerDecision, format!("{error:#}"), remedy)
        })
    }

    fn grant(&self, resource: &ServedResource, ids: &[String]) -> Result<Injection, Problem> {
        let name = &self.state.resource;
        let grant = resource.allocate(ids)?;
        self.peers.interlock.allocate(&resource.devices(ids))?;
        if grant.devices < ids.len() {
            tracing::warn!(resource = %name, ?ids, devices = grant.devices, "several shards are of the same device");
        } else {
            tracing::info!(resource = %name, ?ids, "allocated");
        }
        // An earlier holder's accounting has this slice's limits too, so the pod can still run.
        if let Some(Err(error)) = grant.injection.accounting.as_deref().map(writable::renew) {
            tracing::warn!(resource = %name, ?ids, %error, "cannot renew the accounting directory");
        }
        Ok(grant.injection)
    }

    fn answer(
        &self,
        outcome: Result<Injection, Problem>,
    ) -> Result<proto::ContainerAllocateResponse, Status> {
        self.state.count_allocation(outcome.as_ref().err().map(|refusal| refusal.code));
        outcome.map(response).map_err(|refusal| {
            let name = &self.state.resource;
            let code = refusal.code;
            tracing::warn!(resource = %name, %refusal, %code, "refused an allocation");
            let message = format!("shardgate: {name}: {refusal}");
            match code {
                Code::UnknownId => Status::invalid_argument(message),
                _ => Status::failed_precondition(message),
            }
        })
    }
}

fn device_list(resource: &ServedResource) -> proto::ListAndWatchResponse {
    let devices = resource.members.iter().flat_map(|Member { device, shards }| {
        shards.iter().map(|listed| {
            let is_healthy = device.is_healthy(listed) || device.is_spared(listed);
            list_entry(&listed.shard.id, &device.layout.device, is_healthy)
        })
    });
    proto::ListAndWatchResponse { devices: devices.collect() }
}

fn response(injection: Injection) -> proto::ContainerAllocateResponse {
    let envs = injection.variables();
    let Injection { cdi_devices, edits, .. } = injection;
    let node = |(container_path, host_path)| proto::DeviceSpec {
        container_path,
        host_path,
        permissions: "rw".to_owned(),
    };
    let mount = |(container_path, Mount { host_path, read_only })| proto::Mount {
        container_path,
        host_path,
        read_only,
    };
    proto::ContainerAllocateResponse {
        mounts: edits.mounts.into_iter().map(mount).collect(),
        envs,
        devices: edits.nodes.into_iter().map(node).collect(),
        cdi_devices: cdi_devices.into_iter().map(|name| proto::CdiDevice { name }).collect(),
        ..Default::default()
    }
}

/// Counts a stream as closed when it is dropped, which is the only sign that it has ended.
struct OpenStream(watch::Sender<Streams>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.send_modify(|streams| streams.open -= 1);
    }
}
