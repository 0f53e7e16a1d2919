//! Sets how long a pod may take to stop, and so to save its work and free its device.

use shardgate_core::config::GracePeriod;
use shardgate_core::text::quoted;

use crate::context::Context;
use crate::corrections::{Change, ChangeKind, Corrections};
use crate::denial::{Denial, Refusal};
use crate::pod::ReviewedPod;

pub(crate) const ANNOTATION: &str = "shardgate.dev/grace-period-seconds";
const PATH: &str = "/spec/terminationGracePeriodSeconds";
/// The API server fills this in before we see the pod, so it stands for "not set".
const UNSET: i64 = GracePeriod::KUBERNETES_DEFAULT as i64;

pub(super) fn set(context: &Context<'_>, corrections: &mut Corrections) -> Result<(), Denial> {
    let policy = context.rules.grace_period;
    let annotated = context.pod.annotation(ANNOTATION).map(parse).transpose()?;
    let current = context.pod.spec.termination_grace_period_seconds.unwrap_or(UNSET);
    let asked = annotated.or((current != UNSET).then_some(current));

    let max = policy.max.map_or(i64::MAX, i64::from);
    let sleep = longest_sleep(context.pod, max)?;
    let bound = |seconds: i64| seconds.min(max).max(policy.min.into()).max(sleep);
    let default = bound(policy.default.into());
    let seconds = asked.map_or(default, bound);

    if seconds != current {
        let why = match asked {
            Some(asked) if asked == seconds => "as its annotation asks",
            Some(asked) if asked > seconds => "the most that accelerator pods get",
            _ if seconds == sleep && sleep > 0 => "to cover the sleep in a lifecycle hook",
            Some(_) => "the least that accelerator pods get",
            None => "the default for accelerator pods",
        };
        let reason = format!("changed the grace period from {current} s to {seconds} s, {why}");
        let overrules = asked.is_some_and(|asked| asked != seconds);
        corrections.patch.add(PATH, seconds);
        corrections.record(Change { overrules, ..ChangeKind::GracePeriod.at(PATH, reason) });
    }
    // A grace period of 30 looks unset, so a second pass would replace it with the default.
    // Recording it in the annotation prevents that.
    if seconds == UNSET && default != UNSET && annotated.is_none() {
        corrections.annotations.insert(ANNOTATION, seconds.to_string());
    }
    Ok(())
}

fn parse(annotation: &str) -> Result<i64, Denial> {
    let seconds = annotation.trim().parse().ok().filter(|seconds| *seconds >= 0);
    seconds.ok_or_else(|| {
        Refusal::InvalidGracePeriod.with(
            format!("the annotation {ANNOTATION} is {}", quoted(annotation)),
            "write a whole number of seconds, 0 or more, such as \"120\"",
        )
    })
}

/// A pod is invalid if either of a container's hooks sleeps longer than the grace period.
fn longest_sleep(pod: &ReviewedPod, max: i64) -> Result<i64, Denial> {
    let mut longest = 0;
    for container in pod.containers() {
        for (hook, seconds) in container.sleeps() {
            if seconds > max {
                let cause = format!(
                    "container {} sleeps {seconds} s in its {hook} hook, but accelerator pods get \
                     a grace period of at most {max} s",
                    quoted(&container.name)
                );
                return Err(Refusal::SleepBeyondGracePeriod.with(cause, "shorten the sleep"));
            }
            longest = longest.max(seconds);
        }
    }
    Ok(longest)
}
