//! Names of extended resources, and the families that they form.

use crate::config::ModeName;
use crate::hami;
use crate::vendor::Vendor;

/// The names of Volcano's vNPU scheduler. Nodes offer only the first.
pub const VNPU_NUMBER: &str = "huawei.com/vnpu-number";
pub const VNPU_CORES: &str = "huawei.com/vnpu-cores";
pub const VNPU_MEMORY: &str = "huawei.com/vnpu-memory.1Gi";

/// What `admission.memoryQuota` charges each container. No device plugin serves it.
pub const MEMORY_COUNTER: &str = "shardgate.dev/gpu-memory-mib";
/// What every Node gets of it: an exbibyte, so that it never runs out.
pub const MEMORY_COUNTER_CAPACITY: u64 = 1 << 40;

const AMOUNT_KEYS: [&str; 4] = ["units", "memory-mib", "memory-percentage", "cores-percentage"];

/// Whether `name` is `<base>`, `<base>.<anything>` or `<base><digits>`.
pub fn in_family(base: &str, name: &str) -> bool {
    name.strip_prefix(base).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        || device_index(base, name).is_some()
}

/// Whether a plugin serves it, and not the kubelet. Every node has plenty of our memory counter.
pub fn is_extended(name: &str) -> bool {
    name.contains('/') && name != MEMORY_COUNTER
}

/// Whether it is a vendor's name, one of HAMi's, or a misspelling of either.
pub fn is_meant_as_accelerator(name: &str) -> bool {
    is_extended(name)
        && (Vendor::of_resource(name).or_else(|| hami::vendor_of(name)).is_some()
            || hami::meant_by(name).is_some())
}

/// The resource that pools the replicas of all of a vendor's shared devices.
pub fn pooled(base: &str) -> String {
    format!("{base}.shared")
}

/// The resource that holds the replicas of one device.
pub fn per_device(base: &str, index: u32) -> String {
    format!("{base}{index}")
}

/// The resource of one size of slice.
pub fn sliced(base: &str, size: &str) -> String {
    format!("{base}.sliced.{size}")
}

/// The resource of one MIG profile or vNPU template.
pub fn partitioned(base: &str, profile: &str) -> String {
    format!("{base}.partitioned.{profile}")
}

/// What one of a vendor's resource names asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind<'a> {
    Whole,
    Shared,
    /// `<base>.sliced`, which asks for any slice that has the stated memory and cores.
    AnySlice,
    /// One of those stated amounts, such as `<base>.sliced.memory-mib`.
    Need(&'a str),
    Size(&'a str),
    /// `<base>.partitioned` or its `.units`, which come with a profile.
    AnyPartition(&'a str),
    Profile(&'a str),
}

impl<'a> Kind<'a> {
    pub fn of(base: &str, name: &'a str) -> Option<Self> {
        let Some(rest) = name.strip_prefix(base) else {
            let (_, profile) = name.split_once('/')?;
            return profile.starts_with("mig-").then_some(Self::Profile(profile));
        };
        let rest = rest.strip_prefix('.').map(|it| it.split_once('.').unwrap_or((it, "")));
        Some(match rest {
            None if name == base => Self::Whole,
            None | Some(("shared", "")) => Self::Shared,
            Some(("sliced", "")) => Self::AnySlice,
            Some(("sliced", key)) if AMOUNT_KEYS.contains(&key) => Self::Need(key),
            Some(("sliced", size)) => Self::Size(size),
            Some(("partitioned", key @ ("" | "units"))) => Self::AnyPartition(key),
            Some(("partitioned", profile)) => Self::Profile(profile),
            Some(_) => return None,
        })
    }

    pub fn mode(self) -> ModeName {
        match self {
            Self::Whole => ModeName::Whole,
            Self::Shared => ModeName::Shared,
            Self::AnySlice | Self::Need(_) | Self::Size(_) => ModeName::Sliced,
            Self::AnyPartition(_) | Self::Profile(_) => ModeName::Partitioned,
        }
    }
}

/// The offered name that comes closest to meaning the same: of the same vendor, then of the same
/// mode or else a related one, then of the same size or profile, and then spelt alike.
pub fn closest<'a>(name: &str, offered: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    fn meaning(name: &str) -> Option<(Vendor, Kind<'_>)> {
        let vendor = Vendor::of_resource(name)?;
        Some((vendor, Kind::of(vendor.profile().base, name)?))
    }
    let is_part = |kind: Kind<'_>| !matches!(kind, Kind::Whole | Kind::Shared);
    let rank = |other: &&str| {
        let likeness = meaning(name).zip(meaning(other)).map(|((ours, a), (theirs, b))| {
            (ours == theirs, a.mode() == b.mode(), is_part(a) == is_part(b), a == b)
        });
        (likeness, (strsim::jaro_winkler(crate::text::clipped(name, 128), other) * 1e6) as u32)
    };
    offered.filter(|other| *other != name).max_by_key(rank)
}

/// The digits of a per-device name: `3` for `nvidia.com/gpu3`.
pub fn device_index<'a>(base: &str, name: &'a str) -> Option<&'a str> {
    name.strip_prefix(base).filter(|it| !it.is_empty() && it.bytes().all(|b| b.is_ascii_digit()))
}

/// Applies the kubelet's rules for the name of an extended resource.
pub fn validate(name: &str) -> Result<(), String> {
    let fault = match name.split_once('/') {
        None => "it needs the form domain/name, like nvidia.com/gpu",
        Some(_) if name.contains("kubernetes.io/") || name.starts_with("requests.") => {
            "Kubernetes reserves that prefix"
        }
        // Quotas put `requests.` in front, and the result must still be a name.
        Some((domain, _)) if !is_dns_subdomain(&format!("requests.{domain}")) => {
            "the part before the slash must be a DNS name in lower case"
        }
        Some((_, last)) if !is_name_part(last) => {
            "the part after the slash takes up to 63 letters, digits, `-`, `_` and `.`, \
             and starts and ends with a letter or digit"
        }
        Some(_) => return Ok(()),
    };
    Err(format!("{} is not a resource name: {fault}", crate::text::quoted(name)))
}

/// Whether `name` can name a Kubernetes object such as a RuntimeClass.
pub fn is_dns_subdomain(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    name.len() <= 253
        && name.split('.').all(|label| has_plain_ends(label) && label.chars().all(allowed))
}

/// Whether `name` can follow the slash of a qualified name.
pub fn is_name_part(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    name.len() <= 63 && has_plain_ends(name) && name.chars().all(allowed)
}

fn has_plain_ends(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    name.starts_with(plain) && name.ends_with(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_is_the_base_its_dotted_names_and_its_numbered_names() {
        let member = |rest: &str| in_family("nvidia.com/gpu", &format!("nvidia.com/gpu{rest}"));
        for rest in ["", ".shared", ".sliced.units", ".partitioned.mig-1g.20gb", "0", "15"] {
            assert!(member(rest), "{rest}");
        }
        for rest in ["-alike", "mem", "0a", "_1"] {
            assert!(!member(rest), "{rest}");
        }
    }

    #[test]
    fn rejects_names_that_the_kubelet_would() {
        assert_eq!(validate("metax-tech.com/gpu.shared"), Ok(()));
        let long = format!("a.com/{}", "x".repeat(64));
        for name in
            ["gpu", "A.com/gpu", "a.com/", "a.com/b/c", "kubernetes.io/x", "a.com/x.", &long]
        {
            assert!(validate(name).is_err(), "{name}");
        }
    }
}
