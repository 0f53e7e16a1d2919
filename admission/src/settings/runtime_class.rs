//! Picks the RuntimeClass that runs the vendor's container runtime.

use shardgate_core::config::{ClassChoice, RuntimeClasses};
use shardgate_core::dra::DRIVER;
use shardgate_core::node::InjectionReport;
use shardgate_core::quantity;
use shardgate_core::text::quoted;
use shardgate_core::view::View;

use crate::cluster::ClassConstraints;
use crate::context::Context;
use crate::corrections::{ChangeKind, Corrections};
use crate::pod::ReviewedPod;
use crate::target::{self, Recipient, Target};

const PATH: &str = "/spec/runtimeClassName";

pub(super) fn choose(context: &Context<'_>, all: &[Recipient<'_>], corrections: &mut Corrections) {
    if context.pod.spec.runtime_class_name.is_some() {
        return;
    }
    let classes = &context.rules.runtime_class;
    let families = target::families(context, all);
    let Some((family, class)) = wanted(classes, &families) else { return };
    let name = quoted(class);

    for other in families.iter().filter(|other| **other != family) {
        let needs = match classes.choice_for(other) {
            ClassChoice::Mapped(same) if same == class => continue,
            ClassChoice::Mapped(own) => format!(", which needs {}", quoted(own)),
            ClassChoice::Fallback(_) | ClassChoice::None => String::new(),
        };
        let choice = format!("chose {name} for {family} over {other}{needs}");
        corrections.warn(format!("a pod has one RuntimeClass; {choice}"));
    }

    // In each of these cases, naming the class could make the API server refuse the pod.
    let mut targets = all.iter().flat_map(|recipient| &recipient.targets);
    let classes = &context.cluster.runtime_classes;
    let obstacle = match (classes, classes.get(class)) {
        (_, Some(existing)) => clash(existing, context.pod),
        (View::Known(_) | View::Stale(_), None)
            if !targets.any(|target| may_need_runtime(context, target)) =>
        {
            return;
        }
        (View::Known(_), None) => {
            Some("it does not exist; create it, or map the resource to \"\"".to_owned())
        }
        (View::Forbidden, None) => {
            Some("the webhook has no permission to list RuntimeClasses (403)".into())
        }
        (View::Pending | View::Stale(_), None) => {
            Some("the webhook cannot reach the cluster to see whether it exists".into())
        }
    };
    if let Some(cause) = obstacle {
        return corrections.warn(format!("RuntimeClass {name} for {family} was not set: {cause}"));
    }
    corrections.patch.add(PATH, class);
    let reason = format!("{family} needs the RuntimeClass {class}");
    corrections.record(ChangeKind::RuntimeClass.at(PATH, reason));
}

/// It does not if every node that offers it reports another way to inject it, such as CDI.
fn may_need_runtime(context: &Context<'_>, target: &Target<'_>) -> bool {
    let may_need = |reports: Vec<Option<&InjectionReport>>, name: &str| {
        reports.is_empty()
            || reports.iter().any(|report| report.is_none_or(|it| it.by_runtime.contains(name)))
    };
    match target {
        Target::Resource(resource) if context.family_of(&resource.name).is_none() => false,
        Target::Resource(resource) => {
            let offering = context.node_kinds().filter(|kind| kind.offers(&resource.name));
            may_need(offering.map(|kind| kind.injection.as_ref()).collect(), &resource.name)
        }
        Target::Claim(claim) => {
            let dynamic = context.reports().filter(|it| it.dynamic_mib.contains_key(&claim.vendor));
            may_need(dynamic.map(Some).collect(), DRIVER)
        }
        Target::Variable(..) => true,
    }
}

/// Explains why the API server could not merge this class into the pod, if it could not.
fn clash(class: &ClassConstraints, pod: &ReviewedPod) -> Option<String> {
    for (key, value) in &class.node_selector {
        if pod.spec.node_selector.get(key).is_some_and(|own| own != value) {
            let key = quoted(key);
            return Some(format!("it selects nodes by another value of {key} than the pod does"));
        }
    }
    let own = pod.spec.overhead.iter().map(|(name, amount)| (name, amount.0));
    let theirs = class.overhead.iter().map(|(name, amount)| (name, quantity::parse(amount)));
    let fits = pod.spec.overhead.is_empty() || theirs.eq(own);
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
