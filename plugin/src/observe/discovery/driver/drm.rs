//! The one fact about an AMD device that only its render node gives: whether it is an APU.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd as _;

use crate::observe::host::Host;

const DEVICE_INFO: u32 = 0x16;
const FUSION: u64 = 0x1;

/// The kernel's `drm_amdgpu_info`.
#[repr(C)]
struct Query<'a> {
    answer: &'a mut DeviceInfo,
    answer_bytes: u32,
    kind: u32,
    _arguments: [u32; 4],
}

/// The start of `drm_amdgpu_info_device`.
#[derive(Default)]
#[repr(C)]
struct DeviceInfo {
    _chip_and_clocks: [u64; 17],
    flags: u64,
}

/// Absent if the node cannot be asked, as in an unprivileged container.
pub(super) fn is_apu(host: &Host, render_minor: u32) -> Option<bool> {
    let node = host.node(&format!("/dev/dri/renderD{render_minor}"))?;
    let node = File::open(host.locate(node)).ok()?;
    let mut info = DeviceInfo::default();
    let answer_bytes = size_of::<DeviceInfo>() as u32;
    let query = Query { answer: &mut info, answer_bytes, kind: DEVICE_INFO, _arguments: [0; 4] };
    let request = libc::_IOW::<Query<'_>>(b'd'.into(), 0x45);
    // SAFETY: this is DRM_IOCTL_AMDGPU_INFO, which writes at most `answer_bytes` to `answer`.
    let status = unsafe { libc::ioctl(node.as_raw_fd(), request, &raw const query) };
    (status == 0).then_some(info.flags & FUSION != 0)
}
