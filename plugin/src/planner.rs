//! Reads the node, plans, and writes the files that the plan's answers will refer to.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::anyhow;
use shardgate_core::config::{Config, Mode};
use shardgate_daemon::file;

use crate::cdi::{Spec, Survey};
use crate::device::Device;
use crate::edits;
use crate::handover::Route;
use crate::health::Health;
use crate::host::Host;
use crate::node::NodeFacts;
use crate::plan::{Card, plan};
use crate::state::Memory;

pub(crate) struct Planner {
    pub(crate) config: Config,
    config_path: Option<PathBuf>,
    pub(crate) host: Host,
    cdi_dir: PathBuf,
    survey: Survey,
}

impl Planner {
    pub(crate) fn new(
        config_path: Option<PathBuf>,
        host: Host,
        cdi_dir: PathBuf,
    ) -> anyhow::Result<Self> {
        let config = file::load_config(config_path.as_deref())?;
        let survey = Survey::new(vec![host.locate("/etc/cdi"), cdi_dir.clone()]);
        Ok(Self { config, config_path, host, cdi_dir, survey })
    }

    /// Whether the plan can depend on what the API server says of the node.
    pub(crate) fn needs_node(&mut self) -> bool {
        self.config.matches_node_labels() || !self.survey.current().0.is_empty()
    }

    pub(crate) fn plan(
        &mut self,
        devices: Vec<Device>,
        health: &mut Health,
        node: &NodeFacts,
    ) -> anyhow::Result<Vec<Card>> {
        let mut devices = edits::equip(&self.host, devices);
        for (device, kit) in &mut devices {
            health.judge(device, kit, self.config.node.quiet_period, Instant::now());
        }
        plan(&self.config, devices, self.survey.current(), node).map_err(|error| {
            match self.config_path.as_ref().filter(|_| error.line.is_some()) {
                Some(path) => anyhow!(error.in_file(path.display())),
                None => anyhow!(error.cause),
            }
        })
    }

    /// Writes the specs that are or were in use. Cards whose spec is missing become undeliverable.
    pub(crate) fn write_specs(&self, cards: &mut [Card], memory: &mut Memory) {
        let uses_spec =
            |card: &Card| card.choice.route == Route::OwnSpec && card.rule.mode != Mode::Hidden;
        memory
            .cdi_vendors
            .extend(cards.iter().filter(|it| uses_spec(it)).map(|it| it.device.vendor));
        for (vendor, spec) in Spec::per_vendor(cards.iter().map(|it| (&it.device, &it.kit))) {
            if !self.config.node.generate_cdi || !memory.cdi_vendors.contains(&vendor) {
                continue;
            }
            let path = spec.path_in(&self.cdi_dir);
            match file::write_json(&path, &spec) {
                Ok(false) => {}
                Ok(true) => tracing::info!(path = %path.display(), "wrote a CDI spec"),
                Err(error) => {
                    let affected =
                        cards.iter_mut().filter(|it| it.device.vendor == vendor && uses_spec(it));
                    affected.for_each(|card| card.delivery = Err(error.to_string()));
                }
            }
        }
    }
}
