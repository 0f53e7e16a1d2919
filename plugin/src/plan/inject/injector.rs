//! Turns a choice of method into what the container of one device gets.

use std::collections::BTreeMap;

use shardgate_core::config::{Allocation, Mode};
use shardgate_core::node::{NvidiaNames, QUALIFIER};
use shardgate_core::problem::Problem;
use shardgate_core::vendor::{InjectionMethod, MOUNT_REQUESTS, Vendor};

use super::choice::{self, Method, MethodChoice, UVM_NODE, VendorFacts};
use super::injection::Injection;
use super::spec;
use crate::model::{Device, Edits, Layout, Missing, Mount, Platform};
use crate::observe::host::{HostFacts, RuntimeSyntax, Toolkit, runtime_off};

/// It decides for all devices of a vendor together, so that no container mixes two methods.
pub(crate) struct Injector<'a> {
    host: &'a HostFacts,
    subjects: BTreeMap<Vendor, VendorFacts>,
}

impl<'a> Injector<'a> {
    pub(crate) fn new(host: &'a HostFacts, layouts: &[Layout], may_write_specs: bool) -> Self {
        let mut by_vendor: BTreeMap<Vendor, Vec<&Layout>> = BTreeMap::new();
        for layout in layouts {
            by_vendor.entry(layout.device.vendor).or_default().push(layout);
        }
        let subject = |(vendor, mut layouts): (Vendor, Vec<&Layout>)| {
            layouts.retain(|layout| layout.rule.mode != Mode::Hidden);
            // A device that has lost its node must not change how the others are injected.
            if layouts.iter().any(|layout| layout.device.fault.is_none()) {
                layouts.retain(|layout| layout.device.fault.is_none());
            }
            let lacks_number =
                |layout: &&Layout| matches!(layout.files, Err(Missing::Number { .. }));
            let knows_nodes = !layouts.iter().any(lacks_number);
            let mut all_files = layouts.iter().flat_map(|layout| &layout.files);
            let host_lacks_uvm = all_files.any(|files| !files.common.nodes.contains_key(UVM_NODE));
            let parts = Vec::from_iter(layouts.into_iter().flat_map(parts));
            let entry =
                parts.first().and_then(|(device, part)| host.specs.entry_for(device, *part));
            let subject = VendorFacts {
                vendor,
                spec_lacks_uvm: entry.is_some_and(|(_, it)| !it.has_node(UVM_NODE)),
                vendor_spec: host.specs.coverage(parts.into_iter()),
                knows_nodes,
                may_write_specs: may_write_specs && host.own_specs_unread.is_none(),
                host_lacks_uvm,
            };
            (vendor, subject)
        };
        Self { host, subjects: by_vendor.into_iter().map(subject).collect() }
    }

    /// `vendor` must be that of one of the layouts.
    pub(crate) fn choose(&self, allocation: Allocation, vendor: Vendor) -> MethodChoice {
        choice::choose(self.host, &self.subjects[&vendor], allocation)
    }

    /// Injects a device, or the MIG instance with this UUID. The error says what is missing.
    pub(crate) fn inject(
        &self,
        choice: &MethodChoice,
        layout: &Layout,
        instance: Option<&str>,
    ) -> Result<Injection, Problem> {
        let device = &layout.device;
        let vendor = device.vendor;
        let files =
            layout.files.as_ref().map_err(Missing::clone).and_then(|files| files.merged(instance));
        let name = instance.map_or_else(|| device.name(), spec::instance_name);
        let cdi_name = match choice.method {
            Method::Unavailable(_) => return Err(choice.refusal()),
            Method::Runtime(syntax) => return self.by_runtime(syntax, device, instance, files),
            Method::Opaque => return Ok(complete(vendor, files?)?.into()),
            Method::OpaqueAndSpec => {
                let cdi_devices = [spec::qualified(vendor, &name)].into();
                return Ok(Injection { cdi_devices, ..files?.into() });
            }
            Method::Borrowed => {
                let mut injection = self.nothing_more(vendor);
                injection.edits.merge(&self.host.specs.fresh_entry(device, instance)?.1.edits());
                return Ok(injection);
            }
            Method::VendorSpec => self.host.specs.fresh_entry(device, instance)?.0.clone(),
            Method::DerivedSpec => complete(vendor, files?).map(|_| spec::derived_name(&name))?,
            Method::OwnSpec => complete(vendor, files?).map(|_| spec::qualified(vendor, &name))?,
        };
        Ok(Injection { cdi_devices: [cdi_name].into(), ..self.if_cdi_is_dropped(device, instance) })
    }

    fn by_runtime(
        &self,
        syntax: RuntimeSyntax,
        device: &Device,
        instance: Option<&str>,
        files: Result<Edits, Missing>,
    ) -> Result<Injection, Problem> {
        let mut injection = Injection::default();
        let mut entry = self.runtime_name(syntax, device, instance);
        if syntax.by_mounts {
            let path = match entry.split_once('=') {
                Some((kind, name)) => format!("{MOUNT_REQUESTS}/cdi/{kind}/{name}"),
                None => format!("{MOUNT_REQUESTS}/{entry}"),
            };
            injection.edits.mounts.insert(path, Mount::read_only("/dev/null"));
            entry = MOUNT_REQUESTS.to_owned();
        }
        injection.visible = Some((device.vendor.profile().runtime_env, vec![entry]));
        // NVIDIA's legacy hook opens the device cgroup behind the container runtime's back, and
        // the next `systemctl daemon-reload` closes it. Nodes that the kubelet knows of stay open.
        if let (Vendor::Nvidia, Ok(files)) = (device.vendor, files) {
            let files = if syntax.may_load_uvm { files } else { complete(device.vendor, files)? };
            injection.edits.nodes = files.nodes;
        }
        Ok(injection)
    }

    /// A container runtime may drop CDI names without a word. The vendor's runtime would then
    /// act on the image's variable, which is often `all`. A spec that is applied overrides this.
    fn if_cdi_is_dropped(&self, device: &Device, instance: Option<&str>) -> Injection {
        let profile = device.vendor.profile();
        if profile.fallback != InjectionMethod::Env {
            return self.nothing_more(device.vendor);
        }
        let syntax = match (device.vendor, &self.host.toolkit) {
            (Vendor::Nvidia, Toolkit::Usable(syntax, _)) => *syntax,
            _ => RuntimeSyntax::PLAIN,
        };
        let name = self.runtime_name(syntax, device, instance);
        Injection { visible: Some((profile.runtime_env, vec![name])), ..Injection::default() }
    }

    /// Tells the vendor's runtime to add no device.
    fn nothing_more(&self, vendor: Vendor) -> Injection {
        let off = runtime_off(vendor, self.subjects.contains_key(&Vendor::Nvidia));
        Edits { env: off.into_iter().collect(), ..Edits::default() }.into()
    }

    fn runtime_name(
        &self,
        syntax: RuntimeSyntax,
        device: &Device,
        instance: Option<&str>,
    ) -> String {
        let name = match (device.vendor, self.host.platform) {
            (Vendor::Nvidia, Platform::Wsl) => "all".to_owned(),
            (Vendor::Nvidia, Platform::Tegra) => device.driver_index().to_string(),
            _ => instance.map_or_else(|| device.runtime_name(), str::to_owned),
        };
        if syntax.names == NvidiaNames::Qualified { format!("{QUALIFIER}{name}") } else { name }
    }

    /// The names that NVIDIA's runtime takes in its variable; absent if the node has no such GPU.
    pub(crate) fn nvidia_names(&self) -> Option<NvidiaNames> {
        self.subjects.contains_key(&Vendor::Nvidia).then_some(match &self.host.toolkit {
            Toolkit::Usable(RuntimeSyntax { by_mounts: true, .. }, _) | Toolkit::Unusable(_) => {
                NvidiaNames::None
            }
            Toolkit::Usable(syntax, _) => syntax.names,
            Toolkit::Absent => NvidiaNames::Plain,
        })
    }
}

/// What a spec must name of a device. NVIDIA's has the instances of a MIG device, and not itself.
fn parts(layout: &Layout) -> Vec<(&Device, Option<&str>)> {
    let device = &layout.device;
    match (&device.mig, &layout.rule.mode) {
        (None, _) => vec![(device, None)],
        (Some(instances), Mode::Partitioned { .. }) => {
            instances.iter().map(|instance| (device, Some(instance.uuid.as_str()))).collect()
        }
        (Some(_), _) => Vec::new(),
    }
}

/// Refuses NVIDIA's files while they lack the UVM node.
fn complete(vendor: Vendor, files: Edits) -> Result<Edits, Problem> {
    if vendor == Vendor::Nvidia && !files.nodes.contains_key(UVM_NODE) {
        return Err(choice::no_uvm());
    }
    Ok(files)
}
