//! HAMi's resource names. The webhook translates requests for them, and the plugin withholds the
//! devices that pods still hold under them.

use std::sync::LazyLock;

use crate::keyword;
use crate::vendor::Vendor;

/// The chips in HAMi's names for Ascend, each with the end of its model's name.
const ASCEND_CHIPS: [(&str, &str); 7] = [
    ("910A", "910A"),
    ("910B2", "910B2"),
    ("910B3", "910B3"),
    ("910B4", "910B4"),
    ("910B4-1", "910B4-1"),
    ("910C", "Ascend910"),
    ("310P", "310P3"),
];

/// Its names that count Ascend chips of any model in a series.
pub(crate) const ASCEND_SERIES: [&str; 2] = ["huawei.com/Ascend910", "huawei.com/Ascend310"];
/// How its names for an Iluvatar chip end: the count, the memory and the cores.
pub(crate) const ILUVATAR_ENDINGS: [&str; 3] = ["-vgpu", ".vMem", ".vCore"];
/// A pod's priority on its device. It asks for no device.
pub const PRIORITY: &str = "nvidia.com/priority";

/// The vendors for which we know no enforcer, each with its count and its amounts.
pub const UNSLICED: [(Vendor, &str, [&str; 2]); 4] = [
    (Vendor::Hygon, "hygon.com/dcunum", ["hygon.com/dcumem", "hygon.com/dcucores"]),
    (
        Vendor::Cambricon,
        "cambricon.com/vmlu",
        ["cambricon.com/mlu.smlu.vmemory", "cambricon.com/mlu.smlu.vcore"],
    ),
    (Vendor::Mthreads, "mthreads.com/vgpu", ["mthreads.com/sgpu-memory", "mthreads.com/sgpu-core"]),
    (Vendor::Metax, "metax-tech.com/sgpu", ["metax-tech.com/vmemory", "metax-tech.com/vcore"]),
];

/// Whatever follows one of these is an accelerator, be it a chip that we do not know yet.
/// The last is of HAMi's plugin for Volcano.
const PREFIXES: [(Vendor, &str); 3] = [
    (Vendor::Ascend, "huawei.com/Ascend"),
    (Vendor::Iluvatar, "iluvatar.ai/"),
    (Vendor::Nvidia, "volcano.sh/vgpu-"),
];

/// The vendor whose devices a pod holds under this name.
pub fn vendor_of(name: &str) -> Option<Vendor> {
    let unsliced =
        UNSLICED.iter().find(|(_, count, amounts)| *count == name || amounts.contains(&name));
    let prefixed = PREFIXES.iter().find(|(_, prefix)| name.starts_with(prefix));
    HamiNames::with(name)
        .map(|names| names.vendor)
        .or(unsliced.map(|(vendor, ..)| *vendor))
        .or(prefixed.map(|(vendor, _)| *vendor))
}

/// Works like [`vendor_of`], but only for a name that counts devices. An amount alone gets none.
pub fn vendor_of_count(name: &str) -> Option<Vendor> {
    let is_count = HamiNames::with(name).is_some_and(|names| names.count == name)
        || UNSLICED.iter().any(|(_, count, _)| *count == name)
        || ASCEND_SERIES.contains(&name)
        || name == "volcano.sh/vgpu-number";
    if is_count { vendor_of(name) } else { None }
}

/// The name that an author has probably misspelt as this one: a vendor's plain one, or one of HAMi's.
pub fn meant_by(name: &str) -> Option<&'static str> {
    static KNOWN: LazyLock<Vec<String>> = LazyLock::new(|| {
        let chips = ASCEND_CHIPS.map(|(chip, model)| HamiNames::of_ascend(chip, model));
        let sliced = [Vendor::Nvidia, Vendor::Amd].map(HamiNames::like_nvidias);
        let mut names = Vec::from_iter(Vendor::ALL.iter().map(|it| it.profile().base.to_owned()));
        for of_device in sliced.iter().chain(&chips) {
            names.extend(of_device.amounts().chain([&of_device.count]).cloned());
        }
        names
    });
    let known = || KNOWN.iter().map(String::as_str);
    if name == PRIORITY || Vendor::of_resource(name).is_some() || known().any(|it| it == name) {
        return None;
    }
    let (domain, rest) = name.split_once('/')?;
    // Within a vendor's own domain a name can be further off, as `gpumemory` is from `gpumem`.
    let of_domain = known().filter_map(|it| it.strip_prefix(domain)?.strip_prefix('/'));
    let near = keyword::nearest(rest, of_domain).filter(|(likeness, _)| *likeness > 0.85);
    let near =
        near.and_then(|(_, rest)| known().find(|it| it.split_once('/') == Some((domain, rest))));
    near.or_else(|| keyword::misspelt(name, known()))
}

/// HAMi's resource names for one kind of device that we can slice.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct HamiNames {
    pub vendor: Vendor,
    pub count: String,
    pub memory: String,
    pub mib_per_unit: u32,
    pub percent: Option<String>,
    pub cores: String,
    /// The end of the model's name, where the names are for one chip.
    pub chip: Option<String>,
}

impl HamiNames {
    /// The names that this one belongs to.
    pub fn with(name: &str) -> Option<Self> {
        let candidates = match name.split_once('/')? {
            ("nvidia.com", _) => vec![Self::like_nvidias(Vendor::Nvidia)],
            ("amd.com", _) => vec![Self::like_nvidias(Vendor::Amd)],
            ("huawei.com", _) => {
                ASCEND_CHIPS.map(|(chip, model)| Self::of_ascend(chip, model)).into()
            }
            ("iluvatar.ai", rest) => {
                let chip = ILUVATAR_ENDINGS.iter().find_map(|it| rest.strip_suffix(it))?;
                vec![Self::of_iluvatar(chip)]
            }
            _ => return None,
        };
        candidates.into_iter().find(|it| it.count == name || it.amounts().any(|it| it == name))
    }

    /// The vendor of a chip as HAMi's annotations spell it, such as `Ascend910B3` or `BI-V150`.
    pub fn vendor_of_chip(word: &str) -> Option<Vendor> {
        match word.strip_prefix("Ascend") {
            Some(chip) => ASCEND_CHIPS.iter().any(|it| it.0 == chip).then_some(Vendor::Ascend),
            None => {
                (word.starts_with("MR-") || word.starts_with("BI-")).then_some(Vendor::Iluvatar)
            }
        }
    }

    fn like_nvidias(vendor: Vendor) -> Self {
        let name = |suffix| format!("{}{suffix}", vendor.profile().base);
        let (count, memory, cores) = (name(""), name("mem"), name("cores"));
        Self {
            vendor,
            count,
            memory,
            mib_per_unit: 1,
            percent: Some(name("mem-percentage")),
            cores,
            chip: None,
        }
    }

    fn of_ascend(chip: &str, model: &str) -> Self {
        let [count, memory, cores] =
            ["", "-memory", "-core"].map(|it| format!("huawei.com/Ascend{chip}{it}"));
        let (vendor, chip) = (Vendor::Ascend, Some(model.to_owned()));
        Self { vendor, count, memory, mib_per_unit: 1, percent: None, cores, chip }
    }

    fn of_iluvatar(chip: &str) -> Self {
        let [count, memory, cores] = ILUVATAR_ENDINGS.map(|it| format!("iluvatar.ai/{chip}{it}"));
        let (vendor, chip) = (Vendor::Iluvatar, Some(chip.to_owned()));
        Self { vendor, count, memory, mib_per_unit: 256, percent: None, cores, chip }
    }

    pub fn amounts(&self) -> impl Iterator<Item = &String> {
        [&self.memory, &self.cores].into_iter().chain(&self.percent)
    }
}
