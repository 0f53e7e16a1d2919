//! The five calls of the device plugin API. Each decodes, asks the offer, and encodes.
//!
//! The kubelet sets no deadline on them and admits one pod at a time, so none may wait,
//! except on the API server in `scheduled` mode, where we set the deadline.

use std::sync::Arc;

use futures_util::StreamExt as _;
use futures_util::stream::BoxStream;
use prost::Message as _;
use shardgate_proto::device_plugin_server::DevicePlugin;
use shardgate_proto::{self as proto, HEALTHY, UNHEALTHY};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::device::Device;
use crate::edits::Mount;
use crate::inject::Injection;
use crate::layout::Cut;
use crate::offer::{Member, Offer, Refusal};
use crate::placement;
use crate::report::Meter;
use crate::scheduled::Volcano;

pub(super) const OPTIONS: proto::DevicePluginOptions = proto::DevicePluginOptions {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};

pub(super) struct Service {
    pub(super) meter: Arc<Meter>,
    pub(super) volcano: Arc<Volcano>,
    pub(super) offers: watch::Receiver<Arc<Offer>>,
    pub(super) streams: watch::Sender<Streams>,
    pub(super) stop: CancellationToken,
}

/// Counts of `ListAndWatch` streams.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Streams {
    pub(super) open: usize,
    pub(super) ever: usize,
}

type Reply<T> = Result<Response<T>, Status>;

/// The most bytes that an ID takes in a list, which is when it is unhealthy.
pub(crate) fn listed_size(id: &str, device: &Device) -> usize {
    proto::ListAndWatchResponse { devices: vec![entry(id, device, false)] }.encoded_len()
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<proto::ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<proto::Empty>,
    ) -> Reply<proto::DevicePluginOptions> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<proto::Empty>) -> Reply<Self::ListAndWatchStream> {
        let open = OpenStream::new(self.streams.clone());
        let lists = WatchStream::new(self.offers.clone()).map(move |offer| {
            let _counted = &open;
            Ok(device_list(&offer))
        });
        Ok(Response::new(lists.take_until(self.stop.clone().cancelled_owned()).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<proto::PreferredAllocationRequest>,
    ) -> Reply<proto::PreferredAllocationResponse> {
        let offer = self.offers.borrow().clone();
        let prefer = |request: &proto::ContainerPreferredAllocationRequest| {
            let size = usize::try_from(request.size).unwrap_or_default();
            let ids = placement::prefer(&offer, &request.available, &request.must_include, size);
            proto::ContainerPreferredAllocationResponse { ids }
        };
        let container_responses = request.get_ref().container_requests.iter().map(prefer).collect();
        Ok(Response::new(proto::PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(
        &self,
        request: Request<proto::AllocateRequest>,
    ) -> Reply<proto::AllocateResponse> {
        let offer = self.offers.borrow().clone();
        let containers = &request.get_ref().container_requests;
        if offer.members.iter().any(|it| matches!(it.shares[0].share.terms.cut, Cut::Scheduled(_)))
        {
            let container_responses = vec![self.grant_as_scheduled(&offer, containers).await?];
            return Ok(Response::new(proto::AllocateResponse { container_responses }));
        }
        let responses: Result<_, _> =
            containers.iter().map(|it| self.grant(&offer, &it.ids)).collect();
        Ok(Response::new(proto::AllocateResponse { container_responses: responses? }))
    }

    async fn pre_start_container(
        &self,
        _: Request<proto::PreStartContainerRequest>,
    ) -> Reply<proto::PreStartContainerResponse> {
        // All that a container needs was in the answer to Allocate.
        Ok(Response::new(proto::PreStartContainerResponse {}))
    }
}

impl Service {
    async fn grant_as_scheduled(
        &self,
        offer: &Offer,
        containers: &[proto::ContainerAllocateRequest],
    ) -> Result<proto::ContainerAllocateResponse, Status> {
        let delivery = match containers {
            [only] => self.volcano.allocate(offer, only.ids.len()).await,
            _ => Err(anyhow::anyhow!("a request must be for exactly one container")),
        };
        self.meter.count_allocation(delivery.is_ok());
        delivery.map(response).map_err(|error| {
            let (resource, refusal) = (&self.meter.resource, format!("{error:#}"));
            tracing::warn!(%resource, refusal, "refused an allocation");
            Status::failed_precondition(format!("shardgate: {resource}: {refusal}"))
        })
    }

    fn grant(
        &self,
        offer: &Offer,
        ids: &[String],
    ) -> Result<proto::ContainerAllocateResponse, Status> {
        let resource = &self.meter.resource;
        let grant = offer.allocate(ids);
        self.meter.count_allocation(grant.is_ok());
        let grant = grant.map_err(|refusal| {
            tracing::warn!(%resource, %refusal, "refused an allocation");
            let message = format!("shardgate: {resource}: {refusal}");
            match refusal {
                Refusal::Empty | Refusal::Unknown(_) => Status::invalid_argument(message),
                _ => Status::failed_precondition(message),
            }
        })?;
        if grant.devices < ids.len() {
            let devices = grant.devices;
            tracing::warn!(%resource, ?ids, devices, "several shards are of the same device");
        } else {
            tracing::info!(%resource, ?ids, "allocated");
        }
        Ok(response(grant.delivery))
    }
}

fn device_list(offer: &Offer) -> proto::ListAndWatchResponse {
    let devices = offer.members.iter().flat_map(|Member { card, shares }| {
        shares.iter().map(|it| entry(&it.share.id, &card.layout.device, card.is_healthy(it)))
    });
    proto::ListAndWatchResponse { devices: devices.collect() }
}

fn entry(id: &str, device: &Device, is_healthy: bool) -> proto::Device {
    let nodes =
        Vec::from_iter(device.numa_nodes.iter().map(|id| proto::NumaNode { id: (*id).into() }));
    proto::Device {
        id: id.to_owned(),
        health: if is_healthy { HEALTHY } else { UNHEALTHY }.to_owned(),
        topology: (!nodes.is_empty()).then_some(proto::TopologyInfo { nodes }),
    }
}

fn response(delivery: Injection) -> proto::ContainerAllocateResponse {
    let Injection { visible, cdi_devices, mut edits } = delivery;
    edits.env.extend(visible.map(|(name, devices)| (name.to_owned(), devices.join(","))));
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
        envs: edits.env,
        devices: edits.nodes.into_iter().map(node).collect(),
        cdi_devices: cdi_devices.into_iter().map(|name| proto::CdiDevice { name }).collect(),
        ..Default::default()
    }
}

/// Counts a stream as open until it is dropped, which is how its end shows.
struct OpenStream(watch::Sender<Streams>);

impl OpenStream {
    fn new(streams: watch::Sender<Streams>) -> Self {
        streams.send_modify(|it| *it = Streams { open: it.open + 1, ever: it.ever + 1 });
        Self(streams)
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.send_modify(|streams| streams.open -= 1);
    }
}
