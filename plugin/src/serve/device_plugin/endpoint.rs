//! Keeps one resource registered with the kubelet.
//!
//! A restarted kubelet admits its pods again within half a second, and permanently fails those
//! whose resource is not registered by then. So the pauses between attempts are short.

use std::error::Error as _;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use shardgate_k8s::retry::LastError;
use shardgate_proto::registration_client::RegistrationClient;
use shardgate_proto::{RegisterRequest, VERSION};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;

use super::directory::{Directory, Identity};
use super::server::PluginServer;
use super::service::{OPTIONS, PluginService};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// A socket exists before it accepts, and nothing tells us when it starts to.
const LONGEST_PAUSE: Duration = Duration::from_millis(80);
/// A kubelet logs every registration that it refuses, so we retry those slowly.
const LONGEST_PAUSE_IF_REFUSED: Duration = Duration::from_secs(5);
/// The kubelet allows itself 10 s to dial us back.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(12);
/// A registration that lasted this long counts as a success, and resets the back-off.
const STEADY: Duration = Duration::from_secs(1);

pub(super) struct Endpoint {
    directory: Directory,
    socket: PathBuf,
    service: PluginService,
    server: Option<PluginServer>,
}

#[derive(Debug, thiserror::Error)]
#[error("the kubelet refused the registration: {0}")]
struct Refused(String);

impl Endpoint {
    pub(super) fn new(directory: Directory, service: PluginService) -> Self {
        Self {
            socket: directory.socket_of(&service.state.resource),
            directory,
            service,
            server: None,
        }
    }

    /// Runs until the resource is no longer served.
    pub(super) async fn run(mut self) {
        let mut updates = self.service.updates.clone();
        tokio::select! {
            () = self.stay_registered() => {}
            _ = updates.wait_for(|_| false) => {}
        }
        // Streams end by themselves, once they have sent the last list.
        let mut streams = self.service.streams.subscribe();
        drop(timeout(STEADY, streams.wait_for(|it| it.open == 0)).await);
        if let Some(server) = self.server {
            server.close().await;
        }
    }

    async fn stay_registered(&mut self) {
        let resource = self.service.state.resource.clone();
        let mut last_error = LastError::default();
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            let outcome = self.lifetime().await;
            if let Some(reason) = last_error.news(&outcome) {
                tracing::warn!(%resource, %reason, "not registered; trying again");
            }
            self.service.state.set_waiting(last_error.current().or(outcome.as_ref().ok().copied()));
            let longest = match outcome {
                Err(error) if error.is::<Refused>() => LONGEST_PAUSE_IF_REFUSED,
                Err(_) => LONGEST_PAUSE,
                Ok(reason) => {
                    tracing::info!(%resource, %reason, "registering again");
                    if began.elapsed() > STEADY { FIRST_PAUSE } else { LONGEST_PAUSE }
                }
            };
            pause = (pause * 2).min(longest);
            tokio::select! {
                () = sleep(pause) => {}
                () = self.directory.changed() => pause = FIRST_PAUSE,
            }
        }
    }

    /// Registers, and returns why that registration ended.
    async fn lifetime(&mut self) -> anyhow::Result<&'static str> {
        let path = self.directory.kubelet_socket();
        let kubelet = Identity::of(&path);
        let address = tonic::transport::Endpoint::try_from(format!("unix://{}", path.display()))?;
        let channel = address.connect().await;
        // The kubelet clears the directory before it listens, so only now is our socket safe.
        self.listen().await?;
        let channel = channel.map_err(|_| anyhow!("no kubelet listens on {}", path.display()))?;

        let earlier = self.service.streams.borrow().ever;
        let request = RegisterRequest {
            version: VERSION.to_owned(),
            endpoint: self.socket.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            resource_name: self.service.state.resource.clone(),
            options: Some(OPTIONS),
        };
        let state = self.service.state.clone();
        let mut streams = self.service.streams.subscribe();
        let registration = async {
            let reply = timeout(REGISTRATION_TIMEOUT, register(channel, request)).await;
            reply.context("the kubelet did not answer the registration")??;
            let listed = timeout(REGISTRATION_TIMEOUT, streams.wait_for(|it| it.ever > earlier));
            listed.await.map(drop).context("the kubelet did not ask for the device list")?;
            tracing::info!(resource = %state.resource, "registered with the kubelet");
            state.set_registered();
            // The kubelet never reopens a stream.
            drop(streams.wait_for(|it| it.open == 0).await);
            Ok("the kubelet ended the device list's stream")
        };
        tokio::select! {
            ended = registration => ended,
            reason = self.socket_lost(kubelet) => Ok(reason),
        }
    }

    async fn listen(&mut self) -> anyhow::Result<()> {
        // The old stream must end first. If it ended later, the kubelet would drop the new one too.
        if let Some(server) = self.server.take_if(|server| !server.is_reachable()) {
            server.close().await;
        }
        if self.server.is_none() {
            let path = self.socket.display();
            let advice = || format!("cannot listen on {path}; is --plugin-dir the kubelet's?");
            let server = PluginServer::bind(&self.socket, &self.service).with_context(advice)?;
            self.server = Some(server);
        }
        Ok(())
    }

    async fn socket_lost(&mut self, kubelet: Option<Identity>) -> &'static str {
        loop {
            if Identity::of(&self.directory.kubelet_socket()) != kubelet {
                return "the kubelet restarted";
            }
            if !self.server.as_ref().is_some_and(PluginServer::is_reachable) {
                return "our socket was removed";
            }
            self.directory.changed().await;
        }
    }
}

async fn register(channel: Channel, request: RegisterRequest) -> anyhow::Result<()> {
    let reply = RegistrationClient::new(channel).register(request).await;
    // A status that has a source comes from our own client, so the kubelet died and did not refuse.
    reply.map(drop).map_err(|status| match status.source() {
        Some(cause) => anyhow!("the kubelet hung up: {cause}"),
        None => Refused(status.message().to_owned()).into(),
    })
}
