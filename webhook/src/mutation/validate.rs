//! Judges the pod that is about to be stored, whoever changed it after us.
//!
//! It runs the mutations again, so the two cannot drift apart. They leave nothing for a second
//! pass, so whatever they would still change was put there by someone else.

use shardgate_core::config::{AdmissionMode, Config, Namespace};
use shardgate_core::pod::CHANGES;
use shardgate_core::text::quoted;

use super::ways_in::Coverage;
use super::{Change, ChangeKind, Subject, is_accelerator_pod, mutate_in};
use crate::admission::{Context, Draft};
use crate::cluster::Cluster;
use crate::pod::Pod;

const UNGUARDED: &str = "unguarded";
const MAX_REASONS: usize = 5;

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    /// It has warnings only in audit mode.
    Admit {
        warnings: Vec<String>,
    },
    Refuse {
        code: &'static str,
        message: String,
    },
}

pub(crate) fn new_pod_or_containers(
    config: &Config,
    cluster: &Cluster,
    namespace: Namespace<'_>,
    pod: &Pod,
    subject: Subject<'_>,
) -> Verdict {
    let mutation = match mutate_in(config, cluster, namespace, pod, subject).0 {
        Ok(mutation) => mutation,
        Err(denial) => return Verdict::Refuse { code: denial.code(), message: denial.to_string() },
    };
    let rules = config.admission.rules_in(namespace);
    if rules.is_some_and(|it| it.mode == AdmissionMode::Audit) {
        // The API server drops those that the mutating call has already sent.
        return Verdict::Admit { warnings: mutation.warnings };
    }
    // The mutating call fails open, and a pod that missed it lacks more than its guards. Forging
    // the annotation cannot excuse a guard.
    let context = Context::new(config, cluster, namespace, pod);
    let was_mutated =
        pod.annotation(CHANGES).is_some() && context.is_some_and(|it| is_accelerator_pod(&it));
    let open = mutation.changes.iter().filter(|change| !was_mutated || guards_a_device(change));
    let reasons =
        Vec::from_iter(open.take(MAX_REASONS).map(|it| format!("{} ({})", it.reason, it.path)));
    if reasons.is_empty() {
        return Verdict::Admit { warnings: Vec::new() };
    }
    let message = format!(
        "the pod missed Shardgate's mutation, or another webhook changed it afterwards. Shardgate \
         would have: {}. Try again; if that fails, write that part into the pod yourself, or ask an \
         administrator to run `kubectl shardgate doctor`, and to give any such webhook's \
         configuration a name that sorts before `shardgate`",
        reasons.join("; ")
    );
    Verdict::Refuse { code: UNGUARDED, message }
}

/// Only what the update itself adds is judged, so a pod that exists can always be edited and deleted.
pub(crate) fn update(
    config: &Config,
    cluster: &Cluster,
    namespace: Namespace<'_>,
    (before, pod): (&Pod, &Pod),
) -> Verdict {
    let admit = Verdict::Admit { warnings: Vec::new() };
    let Some(context) = Context::new(config, cluster, namespace, before) else { return admit };
    let draft = Draft::new(before.containers());
    let coverage = Coverage::of(&context, &draft, is_accelerator_pod(&context));
    let mut keys = coverage.device_annotations(&context, pod).into_iter();
    let Some(key) = keys.find(|key| pod.annotation(key) != before.annotation(key)) else {
        return admit;
    };
    let message = format!(
        "the annotation {} would add devices when a container restarts; leave it out",
        quoted(key)
    );
    match context.rules.mode {
        AdmissionMode::Enforce => Verdict::Refuse { code: UNGUARDED, message },
        AdmissionMode::Audit => {
            Verdict::Admit { warnings: vec![format!("shardgate: audit: would refuse: {message}")] }
        }
    }
}

fn guards_a_device(change: &Change) -> bool {
    match change.kind() {
        Some(ChangeKind::Privilege | ChangeKind::Resources | ChangeKind::Env) => true,
        _ => change.is_of_annotation() || change.path.starts_with("/spec/resourceClaims"),
    }
}
