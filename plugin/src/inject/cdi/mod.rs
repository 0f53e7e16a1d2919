//! The Container Device Interface: the specs that others wrote, and ours.

mod foreign;
mod format;
mod freshness;
mod spec;
mod survey;

pub(crate) use self::spec::{
    DERIVED_FILE, Spec, derived_name, instance_name, qualified, slice_name, slices_file,
};
pub(crate) use self::survey::{Coverage, SpecFile, Specs, Survey};
