//! The Container Device Interface: the specs that others wrote, and ours.

mod foreign;
mod spec;
mod survey;

pub(crate) use self::spec::{Spec, instance_name, qualified, slice_name, slices_file};
pub(crate) use self::survey::{Foreign, Survey};
