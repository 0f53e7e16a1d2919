//! Warns that several shards need not be several devices.

use shardgate_core::config::{Mode, Rule};
use shardgate_core::resource;
use shardgate_core::text::quoted;

use super::{Holder, Mutation, Request};

pub(super) fn warn(rules: &[Rule], holders: &[Holder<'_>], mutation: &mut Mutation) {
    for Holder { container, requests, .. } in holders {
        for Request { resource: name, family, amount } in requests {
            let Some(count) = amount.filter(|count| *count > 1.0) else { continue };
            let renames_pool = |rule: &Rule| {
                matches!(rule.mode, Mode::Shared { .. }) && rule.resource.as_deref() == Some(name)
            };
            let outcome = if resource::device_index(family, name).is_some() {
                "all are shards of one device, and give no more than one does"
            } else if *name == resource::pooled(family) || rules.iter().any(renames_pool) {
                "on a busy node several can be shards of the same device"
            } else {
                continue;
            };
            let (container, name) = (quoted(&container.name), quoted(name));
            mutation.warn(format!("container {container} asks for {count} of {name}: {outcome}"));
        }
    }
}
