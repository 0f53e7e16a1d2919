//! The Container Device Interface: the specs that others wrote, and ours.

mod foreign;
mod spec;
mod survey;

pub(crate) use self::spec::{Spec, qualified_name};
pub(crate) use self::survey::{Foreign, Survey};
