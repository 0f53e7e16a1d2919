//! The Container Device Interface: the specs that others wrote, and ours.

mod foreign;
mod format;
mod freshness;
mod spec;
mod strict;
mod survey;

pub(crate) use self::spec::{
    CLAIMS_FILE, DERIVED_FILE, Spec, claim_name, derived_name, instance_name, qualified,
    slice_name, slices_file,
};
pub(crate) use self::survey::{Coverage, SpecFile, Specs, Survey, unusable_spec};
