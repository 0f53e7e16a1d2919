//! Somebody else's device plugin, which lists one device and can do nothing more.

use std::path::Path;

use futures_util::stream::{self, BoxStream, StreamExt as _};
use shardgate_proto::device_plugin_server::{DevicePlugin, DevicePluginServer};
use shardgate_proto::registration_client::RegistrationClient;
use shardgate_proto::*;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use crate::RUNTIME;

/// It leaves when dropped.
pub struct Rival {
    _stop: DropGuard,
}

impl Rival {
    pub fn register(directory: &Path, resource: &str) -> Self {
        let (endpoint, stop) = (resource.replace('/', "-"), CancellationToken::new());
        RUNTIME.block_on(async {
            let listener =
                UnixListenerStream::new(UnixListener::bind(directory.join(&endpoint)).unwrap());
            let (service, stopped) =
                (DevicePluginServer::new(Service(stop.clone())), stop.clone().cancelled_owned());
            tokio::spawn(
                Server::builder().serve_with_incoming_shutdown(service, listener, stopped),
            );
            let kubelet = format!("unix://{}", directory.join(KUBELET_SOCKET).display());
            let request = RegisterRequest {
                version: VERSION.into(),
                endpoint,
                resource_name: resource.into(),
                options: None,
            };
            RegistrationClient::connect(kubelet).await.unwrap().register(request).await.unwrap();
        });
        Self { _stop: stop.drop_guard() }
    }
}

struct Service(CancellationToken);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Reply<DevicePluginOptions> {
        Ok(Response::new(DevicePluginOptions::default()))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Reply<Self::ListAndWatchStream> {
        let devices = vec![Device { id: "theirs".into(), health: HEALTHY.into(), topology: None }];
        let lists = stream::iter([Ok(ListAndWatchResponse { devices })]).chain(stream::pending());
        Ok(Response::new(lists.take_until(self.0.clone().cancelled_owned()).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<PreferredAllocationRequest>,
    ) -> Reply<PreferredAllocationResponse> {
        Err(Status::unimplemented(""))
    }

    async fn allocate(&self, _: Request<AllocateRequest>) -> Reply<AllocateResponse> {
        Err(Status::unimplemented(""))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Reply<PreStartContainerResponse> {
        Err(Status::unimplemented(""))
    }
}
