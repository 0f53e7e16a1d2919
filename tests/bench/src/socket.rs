//! The kubelet's calls to any device plugin, timed over its socket and checked.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use shardgate_proto::device_plugin_client::DevicePluginClient;
use shardgate_proto::*;
use shardgate_tests::Usage;
use tokio::net::UnixStream;
use tonic::Status;
use tonic::transport::Channel;

use crate::report::Samples;

const WANTED: usize = 8;

pub(crate) struct Socket {
    client: DevicePluginClient<Channel>,
    pid: Option<i32>,
    pub(crate) ids: Vec<String>,
    pub(crate) empty: Samples,
    pub(crate) allocate: Samples,
    pub(crate) prefer: Samples,
    /// The plugin's own share of `prefer`, in processor time.
    pub(crate) prefer_cpu: Samples,
}

impl Socket {
    pub(crate) async fn connect(path: &Path) -> anyhow::Result<Self> {
        // A process in another PID namespace has none, or 0.
        let pid = UnixStream::connect(path).await?.peer_cred()?.pid().filter(|it| *it > 0);
        let mut client = DevicePluginClient::connect(format!("unix://{}", path.display())).await?;
        let list = client.list_and_watch(Empty {}).await?.into_inner().message().await?;
        let devices = list.into_iter().flat_map(|it| it.devices);
        let mut ids = Vec::from_iter(devices.filter(|it| it.health == HEALTHY).map(|it| it.id));
        anyhow::ensure!(ids.len() >= WANTED, "it lists fewer than {WANTED} healthy IDs");
        // The kubelet sends them in the order of a Go map.
        fastrand::Rng::with_seed(1).shuffle(&mut ids);
        let [empty, allocate, prefer, prefer_cpu] = Default::default();
        Ok(Self { client, pid, ids, empty, allocate, prefer, prefer_cpu })
    }

    pub(crate) fn usage(&self) -> Option<Usage> {
        self.pid.map(|it| Usage::of(&it.to_string()))
    }

    /// One empty call and one Allocate.
    pub(crate) async fn allocate(&mut self, round: usize) -> Result<(), Status> {
        self.empty.time(self.client.get_device_plugin_options(Empty {})).await?;
        let ids = vec![self.ids[round % self.ids.len()].clone()];
        let request =
            AllocateRequest { container_requests: vec![ContainerAllocateRequest { ids }] };
        let reply = self.allocate.time(self.client.allocate(request)).await?.into_inner();
        match &reply.container_responses[..] {
            [only] if *only != ContainerAllocateResponse::default() => Ok(()),
            other => Err(Status::unknown(format!("Allocate handed nothing over: {other:?}"))),
        }
    }

    pub(crate) async fn prefer(&mut self) -> Result<(), Status> {
        let (available, size) = (self.ids.clone(), WANTED as i32);
        let container_requests =
            vec![ContainerPreferredAllocationRequest { available, must_include: Vec::new(), size }];
        let (request, before) = (PreferredAllocationRequest { container_requests }, self.cpu());
        let reply = self.prefer.time(self.client.get_preferred_allocation(request)).await?;
        // The kernel counts a thread's time when it leaves its core.
        tokio::time::sleep(Duration::from_millis(1)).await;
        self.prefer_cpu.add_time(self.cpu().saturating_sub(before));
        let chosen = BTreeSet::from_iter(
            reply.into_inner().container_responses.into_iter().flat_map(|it| it.ids),
        );
        let is_right = chosen.len() == WANTED && chosen.iter().all(|it| self.ids.contains(it));
        is_right.then_some(()).ok_or_else(|| Status::unknown(format!("it preferred {chosen:?}")))
    }

    fn cpu(&self) -> Duration {
        self.usage().map(|it| it.cpu).unwrap_or_default()
    }
}
