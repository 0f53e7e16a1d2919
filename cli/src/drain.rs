//! `drain` cordons devices and evicts their holders, so that they can be reset while the node's
//! other devices keep working.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::core::PartialObjectMeta;
use kube::{Api, Client, ResourceExt as _};
use shardgate_core::config::ModeName;
use shardgate_core::status::{DeviceStatus, Holder};
use shardgate_core::text::{printable, some_of};
use shardgate_k8s::eviction::{Eviction, Evictor, REFUSED};

use crate::cluster::{ClusterTarget, get};
use crate::cordon::{self, CordonEdit};
use crate::device::{check_node_name, find, qualified_name};
use crate::exit::Exit;
use crate::install::Install;
use crate::output;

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

    /// Also evict pods without a controller, which nothing will create again
    #[arg(long)]
    force: bool,

    /// Only say what would happen; server also asks whether each eviction would be allowed
    #[arg(long, default_value = "none", default_missing_value = "client")]
    #[arg(num_args = 0..=1, require_equals = true, value_name = "WHERE")]
    dry_run: DryRun,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum DryRun {
    None,
    Client,
    Server,
}

/// Evicts the holders that it may.
struct Drainer {
    client: Client,
    evictor: Evictor,
    force: bool,
    /// The names of the holders that stay, by UID. Absent for those that may go.
    verdicts: BTreeMap<String, Option<String>>,
    attempts: Attempts,
}

/// What has been tried with each holder, by its UID.
#[derive(Default)]
struct Attempts(BTreeMap<String, (Instant, Eviction)>);

pub(crate) async fn run(args: DrainArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    let DrainArgs { node, devices: typed, reason, timeout, force, dry_run } = &args;
    check_node_name(node)?;
    let install = Install::require(&target.connect().await?, target).await?;
    let mut drainer = Drainer {
        client: install.client.clone(),
        evictor: Evictor::new(target.config().await?)?,
        force: *force,
        verdicts: BTreeMap::new(),
        attempts: Attempts::default(),
    };
    let all = devices(&install, node).await?;
    let named = typed.iter().map(|it| find(&all, it)).collect::<anyhow::Result<Vec<_>>>()?;
    let is_placed = named.iter().all(|device| device.mode != ModeName::Scheduled);
    ensure!(
        is_placed,
        "only Volcano knows which pods are on that device; use `kubectl drain {node}`"
    );
    let names = BTreeMap::from_iter(named.iter().map(|it| (it.uuid.clone(), qualified_name(it))));
    if *dry_run != DryRun::None {
        let cordoned =
            names.values().map(|it| format!("node/{node} device {it} cordoned (dry run)\n"));
        output::print(&String::from_iter(cordoned))?;
        return drainer.rehearse(&named, *dry_run).await;
    }
    for name in names.values() {
        cordon::apply(&install, node, Some(&all), name, CordonEdit::Cordon(Some(reason))).await?;
        output::print(&format!("node/{node} device {name} cordoned\n"))?;
    }

    let began = Instant::now();
    let mut shown = String::new();
    loop {
        let state = match devices(&install, node).await {
            Ok(mut now) => {
                now.retain(|device| names.contains_key(&device.uuid));
                match drainer.step(&now, names.len()).await? {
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
    if drainer.report_those_left() {
        return Ok(Exit::Finding);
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

impl Drainer {
    /// Evicts what it may. Returns what is left to wait for, or `None` if there is nothing.
    async fn step(
        &mut self,
        devices: &[DeviceStatus],
        wanted: usize,
    ) -> anyhow::Result<Option<String>> {
        // Otherwise an evicted pod's successor could get the same device.
        if devices.iter().any(|it| !it.cordoned || !it.resources.is_empty() || it.leaving) {
            return Ok(Some("waiting for the plugin to withdraw the devices".to_owned()));
        }
        let holders = self.evictable(devices.iter().flat_map(|device| &device.holders)).await?;
        let due = holders.iter().filter(|it| !it.pod.is_empty() && self.attempts.is_due(&it.uid));
        let evictor = &self.evictor;
        let evictions = due.map(async |holder| (*holder, evict(evictor, holder).await));
        for (holder, outcome) in join_all(evictions).await {
            let outcome = outcome?;
            if self.attempts.0.get(&holder.uid).is_none_or(|(_, earlier)| *earlier != outcome) {
                output::progress(&describe(holder, &outcome));
            }
            self.attempts.0.insert(holder.uid.clone(), (Instant::now(), outcome));
        }
        let left = BTreeSet::from_iter(holders.into_iter().map(name));
        Ok(if !left.is_empty() {
            Some(format!("waiting for {} to end", some_of(&left)))
        } else if self.staying().next().is_some() {
            None
        } else if devices.len() < wanted {
            Some(
                "waiting: the plugin no longer reports a device, so its pods are unknown"
                    .to_owned(),
            )
        } else {
            // A force-deleted pod is gone from the API server before its containers have ended.
            let is_settling = devices.iter().any(|device| device.retiring > 0);
            is_settling.then(|| {
                "waiting until the devices have been free for `node.settlePeriod`".to_owned()
            })
        })
    }

    async fn rehearse(&mut self, devices: &[&DeviceStatus], how: DryRun) -> anyhow::Result<Exit> {
        let mut is_refused = false;
        for holder in self.evictable(devices.iter().flat_map(|device| &device.holders)).await? {
            let outcome = match how {
                DryRun::Server => evict(&self.evictor.dry_run(), holder).await?,
                _ => Eviction::Begun,
            };
            is_refused |= outcome == Eviction::Refused;
            output::print(&format!("{} (dry run)\n", printable(&describe(holder, &outcome))))?;
        }
        Ok(Exit::finding_if(self.report_those_left() || is_refused))
    }

    /// Each pod once, without those that must stay.
    async fn evictable<'h>(
        &mut self,
        holders: impl Iterator<Item = &'h Holder>,
    ) -> anyhow::Result<Vec<&'h Holder>> {
        let holders = BTreeMap::from_iter(holders.map(|holder| (&holder.uid, holder)));
        self.verdicts.retain(|uid, _| holders.contains_key(uid));
        let mut evictable = Vec::new();
        for (uid, holder) in holders {
            // While the plugin cannot read the pods, a holder has no name.
            if !self.verdicts.contains_key(uid) && !holder.pod.is_empty() {
                let stays = !self.force && self.is_bare(holder).await?;
                self.verdicts.insert(uid.clone(), stays.then(|| name(holder)));
            }
            if self.verdicts.get(uid).is_none_or(Option::is_none) {
                evictable.push(holder);
            }
        }
        Ok(evictable)
    }

    /// Whether the pod has no controller, and is not ending anyway.
    async fn is_bare(&self, holder: &Holder) -> anyhow::Result<bool> {
        let pods =
            Api::<PartialObjectMeta<Pod>>::namespaced(self.client.clone(), &holder.namespace);
        Ok(get(pods, &holder.pod).await?.is_some_and(|pod| {
            let is_owned = pod.owner_references().iter().any(|it| it.controller == Some(true));
            !is_owned && pod.metadata.deletion_timestamp.is_none()
        }))
    }

    fn staying(&self) -> impl Iterator<Item = &String> {
        self.verdicts.values().flatten()
    }

    /// Returns whether there are any.
    fn report_those_left(&self) -> bool {
        let names = BTreeSet::from_iter(self.staying());
        if !names.is_empty() {
            let text = format!("these pods have no controller, and stay: {}", some_of(&names));
            output::complain("error", &format!("{text}; use --force to evict them"));
        }
        !names.is_empty()
    }
}

async fn evict(evictor: &Evictor, holder: &Holder) -> anyhow::Result<Eviction> {
    let outcome = evictor.evict(&holder.namespace, &holder.pod, &holder.uid).await;
    outcome.with_context(|| format!("cannot evict {}", name(holder)))
}

fn describe(holder: &Holder, outcome: &Eviction) -> String {
    match outcome {
        Eviction::Begun => format!("evicting pod {}", name(holder)),
        Eviction::Refused => format!("cannot evict pod {} yet: {REFUSED}", name(holder)),
    }
}

fn name(holder: &Holder) -> String {
    format!("{}/{}", holder.namespace, holder.pod)
}

impl Attempts {
    fn is_due(&self, uid: &str) -> bool {
        self.0
            .get(uid)
            .is_none_or(|(when, outcome)| *outcome != Eviction::Begun && when.elapsed() >= RETRY)
    }
}
