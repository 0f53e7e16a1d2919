//! What the plugin tells the API server of its cards. Nothing waits for any of it.

pub(crate) mod events;
pub(crate) mod labels;
pub(crate) mod metadata;
