//! The Container Device Interface: its format, and the specs that other tools wrote.

mod foreign;
pub(crate) mod format;
mod freshness;
mod strict;
mod survey;

pub(crate) use self::survey::{SpecCoverage, SpecFile, SpecSurvey, Specs, unusable_spec};
