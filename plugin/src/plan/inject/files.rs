//! The files that injections refer to, and that must therefore exist on the host.

use super::enforcer::Files;
use super::spec::OwnSpec;

#[derive(Debug, Default)]
pub(crate) struct RequiredFiles {
    pub(crate) of_slices: Files,
    pub(crate) limits: Files,
    pub(crate) specs: Vec<OwnSpec>,
    /// The file names of our specs that must not exist now.
    pub(crate) obsolete_specs: Vec<String>,
}
