//! Provides the webhook's serving certificate. We either read it from files or manage it ourselves.
//!
//! Either source feeds one [`Serving`], which TLS handshakes read without a lock.

mod bundle;
mod files;
mod issue;
mod managed;
mod rotation;
mod secret;
mod serving;

pub use self::files::from_files;
pub use self::managed::{Names, managed};
pub use self::rotation::Lifetimes;
pub use self::serving::{Certificate, Serving};
