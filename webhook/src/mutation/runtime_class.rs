//! Picks the RuntimeClass that runs the vendor's container runtime.

use shardgate_core::config::{ClassChoice, RuntimeClasses};
use shardgate_core::dra::DRIVER;
use shardgate_core::quantity;
use shardgate_core::text::quoted;
use shardgate_k8s::watch::View;

use crate::admission::{Context, Draft};
use crate::cluster::Class;
use crate::pod::{Spec, amount};

const PATH: &str = "/spec/runtimeClassName";

pub(super) fn choose(context: &Context<'_>, draft: &mut Draft<'_>) {
    let (classes, spec) = (&context.rules.runtime_class, &context.pod.spec);
    if spec.runtime_class_name.is_some() {
        return;
    }
    let families = draft.families(context);
    let Some((family, class)) = wanted(classes, &families) else { return };
    let name = quoted(class);

    for other in families.iter().filter(|other| **other != family) {
        let needs = match classes.choice_for(other) {
            ClassChoice::Mapped(same) if same == class => continue,
            ClassChoice::Mapped(own) => format!(", which needs {}", quoted(own)),
            ClassChoice::Fallback(_) | ClassChoice::None => String::new(),
        };
        let choice = format!("chose {name} for {family} over {other}{needs}");
        draft.edits.warn(format!("a pod has one RuntimeClass; {choice}"));
    }

    // In each of these cases, naming the class could make the API server refuse the pod.
    let obstacle = match &context.cluster.runtime_classes {
        View::Known(existing) => match existing.get(class) {
            Some(existing) => clash(existing, spec),
            None if !needs_runtime(context, draft) => return,
            None => Some("it does not exist; create it, or map the resource to \"\"".to_owned()),
        },
        View::Forbidden => {
            Some("the webhook has no permission to list RuntimeClasses (403)".into())
        }
        View::Pending => {
            Some("the webhook cannot reach the cluster to see whether it exists".into())
        }
    };
    if let Some(cause) = obstacle {
        return draft.edits.warn(format!("RuntimeClass {name} for {family} was not set: {cause}"));
    }
    draft.edits.add(PATH, class);
    draft.edits.record(PATH, format!("{family} needs the RuntimeClass {class}"));
}

/// Whether the pod may depend on the vendor's runtime. It does not if every node that offers its
/// resources reports that it injects them in another way, such as by CDI.
fn needs_runtime(context: &Context<'_>, draft: &Draft<'_>) -> bool {
    let Some(nodes) = context.nodes() else { return true };
    let does_without = |name: &str| {
        let kinds = nodes.kinds.iter().filter(|kind| kind.offers(name));
        let mut reports = kinds.map(|kind| kind.injection.as_ref()).peekable();
        reports.peek().is_some()
            && reports.all(|report| report.is_some_and(|it| !it.by_runtime.contains(name)))
    };
    let claim_does_without = |vendor| {
        let mut reports =
            nodes.reports().filter(|it| it.dynamic_mib.contains_key(&vendor)).peekable();
        reports.peek().is_some() && reports.all(|report| !report.by_runtime.contains(DRIVER))
    };
    draft.containers.iter().any(|container| {
        !container.selected.is_empty()
            || !container.claimed_vendors().all(claim_does_without)
            || container
                .names()
                .any(|name| context.family_of(name).is_some() && !does_without(name))
    })
}

/// Explains why the API server could not merge this class into the pod, if it could not.
fn clash(class: &Class, pod: &Spec) -> Option<String> {
    for (key, value) in &class.node_selector {
        if pod.node_selector.get(key).is_some_and(|own| own != value) {
            let key = quoted(key);
            return Some(format!("it selects nodes by another value of {key} than the pod does"));
        }
    }
    let theirs = class.overhead.iter().map(|(name, it)| (name, quantity::parse(it)));
    let fits = pod.overhead.is_empty()
        || theirs.eq(pod.overhead.iter().map(|(name, it)| (name, amount(it))));
    (!fits).then(|| "its overhead is not the pod's own".to_owned())
}

/// Picks the first family that has a class of its own. The fallback applies only if none has.
fn wanted<'a>(classes: &'a RuntimeClasses, families: &[&'a str]) -> Option<(&'a str, &'a str)> {
    let mut fallback = None;
    for family in families {
        match classes.choice_for(family) {
            ClassChoice::Mapped(class) => return Some((family, class)),
            ClassChoice::Fallback(class) => fallback = fallback.or(Some((*family, class))),
            ClassChoice::None => {}
        }
    }
    fallback
}
