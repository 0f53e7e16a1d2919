//! KFD's topology: what AMD's compute driver lists in sysfs. It has one node for each GPU, or for
//! each compute partition of one.

use std::collections::BTreeMap;

use crate::model::Process;
use crate::observe::discovery::sysfs;
use crate::observe::host::Host;

const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
const PROCESSES: &str = "/sys/class/kfd/kfd/proc";
/// A partition's number takes the place of the PCI function in `location_id`.
const PARTITION_BITS: u32 = 0x7;
const XGMI: u64 = 11;
/// The two kinds of memory bank that are a GPU's own.
const FRAME_BUFFERS: [u64; 2] = [1, 2];

type Properties = BTreeMap<String, u64>;

#[derive(Clone, Debug)]
pub(super) struct KfdNode {
    pub(super) number: u64,
    properties: Properties,
}

#[derive(Debug, Default)]
pub(super) struct Topology {
    pub(super) gpus: Vec<KfdNode>,
    /// Why a node could not be read. KFD refuses a reader whose device cgroup denies that GPU.
    pub(super) refusal: Option<String>,
}

impl Topology {
    pub(super) fn read(host: &Host) -> Self {
        let mut topology = Self::default();
        for number in host.list(NODES).iter().filter_map(|name| name.parse().ok()) {
            match properties(host, &format!("{NODES}/{number}")) {
                Ok(properties) => topology.gpus.push(KfdNode { number, properties }),
                Err(error) => topology.refusal = Some(format!("{error:#}")),
            }
        }
        topology.gpus.retain(|node| node.get("simd_count").is_some());
        topology
    }
}

impl KfdNode {
    /// KFD writes 0 for what it does not know.
    fn get(&self, name: &str) -> Option<u32> {
        self.properties.get(name).and_then(|value| (*value).try_into().ok()).filter(|it| *it != 0)
    }

    fn address_of(&self, location: u32) -> String {
        sysfs::packed_address(self.get("domain").unwrap_or(0), location)
    }

    /// Its PCI address, if it is a whole GPU or the first partition of one.
    pub(super) fn address(&self) -> String {
        self.address_of(self.get("location_id").unwrap_or(0))
    }

    /// Its card's PCI address and its own number, if it is a later partition.
    pub(super) fn as_partition(&self) -> (String, u32) {
        let location = self.get("location_id").unwrap_or(0);
        (self.address_of(location & !PARTITION_BITS), location & PARTITION_BITS)
    }

    pub(super) fn render_minor(&self) -> Option<u32> {
        self.get("drm_render_minor")
    }

    pub(super) fn unique_id(&self) -> Option<u64> {
        self.properties.get("unique_id").copied().filter(|id| *id != 0)
    }

    pub(super) fn compute_units(&self) -> Option<u32> {
        Some(self.get("simd_count")? / self.get("simd_per_cu")?)
    }

    /// Older APUs are one node with their processor.
    pub(super) fn has_processor(&self) -> bool {
        self.get("cpu_cores_count").is_some()
    }

    /// Recent chips are all named `ip discovery`. They become `gfx942 (0x74a1)`, for example:
    /// ROCm's name for the architecture, and the PCI device id.
    pub(super) fn model(&self, host: &Host) -> anyhow::Result<Option<String>> {
        let name = host.try_read(&format!("{NODES}/{}/name", self.number))?;
        let name = name.filter(|name| !name.is_empty() && name != "ip discovery");
        let target = self.get("gfx_target_version").map(|version| {
            format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100)
        });
        Ok(name.or(match (target, self.get("device_id")) {
            (Some(target), Some(id)) => Some(format!("{target} ({id:#06x})")),
            (target, id) => target.or(id.map(|id| format!("{id:#06x}"))),
        }))
    }

    pub(super) fn memory_bytes(&self, host: &Host) -> anyhow::Result<Option<u64>> {
        let mut banks = self.entries(host, "mem_banks")?;
        banks.retain(|bank| bank.get("heap_type").is_some_and(|it| FRAME_BUFFERS.contains(it)));
        Ok(banks
            .iter()
            .filter_map(|bank| bank.get("size_in_bytes").copied())
            .reduce(u64::saturating_add))
    }

    /// The processes that have some of its memory. Each process has a file for every GPU.
    pub(super) fn processes(&self, host: &Host) -> Option<Vec<Process>> {
        let gpu: u64 = host.read(&format!("{NODES}/{}/gpu_id", self.number))?.parse().ok()?;
        let process = |pid: &String| {
            let bytes = host.read(&format!("{PROCESSES}/{pid}/vram_{gpu}"))?.parse().ok();
            (bytes != Some(0)).then_some(Process {
                pid: pid.parse().ok()?,
                memory_bytes: bytes,
                ..Process::default()
            })
        };
        host.locate(PROCESSES)
            .is_dir()
            .then(|| host.list(PROCESSES).iter().filter_map(process).collect())
    }

    /// The numbers of the nodes that it reaches over XGMI.
    pub(super) fn peers(&self, host: &Host) -> anyhow::Result<Vec<u64>> {
        let links = self.entries(host, "io_links")?;
        let fast = links.iter().filter(|link| link.get("type") == Some(&XGMI));
        Ok(fast.filter_map(|link| link.get("node_to").copied()).collect())
    }

    fn entries(&self, host: &Host, kind: &str) -> anyhow::Result<Vec<Properties>> {
        let directory = format!("{NODES}/{}/{kind}", self.number);
        let read = |entry: &String| properties(host, &format!("{directory}/{entry}"));
        host.list(&directory).iter().map(read).collect()
    }
}

fn properties(host: &Host, directory: &str) -> anyhow::Result<Properties> {
    let text = host.try_read(&format!("{directory}/properties"))?.unwrap_or_default();
    let property = |(key, value): (&str, &str)| Some((key.into(), value.trim().parse().ok()?));
    Ok(text.lines().filter_map(|line| property(line.split_once(' ')?)).collect())
}
