//! Sends vNPU pods to the scheduler that assigns their chips.

use shardgate_core::config::Mode;
use shardgate_core::resource::VNPU_NUMBER;
use shardgate_core::vendor::Vendor;

use super::{Context, Denial, Draft, pointer, slices};

pub(super) fn choose(context: &Context<'_>, draft: &mut Draft<'_>) -> Result<(), Denial> {
    let scheduler = context.config.devices.iter().find_map(|rule| match &rule.mode {
        Mode::Scheduled { scheduler, .. } => Some(&scheduler.name),
        _ => None,
    });
    let Some(scheduler) = scheduler else { return Ok(()) };
    let mut asked = false;
    for container in &mut draft.containers {
        if container.requests().any(|(name, _)| name == VNPU_NUMBER) {
            if container.place.is_init() {
                return Err(Denial::VnpuInInitContainer(container.original.name.clone()));
            }
            slices::protect_quota(Vendor::Ascend, container, &mut draft.mutation);
        }
        asked |= container.requests().any(|(name, _)| name.starts_with("huawei.com/vnpu-"));
    }
    // The API server fills this name in before we see the pod.
    let current = context.pod.spec.scheduler_name.as_deref().unwrap_or_default();
    if asked && ["", "default-scheduler"].contains(&current) && current != scheduler {
        let path = pointer(["spec", "schedulerName"]);
        draft.mutation.patch.add(&path, scheduler.as_str());
        draft.mutation.record(path, format!("vNPUs are assigned by {scheduler}"));
    }
    Ok(())
}
