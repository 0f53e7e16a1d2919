//! What the plugin tells others: readiness, `/v1/status`, metrics, the log, Events and the Node's
//! labels. Nothing waits for any of it.

mod endpoint;
pub(crate) mod events;
mod holders;
pub(crate) mod labels;
mod metrics;
mod node;
pub(crate) mod node_writer;
mod shared;

pub(crate) use self::endpoint::EndpointStatus;
pub(crate) use self::holders::Holders;
pub(crate) use self::node::{NodeEdits, NodeStatus, describe};
pub(crate) use self::shared::SharedStatus;
