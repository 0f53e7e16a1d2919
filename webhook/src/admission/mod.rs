//! What every mutation works with: it reads a [`Context`], and edits a [`Draft`] or returns a
//! [`Denial`]. Code that two mutations share belongs here, so that neither imports the other.

mod context;
mod denial;
mod draft;
mod outcome;

pub(crate) use self::context::Context;
pub use self::denial::Denial;
pub(crate) use self::denial::{GRACE_ANNOTATION, MAX_CONTAINERS, UNREADABLE_REVIEW};
pub(crate) use self::draft::{ContainerDraft, Devices, Draft, join};
pub(crate) use self::outcome::Edits;
pub use self::outcome::{Change, ChangeKind, Mutation, Patch};
