//! `explain`: what the webhook would do to a pod, decided by the webhook's own code.

mod diff;
mod input;
mod place;
mod setting;
mod spelling;

use std::path::PathBuf;

use serde_json::{Value, json};
use shardgate_webhook::mutation::{Mutation, Subject, mutate};
use shardgate_webhook::pod::Pod;

use self::input::Object;
use self::setting::Setting;
use crate::cluster::Target;
use crate::outcome::Outcome;
use crate::output::{self, BAD, BOLD, Format, ODD, PLAIN, Page};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Pods or workloads, in YAML or JSON; - is standard input
    #[arg(short, long = "filename", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// A configuration file, in place of the cluster's
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Ask no cluster, and assume that every mapped RuntimeClass exists
    #[arg(long)]
    offline: bool,

    /// json and yaml print the objects as they would be changed
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Format,
}

enum Verdict {
    /// The webhook never sees the object, for this reason.
    Unseen(String),
    Refused(String),
    /// It is admitted, with one mutation for each of its pods.
    Admitted(Vec<Mutation>),
}

struct Case {
    object: Object,
    verdict: Verdict,
    after: Value,
}

pub(crate) async fn run(args: Args, target: &Target) -> anyhow::Result<Outcome> {
    let mut objects = Vec::new();
    for file in &args.files {
        objects.extend(input::read(file)?);
    }
    let setting = match args.offline {
        true => Setting::offline(args.config.as_deref(), target)?,
        false => Setting::of_cluster(args.config.as_deref(), target).await?,
    };
    let cases = objects.into_iter().map(|object| judge(&setting, object));
    let cases = cases.collect::<anyhow::Result<Vec<Case>>>()?;
    let is_refused = |case: &Case| matches!(case.verdict, Verdict::Refused(_));
    if args.output != Format::Text {
        cases.iter().for_each(print_remarks);
    }
    let admitted = Vec::from_iter(cases.iter().filter(|it| !is_refused(it)).map(|it| &it.after));
    let document = match (&cases[..], &admitted[..]) {
        ([_], [only]) => (*only).clone(),
        _ => json!({"apiVersion": "v1", "kind": "List", "items": admitted}),
    };
    args.output.print(&document, |_, page| cases.iter().for_each(|case| describe(case, page)))?;
    Ok(Outcome::finding_if(cases.iter().any(is_refused)))
}

fn judge(setting: &Setting, object: Object) -> anyhow::Result<Case> {
    let mut after = object.value.clone();
    let namespace = object.namespace().unwrap_or(&setting.namespace);
    let review = |(_, pod): &(String, Pod)| {
        mutate(&setting.config, &setting.cluster, namespace, pod, Subject::NewPod)
    };
    let verdict = match setting.why_unseen(namespace) {
        _ if object.pods.is_empty() => Verdict::Unseen("it holds no pod template".to_owned()),
        Some(why) => Verdict::Unseen(why),
        None => match object.pods.iter().map(review).collect() {
            Ok(mutations) => Verdict::Admitted(mutations),
            Err(denial) => Verdict::Refused(denial.to_string()),
        },
    };
    if let Verdict::Admitted(mutations) = &verdict {
        for ((place, _), mutation) in object.pods.iter().zip(mutations) {
            let pod = after.pointer_mut(place);
            pod.map(|pod| mutation.patch.apply(pod)).transpose()?;
        }
    }
    Ok(Case { object, verdict, after })
}

fn describe(case: &Case, page: &mut Page) {
    let (style, words) = match &case.verdict {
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
        // A warning that only announces a change has been shown as its reason.
        let is_shown = |warning: &str| mutation.changes.iter().any(|it| it.reason == warning);
        for warning in warnings(mutation).filter(|it| !is_shown(it)) {
            page.line([(ODD, "  warning: "), (PLAIN, warning)]);
        }
    }
}

/// JSON and YAML output has no place for refusals and warnings, so they go to standard error.
fn print_remarks(Case { object, verdict, .. }: &Case) {
    let about = |text: &str| format!("{}: {text}", object.title());
    match verdict {
        Verdict::Unseen(_) => {}
        Verdict::Refused(why) => output::complain("refused", &about(why)),
        Verdict::Admitted(all) => {
            all.iter().flat_map(warnings).for_each(|it| output::complain("warning", &about(it)))
        }
    }
}

fn warnings(mutation: &Mutation) -> impl Iterator<Item = &str> {
    mutation.warnings.iter().map(|it| it.trim_start_matches("shardgate: "))
}
