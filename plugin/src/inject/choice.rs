//! Picks the method of injection that works on a host, and says why.

use shardgate_core::config::Allocation;
use shardgate_core::vendor::{InjectionMethod, Vendor};

use super::cdi::Coverage;
use super::facts::HostFacts;
use super::toolkit::{RuntimeSyntax, Toolkit};
use crate::model::Platform;

/// CUDA needs it, and it may appear late. A container that started without it never gets it.
pub(super) const UVM_NODE: &str = "/dev/nvidia-uvm";
pub(super) const NO_UVM: &str = "the host has no /dev/nvidia-uvm; make it with `nvidia-ctk system \
     create-device-nodes --control-devices --load-kernel-modules`";
const NO_TOOLKIT: &str = "the host has no NVIDIA Container Toolkit, so containers would get no \
     driver libraries; install it, or set `allocation: opaque` if the images bring their own";

/// What is to be injected.
#[derive(Clone, Debug)]
pub(super) struct Subject {
    pub(super) vendor: Vendor,
    /// How well the vendor's own CDI spec covers the devices.
    pub(super) vendor_spec: Coverage,
    /// Whether we know the number of each device's node. An inventory may leave it out.
    pub(super) knows_nodes: bool,
    /// The setting `node.generateCdi`.
    pub(super) may_write_specs: bool,
    /// Whether NVIDIA's UVM node is missing from the host, and from the vendor's spec.
    pub(super) host_lacks_uvm: bool,
    pub(super) spec_lacks_uvm: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Choice {
    pub(crate) method: Method,
    /// For [`Method::Unavailable`]: what is missing, then `; ` and how to get it.
    pub(crate) why: String,
    /// What an administrator should put right, though containers can start.
    pub(crate) warnings: Vec<String>,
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

pub(super) fn choose(host: &HostFacts, subject: &Subject, allocation: Allocation) -> Choice {
    let mut choice = match allocation.explicit() {
        None => automatic(host, subject),
        Some(InjectionMethod::Env) => configured_env(host, subject.vendor),
        Some(InjectionMethod::Cdi) => configured_cdi(host, subject),
        Some(InjectionMethod::Opaque) => configured_opaque(subject),
    };
    choice.warnings.extend(host.unread.iter().map(|error| {
        format!("containerd's defaults are assumed, since its configuration is broken ({error})")
    }));
    if subject.vendor == Vendor::Nvidia {
        choice.warnings.extend(nvidia_warnings(host, subject, choice.method));
    }
    choice
}

fn nvidia_warnings(host: &HostFacts, subject: &Subject, method: Method) -> Vec<String> {
    let mut warnings = Vec::new();
    if host.platform == Platform::Wsl {
        warnings.push("on WSL2 each container sees every GPU of the node".to_owned());
    }
    match method {
        Method::Runtime(_) => {
            warnings.extend(host.handler_doubt.clone());
            warnings.extend(subject.host_lacks_uvm.then(|| NO_UVM.to_owned()));
        }
        Method::VendorSpec | Method::Borrowed if subject.spec_lacks_uvm => {
            let problem = format!("its CDI spec lacks {UVM_NODE}, which CUDA needs");
            warnings.push(with_remedy(&problem, Vendor::Nvidia));
        }
        _ => {}
    }
    warnings
}

/// Takes CDI where a fresh spec and the container runtime allow it, or else the next best method.
fn automatic(host: &HostFacts, subject: &Subject) -> Choice {
    let is_nvidia = subject.vendor == Vendor::Nvidia;
    if host.platform.hides_nodes_of(subject.vendor) {
        return by_toolkit(host, subject);
    }
    let no_cdi = match (by_spec(host, subject), &host.cdi_off) {
        (Spec::Fresh(choice), None) => return choice,
        (Spec::Fresh(_), Some(off)) => Ok(off.clone()),
        (Spec::Absent, _) => Ok(no_spec(subject.vendor)),
        (Spec::Stale(stale), _) => Err(stale),
    };
    let (Ok(reason) | Err(reason)) = &no_cdi;
    let mut choice = match subject.vendor.profile().fallback {
        _ if is_nvidia => by_toolkit(host, subject),
        InjectionMethod::Env => {
            Choice::new(Method::Runtime(RuntimeSyntax::PLAIN), "its runtime reads the variable")
        }
        InjectionMethod::Cdi | InjectionMethod::Opaque => by_nodes(host, subject),
    };
    choice.why = format!("{reason}, and {}", choice.why);
    choice.warnings.extend(no_cdi.err().map(|stale| with_remedy(&stale, subject.vendor)));
    choice
}

fn by_nodes(host: &HostFacts, subject: &Subject) -> Choice {
    let has_cdi = host.knows_runtime && host.cdi_off.is_none() && subject.may_write_specs;
    if has_cdi && subject.vendor.profile().has_group_nodes {
        Choice::new(Method::OpaqueAndSpec, "our spec gives its nodes to the container's user")
    } else {
        Choice::new(Method::Opaque, "its nodes are known")
    }
}

fn by_toolkit(host: &HostFacts, subject: &Subject) -> Choice {
    let unavailable = Method::Unavailable(InjectionMethod::Env);
    match &host.toolkit {
        Toolkit::Usable(syntax, why) => Choice::new(Method::Runtime(*syntax), why),
        _ if host.platform == Platform::Gke && subject.knows_nodes => {
            Choice::new(Method::Opaque, "GKE's driver directory has the libraries")
        }
        Toolkit::Unusable(problem) => Choice::new(unavailable, problem),
        Toolkit::Absent if host.has_nvidia_driver => Choice::new(unavailable, NO_TOOLKIT),
        Toolkit::Absent => {
            Choice::new(Method::Runtime(RuntimeSyntax::PLAIN), "NVIDIA's runtime is assumed")
                .warn("neither driver nor toolkit was found, so containers may get no libraries")
        }
    }
}

/// The administrator may know of a runtime that we cannot see, so this is never unavailable.
fn configured_env(host: &HostFacts, vendor: Vendor) -> Choice {
    let plain = Choice::new(Method::Runtime(RuntimeSyntax::PLAIN), "configured");
    match &host.toolkit {
        _ if vendor != Vendor::Nvidia => plain,
        Toolkit::Usable(syntax, why) => {
            Choice::new(Method::Runtime(*syntax), format!("configured, and {why}"))
        }
        Toolkit::Unusable(problem) => plain.warn(problem),
        Toolkit::Absent => plain,
    }
}

fn configured_cdi(host: &HostFacts, subject: &Subject) -> Choice {
    let vendor = subject.vendor;
    let mut choice = match by_spec(host, subject) {
        Spec::Fresh(choice) => Choice { why: format!("configured, and {}", choice.why), ..choice },
        Spec::Stale(stale) => without_stale(&stale, vendor, Method::OwnSpec),
        Spec::Absent => {
            Choice::new(Method::OwnSpec, format!("configured, and {}", no_spec(vendor)))
        }
    };
    choice.warnings.extend(host.cdi_off.iter().map(|off| {
        format!("`allocation: cdi` is configured, but {off}; turn CDI on, or use `auto`")
    }));
    choice
}

fn configured_opaque(subject: &Subject) -> Choice {
    match &subject.vendor_spec {
        Coverage::Fresh(file) if subject.vendor.profile().needs_toolkit => Choice::new(
            Method::Borrowed,
            format!("configured, with the nodes and mounts of {file}"),
        ),
        Coverage::Stale(stale) if subject.vendor.profile().needs_toolkit => {
            without_stale(stale, subject.vendor, Method::Opaque)
        }
        _ => Choice::new(Method::Opaque, "configured"),
    }
}

/// What the specs of other tools allow, if the container runtime has CDI.
enum Spec {
    Fresh(Choice),
    Stale(String),
    Absent,
}

fn by_spec(host: &HostFacts, subject: &Subject) -> Spec {
    let can_derive =
        subject.vendor == Vendor::Nvidia && subject.may_write_specs && subject.knows_nodes;
    let management = if can_derive { host.specs.management_coverage() } else { Coverage::Absent };
    match (&subject.vendor_spec, &management) {
        (Coverage::Fresh(file), _) => {
            Spec::Fresh(Choice::new(Method::VendorSpec, format!("{file} names the devices")))
        }
        (passed_over, Coverage::Fresh(file)) => {
            let why = format!("our spec takes the driver's files from {file}");
            let choice = Choice::new(Method::DerivedSpec, why);
            Spec::Fresh(match passed_over {
                Coverage::Stale(stale) => choice.warn(with_remedy(stale, subject.vendor)),
                _ => choice,
            })
        }
        (Coverage::Stale(stale), _) | (_, Coverage::Stale(stale)) => Spec::Stale(stale.clone()),
        (Coverage::Absent, Coverage::Absent) => Spec::Absent,
    }
}

/// Our own nodes and mounts can replace a stale spec, unless only it lists the libraries.
fn without_stale(stale: &str, vendor: Vendor, ours: Method) -> Choice {
    let problem = with_remedy(stale, vendor);
    if vendor.profile().needs_toolkit {
        Choice::new(Method::Unavailable(ours.injection_method()), problem)
    } else {
        Choice::new(ours, format!("configured, and {stale}")).warn(problem)
    }
}

fn no_spec(vendor: Vendor) -> String {
    format!("no CDI spec of kind {} names the devices", vendor.profile().base)
}

fn with_remedy(stale: &str, vendor: Vendor) -> String {
    let tool = match vendor {
        Vendor::Nvidia => "`nvidia-ctk cdi generate`, or restart the GPU Operator's toolkit pod",
        _ => "the vendor's tool",
    };
    format!("{stale}; write it anew with {tool}")
}

impl Choice {
    fn new(method: Method, why: impl Into<String>) -> Self {
        Self { method, why: why.into(), warnings: Vec::new() }
    }

    fn warn(mut self, warning: impl Into<String>) -> Self {
        self.warnings.push(warning.into());
        self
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
            Self::Unavailable(handover) => handover,
        }
    }
}
