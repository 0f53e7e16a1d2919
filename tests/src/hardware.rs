//! Fits a [`Machine`] with a vendor's cards: a stand-in library, sysfs entries and nodes.

use std::fs;
use std::process::Command;

use crate::{Machine, repository};

/// Two cards, in the format of `stand-ins/cards.h`. No number of either is its index.
pub const CARDS: &str = "a1b2c3d4e5f60718 3b 5 81920 ok\n1122334455667788 af 4 24576 ok\n";

/// What a vendor puts on a machine with [`CARDS`].
pub struct Hardware {
    pub vendor: &'static str,
    pub resource: &'static str,
    /// The host path of its library, and the compiler arguments for the stand-in.
    pub library: (&'static str, &'static str),
    pci_vendor: u16,
    drm_driver: &'static str,
    pub control_nodes: &'static str,
    pub card_nodes: [&'static str; 2],
}

const DRM: [&str; 2] = ["/dev/dri/card5 /dev/dri/renderD133", "/dev/dri/card4 /dev/dri/renderD132"];

#[rustfmt::skip]
pub const VENDORS: [Hardware; 9] = [
    Hardware {
        vendor: "nvidia", resource: "nvidia.com/gpu", pci_vendor: 0x10de, drm_driver: "",
        library: ("/usr/lib64/libnvidia-ml.so.1", "nvml.c"),
        control_nodes: "/dev/nvidiactl /dev/nvidia-uvm", card_nodes: ["/dev/nvidia5", "/dev/nvidia4"],
    },
    Hardware {
        vendor: "amd", resource: "amd.com/gpu", pci_vendor: 0x1002, drm_driver: "amdgpu/drivers/pci:amdgpu",
        library: ("", ""),
        control_nodes: "/dev/kfd", card_nodes: DRM,
    },
    Hardware {
        vendor: "ascend", resource: "huawei.com/npu", pci_vendor: 0x19e5, drm_driver: "",
        library: ("/usr/local/Ascend/driver/lib64/driver/libdcmi.so", "dcmi.c"),
        control_nodes: "/dev/davinci_manager /dev/devmm_svm /dev/hisi_hdc",
        card_nodes: ["/dev/davinci5", "/dev/davinci4"],
    },
    Hardware {
        vendor: "cambricon", resource: "cambricon.com/mlu", pci_vendor: 0xcabc, drm_driver: "",
        library: ("/usr/local/neuware/lib64/libcndev.so", "cndev.c"),
        control_nodes: "/dev/cambricon_ctl",
        card_nodes: ["/dev/cambricon_dev0 /dev/cambr-rpc:0", "/dev/cambricon_dev1 /dev/cambricon_ipcm1"],
    },
    Hardware {
        vendor: "hygon", resource: "hygon.com/dcu", pci_vendor: 0x1d94, drm_driver: "hydcu/drivers/pci:hydcu",
        library: ("/opt/hyhal/lib/librocm_smi64.so", "rsmi.c"),
        control_nodes: "/dev/kfd /dev/mkfd", card_nodes: DRM,
    },
    Hardware {
        vendor: "iluvatar", resource: "iluvatar.com/gpu", pci_vendor: 0x1e3e, drm_driver: "",
        library: ("/usr/local/corex/lib64/libixml.so", "nvml.c"),
        control_nodes: "/dev/itrctl", card_nodes: ["/dev/iluvatar5", "/dev/iluvatar4"],
    },
    Hardware {
        vendor: "metax", resource: "metax-tech.com/gpu", pci_vendor: 0x9999, drm_driver: "metax/drivers/pci:METAX",
        library: ("/opt/mxdriver/lib/libmxsml.so", "mxsml.c"),
        control_nodes: "/dev/mxcd", card_nodes: DRM,
    },
    Hardware {
        vendor: "mthreads", resource: "mthreads.com/gpu", pci_vendor: 0x1ed5, drm_driver: "",
        library: ("/usr/lib/libmtml.so", "mtml.c"),
        control_nodes: "", card_nodes: ["", ""],
    },
    Hardware {
        vendor: "thead", resource: "alibabacloud.com/ppu", pci_vendor: 0x1ded, drm_driver: "",
        library: ("/usr/lib64/libhgml.so", "nvml.c -DPREFIX=hgml"),
        control_nodes: "/dev/alixpu /dev/alixpu_ctl", card_nodes: ["/dev/alixpu_ppu0", "/dev/alixpu_ppu1"],
    },
];

impl Hardware {
    pub fn of(vendor: &str) -> &'static Self {
        VENDORS.iter().find(|it| it.vendor == vendor).unwrap()
    }

    pub fn shared(&self) -> String {
        format!("{}.shared", self.resource)
    }
}

impl Machine {
    /// Installs a vendor's driver with `cards`. `flags` choose a variant of its library.
    pub fn install(&self, vendor: &str, flags: &str, cards: &str) {
        let Hardware { library: (path, source), control_nodes, card_nodes, .. } =
            Hardware::of(vendor);
        self.add_nodes(&format!("{control_nodes} {}", card_nodes.join(" ")));
        self.plug_in(vendor, cards);
        self.set_cards(vendor, cards);
        if vendor == "nvidia" {
            // It stands for the container toolkit with its default settings.
            self.write("/usr/bin/nvidia-container-runtime", "");
        }
        if !path.is_empty() {
            self.compile(path, &format!("{source} {flags}"));
        }
    }

    /// Puts cards on the PCI bus, with no driver. The first is on NUMA node 1.
    pub fn plug_in(&self, vendor: &str, cards: &str) {
        for (position, [_, bus, ..]) in fields(cards).enumerate() {
            let device = format!("/sys/bus/pci/devices/0000:{bus}:00.0");
            self.write(&format!("{device}/numa_node"), if position == 0 { "1\n" } else { "-1\n" });
            self.write(&format!("{device}/class"), "0x120000\n");
            self.write(
                &format!("{device}/vendor"),
                format!("{:#06x}\n", Hardware::of(vendor).pci_vendor),
            );
        }
    }

    /// Changes what the driver says.
    pub fn set_cards(&self, vendor: &str, cards: &str) {
        let Hardware { library: (library, _), drm_driver, .. } = Hardware::of(vendor);
        for [serial, bus, minor, mib, state] in fields(cards).filter(|_| !drm_driver.is_empty()) {
            let device = format!("/sys/module/{drm_driver}/0000:{bus}:00.0");
            let [minor, mib] = [minor, mib].map(|it| it.parse::<u64>().unwrap());
            self.write(&format!("{device}/unique_id"), format!("{serial}\n"));
            self.write(&format!("{device}/product_name"), "Stand-in\n");
            self.write(&format!("{device}/mem_info_vram_total"), format!("{}\n", mib << 20));
            self.write(
                &format!("{device}/ras/umc_err_count"),
                format!("ue: {}\nce: 3\n", u8::from(state == "sick")),
            );
            self.add_nodes(&format!(
                "{device}/drm/renderD{} {device}/drm/card{minor}",
                128 + minor
            ));
        }
        if !library.is_empty() {
            self.write(&format!("{library}.cards"), cards);
        }
    }

    /// Builds a stand-in library.
    pub fn compile(&self, host_path: &str, arguments: &str) {
        let draft = self.path("/draft.so");
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-o"]);
        cc.arg(&draft)
            .args(arguments.split_whitespace())
            .current_dir(repository("tests/stand-ins"));
        assert!(cc.status().unwrap().success(), "cc {arguments}");
        self.write(host_path, fs::read(draft).unwrap());
    }
}

fn fields(cards: &str) -> impl Iterator<Item = [&str; 5]> {
    cards.lines().map(|line| Vec::from_iter(line.split(' ')).try_into().unwrap())
}
