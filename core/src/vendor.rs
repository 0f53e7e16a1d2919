//! Everything that differs between vendors, as one table.

use crate::config::Handover;
use crate::{keywords, resource};

keywords! {
    pub enum Vendor {
        Nvidia = "nvidia",
        Amd = "amd",
        Ascend = "ascend",
        Cambricon = "cambricon",
        Hygon = "hygon",
        Iluvatar = "iluvatar",
        Metax = "metax",
        Mthreads = "mthreads",
        Thead = "thead",
    }
}

/// One row of the table.
#[derive(Debug)]
pub struct Profile {
    /// The root of the resource family, and the CDI kind of the vendor's own specs.
    pub base: &'static str,
    /// Resources outside the family that are this vendor's all the same.
    pub other_prefix: Option<&'static str>,
    /// What stands for a device in its shard IDs.
    pub named_by: Key,
    pub runtime_class: Option<&'static str>,
    /// What `allocation: auto` means where CDI cannot be used.
    pub fallback: Handover,
    /// The variable from which the vendor's container runtime learns which devices to add.
    pub runtime_env: &'static str,
    pub runtime_env_takes: Key,
    /// The value that makes that runtime add nothing. Absent where applications read the
    /// same variable, since it would hide the device from them.
    pub runtime_env_off: Option<&'static str>,
    /// Nodes that every container needs. Each is optional, but one must exist.
    pub control_nodes: &'static [Node],
    /// Nodes of one device. Empty where only the vendor's runtime knows them.
    pub device_nodes: &'static [NumberedNode],
}

/// What a device is called by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Uuid,
    Index,
}

/// A device node, or a directory of them.
#[derive(Debug)]
pub struct Node {
    pub path: &'static str,
    /// The host node that takes its place where it exists.
    pub preferred_source: Option<&'static str>,
}

/// A node named `<prefix><number>`.
#[derive(Debug)]
pub struct NumberedNode {
    pub prefix: &'static str,
    pub number: Number,
    pub required: bool,
}

/// Which of a device's numbers names a node. None follows from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    Index,
    Minor,
    DrmCard,
    DrmRender,
}

impl Vendor {
    pub const fn profile(self) -> &'static Profile {
        match self {
            Self::Nvidia => &NVIDIA,
            Self::Amd => &AMD,
            Self::Ascend => &ASCEND,
            Self::Cambricon => &CAMBRICON,
            Self::Hygon => &HYGON,
            Self::Iluvatar => &ILUVATAR,
            Self::Metax => &METAX,
            Self::Mthreads => &MTHREADS,
            Self::Thead => &THEAD,
        }
    }

    /// The vendor that a resource name belongs to.
    pub fn of_resource(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|vendor| {
            let Profile { base, other_prefix, .. } = vendor.profile();
            resource::in_family(base, name) || other_prefix.is_some_and(|it| name.starts_with(it))
        })
    }
}

const NVIDIA: Profile = Profile {
    other_prefix: Some("nvidia.com/mig-"),
    runtime_class: Some("nvidia"),
    fallback: Handover::Env,
    control_nodes: &[
        node("/dev/nvidiactl"),
        node("/dev/nvidia-uvm"),
        node("/dev/nvidia-uvm-tools"),
        node("/dev/nvidia-modeset"),
    ],
    device_nodes: &[required("/dev/nvidia", Number::Minor)],
    ..profile("nvidia.com/gpu", "NVIDIA_VISIBLE_DEVICES")
};

const AMD: Profile = Profile {
    runtime_class: Some("amd"),
    control_nodes: &[node("/dev/kfd")],
    // ROCm computes through the render node, so a card without one is of no use.
    device_nodes: &[
        required("/dev/dri/card", Number::DrmCard),
        required("/dev/dri/renderD", Number::DrmRender),
    ],
    ..profile("amd.com/gpu", "AMD_VISIBLE_DEVICES")
};

const ASCEND: Profile = Profile {
    other_prefix: Some("huawei.com/vnpu-"),
    named_by: Key::Index,
    runtime_class: Some("ascend"),
    fallback: Handover::Env,
    runtime_env_takes: Key::Index,
    ..profile("huawei.com/npu", "ASCEND_VISIBLE_DEVICES")
};

const CAMBRICON: Profile = Profile {
    runtime_class: Some("cambricon"),
    fallback: Handover::Env,
    runtime_env_takes: Key::Index,
    ..profile("cambricon.com/mlu", "CAMBRICON_VISIBLE_DEVICES")
};

const HYGON: Profile = profile("hygon.com/dcu", "HYGON_VISIBLE_DEVICES");

const ILUVATAR: Profile = Profile {
    runtime_class: Some("iluvatar"),
    ..profile("iluvatar.com/gpu", "IX_VISIBLE_DEVICES")
};

const METAX: Profile =
    Profile { runtime_env_off: None, ..profile("metax-tech.com/gpu", "CUDA_VISIBLE_DEVICES") };

const MTHREADS: Profile = Profile {
    runtime_class: Some("mthreads"),
    fallback: Handover::Env,
    ..profile("mthreads.com/gpu", "MTHREADS_VISIBLE_DEVICES")
};

const THEAD: Profile = profile("alibabacloud.com/ppu", "NVIDIA_VISIBLE_DEVICES");

const fn profile(base: &'static str, runtime_env: &'static str) -> Profile {
    Profile {
        base,
        other_prefix: None,
        named_by: Key::Uuid,
        runtime_class: None,
        fallback: Handover::Opaque,
        runtime_env,
        runtime_env_takes: Key::Uuid,
        runtime_env_off: Some("void"),
        control_nodes: &[],
        device_nodes: &[],
    }
}

const fn node(path: &'static str) -> Node {
    Node { path, preferred_source: None }
}

const fn required(prefix: &'static str, number: Number) -> NumberedNode {
    NumberedNode { prefix, number, required: true }
}
