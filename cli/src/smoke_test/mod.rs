//! `smoke-test` runs a small pod for each resource on offer, and checks what that pod sees.
//!
//! `cases` decides what to try, `trial` runs one pod, and `verdict` judges what it reported.

mod cases;
mod pod;
mod trial;
mod verdict;

use anyhow::{Context as _, ensure};
use futures_util::{StreamExt as _, stream};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::Api;
use serde::Serialize;
use shardgate_core::dra::DRIVER;
use shardgate_core::text::count;
use shardgate_daemon::process::shutdown_token;

use self::cases::Trial;
use self::pod::Image;
use self::trial::Runner;
use self::verdict::{Grade, TrialVerdict};
use crate::cluster::{ClusterTarget, get};
use crate::device::check_node_name;
use crate::exit::Exit;
use crate::install::{DAEMON_SET, Install};
use crate::output::{self, BAD, GOOD, ODD, OutputFormat, PLAIN, Page};

const PARALLEL_PODS: usize = 16;

#[derive(Debug, clap::Args)]
pub(crate) struct SmokeTestArgs {
    /// Test only this node
    node: Option<String>,

    /// An image with `sh` and `sleep`, and for slices a full glibc [default: the plugin's, which the nodes already have]
    #[arg(long, value_name = "IMAGE")]
    image: Option<String>,

    /// How long a pod may take to start
    #[arg(long, default_value = "2m", value_name = "DURATION")]
    timeout: humantime::Duration,

    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: OutputFormat,
}

#[derive(Serialize)]
struct TrialRow {
    node: String,
    resource: String,
    #[serde(flatten)]
    verdict: TrialVerdict,
}

pub(crate) async fn run(args: SmokeTestArgs, target: &ClusterTarget) -> anyhow::Result<Exit> {
    args.node.as_deref().map_or(Ok(()), check_node_name)?;
    let install = Install::require(&target.connect().await?, target).await?;
    let namespace = target.own_namespace(&install.client);
    ensure!(
        namespace != install.namespace,
        "the webhook skips {namespace}, so its pods would not be like your users'; choose another with -n"
    );
    let plugins = install.pods("plugin", args.node.as_deref()).await?;
    let place = args.node.as_deref().unwrap_or("any node");
    ensure!(!plugins.is_empty(), "no plugin runs on {place}; `kubectl shardgate doctor` says why");
    let cases = Vec::from_iter(plugins.iter().flat_map(cases::of_node));
    ensure!(
        !cases.is_empty(),
        "nothing is on offer on {place}; `kubectl shardgate doctor` says why"
    );

    let image = match args.image {
        Some(name) => Image::Other(name),
        None => Image::Ours(plugin_image(&install).await?),
    };
    let interrupted = shutdown_token()?;
    let runner =
        Runner { install: &install, namespace, image, timeout: args.timeout.into(), interrupted };
    output::progress(&format!(
        "Testing {} with pods in {namespace}",
        count(cases.len(), "resource")
    ));
    let mut rows = run_all(&runner, cases).await;
    ensure!(!runner.interrupted.is_cancelled(), "interrupted; the test pods were deleted");

    rows.sort_by(|a, b| (&a.node, &a.resource).cmp(&(&b.node, &b.resource)));
    args.output.print(&rows, |rows, page| describe(rows, page))?;
    Ok(Exit::finding_if(rows.iter().any(|row| row.verdict.result == Grade::Failed)))
}

async fn plugin_image(install: &Install) -> anyhow::Result<String> {
    let daemon_sets = Api::<DaemonSet>::namespaced(install.client.clone(), &install.namespace);
    let found = get(daemon_sets, DAEMON_SET).await?;
    let image = found.and_then(|it| it.spec?.template.spec?.containers.into_iter().next()?.image);
    image.context("cannot find the plugin's image; name one with --image")
}

async fn run_all(runner: &Runner<'_>, cases: Vec<Trial>) -> Vec<TrialRow> {
    let total = cases.len();
    let run = async |Trial { node, resource, plan }| {
        let verdict = match plan {
            Ok(paths) => runner.run(&node, &resource, &paths).await?,
            Err(verdict) => verdict,
        };
        Some(TrialRow { node, resource, verdict })
    };
    let mut rows = Vec::new();
    // Slices come last, because a device stays reserved for a while after them.
    let (last, first): (Vec<_>, _) = cases.into_iter().partition(|case| case.resource == DRIVER);
    let round = |cases| stream::iter(cases).map(&run).buffer_unordered(PARALLEL_PODS);
    let mut running = round(first).chain(round(last));
    while let Some(finished) = running.next().await {
        let Some(row) = finished else { continue };
        let done = rows.len() + 1;
        let result = row.verdict.result;
        output::progress(&format!("[{done}/{total}] {} {}: {result}", row.node, row.resource));
        rows.push(row);
    }
    rows
}

fn describe(rows: &[TrialRow], page: &mut Page) {
    let mut table = vec![["NODE", "RESOURCE", "RESULT", "DETAIL"].map(|it| (PLAIN, it.to_owned()))];
    let mut remedies = Vec::new();
    for TrialRow { node, resource, verdict: TrialVerdict { result, detail, remedy } } in rows {
        let style = match result {
            Grade::Passed => GOOD,
            Grade::Skipped => ODD,
            Grade::Failed => BAD,
        };
        let cells =
            [(PLAIN, node.as_str()), (PLAIN, resource), (style, result.as_str()), (PLAIN, detail)];
        table.push(cells.map(|(style, text)| (style, text.to_owned())));
        remedies.extend(remedy.iter().map(|remedy| format!("{node}, {resource}: {remedy}")));
    }
    page.table(&table);
    if !remedies.is_empty() {
        page.line([]);
    }
    remedies.iter().for_each(|remedy| page.line([(PLAIN, remedy.as_str())]));
}
