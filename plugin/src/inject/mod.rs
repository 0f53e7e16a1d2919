//! How a container gets a device: through the vendor's runtime, by CDI, or as plain nodes.
//!
//! An [`Observer`] reads the host into [`HostFacts`]. All that follows is pure: `choice` picks
//! the method that works on such a host, and an [`Injector`] turns it into an [`Injection`].

mod choice;
mod containerd;
mod facts;
mod injection;
mod injector;
mod toml_file;
mod toolkit;

pub(crate) use self::choice::{Choice, Method};
pub(crate) use self::facts::{HostFacts, Observer};
pub(crate) use self::injection::Injection;
pub(crate) use self::injector::Injector;
