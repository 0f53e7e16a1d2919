//! Sends vNPU pods to the scheduler that assigns their chips.

use shardgate_core::config::Mode;
use shardgate_core::resource::VNPU_NUMBER;

use crate::admission::{Context, Denial, Draft};

const PATH: &str = "/spec/schedulerName";

pub(super) fn choose(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let scheduler = context.config.devices.iter().find_map(|rule| match &rule.mode {
        Mode::Scheduled { scheduler, .. } => Some(&scheduler.name),
        _ => None,
    });
    let Some(scheduler) = scheduler else { return Ok(()) };
    let mut asked = false;
    for container in &draft.containers {
        if container.asks_for(VNPU_NUMBER) && container.place.is_init() {
            return Err(Denial::VnpuInInitContainer(container.original.name.clone()));
        }
        asked |= container.names().any(|name| name.starts_with("huawei.com/vnpu-"));
    }
    // The API server fills in `default-scheduler` before we see the pod, so it means "not set".
    let current = context.pod.spec.scheduler_name.as_deref().unwrap_or_default();
    if asked && ["", "default-scheduler"].contains(&current) && current != scheduler {
        draft.edits.add(PATH, scheduler.as_str());
        draft.edits.record(PATH, format!("vNPUs are assigned by {scheduler}"));
    }
    Ok(())
}
