//! `drain` cordons devices and evicts their holders, so that they can be reset while the node's
//! other devices keep working.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use futures_util::future::join_all;
use shardgate_core::config::ModeName;
use shardgate_core::status::{DeviceStatus, Holder};
use shardgate_k8s::eviction::{Eviction, Evictor, REFUSED};

use crate::cluster::ClusterTarget;
use crate::cordon::{self, CordonEdit};
use crate::device::{check_node_name, find, qualified_name};
use crate::exit::Exit;
use crate::install::Install;
use crate::output::{self, some_of};

const POLL: Duration = Duration::from_secs(1);
/// As `kubectl drain` does.
const RETRY: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub(crate) struct DrainArgs {
    /// The node that has the devices
    node: String,
    /// UUIDs, indexes, or <vendor>/<index>
    #[arg(required = true, value_name = "DEVICE")]
    devices: Vec<String>,

    /// Why; `doctor` shows it until the device is uncordoned
    #[arg(long, default_value = "drained", value_name = "TEXT")]
    reason: String,

    /// Give up after this long, and leave the devices cordoned [default: never]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<humantime::Duration>,
}

/// What has been tried with each holder, by its UID.
#[derive(Default)]
struct Attempts(BTreeMap<String, (Instant, Eviction)>);

pub(crate) async fn run(args: DrainArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    let DrainArgs { node, devices: typed, reason, timeout } = &args;
    check_node_name(node)?;
    let install = Install::require(&target.connect().await?, target).await?;
    let evictor = Evictor::new(target.config().await?)?;
    let all = devices(&install, node).await?;
    let named = typed.iter().map(|it| find(&all, it)).collect::<anyhow::Result<Vec<_>>>()?;
    let is_placed = named.iter().all(|device| device.mode != ModeName::Scheduled);
    ensure!(
        is_placed,
        "only Volcano knows which pods are on that device; use `kubectl drain {node}`"
    );
    let names = BTreeMap::from_iter(named.iter().map(|it| (it.uuid.clone(), qualified_name(it))));
    for name in names.values() {
        cordon::apply(&install, node, Some(&all), name, CordonEdit::Cordon(Some(reason))).await?;
        output::print(&format!("node/{node} device {name} cordoned\n"))?;
    }

    let began = Instant::now();
    let mut attempts = Attempts::default();
    let mut shown = String::new();
    loop {
        let state = match devices(&install, node).await {
            Ok(mut now) => {
                now.retain(|device| names.contains_key(&device.uuid));
                match step(&evictor, &now, names.len(), &mut attempts).await? {
                    Some(state) => state,
                    None => break,
                }
            }
            // The plugin may be restarting.
            Err(error) => format!("waiting: {error:#}"),
        };
        if state != shown {
            output::progress(&state);
            shown = state;
        }
        if timeout.is_some_and(|limit| began.elapsed() > *limit) {
            output::complain("error", "time is up; the devices stay cordoned");
            return Ok(Exit::finding_if(true));
        }
        tokio::time::sleep(POLL).await;
    }
    let drained = names.values().map(|name| format!("node/{node} device {name} drained\n"));
    output::print(&String::from_iter(drained))?;
    Ok(Exit::Fine)
}

async fn devices(install: &Install, node: &str) -> anyhow::Result<Vec<DeviceStatus>> {
    let devices = install.devices(node).await?;
    ensure!(!devices.is_empty(), "the plugin on {node} has reported no device");
    Ok(devices)
}

/// Evicts what it may. Returns what is left to wait for, or `None` once the devices are free.
async fn step(
    evictor: &Evictor,
    devices: &[DeviceStatus],
    wanted: usize,
    attempts: &mut Attempts,
) -> anyhow::Result<Option<String>> {
    // Otherwise an evicted pod's successor could get the same device.
    if devices
        .iter()
        .any(|device| !device.cordoned || !device.resources.is_empty() || device.leaving)
    {
        return Ok(Some("waiting for the plugin to withdraw the devices".to_owned()));
    }
    let holders = devices.iter().flat_map(|device| &device.holders);
    let holders = BTreeMap::from_iter(holders.map(|holder| (&holder.uid, holder)));
    let name = |holder: &Holder| format!("{}/{}", holder.namespace, holder.pod);
    let due =
        holders.values().filter(|holder| !holder.pod.is_empty() && attempts.is_due(&holder.uid));
    let evictions = due.map(async |holder| {
        (*holder, evictor.evict(&holder.namespace, &holder.pod, &holder.uid).await)
    });
    for (holder, outcome) in join_all(evictions).await {
        let outcome = outcome.with_context(|| format!("cannot evict {}", name(holder)))?;
        if attempts.0.get(&holder.uid).is_none_or(|(_, earlier)| *earlier != outcome) {
            output::progress(&match &outcome {
                Eviction::Begun => format!("evicting pod {}", name(holder)),
                Eviction::Refused => format!("cannot evict pod {} yet: {REFUSED}", name(holder)),
            });
        }
        attempts.0.insert(holder.uid.clone(), (Instant::now(), outcome));
    }
    let left = BTreeSet::from_iter(holders.into_values().map(name));
    Ok(if left.is_empty() && devices.len() < wanted {
        Some("waiting: the plugin no longer reports a device, so its pods are unknown".to_owned())
    } else if left.is_empty() {
        // A force-deleted pod is gone from the API server before its containers have ended.
        let is_settling = devices.iter().any(|device| device.retiring > 0);
        is_settling
            .then(|| "waiting until the devices have been free for `node.settlePeriod`".to_owned())
    } else {
        Some(format!("waiting for {} to end", some_of(&left)))
    })
}

impl Attempts {
    fn is_due(&self, uid: &str) -> bool {
        self.0
            .get(uid)
            .is_none_or(|(when, outcome)| *outcome != Eviction::Begun && when.elapsed() >= RETRY)
    }
}
