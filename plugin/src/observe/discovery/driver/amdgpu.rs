//! AMD's devices, from what the amdgpu and KFD drivers put in sysfs.
//!
//! A slot is a card on the PCI bus. Each of its compute partitions is a device of its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, ensure};
use arc_swap::ArcSwap;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::printable;
use shardgate_core::vendor::Vendor;

use super::binding::{Driver, MIB, memory_fault, numbered};
use super::drm;
use super::kfd::{KfdNode, Topology};
use crate::model::{Device, UsageSample};
use crate::observe::discovery::sysfs;
use crate::observe::host::Host;

const NEEDS_PRIVILEGE: &str = "set the chart's `plugin.privileged: true`";

struct Amdgpu {
    host: Host,
    /// What the latest listing found.
    bus: ArcSwap<Bus>,
    /// By render minor. Asking wakes a sleeping device, so we ask once.
    is_apu: Mutex<BTreeMap<u32, bool>>,
}

#[derive(Default)]
struct Bus {
    /// In the order of their addresses.
    cards: Vec<Card>,
    kfd_refusal: Option<String>,
}

struct Card {
    address: String,
    render_minor: Option<u32>,
    /// Never empty. A card that is not partitioned has one.
    partitions: Vec<Partition>,
}

#[derive(Default)]
struct Partition {
    /// Within its card.
    number: u32,
    /// As AMD's runtime counts: by PCI address, and then by render minor.
    index: u32,
    node: Option<KfdNode>,
    /// KFD's id, unless another node repeats it, as all partitions of a card do on older drivers.
    kfd_id: Option<u64>,
}

pub(super) fn open(host: &Host) -> anyhow::Result<Box<dyn Driver>> {
    let has_cards = !sysfs::drm_devices(host, Vendor::Amd).is_empty();
    ensure!(has_cards, "the amdgpu kernel module has no device; load it");
    Ok(Box::new(Amdgpu { host: host.clone(), bus: ArcSwap::default(), is_apu: Mutex::default() }))
}

impl Bus {
    fn read(host: &Host) -> Self {
        let Topology { gpus: mut nodes, refusal: kfd_refusal } = Topology::read(host);
        nodes.sort_by_key(KfdNode::render_minor);
        let card = |address: String| {
            let render_minor = sysfs::drm_numbers(host, Vendor::Amd, &address).1;
            Card { address, render_minor, partitions: Vec::new() }
        };
        let mut cards = Vec::from_iter(sysfs::drm_devices(host, Vendor::Amd).into_iter().map(card));
        for node in &nodes {
            let Some((card, number)) = place(&cards, node) else { continue };
            let is_unique =
                |id: &u64| nodes.iter().filter(|it| it.unique_id() == Some(*id)).count() == 1;
            let (kfd_id, node) = (node.unique_id().filter(is_unique), Some(node.clone()));
            cards[card].partitions.push(Partition { number, index: 0, node, kfd_id });
        }
        for card in cards.iter_mut().filter(|card| card.partitions.is_empty()) {
            card.partitions.push(Partition::default());
        }
        let partitions = cards.iter_mut().flat_map(|card| &mut card.partitions);
        partitions.zip(0..).for_each(|(partition, index)| partition.index = index);
        Self { cards, kfd_refusal }
    }
}

/// The position of a node's card, and the node's number among that card's partitions.
fn place(cards: &[Card], node: &KfdNode) -> Option<(usize, u32)> {
    let at = |address: &str| cards.iter().position(|card| card.address == address);
    let owns =
        |card: &Card| card.render_minor.is_some() && card.render_minor == node.render_minor();
    let first = cards.iter().position(owns).or_else(|| at(&node.address()));
    let (address, number) = node.as_partition();
    first.map(|card| (card, 0)).or_else(|| Some((at(&address)?, number)))
}

impl Amdgpu {
    fn attribute(&self, card: &Card, name: &str) -> anyhow::Result<Option<String>> {
        let text = sysfs::attribute(&self.host, Vendor::Amd, &card.address, name)?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    /// What the partitions of a card have in common.
    fn describe_card(&self, card: &Card) -> anyhow::Result<Device> {
        let first = card.partitions[0].node.as_ref();
        let serial = self.attribute(card, "unique_id")?;
        let serial = serial.and_then(|hex| u64::from_str_radix(&hex, 16).ok());
        let uuid = match serial.or(first.and_then(KfdNode::unique_id)).filter(|serial| *serial != 0)
        {
            Some(serial) => format!("GPU-{serial:016x}"),
            None => format!("PCI-{}", card.address.replace(':', "-")),
        };
        let model = match (self.attribute(card, "product_name")?, first) {
            (None, Some(node)) => node.model(&self.host)?,
            (name, _) => name,
        };
        let bytes =
            self.attribute(card, "mem_info_vram_total")?.and_then(|it| it.parse::<u64>().ok());
        let errors = self.attribute(card, "ras/umc_err_count")?.and_then(|counts| {
            counts.lines().find_map(|line| line.strip_prefix("ue:")?.trim().parse().ok())
        });
        Ok(Device {
            model: printable(&model.or(self.attribute(card, "device")?).unwrap_or_default()),
            memory_mib: bytes.map(|bytes| bytes / MIB),
            fault: errors.and_then(memory_fault),
            pci_address: Some(card.address.clone()),
            ..Device::new(Vendor::Amd, 0, uuid)
        })
    }

    fn describe(
        &self,
        card: &Card,
        partition: &Partition,
        whole: &Device,
    ) -> anyhow::Result<Device> {
        let Partition { number, index, node, kfd_id } = partition;
        let mut device = Device { index: *index, kfd_id: *kfd_id, ..whole.clone() };
        let Some(node) = node else { return Ok(device) };
        let usable_mib = node.memory_bytes(&self.host)?.map(|bytes| bytes / MIB);
        // An APU's VRAM is only what the firmware has set aside, and KFD adds what it may borrow.
        let borrows = usable_mib.zip(whole.memory_mib).is_some_and(|(usable, vram)| usable > vram);
        device.integrated = self.is_apu(card).unwrap_or(borrows || node.has_processor());
        if card.partitions.len() > 1 {
            device.memory_mib = usable_mib;
        } else if device.integrated {
            device.memory_mib = usable_mib.or(whole.memory_mib);
        }
        device.cores = node.compute_units();
        // The first partition has the card's own UUID and nodes.
        if *number > 0 {
            device.uuid = format!("{}-p{number}", whole.uuid);
            device.drm_render = node.render_minor();
            device.drm_card = device.drm_render.and_then(|minor| self.card_node_beside(minor));
            ensure!(device.drm_render.is_some(), "KFD gives partition {number} no render node");
        }
        Ok(device)
    }

    fn is_apu(&self, card: &Card) -> Option<bool> {
        let minor = card.render_minor?;
        let known = || self.is_apu.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = known().get(&minor).copied();
        earlier
            .or_else(|| drm::is_apu(&self.host, minor).inspect(|it| _ = known().insert(minor, *it)))
    }

    /// A later partition has its DRM nodes on a platform device.
    fn card_node_beside(&self, render_minor: u32) -> Option<u32> {
        const PLATFORM: &str = "/sys/devices/platform";
        let names = self.host.list(PLATFORM).into_iter().filter(|it| it.starts_with("amdgpu_xcp"));
        let mut numbers =
            names.map(|name| sysfs::numbers_in(&self.host.list(&format!("{PLATFORM}/{name}/drm"))));
        numbers.find(|(_, render)| *render == Some(render_minor))?.0
    }
}

impl Driver for Amdgpu {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        self.bus.store(Arc::new(Bus::read(&self.host)));
        numbered(self.bus.load().cards.len().try_into()?)
    }

    fn read(&self, slot: u32) -> anyhow::Result<Vec<Device>> {
        let bus = self.bus.load_full();
        let card = bus.cards.get(slot as usize).context("it has gone")?;
        let mut whole = self.describe_card(card)?;
        // Without KFD, the first partition would pass for the whole card.
        if (bus.kfd_refusal.is_some() || card.partitions[0].node.is_none())
            && let Some(mode) = self.attribute(card, "current_compute_partition")?
            && !["SPX", "UNKNOWN"].contains(&mode.as_str())
        {
            let remedy =
                bus.kfd_refusal.as_ref().map_or("see `dmesg | grep kfd`", |_| NEEDS_PRIVILEGE);
            let cause = format!("KFD does not list its {} partitions", printable(&mode));
            whole.fault = Some(Problem::new(Code::Unreadable, cause, remedy));
            whole.memory_mib = None;
        }
        card.partitions.iter().map(|partition| self.describe(card, partition, &whole)).collect()
    }

    fn links(&self, _: &[u32]) -> anyhow::Result<Vec<(u32, u32)>> {
        let bus = self.bus.load_full();
        let partitions = bus.cards.iter().flat_map(|card| &card.partitions);
        let nodes = Vec::from_iter(partitions.filter_map(|it| Some((it.node.as_ref()?, it.index))));
        let indexes = BTreeMap::from_iter(nodes.iter().map(|(node, index)| (node.number, *index)));
        let mut links = Vec::new();
        for (node, from) in nodes {
            let peers = node.peers(&self.host)?;
            links.extend(peers.iter().filter_map(|peer| Some((from, *indexes.get(peer)?))));
        }
        Ok(links)
    }

    fn usage(&self, slot: u32) -> anyhow::Result<Vec<UsageSample>> {
        let bus = self.bus.load_full();
        let card = bus.cards.get(slot as usize).context("it has gone")?;
        // These figures are the whole card's.
        let number = |name| {
            self.attribute(card, name)
                .ok()??
                .parse::<u64>()
                .ok()
                .filter(|_| card.partitions.len() == 1)
        };
        let percent = number("gpu_busy_percent").and_then(|percent| percent.try_into().ok());
        let sample = |partition: &Partition| UsageSample {
            processes: partition.node.as_ref().and_then(|node| node.processes(&self.host)),
            ..UsageSample::of_device(number("mem_info_vram_used"), percent)
        };
        Ok(card.partitions.iter().map(sample).collect())
    }

    fn shortcoming(&self) -> Option<Problem> {
        let refusal = self.bus.load().kfd_refusal.clone()?;
        let cause = format!("compute units, partitions and links are unknown ({refusal})");
        Some(Problem::new(Code::Unreadable, cause, NEEDS_PRIVILEGE))
    }
}
