//! A gRPC server on one socket, for as long as that socket exists.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use futures_util::StreamExt as _;
use shardgate_proto::device_plugin_server::DevicePluginServer;
use tokio::net::UnixListener;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;

use super::directory::Identity;
use super::service::PluginService;
use crate::serve::socket;

/// How long open calls get to finish. It delays the next registration, so it is short.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(50);

pub(super) struct PluginServer {
    path: PathBuf,
    identity: Option<Identity>,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl PluginServer {
    pub(super) fn bind(path: &Path, service: &PluginService) -> io::Result<Self> {
        drop(fs::remove_file(path));
        let stop = service.stop.child_token();
        let service = PluginService { stop: stop.clone(), ..service.clone() };
        let task = tokio::spawn(serve(socket::listen(path)?, service));
        Ok(Self { path: path.to_owned(), identity: Identity::of(path), stop, task })
    }

    /// A starting kubelet removes every socket in its directory.
    pub(super) fn is_reachable(&self) -> bool {
        self.identity.is_some()
            && Identity::of(&self.path) == self.identity
            && !self.task.is_finished()
    }

    pub(super) async fn close(mut self) {
        if self.is_reachable() {
            drop(fs::remove_file(&self.path));
        }
        self.stop.cancel();
        if tokio::time::timeout(CLOSE_TIMEOUT, &mut self.task).await.is_err() {
            self.task.abort();
        }
    }
}

async fn serve(listener: UnixListener, service: PluginService) {
    // If accepting fails, we are most likely out of file descriptors. Open streams still work.
    let incoming = UnixListenerStream::new(listener).then(async |accepted| {
        if accepted.is_err() {
            tokio::time::sleep(CLOSE_TIMEOUT).await;
        }
        accepted
    });
    let stop = service.stop.clone().cancelled_owned();
    let server = tonic::transport::Server::builder();
    let service = DevicePluginServer::new(service);
    drop(server.serve_with_incoming_shutdown(service, incoming, stop).await);
}
