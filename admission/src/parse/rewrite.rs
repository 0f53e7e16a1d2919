//! Renames requested resources, so that a chart which asks for a whole device can get a shard.
//! It is also how Volcano's names, such as `volcano.sh/vgpu-memory`, become HAMi's.

use super::{ContainerRequests, Unread, hami};
use crate::context::Context;

pub(super) fn apply<'a>(
    context: &Context<'a>,
    unread: &mut Unread<'a>,
    parsed: &mut ContainerRequests<'a>,
) {
    let rewrite = &context.rules.rewrite;
    let requested = unread.requested();
    // Beside one of HAMi's amounts, `nvidia.com/gpu` counts slices, and is not the name that the
    // administrator meant.
    let renamed = requested.iter().filter_map(|name| rewrite.get(*name).map(String::as_str));
    let hamis = hami::names_with_amounts(context, requested.iter().copied().chain(renamed));
    for (from, to) in rewrite {
        if unread.asks_for(from) && !hamis.contains(from) {
            unread.rename(from, to);
            parsed.translated(format!("{from} is served as {to} in this namespace"));
        }
    }
}
