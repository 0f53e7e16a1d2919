//! Reads the annotations that HAMi reads. Each is honoured, or draws a warning with what to write.

use shardgate_core::dra::{MODELS, UUIDS};
use shardgate_core::hami::HamiNames;
use shardgate_core::vendor::Vendor;

use super::hami::is_on;
use crate::claim::{Pick, PickAnnotation};
use crate::context::Context;
use crate::corrections::Remarks;
use crate::denial::{Denial, Flaw};

const VGPU_MODE: &str = "nvidia.com/vgpu-mode";
const PICKS: [(Vendor, PickAnnotation<'static>); 8] = [
    (Vendor::Nvidia, PickAnnotation::hami_types("nvidia.com/use-gputype")),
    (Vendor::Nvidia, PickAnnotation::hami_types("nvidia.com/nouse-gputype").excluding()),
    (Vendor::Nvidia, PickAnnotation::uuids("nvidia.com/use-gpuuuid")),
    (Vendor::Nvidia, PickAnnotation::uuids("nvidia.com/nouse-gpuuuid").excluding()),
    (Vendor::Amd, PickAnnotation::models("amd.com/use-gputype")),
    (Vendor::Amd, PickAnnotation::models("amd.com/nouse-gputype").excluding()),
    (Vendor::Amd, PickAnnotation::uuids("amd.com/use-gpu-uuid")),
    (Vendor::Amd, PickAnnotation::uuids("amd.com/nouse-gpu-uuid").excluding()),
];
/// The picks of the vendors whose requests we do not translate, by what to write instead.
const UNTRANSLATED: [(&str, &[&str]); 2] = [
    (
        MODELS,
        &[
            "hygon.com/use-dcutype",
            "hygon.com/nouse-dcutype",
            "cambricon.com/use-mlutype",
            "cambricon.com/nouse-mlutype",
        ],
    ),
    (
        UUIDS,
        &[
            "hygon.com/use-gpuuuid",
            "hygon.com/nouse-gpuuuid",
            "cambricon.com/use-gpuuuid",
            "cambricon.com/nouse-gpuuuid",
            "mthreads.ai/use-gpuuuid",
            "mthreads.ai/nouse-gpuuuid",
            "metax-tech.com/use-gpuuuid",
            "metax-tech.com/nouse-gpuuuid",
        ],
    ),
];
const IGNORED: [IgnoredAnnotation; 5] = [
    IgnoredAnnotation {
        key: "nvidia.com/numa-bind",
        our_behaviour: "false",
        advice: "devices are chosen without regard to NUMA nodes",
    },
    IgnoredAnnotation {
        key: "hami.io/node-scheduler-policy",
        our_behaviour: "spread",
        advice: "use pod affinity to keep pods together",
    },
    IgnoredAnnotation {
        key: "hami.io/gpu-scheduler-policy",
        our_behaviour: "binpack",
        advice: "write `shardgate.dev/spread: replicas` to keep replicas apart, or ask for 100 \
                 nvidia.com/gpucores to be alone on a device",
    },
    IgnoredAnnotation {
        key: "hami.io/device-scoring-weights",
        our_behaviour: "",
        advice: "devices are filled in order, so remove it",
    },
    IgnoredAnnotation {
        key: "huawei.com/vnpu-mode",
        our_behaviour: "hami-core",
        advice: "slices are soft ones, so ask for huawei.com/npu.partitioned.<template> to get a vNPU",
    },
];

struct IgnoredAnnotation {
    key: &'static str,
    /// The value that draws no warning.
    our_behaviour: &'static str,
    advice: &'static str,
}

pub(super) fn read(context: &Context<'_>, remarks: &mut Remarks) -> Result<Vec<Pick>, Denial> {
    let pod = context.pod;
    if context.is_for_hami_scheduler() {
        return Ok(Vec::new());
    }
    warn_of_ignored(context, remarks);
    let of_chips = pod.annotations().filter_map(|(key, _)| of_chip(key));
    let written = PICKS.into_iter().chain(of_chips).filter(|it| pod.annotation(it.1.key).is_some());
    let mut picks = Vec::new();
    for (vendor, annotation) in written {
        if is_on(context) {
            picks.extend(annotation.read(pod, Some(vendor))?);
        } else {
            let why = "HAMi's dialect is off in `admission.dialects`";
            remarks.warn(format!("the annotation {} is ignored; {why}", annotation.key));
        }
    }
    if is_on(context) {
        check_mode(pod.annotation(VGPU_MODE)).map_err(|flaw| flaw.of_annotation(VGPU_MODE))?;
    }
    Ok(picks)
}

/// The keys that [`read`] knows, apart from those that name a chip.
pub(super) fn keys() -> impl Iterator<Item = &'static str> {
    let untranslated = UNTRANSLATED.into_iter().flat_map(|(_, keys)| keys).copied();
    let picks = PICKS.into_iter().map(|(_, annotation)| annotation.key);
    picks.chain(untranslated).chain(IGNORED.map(|it| it.key)).chain([VGPU_MODE])
}

/// Reads a key such as `hami.io/no-use-Ascend910B3-uuid`.
pub(super) fn of_chip(key: &str) -> Option<(Vendor, PickAnnotation<'_>)> {
    let rest = key.strip_prefix("hami.io/")?.strip_suffix("-uuid")?;
    let (word, annotation) = match rest.strip_prefix("no-use-") {
        Some(word) => (word, PickAnnotation::uuids(key).excluding()),
        None => (rest.strip_prefix("use-")?, PickAnnotation::uuids(key)),
    };
    Some((HamiNames::vendor_of_chip(word)?, annotation))
}

fn warn_of_ignored(context: &Context<'_>, remarks: &mut Remarks) {
    let value = |key| context.pod.annotation(key).map(str::trim).filter(|it| !it.is_empty());
    for IgnoredAnnotation { key, our_behaviour, advice } in IGNORED {
        if value(key).is_some_and(|it| !it.eq_ignore_ascii_case(our_behaviour)) {
            remarks.warn(format!("the annotation {key} is ignored; {advice}"));
        }
    }
    for (ours, keys) in UNTRANSLATED {
        for key in keys.iter().filter(|key| value(key).is_some()) {
            remarks
                .warn(format!("the annotation {key} is ignored; list what may be used in {ours}"));
        }
    }
}

fn check_mode(mode: Option<&str>) -> Result<(), Flaw> {
    match mode.map(str::trim) {
        None | Some("" | "hami-core") => Ok(()),
        Some("mig") => Err(Flaw::new(
            "Shardgate makes no MIG instances on demand",
            "ask for one that exists, such as nvidia.com/mig-1g.10gb, or remove the annotation to \
             get a slice",
        )),
        Some(_) => Err(Flaw::new(
            "slices are enforced by HAMi-core alone",
            "remove it, or write hami-core",
        )),
    }
}
