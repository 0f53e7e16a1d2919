//! `explain KIND/NAME`: gathers what is known of pods that were submitted.
//!
//! The stock `view` role is enough, and then a tenant learns nothing of others. The planner's Events
//! stand in for the Nodes, which such a user may not read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, ensure};
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt as _};
use shardgate_core::problem::Problem;
use shardgate_core::text::some_of;
use shardgate_planner::fit::Verdict;

use super::report::{Report, phase, time_of};
use super::workload::{Ancestry, Named, controller};
use crate::cluster::{ClusterTarget, Selection, api_in, get, is_forbidden, list};
use crate::exit::Exit;
use crate::output::{OutputFormat, PLAIN, Page};
use crate::{own, scheduling, snapshot};

/// Explains the named object, or else the accelerator pods that `selection` has.
pub(super) async fn run(
    words: &[String],
    selection: &Selection,
    format: OutputFormat,
    target: &ClusterTarget,
) -> anyhow::Result<Exit> {
    let named = if words.is_empty() { None } else { Some(Named::parse(words)?) };
    ensure!(named.is_none() || !target.all_namespaces, "a name needs one namespace; leave out -A");
    let client = target.connect().await?;
    let scope = target.own_or_all(&client);
    let namespace = scope.unwrap_or_default();
    let reports = match &named {
        Some(named) if named.is_pod() => {
            let report = of_name(&client, namespace, &named.name).await?;
            let subject = format!("pod/{}", report.pod);
            format.print(&report, |report, page| report.describe((&subject, "is"), true, page))?;
            return Ok(Exit::finding_if(report.cause.is_some()));
        }
        Some(named) => of_workload(&client, namespace, named).await?,
        None => {
            let mut pods = list(api_in(&client, scope), selection.params()).await?;
            pods.retain(scheduling::asks_for_devices);
            of_pods(&client, scope, &pods).await?
        }
    };
    format.print(&reports, |reports, page| match &named {
        Some(named) if reports.is_empty() => {
            page.line([(PLAIN, &*format!("{named} has no pods."))])
        }
        None if reports.is_empty() => page.line([(PLAIN, "No such pod asks for an accelerator.")]),
        _ => describe(reports, scope.is_none(), format == OutputFormat::Wide, page),
    })?;
    Ok(Exit::finding_if(reports.iter().any(|report| report.cause.is_some())))
}

async fn of_name(client: &Client, namespace: &str, name: &str) -> anyhow::Result<Report> {
    let missing = || format!("there is no pod {name} in the namespace {namespace}");
    if let Some(pod) = get(Api::<Pod>::namespaced(client.clone(), namespace), name).await? {
        return of_pods(client, Some(namespace), &[pod]).await?.pop().with_context(missing);
    }
    let is_about = |event: &Event| {
        let owner = event.involved_object.name.as_deref().unwrap_or_default();
        // A ReplicaSet's name is its Deployment's and a hash.
        owner == name
            || owner.rsplit_once('-').is_some_and(|(deployment, _)| deployment == name)
            || event.message.as_ref().is_some_and(|it| it.contains(&format!("\"{name}\"")))
    };
    let budgets = own::budgets(client, namespace).await?;
    let problem = match refusals(client, namespace).await?.into_iter().find(is_about) {
        Some(event) => of_refusal(event),
        None => {
            ensure!(!budgets.is_empty(), missing());
            Problem::new(
                (),
                "no such pod exists, and no controller has tried to create it",
                "check the name; if you created it yourself, one of these quotas may have refused it",
            )
        }
    };
    Ok(Report::of_missing(namespace, name, problem, &budgets))
}

async fn of_workload(
    client: &Client,
    namespace: &str,
    named: &Named,
) -> anyhow::Result<Vec<Report>> {
    let object = named.get(client, namespace).await?;
    let mut ancestry = Ancestry::new(client, namespace);
    let mut pods = Vec::new();
    for pod in list(api_in::<Pod>(client, Some(namespace)), ListParams::default()).await? {
        if ancestry.leads_to(controller(pod.owner_references()), named).await {
            pods.push(pod);
        }
    }
    let mut problem = None;
    if object.as_ref().is_some_and(|object| object.data["spec"]["suspend"] == true) {
        let remedy = "wait for the queue that holds it, or set `suspend: false`";
        problem = Some(Problem::new((), format!("{named} is suspended"), remedy));
    }
    // A refusal is over once a later pod has been stored.
    let newest = pods.iter().filter_map(Pod::creation_timestamp).max().map(|time| time.0);
    for event in refusals(client, namespace).await? {
        let is_current = problem.is_none() && time_of(&event) >= newest;
        if is_current && ancestry.leads_to(subject_of(&event), named).await {
            problem = Some(of_refusal(event));
        }
    }
    let mut reports = of_pods(client, Some(namespace), &pods).await?;
    if let Some(problem) = problem {
        let budgets = own::budgets(client, namespace).await?;
        reports.push(Report::of_missing(
            namespace,
            &format!("{}-*", named.name),
            problem,
            &budgets,
        ));
    }
    ensure!(
        object.is_some() || !reports.is_empty(),
        "no pod in the namespace {namespace} belongs to {named}; check its kind and its name"
    );
    Ok(reports)
}

async fn of_pods(
    client: &Client,
    scope: Option<&str>,
    pods: &[Pod],
) -> anyhow::Result<Vec<Report>> {
    let pending = Vec::from_iter(pods.iter().filter(|pod| phase(pod) == "Pending"));
    let fields = match pending[..] {
        [] => None,
        [only] => Some(format!("involvedObject.uid={}", only.uid().unwrap_or_default())),
        _ => Some("involvedObject.kind=Pod".to_owned()),
    };
    let mut events: Vec<Event> = Vec::new();
    if let Some(fields) = fields {
        events = list(api_in(client, scope), ListParams::default().fields(&fields)).await?;
    }
    let mut by_uid = BTreeMap::<_, Vec<_>>::new();
    for event in &events {
        by_uid.entry(&event.involved_object.uid).or_default().push(event);
    }
    let mut verdicts = verdicts(client, pending).await?;
    let report = |pod: &Pod| {
        let events = by_uid.get(&pod.metadata.uid).map_or(&[][..], Vec::as_slice);
        Report::of_pod(pod, events, verdicts.remove(&pod.metadata.uid))
    };
    Ok(pods.iter().map(report).collect())
}

/// By UID. It is empty for a user who may not read the whole cluster.
async fn verdicts(
    client: &Client,
    mut pods: Vec<&Pod>,
) -> anyhow::Result<BTreeMap<Option<String>, Verdict>> {
    pods.retain(|pod| scheduling::node_of(pod).is_none() && scheduling::asks_for_devices(pod));
    if pods.is_empty() {
        return Ok(BTreeMap::new());
    }
    let snapshot = match snapshot::whole(client).await {
        Err(error) if is_forbidden(&error) => return Ok(BTreeMap::new()),
        other => other?,
    };
    let uids = pods.iter().map(|pod| pod.metadata.uid.clone());
    Ok(uids.zip(scheduling::verdicts(&snapshot, &pods)).collect())
}

/// The Events by which controllers tell of pods that were refused, the latest first.
async fn refusals(client: &Client, namespace: &str) -> anyhow::Result<Vec<Event>> {
    let failed = ListParams::default().fields("reason=FailedCreate");
    let mut events: Vec<Event> = list(api_in(client, Some(namespace)), failed).await?;
    events.sort_by_key(|event| std::cmp::Reverse(time_of(event)));
    Ok(events)
}

fn of_refusal(event: Event) -> Problem<()> {
    let message = event.message.unwrap_or_default();
    let remedy = if message.contains("exceeded quota") {
        "ask for no more than the quota has left, or end other pods of this namespace"
    } else {
        "correct the workload's pod template"
    };
    Problem::new((), message, remedy)
}

fn subject_of(event: &Event) -> Option<OwnerReference> {
    let object = event.involved_object.clone();
    Some(OwnerReference {
        api_version: object.api_version?,
        kind: object.kind?,
        name: object.name?,
        uid: object.uid?,
        ..OwnerReference::default()
    })
}

/// Pods that wait for one reason share a paragraph, unless the output `is_wide`.
fn describe(reports: &[Report], names_namespaces: bool, is_wide: bool, page: &mut Page) {
    // What is wrong comes last, where a terminal still shows it.
    let mut groups = Vec::<(&Report, BTreeSet<String>)>::new();
    for report in reports {
        let prefix = if names_namespaces { &report.namespace } else { "pod" };
        let name = format!("{prefix}/{}", report.pod);
        if report.cause.is_none() {
            report.describe((&name, "is"), is_wide, page);
            continue;
        }
        match groups.iter_mut().rfind(|(first, _)| !is_wide && first.is_like(report)) {
            Some((_, names)) => drop(names.insert(name)),
            None => groups.push((report, [name].into())),
        }
    }
    for (report, names) in groups {
        let verb = if names.len() == 1 { "is" } else { "are" };
        report.describe((&some_of(&names), verb), is_wide, page);
    }
}
