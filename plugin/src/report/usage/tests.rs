use std::sync::Arc;
use std::time::{Duration, Instant};

use shardgate_core::status::{DeviceUsage, EnforcedBy};
use shardgate_core::vendor::Vendor;
use shardgate_core::view::View;

use super::account;
use super::history::UsageHistory;
use crate::model::{Device, Process, UsageSample};
use crate::observe::cluster::{LiveContainer, LivePod};
use crate::plan::{Entitlement, Holding, User};

/// A process, as its container's ID, its MiB and how busy it is.
type Running = (&'static str, Option<u64>, Option<u32>);

/// Pods `a` and `b` hold a slice of 100 MiB each, which `a` shares with its finished init container.
/// Pod `c` holds nothing.
fn account(processes: Option<&[Running]>, times_processes: bool) -> DeviceUsage {
    let pod = |uid: &str| {
        let main = LiveContainer { name: "main".into(), id: Some(uid.into()), claims: [].into() };
        let init = LiveContainer { name: "init".into(), ..LiveContainer::default() };
        (
            uid.to_owned(),
            LivePod { name: uid.into(), containers: vec![main, init], ..LivePod::default() },
        )
    };
    let pods = View::Known(Arc::new(["a", "b", "c"].map(pod).into()));
    let holdings =
        [("a", "init"), ("a", "main"), ("b", "main"), ("gone", "main")].map(|(pod, container)| {
            Holding {
                device: Some("nvidia/gpu".into()),
                resource: String::new(),
                id: pod.into(),
                pods: [pod.into()].into(),
                user: User::Container(container.into()),
                entitlement: Entitlement {
                    limit_mib: Some(100),
                    fraction: Some(0.25),
                    enforcer: Some(EnforcedBy::Library),
                    ..Entitlement::default()
                },
            }
        });
    let process = |(id, mib, busy_percent): &Running| Process {
        pid: 1,
        memory_bytes: mib.map(|mib| mib << 20),
        busy_percent: *busy_percent,
        container: Some(id.to_string()),
    };
    let processes = processes.map(|all| all.iter().map(process).collect());
    let sample = UsageSample {
        processes,
        times_processes,
        ..UsageSample::of_device(Some(500 << 20), Some(60))
    };
    let holders = account::holders(holdings.iter(), &pods);
    account::usage(holders, &pods, Some(&sample))
}

/// Each container as its pod, fraction, MiB and utilisation, and then the MiB that are nobody's.
fn summary(usage: &DeviceUsage) -> String {
    let show = |figure: Option<f64>| figure.map_or("?".to_owned(), |it| it.to_string());
    let mib = |bytes: Option<u64>| show(bytes.map(|bytes| (bytes >> 20) as f64));
    let rows = usage.containers.iter().map(|it| {
        format!(
            "{} {} {} {}, ",
            it.pod,
            show(it.fraction),
            mib(it.memory_used_bytes),
            show(it.utilization)
        )
    });
    String::from_iter(rows) + &mib(usage.unattributed_bytes)
}

#[test]
fn each_container_gets_its_own_processes_and_unknown_is_not_zero() {
    let busy = [
        ("a", Some(30), Some(20)),
        ("a", Some(40), Some(5)),
        ("c", Some(7), None),
        ("host", Some(9), Some(1)),
    ];
    let cases = [
        (account(Some(&busy), true), "a 0.25 70 0.25, b 0.25 0 0, c ? 7 0, 423"),
        (account(Some(&[("a", Some(30), None)]), false), "a 0.25 30 ?, b 0.25 0 0, 470"),
        (
            account(Some(&[("a", Some(30), None), ("a", None, None)]), true),
            "a 0.25 ? 0, b 0.25 0 0, 500",
        ),
        (account(None, true), "a 0.25 ? ?, b 0.25 ? ?, 500"),
    ];
    for (usage, expected) in cases {
        assert_eq!(summary(&usage), expected);
    }
}

#[test]
fn an_overrun_needs_an_unbroken_run_of_known_samples() {
    // The second of each sample, what `a` uses then, and the verdict on it.
    let rows = [
        (0, Some(101), Some(false)),
        (0, Some(101), Some(false)),
        (11, Some(101), Some(false)),
        (12, None, None),
        (18, Some(900), Some(false)),
        (24, Some(900), Some(false)),
        (30, Some(101), Some(true)),
        (36, Some(100), Some(false)),
    ];
    let device = Device::new(Vendor::Nvidia, 0, "gpu".into());
    let start = Instant::now();
    let mut history = UsageHistory::new(Default::default(), start, Duration::ZERO);
    for (second, mib, expected) in rows {
        let mut usage = account(
            Some(&[("a", mib, Some(9)), ("b", Some(100), None), ("c", Some(900), None)]),
            true,
        );
        history.judge(&device, Some(start + Duration::from_secs(second)), &mut usage);
        let verdicts =
            Vec::from_iter(usage.containers.iter().map(|it| (it.overrun, it.idle_seconds)));
        assert_eq!(
            verdicts,
            [(expected, Some(0)), (Some(false), Some(second)), (None, Some(second))],
            "{second}"
        );
    }
}

#[test]
fn a_share_of_what_the_driver_reserves_is_no_overrun() {
    let device = Device::new(Vendor::Nvidia, 0, "gpu".into());
    let device = Device { memory_mib: Some(220), reserved_mib: Some(20), ..device };
    let start = Instant::now();
    let mut history = UsageHistory::new(Default::default(), start, Duration::ZERO);
    let mut usage = account(Some(&[("a", Some(110), None), ("b", Some(111), None)]), true);
    for second in [0, 6, 12] {
        history.judge(&device, Some(start + Duration::from_secs(second)), &mut usage);
    }
    let verdicts = Vec::from_iter(usage.containers.iter().map(|row| row.overrun));
    assert_eq!(verdicts, [Some(false), Some(true)]);
}

/// Judges one sample in which `a` is this busy, and returns the idle seconds of `a` and `b`.
fn idle_after(history: &mut UsageHistory, taken: Instant, busy: Option<u32>) -> [Option<u64>; 2] {
    let mut usage = account(Some(&[("a", Some(1), busy)]), busy.is_some());
    history.judge(&Device::new(Vendor::Nvidia, 0, "gpu".into()), Some(taken), &mut usage);
    [0, 1].map(|row| usage.containers[row].idle_seconds)
}

#[test]
fn idle_times_survive_a_short_gap_between_instances() {
    let start = Instant::now();
    let at = |seconds| start + Duration::from_secs(seconds);
    let instance = |stored, seconds| UsageHistory::new(stored, at(seconds), at(seconds) - start);
    for (restart, expected) in [(1010, 1015), (1300, 0)] {
        let mut first = instance(Default::default(), 0);
        idle_after(&mut first, at(0), Some(9));
        assert_eq!(idle_after(&mut first, at(1000), Some(9)), [Some(0), Some(1000)]);
        // This one ends before its first sample.
        let second = instance(first.idle_times(at(1000)), 1005);
        let mut third = instance(second.idle_times(at(1006)), restart);
        assert_eq!(idle_after(&mut third, at(restart + 5), Some(9)), [Some(0), Some(expected)]);
    }
}

#[test]
fn nobody_is_idle_on_a_device_whose_work_is_unexplained() {
    let start = Instant::now();
    let mut history = UsageHistory::new(Default::default(), start, Duration::ZERO);
    let device = Device::new(Vendor::Nvidia, 0, "gpu".into());
    for (utilization, expected) in [(0.0, Some(0)), (0.5, None)] {
        let mut usage = DeviceUsage { utilization: Some(utilization), ..account(Some(&[]), true) };
        history.judge(&device, Some(start), &mut usage);
        assert_eq!(usage.containers[0].idle_seconds, expected);
    }
}

#[test]
fn a_pod_is_as_idle_as_its_busiest_container() {
    let device = |rows: &[(&str, Option<u64>)]| {
        let row = |&(uid, idle_seconds): &(&str, _)| shardgate_core::status::ContainerUsage {
            uid: uid.into(),
            idle_seconds,
            ..Default::default()
        };
        DeviceUsage { containers: rows.iter().map(row).collect(), ..DeviceUsage::default() }
    };
    let usage = [
        ("0".to_owned(), device(&[("idle", Some(90)), ("unknown", Some(90))])),
        ("1".to_owned(), device(&[("idle", Some(40)), ("unknown", None)])),
    ];
    let expected = [("idle".to_owned(), Duration::from_secs(40))];
    assert_eq!(super::idle_pods(&usage.into()), expected.into());
}
