//! Serves the reserved `dynamic` devices as a DRA driver.
//!
//! The `driver` registers with the kubelet and publishes the node's `pool`, where each `slice` lists
//! devices into which the scheduler fits claims. The `service` then hands each claim to the
//! `preparer`, which checks that it `fit`s and writes its CDI device. `pods` covers for the calls
//! that the kubelet never made, and `health` tells it of the devices' faults.

mod driver;
mod fit;
mod health;
mod pods;
mod pool;
mod preparer;
mod service;
mod slice;
#[cfg(test)]
mod tests;

pub(crate) use self::driver::DraDriver;
pub(crate) use self::preparer::Preparer;
