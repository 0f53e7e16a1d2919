//! Turns layouts and the ledger into cards, and says which files their answers refer to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardgate_core::config::{Config, Handover};
use shardgate_core::node::InjectionReport;
use shardgate_core::vendor::Vendor;

use crate::card::{Card, Served};
use crate::cdi::{self, Spec};
use crate::edits::{Edits, Equipped};
use crate::enforcer::{self, Files, Provision};
use crate::host::Host;
use crate::inject::{HostFacts, Injection, Injector, Method, Observer};
use crate::layout::{self, Cut, Layout, Share};
use crate::node::NodeFacts;
use crate::relayout::{Ledger, Listed};

pub(crate) struct Planner {
    pub(crate) host: Host,
    observer: Observer,
    /// As of the last [`Planner::observe`].
    facts: HostFacts,
    /// The host path of the files that slices mount.
    files_dir: String,
}

/// What must exist on the node before the cards are served.
#[derive(Default)]
pub(crate) struct Needs {
    pub(crate) files: Files,
    /// The edits of every listed slice, by CDI name.
    pub(crate) slices: BTreeMap<Vendor, BTreeMap<String, Edits>>,
    /// The kinds of generated spec that an answer may now name.
    pub(crate) device_specs: BTreeSet<Vendor>,
    pub(crate) slice_specs: BTreeSet<Vendor>,
    pub(crate) names_derived_spec: bool,
    /// Absent while there is no fresh management spec to derive it from.
    pub(crate) derived_spec: Option<Spec>,
    /// What the webhook must know of how these cards are injected.
    pub(crate) report: InjectionReport,
}

impl Planner {
    pub(crate) fn new(host: Host, cdi_dir: PathBuf, files_dir: &Path) -> Self {
        let mut observer = Observer::new(host.clone(), cdi_dir);
        Self { files_dir: host.host_path(files_dir), host, facts: observer.observe(None), observer }
    }

    /// Looks at the host again. All that is planned until the next call rests on this one look.
    pub(crate) fn observe(&mut self, node: &NodeFacts) {
        self.facts = self.observer.observe(node.runtime.as_deref());
    }

    /// Whether some other tool has written a CDI spec for an accelerator.
    pub(crate) fn sees_specs(&self) -> bool {
        !self.facts.specs.is_empty()
    }

    pub(crate) fn lay_out(
        &self,
        config: &Config,
        node: &NodeFacts,
        devices: &[Equipped],
        ledger: &Ledger,
    ) -> Vec<Layout> {
        let lay_out = |device: &Equipped| layout::lay_out(config, &self.host, node, device.clone());
        let mut layouts = Vec::from_iter(devices.iter().map(lay_out));
        let injector = Injector::new(&self.facts, &layouts, config.node.generate_cdi);
        layout::check(config, &injector, ledger, &mut layouts);
        layouts
    }

    pub(crate) fn cards(
        &self,
        config: &Config,
        layouts: Vec<Layout>,
        ledger: &Ledger,
    ) -> (Vec<Card>, Needs) {
        let injector = Injector::new(&self.facts, &layouts, config.node.generate_cdi);
        let listed = layouts.iter().filter(|layout| !ledger.listed(&layout.device).is_empty());
        let devices = listed.map(|layout| (&layout.device, &layout.kit));
        let needs = Needs {
            derived_spec: Spec::derived(&self.facts.specs, devices),
            report: InjectionReport { nvidia_names: injector.nvidia_names(), ..Default::default() },
            ..Needs::default()
        };
        let mut dealer =
            Dealer { config, host: &self.host, files_dir: &self.files_dir, injector, needs };
        let cards = layouts
            .into_iter()
            .map(|layout| dealer.card(ledger.listed(&layout.device), layout))
            .collect();
        (cards, dealer.needs)
    }
}

struct Dealer<'a> {
    config: &'a Config,
    host: &'a Host,
    files_dir: &'a str,
    injector: Injector<'a>,
    needs: Needs,
}

impl Dealer<'_> {
    fn card(&mut self, listed: &[Listed], layout: Layout) -> Card {
        let mut shares: Vec<Served> = Vec::new();
        for Listed { share, stage, .. } in listed {
            let is_alike =
                |it: &&Served| share.terms.cut == Cut::Ticket && it.share.terms == share.terms;
            let alike = shares.iter().rev().take(2).find(is_alike).map(|it| it.delivery.clone());
            let delivery = alike.unwrap_or_else(|| Arc::new(self.deliver(&layout, share)));
            shares.push(Served { share: share.clone(), stage: *stage, delivery });
        }
        let policy = layout
            .wanted()
            .and_then(<[Share]>::first)
            .map_or(layout.rule.policy, |it| it.terms.policy);
        let choice = self.injector.choose(policy.allocation, layout.device.vendor);
        Card { layout, choice, shares, foreign: None }
    }

    fn deliver(&mut self, layout: &Layout, share: &Share) -> Result<Injection, String> {
        let (device, cut) = (&layout.device, &share.terms.cut);
        let choice = self.injector.choose(share.terms.policy.allocation, device.vendor);
        let Provision { edits, files } =
            enforcer::provision(cut, self.host, device, self.files_dir);
        let mut quota = Injection { edits, ..Injection::default() };
        self.needs.files.extend(files);
        if matches!(cut, Cut::Slice(_)) && quota.edits != Edits::default() {
            let name = cdi::slice_name(share);
            self.needs
                .slices
                .entry(device.vendor)
                .or_default()
                .insert(name.clone(), quota.edits.clone());
            // Only what comes by CDI overrides a pod's `envFrom`. The plain edits stay beside the
            // name, so that the quota holds where the container runtime drops it.
            if choice.allocation() == Some(Handover::Cdi) && self.config.node.generate_cdi {
                self.needs.slice_specs.insert(device.vendor);
                quota.cdi_devices.insert(cdi::qualified(device.vendor, &name));
            }
        }
        let (report, resource) = (&mut self.needs.report, &share.terms.resource);
        match choice.method {
            Method::Runtime(dialect) => {
                report.by_runtime.insert(resource.clone());
                report.by_variable.extend(dialect.reads_variable().then(|| resource.clone()));
            }
            Method::DerivedSpec => self.needs.names_derived_spec = true,
            Method::OwnSpec if self.config.node.generate_cdi => {
                self.needs.device_specs.insert(device.vendor);
            }
            Method::OwnSpec => {
                return Err("no CDI spec names it, and `node.generateCdi` is false".to_owned());
            }
            _ => {}
        }
        let mut injection = self.injector.inject(&choice, layout, cut)?;
        injection.merge(&quota);
        Ok(injection)
    }
}
