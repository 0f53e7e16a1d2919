//! The driver's socket, on which the kubelet finds us and has claims prepared.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use futures_util::future::join_all;
use k8s_openapi::api::resource::v1::ResourceClaim;
use shardgate_core::dra::DRIVER;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::short_hash;
use shardgate_k8s::api::call;
use shardgate_proto::dra as proto;
use shardgate_proto::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use shardgate_proto::dra_health::{v1, v1alpha1};
use shardgate_proto::registration::registration_server::{Registration, RegistrationServer};
use shardgate_proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Response, Status};

use super::fit::lost;
use super::health::{HealthReport, HealthService};
use super::preparer::Preparer;
use crate::observe::cluster::NodeAccess;
use crate::serve::{EndpointState, EndpointStates, socket};

/// A force-deleted pod keeps its share for some seconds after the scheduler has given it away. The
/// kubelet allows a call 45 s.
const ROOM_TIMEOUT: Duration = Duration::from_secs(35);
const ROOM_POLL: Duration = Duration::from_millis(200);
const STILL_RUNNING: &str = "shardgate: a container of the claim's pod still runs";

/// Dropping it removes the socket, which deregisters the driver.
pub(super) struct DraServer {
    path: PathBuf,
    is_registered: watch::Receiver<bool>,
    _stop: DropGuard,
}

#[derive(Clone)]
struct DraService {
    access: NodeAccess,
    preparer: Arc<Mutex<Preparer>>,
    state: Arc<EndpointState>,
    is_registered: watch::Sender<bool>,
    stop: CancellationToken,
}

impl DraServer {
    pub(super) fn bind(
        directory: &Path,
        access: NodeAccess,
        preparer: Arc<Mutex<Preparer>>,
        health: watch::Receiver<HealthReport>,
        states: &Arc<EndpointStates>,
    ) -> io::Result<Self> {
        // The kubelet sends the escaped path as `:authority`, which HTTP/2 allows only before an `@`.
        let prefix = format!("{DRIVER}@");
        // We hold the state directory's lock, so any such socket is a killed instance's.
        for entry in fs::read_dir(directory)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                fs::remove_file(entry.path())?;
            }
        }
        let instance = short_hash(&format!("{:?}", SystemTime::now()), 8);
        let path = directory.join(format!("{prefix}{instance}.sock"));
        let incoming = UnixListenerStream::new(socket::listen(&path)?);

        let (sender, is_registered) = watch::channel(false);
        let stop = CancellationToken::new();
        let state = states.add(DRIVER);
        let health =
            HealthService { pool: access.node.clone(), report: health, stop: stop.clone() };
        let service =
            DraService { access, preparer, state, is_registered: sender, stop: stop.clone() };
        let routes = tonic::transport::Server::builder()
            .add_service(RegistrationServer::new(service.clone()))
            .add_service(v1::DraResourceHealthServer::new(health.clone()))
            .add_service(v1alpha1::DraResourceHealthServer::new(health))
            .add_service(DraPluginServer::new(service));
        tokio::spawn(routes.serve_with_incoming_shutdown(incoming, stop.clone().cancelled_owned()));
        Ok(Self { path, is_registered, _stop: stop.drop_guard() })
    }

    pub(super) async fn registered(&mut self) {
        drop(self.is_registered.wait_for(|is_registered| *is_registered).await);
    }
}

impl Drop for DraServer {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}

type DraReply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Registration for DraService {
    async fn get_info(&self, _: Request<InfoRequest>) -> DraReply<PluginInfo> {
        Ok(Response::new(PluginInfo {
            r#type: proto::TYPE.to_owned(),
            name: DRIVER.to_owned(),
            endpoint: String::new(),
            supported_versions: proto::SERVICES.map(str::to_owned).into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> DraReply<RegistrationStatusResponse> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        if plugin_registered {
            tracing::info!(driver = DRIVER, "registered with the kubelet");
            self.state.set_registered();
        } else {
            tracing::warn!(driver = DRIVER, error, "the kubelet refused the registration");
            self.state.set_waiting(Some(&error));
        }
        self.is_registered.send_replace(plugin_registered);
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}

#[tonic::async_trait]
impl DraPlugin for DraService {
    async fn node_prepare_resources(
        &self,
        request: Request<proto::Claims>,
    ) -> DraReply<proto::Prepared> {
        let answers = request.get_ref().claims.iter().map(async |claim| {
            let outcome = self.prepare(claim).await;
            self.state.count_allocation(outcome.as_ref().err().map(|refusal| refusal.code));
            let proto::Claim { namespace, name, .. } = claim;
            let answer = match outcome {
                Ok(devices) => {
                    tracing::info!(namespace, claim = name, "prepared");
                    proto::PreparedClaim { devices, error: String::new() }
                }
                Err(refusal) => {
                    tracing::warn!(namespace, claim = name, %refusal, code = %refusal.code, "refused a claim");
                    proto::PreparedClaim { devices: Vec::new(), error: format!("shardgate: {refusal}") }
                }
            };
            (claim.uid.clone(), answer)
        });
        let answers = self.while_serving(join_all(answers)).await?;
        Ok(Response::new(proto::Prepared { claims: answers.into_iter().collect() }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<proto::Claims>,
    ) -> DraReply<proto::Unprepared> {
        let claims = &request.get_ref().claims;
        let mut preparer = self.while_serving(self.preparer.lock()).await?;
        preparer.release(|uid, _| claims.iter().any(|claim| claim.uid == uid));
        // After an error the kubelet asks again, once it has stopped the containers.
        let answers = claims.iter().map(|claim| {
            let error = if preparer.knows(&claim.uid) { STILL_RUNNING } else { "" };
            (claim.uid.clone(), proto::UnpreparedClaim { error: error.to_owned() })
        });
        Ok(Response::new(proto::Unprepared { claims: answers.collect() }))
    }
}

impl DraService {
    /// Once we have stopped, a successor may own the state directory, so no call may write to it.
    async fn while_serving<T>(&self, work: impl Future<Output = T>) -> Result<T, Status> {
        tokio::select! {
            biased;
            () = self.stop.cancelled() => Err(Status::unavailable("shardgate: the plugin is being replaced")),
            outcome = work => Ok(outcome),
        }
    }

    async fn prepare(&self, wanted: &proto::Claim) -> Result<Vec<proto::Device>, Problem> {
        let deadline = Instant::now() + ROOM_TIMEOUT;
        // After a reboot the kubelet asks again, and the API server may not be back yet.
        if !self.preparer.lock().await.knows(&wanted.uid) {
            let claim = self.fetch(wanted).await?;
            loop {
                let outcome = self.preparer.lock().await.admit(&claim);
                match outcome {
                    Err(refusal) if refusal.code == Code::NoRoom && Instant::now() < deadline => {
                        sleep(ROOM_POLL).await;
                    }
                    outcome => break outcome?,
                }
            }
        }
        let (devices, cdi_names) = self.preparer.lock().await.inject(&wanted.uid)?;
        let next_write = self.preparer.lock().await.next_write;
        sleep_until(next_write.into()).await;
        self.preparer.lock().await.commit(&wanted.uid)?;
        // One CDI device stands for the whole claim, so it is named once.
        let mut cdi_names = Some(cdi_names);
        let device = |device_name| proto::Device {
            request_names: Vec::new(),
            pool_name: self.access.node.clone(),
            device_name,
            cdi_device_ids: cdi_names.take().unwrap_or_default(),
        };
        Ok(devices.into_iter().map(device).collect())
    }

    async fn fetch(&self, wanted: &proto::Claim) -> Result<ResourceClaim, Problem> {
        let claim =
            call(self.access.api::<ResourceClaim>(&wanted.namespace).get(&wanted.name)).await;
        let claim = claim.map_err(|error| {
            Problem::new(
                Code::DraUnavailable,
                format!("cannot read the claim: {error:#}"),
                "wait for the kubelet to try again",
            )
        })?;
        if claim.metadata.uid.as_ref() != Some(&wanted.uid) {
            return Err(lost(Code::InvalidClaim, "the claim has been replaced"));
        }
        Ok(claim)
    }
}
