//! Which IDs are in use: those in the kubelet's checkpoint, unless their pod is known to be dead.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::FutureExt as _;
use serde::{Deserialize, Serialize};
use shardgate_core::resource::VNPU_NUMBER;
use shardgate_core::status::Holder;
use shardgate_core::vendor::Vendor;
use shardgate_daemon::last_error::LastError;
use tokio::task::JoinHandle;

use super::checkpoint::{self, Claim};
use super::names::Names;
use super::{Ledger, Stage, pods};
use crate::device::Device;
use crate::layout::{Cut, Layout, Share};
use crate::node::Access;

const BETWEEN_LISTS: Duration = Duration::from_secs(2);

/// It is stored, for a start without the API server or with a damaged checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Findings {
    /// UIDs of dead pods that the checkpoint still has.
    dead: BTreeSet<String>,
    /// Devices that pods hold under IDs that are not ours, each with such a resource.
    foreign: BTreeMap<String, String>,
}

/// Who has what, for people to read.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Usage {
    by_device: BTreeMap<String, Vec<Holder>>,
    /// Holders of vNPUs, whose IDs do not say which chip they are on.
    pub(crate) unplaced: Vec<Holder>,
    /// Resources under which the kubelet has another plugin's IDs.
    pub(crate) contested: BTreeSet<String>,
}

impl Usage {
    pub(crate) fn holders_of(&self, device: &Device) -> &[Holder] {
        self.by_device.get(&device.key()).map_or(&[], Vec::as_slice)
    }
}

pub(crate) struct Holders {
    plugin_dir: PathBuf,
    access: Option<Access>,
    pub(crate) findings: Findings,
    /// Of pods that may be alive. Absent while the checkpoint cannot be read.
    claims: Option<Vec<Claim>>,
    registered: BTreeMap<String, Vec<String>>,
    names: Names,
    /// When each foreign hold was last seen.
    seen: BTreeMap<String, Instant>,
    inquiry: Option<JoinHandle<anyhow::Result<BTreeSet<String>>>>,
    asked: Option<Instant>,
    unreadable: LastError,
    unlisted: LastError,
}

impl Holders {
    pub(crate) fn new(plugin_dir: PathBuf, access: Option<Access>, findings: Findings) -> Self {
        let (claims, seen, inquiry, asked, unreadable, unlisted) = Default::default();
        let (names, registered) = (Names::follow(access.as_ref()), BTreeMap::new());
        Self {
            plugin_dir,
            access,
            findings,
            claims,
            registered,
            names,
            seen,
            inquiry,
            asked,
            unreadable,
            unlisted,
        }
    }

    /// Reads the checkpoint, and asks in the background about the pods that stand in the way.
    pub(crate) fn refresh(&mut self, ledger: &Ledger, layouts: &[Layout], settle: Duration) {
        if let Some(Ok(answer)) =
            self.inquiry.take_if(|it| it.is_finished()).and_then(|it| it.now_or_never())
        {
            self.unlisted.news(&answer);
            self.findings.dead.extend(answer.unwrap_or_default());
        }
        let record = checkpoint::read(&self.plugin_dir);
        self.unreadable.news(&record);
        let (claims, registered) = record.ok().map(|it| (it.claims, it.registered)).unzip();
        (self.claims, self.registered) = (claims, registered.unwrap_or_default());
        let Some(claims) = &mut self.claims else { return };
        self.findings.dead.retain(|pod| claims.iter().any(|claim| claim.pod == *pod));
        claims.retain(|claim| !self.findings.dead.contains(&claim.pod));

        let wanted =
            layouts.iter().flat_map(Layout::wanted).flatten().map(|it| (it.key(), Stage::Active));
        let ours: HashMap<_, _> =
            wanted.chain(ledger.all().map(|it| (it.share.key(), it.stage))).collect();
        let (now, mut in_the_way) = (Instant::now(), BTreeSet::new());
        self.findings
            .foreign
            .retain(|key, _| now - *self.seen.entry(key.clone()).or_insert(now) < settle);
        let vnpus_retire = ledger
            .all()
            .any(|it| it.stage == Stage::Retired && it.share.terms.resource == VNPU_NUMBER);
        for claim in claims.iter() {
            match ours.get(&(&claim.resource, &claim.id)) {
                Some(Stage::Active | Stage::Leaving)
                    if !(vnpus_retire && claim.resource == VNPU_NUMBER) => {}
                Some(_) => _ = in_the_way.insert(claim.pod.clone()),
                None => {
                    for device in attribute(claim, layouts) {
                        self.findings.foreign.insert(device.key(), claim.resource.clone());
                        self.seen.insert(device.key(), now);
                        in_the_way.insert(claim.pod.clone());
                    }
                }
            }
        }
        self.ask_about(in_the_way);
    }

    pub(crate) fn is_held(&self, share: &Share) -> bool {
        // The scheduler ignores IDs, so the holder of any may be on this chip.
        let any_id = matches!(share.terms.cut, Cut::Scheduled(_));
        let holds = |claim: &Claim| {
            claim.resource == share.terms.resource && (any_id || claim.id == share.id)
        };
        self.claims.as_ref().is_none_or(|claims| claims.iter().any(holds))
    }

    pub(crate) fn usage(&self, ledger: &Ledger) -> Usage {
        let listed = |device| ledger.listed(device).iter().map(move |it| (it.share.key(), device));
        let devices: HashMap<_, _> = ledger.devices().flat_map(listed).collect();
        let mut held = BTreeMap::<_, BTreeSet<String>>::new();
        for Claim { pod, resource, id } in self.claims.iter().flatten() {
            if let Some(device) = devices.get(&(resource, id)) {
                let device = (resource != VNPU_NUMBER).then(|| device.key());
                held.entry((device, pod, resource)).or_default().insert(id.clone());
            }
        }
        let mut usage = Usage::default();
        for ((device, pod, resource), ids) in held {
            let holder = self.names.holder(pod).map(|it| Holder {
                resource: resource.clone(),
                ids: ids.into_iter().collect(),
                ..it
            });
            match device {
                Some(device) => usage.by_device.entry(device).or_default().extend(holder),
                None => usage.unplaced.extend(holder),
            }
        }
        // One ID of ours is enough: the kubelet may not have written our latest list yet.
        let is_theirs = |(resource, ids): &(&String, &Vec<String>)| {
            !ids.is_empty() && !ids.iter().any(|id| devices.contains_key(&(resource, id)))
        };
        usage.contested.extend(self.registered.iter().filter(is_theirs).map(|it| it.0.clone()));
        usage
    }

    /// The resource under which another plugin gave this device away.
    pub(crate) fn foreign(&self, device: &Device) -> Option<&str> {
        self.findings.foreign.get(&device.key()).map(String::as_str)
    }

    /// Whether the ledger accounts for every ID that a pod holds.
    pub(crate) fn is_accounted_for(&self) -> bool {
        self.claims.is_some() && self.findings.foreign.is_empty()
    }

    pub(crate) fn problems(&self) -> impl Iterator<Item = String> {
        let causes = [&self.unreadable, &self.unlisted].into_iter().filter_map(LastError::current);
        causes.map(|cause| format!("IDs count as held while their pods are unknown: {cause}"))
    }

    /// The pods were in the checkpoint before this list, so one that it lacks is not merely new.
    fn ask_about(&mut self, mut pods: BTreeSet<String>) {
        if pods.is_empty() {
            self.unlisted = LastError::default();
        } else if self.inquiry.is_none() && self.asked.is_none_or(|it| it.elapsed() > BETWEEN_LISTS)
        {
            let access = self.access.clone();
            self.asked = Some(Instant::now());
            self.inquiry = Some(tokio::spawn(async move {
                let access = access.ok_or_else(|| {
                    anyhow::anyhow!(
                        "there is no API access, which they need to be freed; see --node-name"
                    )
                })?;
                pods::live(&access)
                    .await?
                    .iter()
                    .flat_map(|it| pods::uids(&it.metadata))
                    .for_each(|uid| _ = pods.remove(uid));
                Ok(pods)
            }));
        }
    }
}

/// The devices that another plugin's ID may stand for: the one that it names, or else all.
fn attribute<'a>(Claim { resource, id, .. }: &Claim, layouts: &'a [Layout]) -> Vec<&'a Device> {
    let domain = resource.split('/').next();
    let devices = layouts.iter().map(|layout| &layout.device);
    let devices = devices.filter(|it| it.vendor.profile().base.split('/').next() == domain);
    // A vendor's domain also has its network cards. Huawei's own plugin has IDs like Ascend910-3.
    let is_accelerator = Vendor::of_resource(resource).is_some() || id.starts_with("Ascend");
    let numbered =
        id.strip_prefix("Ascend").and_then(|it| it.split('-').nth(1)).or(id.split(':').next());
    let names = |device: &&Device| {
        let instances = device.mig.iter().flatten().map(|it| it.uuid.clone());
        let mut names = instances.chain([device.compact_uuid()]).chain(device.pci_address.clone());
        names.any(|name| {
            id.strip_prefix(&name).is_some_and(|it| !it.starts_with(char::is_alphanumeric))
        }) || is_accelerator && numbered == Some(&device.driver_index().to_string())
    };
    let named = Vec::from_iter(devices.clone().filter(names));
    if named.is_empty() && is_accelerator || resource == VNPU_NUMBER {
        devices.collect()
    } else {
        named
    }
}
