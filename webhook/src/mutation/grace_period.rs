//! Sets how long a pod may take to stop, and so to save its work and free its device.

use shardgate_core::config::GracePeriod;

use crate::admission::{Context, Denial, Draft, GRACE_ANNOTATION};
use crate::pod::Pod;

const PATH: &str = "/spec/terminationGracePeriodSeconds";
/// The API server fills this in before we see the pod, so it stands for "not set".
const UNSET: i64 = GracePeriod::KUBERNETES_DEFAULT as i64;

pub(super) fn set(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let (policy, pod) = (context.rules.grace_period, context.pod);
    let annotated = pod.annotation(GRACE_ANNOTATION).map(parse).transpose()?;
    let current = pod.spec.termination_grace_period_seconds.unwrap_or(UNSET);
    let asked = annotated.or((current != UNSET).then_some(current));

    let max = policy.max.map_or(i64::MAX, i64::from);
    let sleep = longest_sleep(pod, max)?;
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
        draft.edits.add(PATH, seconds);
        if asked.is_some_and(|asked| asked != seconds) {
            draft.edits.announce(PATH, reason);
        } else {
            draft.edits.record(PATH, reason);
        }
    }
    // A grace period of 30 looks unset, so a second pass would replace it with the default.
    // Recording it in the annotation prevents that.
    if seconds == UNSET && default != UNSET && annotated.is_none() {
        draft.annotations.insert(GRACE_ANNOTATION, seconds.to_string());
    }
    Ok(())
}

fn parse(annotation: &str) -> Result<i64, Denial> {
    let seconds = annotation.trim().parse().ok().filter(|seconds| *seconds >= 0);
    seconds.ok_or_else(|| Denial::GraceAnnotation(annotation.to_owned()))
}

/// A pod is invalid if either of a container's hooks sleeps longer than the grace period.
fn longest_sleep(pod: &Pod, max: i64) -> Result<i64, Denial> {
    let mut longest = 0;
    for (_, container) in pod.containers() {
        for (hook, seconds) in container.sleeps() {
            if seconds > max {
                let container = container.name.clone();
                return Err(Denial::SleepBeyondGrace { container, hook, seconds, max });
            }
            longest = longest.max(seconds);
        }
    }
    Ok(longest)
}
