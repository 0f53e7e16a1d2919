//! Picks the method of injection that works on a host, and says why.

use shardgate_core::config::Allocation;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::{InjectionMethod, Vendor};

use crate::model::Platform;
use crate::observe::host::cdi::{SpecCoverage, unusable_spec};
use crate::observe::host::{HostFacts, RuntimeSyntax, Toolkit};

/// CUDA needs it, and it may appear late. A container that started without it never gets it.
pub(super) const UVM_NODE: &str = "/dev/nvidia-uvm";

/// What is to be injected.
#[derive(Clone, Debug)]
pub(super) struct VendorFacts {
    pub(super) vendor: Vendor,
    /// How well the vendor's own CDI spec covers the devices.
    pub(super) vendor_spec: SpecCoverage,
    /// Whether we know the number of each device's node. An inventory may leave it out.
    pub(super) knows_nodes: bool,
    /// The setting `node.generateCdi`.
    pub(super) may_write_specs: bool,
    /// Whether NVIDIA's UVM node is missing from the host, and from the vendor's spec.
    pub(super) host_lacks_uvm: bool,
    pub(super) spec_lacks_uvm: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MethodChoice {
    pub(crate) method: Method,
    pub(crate) why: String,
    /// For [`Method::Unavailable`]: how to get what is missing.
    remedy: String,
    /// What an administrator should put right, though containers can start.
    pub(crate) warnings: Vec<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Method {
    /// A request to the vendor's container runtime.
    Runtime(RuntimeSyntax),
    /// CDI names from the vendor's own spec.
    VendorSpec,
    /// CDI names from a spec that we derive from the GPU Operator's management spec.
    DerivedSpec,
    /// CDI names from a spec that we make of the nodes and mounts that we know.
    OwnSpec,
    /// Those nodes and mounts, without CDI.
    Opaque,
    /// Both. Only CDI lets a non-root container open a group's nodes, and if the container runtime
    /// drops the names, a root container still has its device.
    OpaqueAndSpec,
    /// The nodes and mounts of the vendor's spec, without CDI.
    Borrowed,
    /// No container could use the device. It would be given this way if the host allowed.
    Unavailable(InjectionMethod),
}

pub(super) fn choose(
    host: &HostFacts,
    subject: &VendorFacts,
    allocation: Allocation,
) -> MethodChoice {
    let mut choice = match allocation.explicit() {
        None => automatic(host, subject),
        Some(InjectionMethod::Env) => configured_env(host, subject.vendor),
        Some(InjectionMethod::Cdi) => configured_cdi(host, subject),
        Some(InjectionMethod::Opaque) => configured_opaque(subject),
    };
    if let Some(error) = &host.unread {
        let cause = format!(
            "containerd's defaults are assumed, since its configuration is broken ({error})"
        );
        choice.warnings.push(Problem::advice(cause, "correct that file"));
    }
    if subject.vendor == Vendor::Nvidia {
        choice.warnings.extend(nvidia_warnings(host, subject, choice.method));
    }
    choice
}

fn nvidia_warnings(host: &HostFacts, subject: &VendorFacts, method: Method) -> Vec<Problem> {
    let mut warnings = Vec::new();
    if host.platform == Platform::Wsl {
        let cause = "on WSL2 each container sees every GPU of the node";
        warnings.push(Problem::advice(cause, "run only pods there that trust each other"));
    }
    match method {
        Method::Runtime(_) => {
            warnings.extend(host.handler_doubt.clone());
            warnings.extend(subject.host_lacks_uvm.then(no_uvm));
        }
        Method::VendorSpec | Method::Borrowed if subject.spec_lacks_uvm => {
            let cause = format!("its CDI spec lacks {UVM_NODE}, which CUDA needs");
            warnings.push(unusable_spec(&cause, Vendor::Nvidia));
        }
        _ => {}
    }
    warnings
}

/// Takes CDI where a fresh spec and the container runtime allow it, or else the next best method.
fn automatic(host: &HostFacts, subject: &VendorFacts) -> MethodChoice {
    let is_nvidia = subject.vendor == Vendor::Nvidia;
    if host.platform.hides_nodes_of(subject.vendor) {
        return by_toolkit(host, subject);
    }
    let no_cdi = match (by_spec(host, subject), &host.cdi_off) {
        (SpecState::Fresh(choice), None) => return choice,
        (SpecState::Fresh(_), Some(off)) => Ok(off.clone()),
        (SpecState::Absent, _) => Ok(no_spec(subject.vendor)),
        (SpecState::Stale(stale), _) => Err(stale),
    };
    let (Ok(reason) | Err(reason)) = &no_cdi;
    let mut choice = match subject.vendor.profile().fallback {
        _ if is_nvidia => by_toolkit(host, subject),
        InjectionMethod::Env => MethodChoice::new(
            Method::Runtime(RuntimeSyntax::PLAIN),
            "its runtime reads the variable",
        ),
        InjectionMethod::Cdi | InjectionMethod::Opaque => by_nodes(host, subject),
    };
    choice.why = format!("{reason}, and {}", choice.why);
    choice.warnings.extend(no_cdi.err().map(|stale| unusable_spec(&stale, subject.vendor)));
    choice
}

fn by_nodes(host: &HostFacts, subject: &VendorFacts) -> MethodChoice {
    let has_cdi = host.knows_runtime && host.cdi_off.is_none() && subject.may_write_specs;
    if has_cdi && subject.vendor.profile().has_group_nodes {
        MethodChoice::new(Method::OpaqueAndSpec, "our spec gives its nodes to the container's user")
    } else {
        MethodChoice::new(Method::Opaque, "its nodes are known")
    }
}

fn by_toolkit(host: &HostFacts, subject: &VendorFacts) -> MethodChoice {
    match &host.toolkit {
        Toolkit::Usable(syntax, why) => MethodChoice::new(Method::Runtime(*syntax), why),
        _ if host.platform == Platform::Gke && subject.knows_nodes => {
            MethodChoice::new(Method::Opaque, "GKE's driver directory has the libraries")
        }
        Toolkit::Unusable(problem) => {
            MethodChoice::unavailable(InjectionMethod::Env, problem.clone())
        }
        Toolkit::Absent if host.has_nvidia_driver => {
            MethodChoice::unavailable(InjectionMethod::Env, no_toolkit())
        }
        Toolkit::Absent => {
            MethodChoice::new(Method::Runtime(RuntimeSyntax::PLAIN), "NVIDIA's runtime is assumed")
                .warn(Problem::advice(
                    "neither driver nor toolkit was found, so containers may get no libraries",
                    "install them, or set --driver-root",
                ))
        }
    }
}

/// The administrator may know of a runtime that we cannot see, so this is never unavailable.
fn configured_env(host: &HostFacts, vendor: Vendor) -> MethodChoice {
    let plain = MethodChoice::new(Method::Runtime(RuntimeSyntax::PLAIN), "configured");
    match &host.toolkit {
        _ if vendor != Vendor::Nvidia => plain,
        Toolkit::Usable(syntax, why) => {
            MethodChoice::new(Method::Runtime(*syntax), format!("configured, and {why}"))
        }
        Toolkit::Unusable(problem) => plain.warn(problem.clone()),
        Toolkit::Absent => plain,
    }
}

fn configured_cdi(host: &HostFacts, subject: &VendorFacts) -> MethodChoice {
    let vendor = subject.vendor;
    let mut choice = match by_spec(host, subject) {
        SpecState::Fresh(choice) => {
            MethodChoice { why: format!("configured, and {}", choice.why), ..choice }
        }
        SpecState::Stale(stale) => without_stale(&stale, vendor, Method::OwnSpec),
        SpecState::Absent => {
            MethodChoice::new(Method::OwnSpec, format!("configured, and {}", no_spec(vendor)))
        }
    };
    if let Some(off) = &host.cdi_off {
        let cause = format!("`allocation: cdi` is configured, but {off}");
        choice.warnings.push(Problem::advice(cause, "turn CDI on, or use `auto`"));
    }
    choice
}

fn configured_opaque(subject: &VendorFacts) -> MethodChoice {
    match &subject.vendor_spec {
        SpecCoverage::Fresh(file) if subject.vendor.profile().needs_toolkit => MethodChoice::new(
            Method::Borrowed,
            format!("configured, with the nodes and mounts of {file}"),
        ),
        SpecCoverage::Stale(stale) if subject.vendor.profile().needs_toolkit => {
            without_stale(stale, subject.vendor, Method::Opaque)
        }
        _ => MethodChoice::new(Method::Opaque, "configured"),
    }
}

/// What the specs of other tools allow, if the container runtime has CDI.
enum SpecState {
    Fresh(MethodChoice),
    Stale(String),
    Absent,
}

fn by_spec(host: &HostFacts, subject: &VendorFacts) -> SpecState {
    let can_derive =
        subject.vendor == Vendor::Nvidia && subject.may_write_specs && subject.knows_nodes;
    let management =
        if can_derive { host.specs.management_coverage() } else { SpecCoverage::Absent };
    match (&subject.vendor_spec, &management) {
        (SpecCoverage::Fresh(file), _) => SpecState::Fresh(MethodChoice::new(
            Method::VendorSpec,
            format!("{file} names the devices"),
        )),
        (passed_over, SpecCoverage::Fresh(file)) => {
            let why = format!("our spec takes the driver's files from {file}");
            let choice = MethodChoice::new(Method::DerivedSpec, why);
            SpecState::Fresh(match passed_over {
                SpecCoverage::Stale(stale) => choice.warn(unusable_spec(stale, subject.vendor)),
                _ => choice,
            })
        }
        (SpecCoverage::Stale(stale), _) | (_, SpecCoverage::Stale(stale)) => {
            SpecState::Stale(stale.clone())
        }
        (SpecCoverage::Absent, SpecCoverage::Absent) => SpecState::Absent,
    }
}

/// Our own nodes and mounts can replace a stale spec, unless only it lists the libraries.
fn without_stale(stale: &str, vendor: Vendor, ours: Method) -> MethodChoice {
    let problem = unusable_spec(stale, vendor);
    if vendor.profile().needs_toolkit {
        MethodChoice::unavailable(ours.injection_method(), problem)
    } else {
        MethodChoice::new(ours, format!("configured, and {stale}")).warn(problem)
    }
}

fn no_spec(vendor: Vendor) -> String {
    format!("no CDI spec of kind {} names the devices", vendor.profile().base)
}

pub(super) fn no_uvm() -> Problem {
    let remedy = "make it with `nvidia-ctk system create-device-nodes --control-devices \
                  --load-kernel-modules`";
    Problem::new(Code::NodeMissing, format!("the host has no {UVM_NODE}"), remedy)
}

fn no_toolkit() -> Problem {
    Problem::new(
        Code::InjectionUnavailable,
        "the host has no NVIDIA Container Toolkit, so containers would get no driver libraries",
        "install it, or set `allocation: opaque` if the images bring their own",
    )
}

impl MethodChoice {
    fn new(method: Method, why: impl Into<String>) -> Self {
        Self { method, why: why.into(), remedy: String::new(), warnings: Vec::new() }
    }

    fn unavailable(method: InjectionMethod, problem: Problem) -> Self {
        Self { remedy: problem.remedy, ..Self::new(Method::Unavailable(method), problem.cause) }
    }

    fn warn(mut self, warning: Problem) -> Self {
        self.warnings.push(warning);
        self
    }

    /// Why no container could use the device.
    pub(crate) fn problem(&self) -> Option<Problem> {
        self.allocation().is_none().then(|| self.refusal())
    }

    pub(super) fn refusal(&self) -> Problem {
        Problem::new(Code::InjectionUnavailable, &self.why, &self.remedy)
    }

    /// The `allocation` in use; absent if none can work.
    pub(crate) fn allocation(&self) -> Option<InjectionMethod> {
        (!matches!(self.method, Method::Unavailable(_))).then(|| self.method.injection_method())
    }
}

impl Method {
    pub(crate) fn injection_method(self) -> InjectionMethod {
        match self {
            Self::Runtime(_) => InjectionMethod::Env,
            Self::VendorSpec | Self::DerivedSpec | Self::OwnSpec => InjectionMethod::Cdi,
            Self::Opaque | Self::OpaqueAndSpec | Self::Borrowed => InjectionMethod::Opaque,
            Self::Unavailable(method) => method,
        }
    }
}
