//! Picks the RuntimeClass that runs the vendor's container runtime.

use shardgate_core::config::{ClassChoice, RuntimeClasses};
use shardgate_core::quantity;
use shardgate_core::text::quoted;
use shardgate_daemon::cluster::View;

use super::{Context, Draft, pointer};
use crate::cluster::Class;
use crate::pod::{Spec, amount};

pub(super) fn choose(context: &Context<'_>, draft: &mut Draft<'_>) {
    let (classes, spec) = (&context.rules.runtime_class, &context.pod.spec);
    let families = draft.families(context.rules);
    let Some((family, class)) =
        wanted(classes, &families).filter(|_| spec.runtime_class_name.is_none())
    else {
        return;
    };

    for other in families.iter().filter(|other| **other != family) {
        let needs = match classes.choice_for(other) {
            ClassChoice::Mapped(same) if same == class => continue,
            ClassChoice::Mapped(own) => format!(", which needs {}", quoted(own)),
            ClassChoice::Fallback(_) | ClassChoice::None => String::new(),
        };
        draft.mutation.warn(format!(
            "a pod has one RuntimeClass; chose {} for {family} over {other}{needs}",
            quoted(class)
        ));
    }

    // In each of these cases, naming the class could make the API server refuse the pod.
    let obstacle = match &context.cluster.runtime_classes {
        View::Known(existing) => match existing.get(class) {
            Some(existing) => clash(existing, spec),
            None if !needs_runtime(context, draft) => return,
            None => Some("it does not exist; create it, or map the resource to \"\"".to_owned()),
        },
        View::Forbidden => {
            Some("the webhook has no permission to list RuntimeClasses (403)".to_owned())
        }
        View::Pending => {
            Some("the webhook cannot reach the cluster to see whether it exists".to_owned())
        }
    };
    if let Some(cause) = obstacle {
        return draft
            .mutation
            .warn(format!("RuntimeClass {} for {family} was not set: {cause}", quoted(class)));
    }
    let path = pointer(["spec", "runtimeClassName"]);
    draft.mutation.patch.add(&path, class);
    draft.mutation.record(path, format!("{family} needs the RuntimeClass {class}"));
}

/// False if every node that offers one of the pod's resources injects it without the vendor's runtime.
fn needs_runtime(context: &Context<'_>, draft: &Draft<'_>) -> bool {
    let Some(offers) = context.cluster.nodes.offers() else { return true };
    let does_without = |name: &str| {
        let kinds = offers.kinds.iter().filter(|kind| kind.resources.iter().any(|it| it == name));
        let mut reports = kinds.map(|kind| kind.injection.as_ref()).peekable();
        reports.peek().is_some()
            && reports.all(|it| it.is_some_and(|it| !it.by_runtime.contains(name)))
    };
    draft.containers.iter().any(|container| {
        let mut names = container.requests().map(|(name, _)| name);
        let is_accelerator = |name| context.rules.runtime_class.family_of(name).is_some();
        !container.selected.is_empty()
            || names.any(|name| is_accelerator(name) && !does_without(name))
    })
}

fn clash(class: &Class, pod: &Spec) -> Option<String> {
    let differs = |(key, value): &(&String, &String)| {
        pod.node_selector.get(*key).is_some_and(|it| it != *value)
    };
    if let Some((key, _)) = class.node_selector.iter().find(differs) {
        return Some(format!(
            "it selects nodes by another value of {} than the pod does",
            quoted(key)
        ));
    }
    let theirs = class.overhead.iter().map(|(name, it)| (name, quantity::parse(it)));
    let fits = pod.overhead.is_empty()
        || theirs.eq(pod.overhead.iter().map(|(name, it)| (name, amount(it))));
    (!fits).then(|| "its overhead is not the pod's own".to_owned())
}

/// The first family that maps to a class. The fallback never displaces a vendor's own.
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
