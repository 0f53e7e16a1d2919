//! Picks the RuntimeClass that runs the vendor's container runtime.

use shardgate_core::config::{ClassChoice, RuntimeClasses};
use shardgate_core::text::quoted;
use shardgate_daemon::cluster::View;

use super::{Cluster, Holder, Mutation};
use crate::pod::Pod;

pub(super) fn choose(
    classes: &RuntimeClasses,
    cluster: &Cluster,
    pod: &Pod,
    holders: &[Holder<'_>],
    mutation: &mut Mutation,
) {
    if pod.spec.runtime_class_name.is_some() {
        return;
    }
    let mut families: Vec<&str> = Vec::new();
    for request in holders.iter().flat_map(|holder| &holder.requests) {
        if !families.contains(&request.family) {
            families.push(request.family);
        }
    }
    let Some((family, class)) = wanted(classes, &families) else { return };

    for other in families.iter().filter(|other| **other != family) {
        let needs = match classes.choice_for(other) {
            ClassChoice::Mapped(same) if same == class => continue,
            ClassChoice::Mapped(own) => format!(", which needs {}", quoted(own)),
            ClassChoice::Fallback(_) | ClassChoice::None => String::new(),
        };
        mutation.warn(format!(
            "a pod has one RuntimeClass; chose {} for {family} over {other}{needs}",
            quoted(class)
        ));
    }

    // Naming a class that does not exist would make the API server refuse the pod.
    let cause = match &cluster.runtime_classes {
        View::Known(existing) if existing.contains_key(class) => {
            return mutation.set(&["spec", "runtimeClassName"], class);
        }
        View::Known(_) => "it does not exist; create it, or map the resource to \"\"",
        View::Forbidden => "the webhook has no permission to list RuntimeClasses (403)",
        View::Pending => "the webhook cannot reach the cluster to see whether it exists",
    };
    mutation.warn(format!("RuntimeClass {} for {family} was not set: {cause}", quoted(class)));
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
