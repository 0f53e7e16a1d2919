//! Streams the devices' health to the kubelet, which shows it in the status of their holders.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::StreamExt as _;
use futures_util::stream::{self, BoxStream};
use shardgate_proto::dra_health::{
    DeviceHealth, DeviceName, Health, HealthList, HealthRequest, v1, v1alpha1,
};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::plan::PlannedDevice;

/// The kubelet takes a device's health for unknown 30 s after the last report.
const PERIOD: Duration = Duration::from_secs(10);

/// The cause of each `dynamic` device's fault, if it has one, by its published name.
pub(super) type HealthReport = BTreeMap<String, Option<String>>;

type HealthStream = BoxStream<'static, Result<HealthList, Status>>;

/// A device that has left its ResourceSlice may still have holders, so all are reported.
pub(super) fn report(planned: &[Arc<PlannedDevice>]) -> HealthReport {
    let dynamic = planned.iter().filter(|planned| planned.offer.capacity.is_some());
    let devices = dynamic.map(|planned| &planned.layout.device);
    devices.map(|it| (it.published_name(), it.fault.clone().map(|fault| fault.cause))).collect()
}

#[derive(Clone)]
pub(super) struct HealthService {
    pub(super) pool: String,
    pub(super) report: watch::Receiver<HealthReport>,
    pub(super) stop: CancellationToken,
}

impl HealthService {
    fn stream(&self) -> Response<HealthStream> {
        let mut service = self.clone();
        service.report.mark_changed();
        let lists = stream::unfold(service, async |mut service| {
            if let Ok(Err(_)) = timeout(PERIOD, service.report.changed()).await {
                return None;
            }
            Some((Ok(service.list()), service))
        });
        Response::new(lists.take_until(self.stop.clone().cancelled_owned()).boxed())
    }

    fn list(&self) -> HealthList {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let entry = |(name, fault): (&String, &Option<String>)| DeviceHealth {
            device: Some(DeviceName { pool_name: self.pool.clone(), device_name: name.clone() }),
            health: if fault.is_some() { Health::Unhealthy } else { Health::Healthy }.into(),
            last_updated_time: now,
            message: fault.clone().unwrap_or_default(),
        };
        HealthList { devices: self.report.borrow().iter().map(entry).collect() }
    }
}

#[tonic::async_trait]
impl v1::DraResourceHealth for HealthService {
    type NodeWatchResourcesStream = HealthStream;

    async fn node_watch_resources(
        &self,
        _: Request<HealthRequest>,
    ) -> Result<Response<HealthStream>, Status> {
        Ok(self.stream())
    }
}

#[tonic::async_trait]
impl v1alpha1::DraResourceHealth for HealthService {
    type NodeWatchResourcesStream = HealthStream;

    async fn node_watch_resources(
        &self,
        _: Request<HealthRequest>,
    ) -> Result<Response<HealthStream>, Status> {
        Ok(self.stream())
    }
}
