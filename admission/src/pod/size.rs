//! The limits on a pod's size, which bound the time and memory of a review.

use super::ReviewedPod;
use crate::denial::{Denial, Refusal};

/// Three bytes of JSON can make a container, so the size of a review does not bound our memory.
pub const MAX_VALUES: usize = 50_000;
/// Each container adds a kilobyte to the patch, so without a limit a small pod could exhaust us.
const MAX_CONTAINERS: usize = 500;

/// Fails for a pod or review that is too large to be parsed.
pub fn check_size(json: &str) -> Result<(), Denial> {
    if json.len() > 2 * MAX_VALUES && commas(json) >= MAX_VALUES {
        let cause = format!("the pod has over {MAX_VALUES} values");
        return Err(Refusal::UnreadableReview.with(cause, "move some into a ConfigMap"));
    }
    Ok(())
}

pub fn check_containers(count: usize) -> Result<(), Denial> {
    if count > MAX_CONTAINERS {
        let cause = format!("a pod may have up to {MAX_CONTAINERS} containers");
        return Err(Refusal::TooManyContainers.with(cause, "split it"));
    }
    Ok(())
}

impl ReviewedPod {
    pub(crate) fn check_containers(&self) -> Result<(), Denial> {
        check_containers(self.containers().chain(self.ephemeral_containers()).count())
    }
}

/// Counts the commas outside strings, which is about the number of values.
fn commas(json: &str) -> usize {
    let mut count = 0;
    let mut in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b',' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}
