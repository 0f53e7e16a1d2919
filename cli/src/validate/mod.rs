//! `validate` checks a configuration before it is applied, and says what it would change.

mod effects;
mod file;

use std::collections::BTreeSet;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt as _;
use kube::core::PartialObjectMeta;
use serde::Serialize;
use shardgate_core::config::Config;
use shardgate_core::status::PluginStatus;
use shardgate_core::text::some_of;

use self::effects::{Effect, EffectKind, effects};
use crate::cluster::{ClusterTarget, all};
use crate::exit::Exit;
use crate::input;
use crate::install::Install;
use crate::output::{self, BAD, GOOD, ODD, OutputFormat, PLAIN, Page};

#[derive(Debug, clap::Args)]
pub(crate) struct ValidateArgs {
    /// A configuration, or manifests with Shardgate's ConfigMap; - is standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,

    /// Check only the file, even if there is a cluster
    #[arg(long)]
    offline: bool,

    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: OutputFormat,
}

#[derive(Serialize)]
struct ConfigReport {
    valid: bool,
    /// The file's mistake, with its line.
    error: Option<String>,
    /// Absent if the file was not compared with a cluster.
    effects: Option<Vec<Effect>>,
}

pub(crate) async fn run(args: ValidateArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    let mut report = ConfigReport { valid: false, error: None, effects: None };
    let (name, bytes) = input::read(&args.filename)?;
    match file::parse(&name, &bytes).and_then(|config| check_models(&name, config)) {
        Err(mistake) => report.error = Some(mistake),
        Ok(_) if args.offline => {}
        Ok(config) => match compare(&config, target).await {
            Ok(effects) => report.effects = Some(effects),
            // A pipeline often has no cluster, but one that was named must answer.
            Err(error) if target.is_named() => return Err(error),
            Err(error) => output::complain("note", &format!("only the file is checked: {error:#}")),
        },
    }
    let is_rejected = report.effects.iter().flatten().any(|it| it.level == EffectKind::Rejected);
    report.valid = report.error.is_none() && !is_rejected;
    args.output.print(&report, ConfigReport::describe)?;
    Ok(Exit::finding_if(!report.valid))
}

/// The servers take such a rule, which then matches nothing. Its author cannot see why.
fn check_models(file: &str, config: Config) -> Result<Config, String> {
    for rule in &config.devices {
        if let Some(character) = rule.matcher.odd_character() {
            return Err(format!(
                "{file}: the `model` of the rule at line {} has the character U+{:04X}, so it matches \
                 no device; type it again",
                rule.line,
                u32::from(character)
            ));
        }
    }
    Ok(config)
}

async fn compare(proposed: &Config, target: &ClusterTarget) -> anyhow::Result<Vec<Effect>> {
    let install = Install::require(&target.connect().await?, target).await?;
    let nodes: Vec<PartialObjectMeta<Node>> = all(&install.client).await?;
    let plugins = install.pods::<PluginStatus>("plugin", None).await?;
    let labels = nodes.iter().map(|node| (node.name_any(), node.labels().clone())).collect();
    Ok(effects(&install.config_in_use().await?, proposed, &labels, &plugins))
}

impl ConfigReport {
    fn describe(&self, page: &mut Page) {
        for Effect { level, message, nodes } in self.effects.iter().flatten() {
            let mark = match level {
                EffectKind::Rejected => (BAD, "FAIL    "),
                EffectKind::Unknown => (ODD, "unknown "),
                EffectKind::Unused => (ODD, "unused  "),
                EffectKind::Change => (ODD, "change  "),
            };
            page.line([mark, (PLAIN, &subject(nodes)), (PLAIN, message)]);
        }
        match (&self.error, &self.effects) {
            (Some(mistake), _) => page.line([(BAD, "FAIL    "), (PLAIN, mistake)]),
            _ if !self.valid => {}
            (_, Some(effects)) if effects.is_empty() => {
                page.line([(GOOD, "ok      "), (PLAIN, "valid; nothing would change")])
            }
            _ => page.line([(GOOD, "ok      "), (PLAIN, "valid")]),
        }
    }
}

fn subject(nodes: &BTreeSet<String>) -> String {
    if nodes.is_empty() { String::new() } else { format!("{}: ", some_of(nodes)) }
}
