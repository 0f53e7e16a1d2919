//! Claims on `dynamic` devices.

mod hold;
mod pick;
mod spec;

use std::rc::Rc;

use shardgate_core::vendor::Vendor;

pub(crate) use self::hold::{OWN_SELECTOR, REPLICA, SPREAD};
pub(crate) use self::pick::{Pick, PickAnnotation};
pub use self::spec::{ANNOTATION, ClaimSpec};
pub(crate) use self::spec::{
    Alternative, DeviceSelector, MAX_ALTERNATIVES, MAX_DESCRIPTION_BYTES, MAX_DEVICES,
};
use crate::denial::Flaw;

/// Each is a copy in memory, and a small pod could name thousands.
const MAX_CLAIMS: usize = 32;

/// An entry of the pod's `resourceClaims` that names one of our templates, or will.
pub(crate) struct HeldClaim {
    pub(crate) name: String,
    pub(crate) vendor: Vendor,
    pub(crate) spec: ClaimSpec,
    pub(crate) origin: ClaimOrigin,
}

#[derive(PartialEq)]
pub(crate) enum ClaimOrigin {
    /// The entry at this index names one of ours already.
    Kept {
        index: usize,
        template: String,
    },
    /// The entry at this index names a hand-written template.
    Copied {
        index: usize,
        template: String,
    },
    New,
}

#[derive(Default)]
pub(crate) struct PodClaims(pub(crate) Vec<Rc<HeldClaim>>);

impl PodClaims {
    pub(crate) fn hold(
        &mut self,
        name: String,
        spec: ClaimSpec,
        origin: ClaimOrigin,
    ) -> Result<Rc<HeldClaim>, Flaw> {
        if self.0.len() == MAX_CLAIMS {
            let cause = format!("is in a pod with over {MAX_CLAIMS} claims");
            return Err(Flaw::new(cause, "split the pod"));
        }
        let vendor = spec.check().map_err(|flaw| flaw.after("has a claim that"))?;
        let held = Rc::new(HeldClaim { name, vendor, spec, origin });
        self.0.push(held.clone());
        Ok(held)
    }
}
