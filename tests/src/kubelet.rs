//! A stand-in kubelet. Like the real one, it clears its directory when it starts, dials a
//! plugin before it answers the registration, and never reopens a stream. It refuses a wrong API
//! version or resource name, and ends a stream whose list is too large.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileTypeExt as _;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use shardgate_proto::device_plugin_client::DevicePluginClient;
use shardgate_proto::registration_server::{Registration, RegistrationServer};
use shardgate_proto::*;
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};

use crate::api_server::rules::is_qualified_name;
use crate::{RUNTIME, await_some};

/// The kubelet keeps gRPC's default limit on a message that it receives.
const MAX_MESSAGE_BYTES: usize = 4 << 20;

pub struct Kubelet {
    pub started: Instant,
    registry: Arc<Mutex<Registry>>,
    _server: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

/// One registration of one resource.
#[derive(Clone)]
pub struct Registered {
    pub at: Instant,
    pub socket: PathBuf,
    pub options: DevicePluginOptions,
    client: DevicePluginClient<Channel>,
    lists: watch::Receiver<Vec<Vec<Device>>>,
}

#[derive(Default)]
struct Registry {
    directory: PathBuf,
    refused: Vec<String>,
    plugins: BTreeMap<String, (Registered, AbortOnDropHandle<()>)>,
}

impl Kubelet {
    pub fn start(directory: &Path) -> Self {
        Self::refusing(directory, &[])
    }

    /// A kubelet that refuses to register `resources`.
    pub fn refusing(directory: &Path, resources: &[&str]) -> Self {
        fs::create_dir_all(directory).unwrap();
        for entry in fs::read_dir(directory).unwrap().flatten() {
            if entry.file_type().is_ok_and(|it| it.is_socket()) {
                drop(fs::remove_file(entry.path()));
            }
        }
        let refused = resources.iter().map(|it| it.to_string()).collect();
        let registry = Registry { directory: directory.to_owned(), refused, ..Registry::default() };
        let registry = Arc::new(Mutex::new(registry));
        let _runtime = RUNTIME.enter();
        let listener = UnixListener::bind(directory.join(KUBELET_SOCKET)).unwrap();
        let started = Instant::now();
        let service = RegistrationServer::new(Service(registry.clone()));
        let server =
            Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener));
        Self { started, registry, _server: AbortOnDropHandle::new(tokio::spawn(server)) }
    }

    /// Waits for a live registration that has sent its first list.
    #[track_caller]
    pub fn plugin(&self, resource: &str) -> Registered {
        await_some(resource, || {
            let plugin = self.registry.lock().unwrap().plugins.get(resource)?.0.clone();
            let listed = !plugin.lists.borrow().is_empty();
            (listed && plugin.is_streaming()).then_some(plugin)
        })
    }

    pub fn resources(&self) -> Vec<String> {
        self.registry.lock().unwrap().plugins.keys().cloned().collect()
    }

    /// Ends a resource's stream and touches no socket.
    pub fn hang_up(&self, resource: &str) {
        self.registry.lock().unwrap().plugins.remove(resource).unwrap().1.abort();
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.registry.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).plugins.clear();
    }
}

impl Registered {
    pub fn is_streaming(&self) -> bool {
        self.lists.has_changed().is_ok()
    }

    /// Every list so far, oldest first.
    pub fn lists(&self) -> Vec<Vec<Device>> {
        self.lists.borrow().clone()
    }

    pub fn devices(&self) -> Vec<Device> {
        self.lists.borrow().last().unwrap().clone()
    }

    pub fn ids(&self) -> Vec<String> {
        self.devices().into_iter().map(|device| device.id).collect()
    }

    pub fn healthy(&self) -> Vec<String> {
        self.devices().into_iter().filter(|it| it.health == HEALTHY).map(|it| it.id).collect()
    }

    pub fn prefer(
        &self,
        available: &[impl ToString],
        must_include: &[&str],
        size: i32,
    ) -> Vec<String> {
        let (available, must_include) = (owned(available), owned(must_include));
        let container_requests =
            vec![ContainerPreferredAllocationRequest { available, must_include, size }];
        let request = PreferredAllocationRequest { container_requests };
        let reply = RUNTIME.block_on(self.client.clone().get_preferred_allocation(request));
        reply.unwrap().into_inner().container_responses.remove(0).ids
    }

    /// The error is the message that the pod's author would see.
    pub fn allocate(&self, ids: &[impl ToString]) -> Result<ContainerAllocateResponse, String> {
        let request = AllocateRequest {
            container_requests: vec![ContainerAllocateRequest { ids: owned(ids) }],
        };
        let reply = RUNTIME.block_on(self.client.clone().allocate(request));
        Ok(reply
            .map_err(|status| status.message().to_owned())?
            .into_inner()
            .container_responses
            .remove(0))
    }

    pub fn pre_start(&self, ids: &[&str]) -> Result<(), String> {
        let request = PreStartContainerRequest { ids: owned(ids) };
        let reply = RUNTIME.block_on(self.client.clone().pre_start_container(request));
        reply.map(drop).map_err(|status| status.message().to_owned())
    }
}

struct Service(Arc<Mutex<Registry>>);

#[tonic::async_trait]
impl Registration for Service {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let RegisterRequest { version, endpoint, resource_name, .. } = request.into_inner();
        if version != VERSION {
            return Err(Status::unknown(format!("API version {version:?} is not supported")));
        }
        if !is_extended_resource(&resource_name) {
            return Err(Status::unknown(format!("the ResourceName {resource_name:?} is invalid")));
        }
        if endpoint.contains('/') {
            return Err(Status::invalid_argument("the endpoint must be a file name"));
        }
        if self.0.lock().unwrap().refused.contains(&resource_name) {
            return Err(Status::unknown("not this one"));
        }
        let socket = self.0.lock().unwrap().directory.join(endpoint);
        let client = DevicePluginClient::connect(format!("unix://{}", socket.display())).await;
        let client = client.map_err(|error| Status::unavailable(error.to_string()))?;
        let mut client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        let options = client.get_device_plugin_options(Empty {}).await?.into_inner();
        let mut stream = client.list_and_watch(Empty {}).await?.into_inner();
        let (sender, lists) = watch::channel(Vec::new());
        let reader = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Ok(Some(list)) = stream.message().await {
                sender.send_modify(|lists| lists.push(list.devices));
            }
        }));
        let plugin = Registered { at: Instant::now(), socket, options, client, lists };
        self.0.lock().unwrap().plugins.insert(resource_name, (plugin, reader));
        Ok(Response::new(Empty {}))
    }
}

/// A quota prefixes the name with `requests.`, and the result must still be a valid name.
fn is_extended_resource(name: &str) -> bool {
    name.contains('/')
        && !name.contains("kubernetes.io/")
        && !name.starts_with("requests.")
        && is_qualified_name(&format!("requests.{name}"))
}

fn owned(texts: &[impl ToString]) -> Vec<String> {
    texts.iter().map(ToString::to_string).collect()
}
