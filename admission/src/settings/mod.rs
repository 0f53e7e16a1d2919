//! The fields that an accelerator pod needs in order to run well. None of them guards a device.

mod grace_period;
mod runtime_class;
mod scheduler;
mod toleration;

pub(crate) use self::grace_period::ANNOTATION as GRACE_PERIOD;
pub(crate) use self::toleration::vendor_tolerations;
use crate::context::Context;
use crate::corrections::Corrections;
use crate::denial::Denial;
use crate::target::Recipient;

/// Each sets a field of its own, so their order does not matter.
pub(crate) fn apply(
    context: &Context<'_>,
    recipients: &[Recipient<'_>],
    corrections: &mut Corrections,
) -> Result<(), Denial> {
    scheduler::choose(context, recipients, corrections)?;
    runtime_class::choose(context, recipients, corrections);
    toleration::add(context, recipients, corrections);
    grace_period::set(context, corrections)
}
