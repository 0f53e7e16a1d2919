//! Turns layouts and the ledger into cards, and says which files their answers refer to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardgate_core::config::{Config, Handover};
use shardgate_core::vendor::Vendor;

use crate::card::{Card, Served};
use crate::cdi::{self, Survey};
use crate::edits::{Edits, Equipped};
use crate::enforcer::{self, Files, Provision};
use crate::handover::{Delivery, Route, Router};
use crate::host::Host;
use crate::layout::{self, Cut, Layout, Share};
use crate::node::NodeFacts;
use crate::relayout::{Ledger, Listed};

pub(crate) struct Planner {
    pub(crate) host: Host,
    survey: Survey,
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
}

impl Planner {
    pub(crate) fn new(host: Host, cdi_dir: PathBuf, files_dir: &Path) -> Self {
        let survey = Survey::new(vec![host.locate("/etc/cdi"), cdi_dir]);
        Self { files_dir: host.host_path(files_dir), host, survey }
    }

    /// Whether some other tool has written a CDI spec for an accelerator.
    pub(crate) fn sees_specs(&mut self) -> bool {
        !self.survey.current().0.is_empty()
    }

    pub(crate) fn lay_out(
        &mut self,
        config: &Config,
        node: &NodeFacts,
        devices: &[Equipped],
        ledger: &Ledger,
    ) -> Vec<Layout> {
        let lay_out = |device: &Equipped| layout::lay_out(config, &self.host, node, device.clone());
        let mut layouts = Vec::from_iter(devices.iter().map(lay_out));
        let router = Router::new(self.survey.current(), node, &layouts);
        layout::check(config, &router, ledger, &mut layouts);
        layouts
    }

    pub(crate) fn cards(
        &mut self,
        config: &Config,
        node: &NodeFacts,
        layouts: Vec<Layout>,
        ledger: &Ledger,
    ) -> (Vec<Card>, Needs) {
        let router = Router::new(self.survey.current(), node, &layouts);
        let mut dealer = Dealer {
            config,
            host: &self.host,
            files_dir: &self.files_dir,
            router,
            needs: Needs::default(),
        };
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
    router: Router<'a>,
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
        let choice = self.router.choose(policy.allocation, layout.device.vendor);
        Card { layout, choice, shares, foreign: None }
    }

    fn deliver(&mut self, layout: &Layout, share: &Share) -> Result<Delivery, String> {
        let (device, cut) = (&layout.device, &share.terms.cut);
        let route = self.router.choose(share.terms.policy.allocation, device.vendor).route;
        let Provision { edits, files } =
            enforcer::provision(cut, self.host, device, self.files_dir);
        let mut extra = Delivery { edits, ..Delivery::default() };
        self.needs.files.extend(files);
        if matches!(cut, Cut::Slice(_)) && extra.edits != Edits::default() {
            let name = cdi::slice_name(share);
            self.needs
                .slices
                .entry(device.vendor)
                .or_default()
                .insert(name.clone(), extra.edits.clone());
            // Only what comes by CDI overrides a pod's `envFrom`.
            if route.handover() == Handover::Cdi && self.config.node.generate_cdi {
                self.needs.slice_specs.insert(device.vendor);
                extra = Delivery {
                    cdi_devices: [cdi::qualified(device.vendor, &name)].into(),
                    ..Delivery::default()
                };
            }
        }
        if route == Route::OwnSpec {
            self.needs.device_specs.insert(device.vendor);
            if !self.config.node.generate_cdi {
                return Err("no CDI spec names it, and `node.generateCdi` is false".to_owned());
            }
        }
        let mut delivery =
            self.router.deliver(route, layout, cut).map_err(|lack| lack.to_string())?;
        delivery.merge(&extra);
        Ok(delivery)
    }
}
