//! What a container gets with a device: variables, nodes, mounts and CDI names.
//!
//! `choice` picks the method that works on the host, and an [`Injector`] turns it into an
//! [`Injection`]. The `enforcer` adds a slice's limits.

mod choice;
pub(crate) mod enforcer;
mod files;
mod injection;
mod injector;
pub(crate) mod spec;

pub(crate) use self::choice::{Method, MethodChoice};
pub(crate) use self::files::RequiredFiles;
pub(crate) use self::injection::Injection;
pub(crate) use self::injector::Injector;
