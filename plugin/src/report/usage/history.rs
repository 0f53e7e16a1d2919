//! What only several samples can show: that a container is idle, or keeps using too much.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use shardgate_core::status::{ContainerUsage, DeviceUsage};

use super::Usage;
use super::idle::{IdleContainer, StoredIdleTimes};
use crate::model::Device;

/// This long spans at least three samples.
const OVERRUN_TIME: Duration = Duration::from_secs(10);
const OVERRUN_SAMPLES: u32 = 3;

/// The device's key, the pod's UID and the container's name.
type RowKey = (String, String, String);

pub(super) struct UsageHistory {
    streaks: BTreeMap<RowKey, Streaks>,
    /// What an earlier instance found. A container leaves it with its first known figure.
    inherited: StoredIdleTimes,
    /// One moment, by the two clocks. A step of the wall clock must not make a pod idle.
    started: Instant,
    started_unix: Duration,
}

#[derive(Default)]
struct Streaks {
    /// In seconds since the Unix epoch.
    idle_since: Option<u64>,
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
    pub(super) fn new(inherited: StoredIdleTimes, now: Instant, unix_time: Duration) -> Self {
        Self { streaks: BTreeMap::new(), inherited, started: now, started_unix: unix_time }
    }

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
        // If no container accounts for a busy device, we may not be seeing their processes.
        let is_unexplained = usage.utilization > Some(0.0)
            && usage.containers.iter().all(|row| row.utilization == Some(0.0));
        let sampled = if is_unexplained { None } else { taken.map(|it| self.unix_seconds(it)) };
        for row in &mut usage.containers {
            let key = key(&device.key(), row);
            // Where the driver does not time processes, an idle device still shows that they are.
            let utilization = row.utilization.or(usage.utilization.filter(|ratio| *ratio == 0.0));
            let known_at = utilization.and(sampled);
            let inherited = known_at.and_then(|now| self.take_inherited(&key, now));
            let Streaks { idle_since, over } = self.streaks.entry(key).or_default();
            *idle_since = match known_at {
                Some(now) if utilization == Some(0.0) => idle_since.or(inherited).or(Some(now)),
                _ => None,
            };
            row.idle_seconds = known_at.map(|now| now.saturating_sub(idle_since.unwrap_or(now)));

            let slice_limit = row.enforcer.and(row.memory_limit_bytes);
            let amounts = row.memory_used_bytes.zip(slice_limit);
            let over_for = over.extend(taken, amounts.is_some_and(is_over));
            row.overrun =
                amounts.map(|_| over_for >= OVERRUN_TIME && over.samples >= OVERRUN_SAMPLES);
        }
    }

    pub(super) fn keep_only(&mut self, usage: &Usage) {
        self.streaks.retain(|(device, uid, container), _| {
            let mut rows = usage.get(device).into_iter().flat_map(|it| &it.containers);
            rows.any(|row| row.uid == *uid && row.container == *container)
        });
    }

    /// What the next instance should inherit.
    pub(super) fn idle_times(&self, now: Instant) -> StoredIdleTimes {
        let now = self.unix_seconds(now);
        let idle = self.streaks.iter().filter_map(|(key, streaks)| {
            let (device, pod, container) = key.clone();
            Some(IdleContainer { device, pod, container, since: streaks.idle_since? })
        });
        let mut times = StoredIdleTimes { at: now - now % 60, containers: idle.collect() };
        if self.inherited.is_recent(now) && !self.inherited.containers.is_empty() {
            times.at = self.inherited.at;
            times.containers.extend(self.inherited.containers.iter().cloned());
        }
        if times.containers.is_empty() { StoredIdleTimes::default() } else { times }
    }

    fn take_inherited(&mut self, (device, pod, container): &RowKey, now: u64) -> Option<u64> {
        let is_it = |it: &IdleContainer| {
            it.device == *device && it.pod == *pod && it.container == *container
        };
        let position = self.inherited.containers.iter().position(is_it)?;
        let since = self.inherited.containers.swap_remove(position).since;
        self.inherited.is_recent(now).then_some(since)
    }

    fn unix_seconds(&self, moment: Instant) -> u64 {
        (self.started_unix + moment.saturating_duration_since(self.started)).as_secs()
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

fn key(device: &str, row: &ContainerUsage) -> RowKey {
    (device.to_owned(), row.uid.clone(), row.container.clone())
}
