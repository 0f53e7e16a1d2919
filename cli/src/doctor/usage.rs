//! Checks that usage is sampled where something depends on it, and that slices keep to their limits.

use shardgate_core::config::OverrunPolicy;

use super::findings::{CLUSTER, Findings};
use super::survey::Survey;

const TURN_ON: &str = "set the chart's `plugin.usage: true`";

pub(super) fn check(survey: &Survey, findings: &mut Findings) {
    if survey.devices().next().is_none() {
        return;
    }
    if survey.devices().all(|(_, device)| device.usage.is_none()) {
        return match survey.config.node.overrun {
            OverrunPolicy::Warn => findings.note(
                CLUSTER,
                "it is not sampled, so `top` shows nothing and no overrun is noticed",
                TURN_ON,
            ),
            OverrunPolicy::Evict => findings.problem(
                CLUSTER,
                "it is not sampled, so `node.overrun: evict` does nothing",
                TURN_ON,
            ),
        };
    }
    let rows =
        survey.devices().flat_map(|(_, device)| &device.usage).flat_map(|usage| &usage.containers);
    for row in rows {
        let pod = format!("{}/{}", row.namespace, row.pod);
        if let Some(error) = &row.limit_error {
            let message = format!("the driver does not hold the slice to its memory: {error}");
            findings.problem(
                &pod,
                &message,
                "check that the plugin is privileged, and read its log",
            );
        }
        if row.overrun == Some(true) {
            findings.note(
                &pod,
                "the slice keeps using more memory than it asked for",
                "see `kubectl shardgate top -A`",
            );
        }
    }
    findings.otherwise_ok("sampled");
}
