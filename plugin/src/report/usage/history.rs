//! What only several samples can show: that a container is idle, or keeps using too much.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use shardgate_core::status::{ContainerUsage, DeviceUsage};

use super::Usage;
use crate::model::Device;

/// This long spans at least three samples.
const OVERRUN_TIME: Duration = Duration::from_secs(10);
const OVERRUN_SAMPLES: u32 = 3;

/// By the device's key, the pod's UID and the container's name.
#[derive(Default)]
pub(super) struct UsageHistory(BTreeMap<(String, String, String), Streaks>);

#[derive(Default)]
struct Streaks {
    idle: Streak,
    over: Streak,
}

/// Samples in a row that all showed something. An unknown figure ends it.
#[derive(Default)]
struct Streak {
    /// When the first and the last were taken.
    span: Option<(Instant, Instant)>,
    samples: u32,
}

impl UsageHistory {
    /// `taken` is the time of the sample behind `usage`, which may be the same as in the last call.
    pub(super) fn judge(
        &mut self,
        device: &Device,
        taken: Option<Instant>,
        usage: &mut DeviceUsage,
    ) {
        // A holder that 0.2.0 started also has a share of what the driver reserves in its limit.
        let sizes = device.memory_mib.zip(device.usable_mib());
        let margin = sizes.map_or(1.0, |(total, usable)| total as f64 / usable.max(1) as f64);
        let is_over = |(used, limit): (u64, u64)| used > limit.max((limit as f64 * margin) as u64);
        for row in &mut usage.containers {
            let Streaks { idle, over } = self.0.entry(key(&device.key(), row)).or_default();
            // Where the driver does not time processes, an idle device still shows that they are.
            let utilization = row.utilization.or(usage.utilization.filter(|ratio| *ratio == 0.0));
            let idle_for = idle.extend(taken, utilization == Some(0.0));
            row.idle_seconds = utilization.map(|_| idle_for.as_secs());

            let slice_limit = row.enforcer.and(row.memory_limit_bytes);
            let amounts = row.memory_used_bytes.zip(slice_limit);
            let over_for = over.extend(taken, amounts.is_some_and(is_over));
            row.overrun =
                amounts.map(|_| over_for >= OVERRUN_TIME && over.samples >= OVERRUN_SAMPLES);
        }
    }

    pub(super) fn keep_only(&mut self, usage: &Usage) {
        self.0.retain(|(device, uid, container), _| {
            let mut rows = usage.get(device).into_iter().flat_map(|it| &it.containers);
            rows.any(|row| row.uid == *uid && row.container == *container)
        });
    }
}

impl Streak {
    /// Returns how long it has lasted. A sample that is missing, or does not show it, ends it.
    fn extend(&mut self, taken: Option<Instant>, is_shown: bool) -> Duration {
        let taken = match taken {
            Some(taken) if is_shown => taken,
            _ => {
                *self = Self::default();
                return Duration::ZERO;
            }
        };
        let first = self.span.map_or(taken, |(first, _)| first);
        self.samples =
            self.samples.saturating_add(self.span.is_none_or(|(_, last)| last != taken).into());
        self.span = Some((first, taken));
        taken - first
    }
}

fn key(device: &str, row: &ContainerUsage) -> (String, String, String) {
    (device.to_owned(), row.uid.clone(), row.container.clone())
}
