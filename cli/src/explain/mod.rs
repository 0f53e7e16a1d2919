//! `explain`: what the webhook would do to a pod, decided by the webhook's own code. For a pod
//! that already exists, see `live`.

mod bounded;
mod diff;
mod input;
mod live;
mod place;
mod report;
mod setting;
mod spelling;
mod workload;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context as _, bail, ensure};
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use kube::api::ObjectMeta;
use serde::Deserialize as _;
use serde_json::{Value, json};
use shardgate_admission::{Context, Denial, Mutation, Subject, mutate};
use shardgate_core::config::AdmissionMode;
use shardgate_core::vendor::Vendor;

pub(crate) use self::input::{Object, read};
pub(crate) use self::setting::Setting;
use crate::cluster::{ClusterTarget, Selection};
use crate::exit::Exit;
use crate::output::{self, BAD, BOLD, ODD, OutputFormat, PLAIN, Page};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A pod or workload, such as deploy/web [default: the namespace's accelerator pods]
    #[arg(value_name = "KIND/NAME", conflicts_with_all = ["files", "selector"])]
    object: Vec<String>,

    #[command(flatten)]
    selection: Selection,

    /// Pods or workloads, in YAML or JSON; - is standard input
    #[arg(short, long = "filename", conflicts_with = "selector", value_name = "FILE")]
    files: Vec<PathBuf>,

    /// A configuration file, in place of the cluster's
    #[arg(long, requires = "files", conflicts_with = "object", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Ask no cluster, and assume that every mapped RuntimeClass exists
    #[arg(long, requires = "files", conflicts_with = "object")]
    offline: bool,

    /// With -f, json and yaml print the objects as they would be changed
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: OutputFormat,
}

enum Verdict {
    /// The webhook never sees the object, for this reason.
    Unseen(String),
    Refused(Denial),
    /// We cannot tell what pod will come of it, for this reason.
    Unread(String),
    /// It is admitted, with one mutation for each of its pods.
    Admitted(Vec<Mutation>),
}

struct Case<'a> {
    object: &'a Object,
    verdict: Verdict,
    after: Value,
    /// The requests that no `dynamic` device serves, though their vendor has such devices.
    undynamic: BTreeSet<String>,
}

pub(crate) async fn run(args: Args, target: &ClusterTarget) -> anyhow::Result<Exit> {
    if args.files.is_empty() {
        return live::run(&args.object, &args.selection, args.output, target).await;
    }
    let mut objects = Vec::new();
    for file in &args.files {
        objects.extend(input::read(file)?);
    }
    let setting = match args.offline {
        true => Setting::offline(args.config.as_deref(), target)?,
        false => Setting::of_cluster(args.config.as_deref(), target).await?,
    };
    let mut cases = Vec::new();
    for object in &objects {
        cases.push(Case::new(&setting, object, judge(&setting, object, &objects).await?)?);
    }
    let is_refused = |case: &Case<'_>| matches!(case.verdict, Verdict::Refused(_));
    if !args.output.is_for_people() {
        cases.iter().for_each(print_remarks);
    }
    // Only a part has been kept of a pod that is too large.
    let admitted = cases.iter().filter(|it| !is_refused(it) && it.object.too_large.is_none());
    let admitted = Vec::from_iter(admitted.map(|it| &it.after));
    let document = match (&cases[..], &admitted[..]) {
        ([_], [only]) => (*only).clone(),
        _ => json!({"apiVersion": "v1", "kind": "List", "items": admitted}),
    };
    args.output.print(&document, |_, page| cases.iter().for_each(|case| describe(case, page)))?;
    let is_read = |case: &Case<'_>| !matches!(case.verdict, Verdict::Unread(_));
    ensure!(cases.iter().all(is_read), "not every object could be explained");
    Ok(Exit::finding_if(cases.iter().any(is_refused)))
}

async fn judge(setting: &Setting, object: &Object, input: &[Object]) -> anyhow::Result<Verdict> {
    let name = object.namespace().unwrap_or(&setting.namespace);
    if let Some(why) = setting.why_unseen(name) {
        return Ok(Verdict::Unseen(why));
    }
    let namespace = setting.with_labels(name);
    if let Some(denial) = &object.too_large {
        let rules = setting.config.admission.rules_in(namespace);
        return Ok(match rules.map(|rules| rules.mode) {
            Some(AdmissionMode::Audit) => {
                Verdict::Unseen(format!("audit mode only warns: {denial}"))
            }
            _ => Verdict::Refused(denial.clone()),
        });
    }
    let mut mutations = Vec::new();
    for (_, pod) in &object.pods {
        let templates = setting.templates(name, pod, input).await?;
        if let Some(missing) = setting.missing_template(pod, &templates) {
            let why = format!("the ResourceClaimTemplate {missing} is not there; give it with -f");
            return Ok(Verdict::Unread(why));
        }
        let context = Context::new(&setting.config, &setting.cluster, namespace, pod);
        match context.map(|context| mutate(&context, Subject::NewPod, &templates)).transpose() {
            Ok(mutation) => mutations.push(mutation.unwrap_or_default()),
            Err(denial) => return Ok(Verdict::Refused(denial)),
        }
    }
    Ok(match object.unread_request() {
        Some(place) => Verdict::Unread(format!(
            "{} is in no pod template, and only its controller knows what pod it makes; create it, \
             and run `explain KIND/NAME`",
            diff::dotted(&object.value, &place)
        )),
        None if mutations.is_empty() => Verdict::Unseen("it holds no pod template".to_owned()),
        None => Verdict::Admitted(mutations),
    })
}

impl Setting {
    /// The one pod or pod template among these objects, as admission would leave it.
    pub(crate) async fn admit_only_pod(
        &self,
        objects: &[Object],
    ) -> anyhow::Result<Result<Pod, Denial>> {
        let with_pods = objects.iter().filter(|it| !it.pods.is_empty() || it.too_large.is_some());
        let [object] = Vec::from_iter(with_pods)[..] else { bail!("give one pod or workload") };
        ensure!(object.pods.len() < 2, "{} has several pod templates; give one", object.title());
        let case = Case::new(self, object, judge(self, object, objects).await?)?;
        match case.verdict {
            Verdict::Refused(denial) => return Ok(Err(denial)),
            Verdict::Unread(why) => bail!("{} {}", object.title(), unread(&why)),
            Verdict::Unseen(_) | Verdict::Admitted(_) => {}
        }
        let template = object.pods.first().and_then(|(place, _)| case.after.pointer(place));
        let PodTemplateSpec { metadata, spec } =
            PodTemplateSpec::deserialize(template.context("the pod is too large")?)?;
        let namespace = Some(object.namespace().unwrap_or(&self.namespace).to_owned());
        let metadata = ObjectMeta { namespace, ..metadata.unwrap_or_default() };
        Ok(Ok(Pod { metadata, spec, status: None }))
    }
}

impl<'a> Case<'a> {
    fn new(setting: &Setting, object: &'a Object, verdict: Verdict) -> anyhow::Result<Self> {
        let mut after = object.value.clone();
        let mut undynamic = BTreeSet::new();
        if let Verdict::Admitted(mutations) = &verdict {
            for ((place, _), mutation) in object.pods.iter().zip(mutations) {
                after.pointer_mut(place).map(|pod| mutation.patch.apply(pod)).transpose()?;
                undynamic.extend(mutation.resources.iter().cloned());
            }
        }
        undynamic.retain(|name| {
            Vendor::of_resource(name).is_some_and(|vendor| {
                setting.config.is_dynamic_for(vendor)
                    && *name != setting.config.dynamic_resource(vendor)
            })
        });
        Ok(Self { object, verdict, after, undynamic })
    }
}

fn describe(case: &Case<'_>, page: &mut Page) {
    let (style, words) = match &case.verdict {
        Verdict::Unread(why) => {
            return page.line([(BOLD, &*case.object.title()), (ODD, " "), (ODD, &unread(why))]);
        }
        Verdict::Unseen(why) => (PLAIN, format!("unchanged, since {why}")),
        Verdict::Refused(why) => (BAD, format!("refused: {why}")),
        Verdict::Admitted(_) if case.after == case.object.value => (PLAIN, "unchanged".to_owned()),
        Verdict::Admitted(_) => (PLAIN, "changed".to_owned()),
    };
    page.line([(BOLD, &*case.object.title()), (PLAIN, " would be "), (style, &words)]);
    let Verdict::Admitted(mutations) = &case.verdict else { return };
    for ((place, _), mutation) in case.object.pods.iter().zip(mutations) {
        if !mutation.patch.is_empty() {
            diff::describe(&case.object.value, &case.after, place, &mutation.changes, page);
        }
        for warning in &mutation.remarks {
            page.line([(ODD, "  warning: "), (PLAIN, warning)]);
        }
    }
    for name in &case.undynamic {
        let note =
            format!("  {name} goes only to the nodes that list it, and not to dynamic devices");
        page.line([(PLAIN, &*note)]);
    }
}

/// JSON and YAML output has no place for refusals and warnings, so they go to standard error.
fn print_remarks(Case { object, verdict, .. }: &Case<'_>) {
    let about = |text: &str| format!("{}: {text}", object.title());
    match verdict {
        Verdict::Unseen(_) => {}
        Verdict::Unread(why) => output::complain("warning", &about(&unread(why))),
        Verdict::Refused(why) => output::complain("refused", &about(&why.to_string())),
        Verdict::Admitted(all) => all
            .iter()
            .flat_map(Mutation::warnings)
            .for_each(|it| output::complain("warning", &about(it))),
    }
}

fn unread(why: &str) -> String {
    format!("cannot be explained: {why}")
}
