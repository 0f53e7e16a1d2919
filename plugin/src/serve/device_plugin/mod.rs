//! Serves the planned resources through the kubelet's device-plugin API, one endpoint for each.
//! It decides nothing: placement and injection come from the plan.

mod arrivals;
mod directory;
mod endpoint;
mod endpoints;
mod server;
mod service;

pub(crate) use self::arrivals::Arrivals;
pub(crate) use self::directory::Directory;
pub(crate) use self::endpoints::Endpoints;
pub(crate) use self::service::Peers;
