//! Sends vNPU pods to the scheduler that assigns their chips.

use shardgate_core::config::Mode;
use shardgate_core::text::quoted;

use crate::context::Context;
use crate::corrections::{ChangeKind, Corrections};
use crate::denial::{Denial, Refusal};
use crate::request::Resource;
use crate::target::Recipient;

const PATH: &str = "/spec/schedulerName";

pub(super) fn choose(
    context: &Context<'_>,
    recipients: &[Recipient<'_>],
    corrections: &mut Corrections,
) -> Result<(), Denial> {
    let scheduler = context.config.devices.iter().find_map(|rule| match &rule.mode {
        Mode::Scheduled { scheduler, .. } => Some(&scheduler.name),
        _ => None,
    });
    let Some(scheduler) = scheduler else { return Ok(()) };
    let mut init_containers = recipients.iter().filter(|it| it.container.is_init());
    if let Some(init) = init_containers.find(|it| it.resources().any(Resource::is_vnpu)) {
        let cause = format!(
            "init container {} asks for a vNPU, which the scheduler assigns only to ordinary \
             containers",
            quoted(&init.container.name)
        );
        return Err(Refusal::VnpuInInitContainer.with(cause, "move the request there"));
    }
    let mut resources = recipients.iter().flat_map(Recipient::resources);
    let asks = resources.any(|resource| resource.name.starts_with("huawei.com/vnpu-"));
    // The API server fills in `default-scheduler` before we see the pod, so it means "not set".
    let current = context.pod.spec.scheduler_name.as_deref().unwrap_or_default();
    if asks && ["", "default-scheduler"].contains(&current) && current != scheduler {
        corrections.patch.add(PATH, scheduler.as_str());
        let reason = format!("vNPUs are assigned by {scheduler}");
        corrections.record(ChangeKind::Scheduler.at(PATH, reason));
    }
    Ok(())
}
