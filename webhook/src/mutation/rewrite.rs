//! Renames requested resources, so that a chart which asks for a whole device can get a shard.

use serde_json::json;

use crate::admission::{Context, Draft};
use crate::pod::amount;

pub(super) fn apply(context: &Context<'_>, draft: &mut Draft<'_>) {
    for container in &mut draft.containers {
        for (from, to) in &context.rules.rewrite {
            if container.asks_for(from)
                && let Some(quantity) = container.resources.remove(from)
            {
                // A container that asks for both names gets the sum.
                let both = amount(&quantity).zip(container.resources.get(to).and_then(amount));
                let sum = both.map(|(moved, present)| moved + present).filter(|it| it.is_finite());
                let quantity = sum.map_or(quantity, |sum| json!(sum.to_string()));
                container.resources.insert(to.clone(), quantity);
                let reason = format!("{from} is served as {to} in this namespace");
                draft.edits.record(container.place.field(&["resources"]), reason);
            }
        }
    }
}
