//! Ascend's DCMI, in both generations.
//!
//! The first addresses a chip by card and position. The 950 has only the second, which goes by
//! logic id. Shard IDs use the physical id in both, but the 950's device nodes use the logic id.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context as _, anyhow};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::Vendor;

use super::binding::{Driver, MIB};
use super::library::{Codes, Text, health, interface, optional, out, supported};
use crate::model::{Device, Process, UsageSample};
use crate::observe::discovery::sysfs;
use crate::observe::host::Host;

interface! {
    fn dcmi_init() -> Status;
    fn dcmi_get_card_list(count: &mut c_int, cards: &mut List, capacity: c_int) -> Status;
    fn dcmi_get_device_num_in_card(card: c_int, count: &mut u32) -> Status;
    fn dcmi_get_device_type(card: c_int, chip: c_int, kind: &mut c_int) -> Status;
    fn dcmi_get_device_logic_id(id: &mut u32, card: c_int, chip: c_int) -> Status;
    fn dcmi_get_device_phyid_from_logicid(logic: u32, physical: &mut u32) -> Status;
    fn dcmi_get_device_die_v2(card: c_int, chip: c_int, kind: c_int, die: &mut Die) -> Status;
    fn dcmi_get_device_die(card: c_int, chip: c_int, die: &mut Die) -> Status;
    fn dcmi_get_device_chip_info_v2(card: c_int, chip: c_int, info: &mut Chip) -> Status;
    fn dcmi_get_device_chip_info(card: c_int, chip: c_int, info: &mut Chip) -> Status;
    fn dcmi_get_device_hbm_info(card: c_int, chip: c_int, info: &mut Hbm) -> Status;
    fn dcmi_get_device_memory_info_v3(card: c_int, chip: c_int, info: &mut DcmiMemory) -> Status;
    fn dcmi_get_device_pcie_info_v2(card: c_int, chip: c_int, info: &mut DcmiPci) -> Status;
    fn dcmi_get_device_health(card: c_int, chip: c_int, alarm: &mut u32) -> Status;
    fn dcmi_get_device_share_enable(card: c_int, chip: c_int, enabled: &mut c_int) -> Status;
    fn dcmi_get_device_utilization_rate(card: c_int, chip: c_int, kind: c_int, percent: &mut u32) -> Status;
    fn dcmi_get_device_resource_info(card: c_int, chip: c_int, rows: &mut DcmiProcesses, count: &mut c_int) -> Status;

    fn dcmiv2_init() -> Status;
    fn dcmiv2_get_device_list(ids: &mut List, count: &mut c_int, capacity: c_int) -> Status;
    fn dcmiv2_get_device_type(id: c_int, kind: &mut c_int) -> Status;
    fn dcmiv2_get_chip_phy_id_by_dev_id(id: u32, physical: &mut u32) -> Status;
    fn dcmiv2_get_device_die_id(id: c_int, kind: c_int, die: &mut Die) -> Status;
    fn dcmiv2_get_device_chip_info(id: c_int, info: &mut Chip) -> Status;
    fn dcmiv2_get_device_hbm_info(id: c_int, info: &mut Hbm) -> Status;
    fn dcmiv2_get_device_pcie_info(id: c_int, info: &mut DcmiPci) -> Status;
    fn dcmiv2_get_device_health(id: c_int, alarm: &mut u32) -> Status;
    fn dcmiv2_get_device_utilization_rate(id: c_int, kind: c_int, percent: &mut u32) -> Status;
    fn dcmiv2_get_device_proc_mem_info(id: c_int, rows: &mut DcmiProcesses, count: &mut c_int) -> Status;
}

type List = [u32; CAPACITY as usize];
type Die = [u32; 5];
/// In MiB: the size comes first in both. HBM has its use third, and DDR what is free second.
type Hbm = [u64; 4];
type DcmiMemory = [u64; 14];
/// The library is not told how many rows there is room for, so there is far more than it fills.
type DcmiProcesses = [DcmiProcess; 1024];

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct DcmiProcess {
    pid: u32,
    bytes: u64,
}

#[derive(Default)]
#[repr(C)]
struct Chip {
    _kind: Text<32>,
    name: Text<32>,
    _version: Text<32>,
    ai_cores: u32,
    _npu_name: Text<32>,
}

#[derive(Default)]
#[repr(C)]
struct DcmiPci {
    _ids: [u32; 4],
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
    _reserved: [u8; 32],
}

const _: () = assert!(
    size_of::<Chip>() == 132 && size_of::<DcmiMemory>() == 112 && size_of::<DcmiPci>() == 64
);

const CODES: Codes = Codes {
    unsupported: &[-8013, -8255],
    meanings: &[
        (-8002, "not permitted"),
        (-8006, "timeout"),
        (-8007, "invalid device"),
        (-8008, "no such device"),
        (-8012, "not ready"),
        (-8013, "not supported in a container"),
        (-8255, "not supported"),
    ],
};
const BAD_PARAMETER: c_int = -8001;
const CAPACITY: c_int = 64;
const CHIPS_PER_CARD: u32 = 10;
const NPU: c_int = 0;
const AI_CORE: c_int = 2;
const VIRTUAL_DIE: c_int = 1;
const DATA_DIE: c_int = 2;

struct Dcmi {
    api: Api,
    second_generation: bool,
    /// The last known number of chips on each card, for when a card stops answering.
    chips: Mutex<BTreeMap<u32, u32>>,
}

/// The answers about one chip, whichever generation gave them.
struct Answers {
    logic_id: u32,
    physical_id: u32,
    die: Option<Die>,
    chip: Option<Chip>,
    memory_mib: Option<u64>,
    pci: Option<DcmiPci>,
    alarm: CallResult<u32>,
}

pub(super) fn open(host: &Host) -> anyhow::Result<Box<dyn Driver>> {
    let api = Api(Library::open(host, Vendor::Ascend, &CODES)?);
    // A 950's library exports the first generation too, but fails to initialise it.
    let first = api.dcmi_init();
    if let Err(first) = &first {
        api.dcmiv2_init().map_err(|second| anyhow!("{first}, and {second}"))?;
    }
    Ok(Box::new(Dcmi { api, second_generation: first.is_err(), chips: Mutex::default() }))
}

impl Dcmi {
    fn read_chip(&self, card: c_int, chip: c_int) -> anyhow::Result<Device> {
        let api = &self.api;
        let logic_id = out(|it| api.dcmi_get_device_logic_id(it, card, chip))?;
        let hbm = optional(|it| api.dcmi_get_device_hbm_info(card, chip, it))?;
        let ddr = || optional(|it| api.dcmi_get_device_memory_info_v3(card, chip, it));
        let answers = Answers {
            logic_id,
            physical_id: out(|it| api.dcmi_get_device_phyid_from_logicid(logic_id, it))?,
            die: either(out(|it| api.dcmi_get_device_die_v2(card, chip, VIRTUAL_DIE, it)), || {
                out(|it| api.dcmi_get_device_die(card, chip, it))
            })?,
            chip: either(out(|it| api.dcmi_get_device_chip_info_v2(card, chip, it)), || {
                out(|it| api.dcmi_get_device_chip_info(card, chip, it))
            })?,
            memory_mib: match hbm {
                Some([mib, ..]) if mib > 0 => Some(mib),
                _ => ddr()?.map(|[mib, ..]| mib),
            },
            pci: optional(|it| api.dcmi_get_device_pcie_info_v2(card, chip, it))?,
            alarm: out(|it| api.dcmi_get_device_health(card, chip, it)),
        };
        let refuses =
            out(|it| api.dcmi_get_device_share_enable(card, chip, it)).is_ok_and(|it| it == 0);
        let share_command = refuses.then(|| format!("npu-smi set -t device-share -i {card} -d 1"));
        Ok(Device { share_command, ..answers.device() })
    }

    fn read_by_logic_id(&self, logic_id: u32, id: c_int) -> anyhow::Result<Device> {
        let api = &self.api;
        let die = |kind| out(|it| api.dcmiv2_get_device_die_id(id, kind, it));
        let answers = Answers {
            logic_id,
            physical_id: out(|it| api.dcmiv2_get_chip_phy_id_by_dev_id(logic_id, it))?,
            die: either(die(VIRTUAL_DIE), || die(DATA_DIE))?,
            chip: optional(|it| api.dcmiv2_get_device_chip_info(id, it))?,
            memory_mib: optional(|it| api.dcmiv2_get_device_hbm_info(id, it))?.map(|it| it[0]),
            pci: optional(|it| api.dcmiv2_get_device_pcie_info(id, it))?,
            alarm: out(|it| api.dcmiv2_get_device_health(id, it)),
        };
        Ok(Device { by_logic_id: true, ..answers.device() })
    }
}

fn card_and_chip(slot: u32) -> anyhow::Result<(c_int, c_int)> {
    Ok(((slot / CHIPS_PER_CARD).try_into()?, (slot % CHIPS_PER_CARD).try_into()?))
}

/// Asks the second way only if the chip or the library does not know the first.
fn either<T>(
    first: CallResult<T>,
    second: impl FnOnce() -> CallResult<T>,
) -> CallResult<Option<T>> {
    match first {
        Err(failure) if failure.unsupported || failure.code == Some(BAD_PARAMETER) => {
            supported(second())
        }
        first => first.map(Some),
    }
}

impl Driver for Dcmi {
    fn slots(&self) -> anyhow::Result<Vec<u32>> {
        let (mut list, mut count) = ([0; CAPACITY as usize], 0);
        if self.second_generation {
            self.api.dcmiv2_get_device_list(&mut list, &mut count, CAPACITY)?;
        } else {
            self.api.dcmi_get_card_list(&mut count, &mut list, CAPACITY)?;
        }
        let listed = usize::try_from(count).ok().and_then(|count| list.get(..count));
        let listed = listed.with_context(|| format!("the library claims {count} devices"))?;
        if self.second_generation {
            return Ok(listed.to_vec());
        }
        // Each chip is a slot, so that a lost chip does not affect the others on its card.
        let mut chips = self.chips.lock().unwrap_or_else(PoisonError::into_inner);
        let mut slots = Vec::new();
        for card in listed {
            let known = chips.entry(*card).or_insert(1);
            let count = out(|it| self.api.dcmi_get_device_num_in_card(*card as c_int, it));
            *known = count.unwrap_or(*known);
            let first = card.saturating_mul(CHIPS_PER_CARD);
            slots.extend((0..CHIPS_PER_CARD.min(*known)).map(|chip| first.saturating_add(chip)));
        }
        Ok(slots)
    }

    fn read(&self, slot: u32) -> anyhow::Result<Vec<Device>> {
        let api = &self.api;
        // Cards also list their controllers. An old driver gives no type, but lists only NPUs.
        let is_npu = |kind: Option<c_int>| kind.unwrap_or(NPU) == NPU;
        let device = if self.second_generation {
            let id = slot.try_into()?;
            is_npu(optional(|it| api.dcmiv2_get_device_type(id, it))?)
                .then(|| self.read_by_logic_id(slot, id))
        } else {
            let (card, chip) = card_and_chip(slot)?;
            is_npu(optional(|it| api.dcmi_get_device_type(card, chip, it))?)
                .then(|| self.read_chip(card, chip))
        };
        device.into_iter().collect()
    }

    fn usage(&self, slot: u32) -> anyhow::Result<Vec<UsageSample>> {
        let (api, mut rows, mut count) = (&self.api, [DcmiProcess::default(); 1024], 0);
        let in_hbm = |[size, _, used, _]: Hbm| (size > 0).then_some(used);
        let (used_mib, percent, listed) = if self.second_generation {
            let id = slot.try_into()?;
            (
                out(|it| api.dcmiv2_get_device_hbm_info(id, it)).ok().and_then(in_hbm),
                out(|it| api.dcmiv2_get_device_utilization_rate(id, AI_CORE, it)),
                api.dcmiv2_get_device_proc_mem_info(id, &mut rows, &mut count),
            )
        } else {
            let (card, chip) = card_and_chip(slot)?;
            let in_ddr = || {
                let [size, free, ..] =
                    out(|it| api.dcmi_get_device_memory_info_v3(card, chip, it)).ok()?;
                size.checked_sub(free)
            };
            (
                out(|it| api.dcmi_get_device_hbm_info(card, chip, it))
                    .ok()
                    .and_then(in_hbm)
                    .or_else(in_ddr),
                out(|it| api.dcmi_get_device_utilization_rate(card, chip, AI_CORE, it)),
                api.dcmi_get_device_resource_info(card, chip, &mut rows, &mut count),
            )
        };
        let process = |row: &DcmiProcess| Process {
            pid: row.pid,
            memory_bytes: Some(row.bytes),
            ..Process::default()
        };
        let rows = listed.ok().and_then(|()| rows.get(..usize::try_from(count).ok()?));
        Ok(vec![UsageSample {
            processes: rows.map(|rows| rows.iter().map(process).collect()),
            ..UsageSample::of_device(used_mib.and_then(|mib| mib.checked_mul(MIB)), percent.ok())
        }])
    }
}

impl Answers {
    fn device(self) -> Device {
        let chip = self.chip.unwrap_or_default();
        let address = self.pci.map(|it| sysfs::address(it.domain, it.bus, it.device, it.function));
        // Shard IDs use the physical id, so a chip that has no die id can still be offered.
        let die = self.die.map(|words| words.map(|word| format!("{word:X}")).join(" "));
        let uuid = die.or(address.clone()).unwrap_or_default();
        let alarm =
            |level| Problem::usual(Code::DeviceFault, format!("health alarm of level {level}"));
        Device {
            model: chip.name.to_string(),
            memory_mib: self.memory_mib,
            cores: Some(chip.ai_cores).filter(|cores| *cores > 0),
            pci_address: address,
            logic_id: Some(self.logic_id),
            fault: health(self.alarm, |level| (level != 0).then(|| alarm(level))),
            ..Device::new(Vendor::Ascend, self.physical_id, uuid)
        }
    }
}
