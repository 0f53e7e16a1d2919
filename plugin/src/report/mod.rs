//! What the plugin tells others: readiness, `/v1/status`, metrics, the log, Events, the Node's
//! labels and the pods' annotations. Nothing waits for any of it.

mod endpoint;
pub(crate) mod events;
mod holders;
mod holdings;
pub(crate) mod labels;
mod metrics;
mod node;
pub(crate) mod node_writer;
pub(crate) mod pod_writer;
mod shared;
pub(crate) mod usage;
mod usage_metrics;

pub(crate) use self::endpoint::EndpointStatus;
pub(crate) use self::holders::Holders;
pub(crate) use self::holdings::{Holding, User};
pub(crate) use self::node::{NodeEdits, NodeStatus, describe};
pub(crate) use self::shared::SharedStatus;
