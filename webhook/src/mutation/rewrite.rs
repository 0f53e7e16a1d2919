//! Renames requested resources, so that charts which ask for a whole card get a share.

use serde_json::json;

use super::{Context, Draft};
use crate::pod::amount;

pub(super) fn apply(context: &Context<'_>, draft: &mut Draft<'_>) {
    for container in &mut draft.containers {
        for (from, to) in &context.rules.rewrite {
            let Some(mut quantity) =
                container.resources.get(from).filter(|it| amount(it) != Some(0.0)).cloned()
            else {
                continue;
            };
            let both = amount(&quantity).zip(container.resources.get(to).and_then(amount));
            if let Some(sum) = both.map(|(ours, theirs)| ours + theirs).filter(|it| it.is_finite())
            {
                quantity = json!(sum.to_string());
            }
            container.resources.remove(from);
            container.resources.insert(to.clone(), quantity);
            let reason = format!("{from} is served as {to} in this namespace");
            draft.mutation.record(container.place.field(&["resources"]), reason);
        }
    }
}
