//! A device with two MIG instances through a series of events, one each second.

use shardgate_core::config::Config;
use shardgate_core::problem::{Code, Problem};
use shardgate_core::vendor::Vendor;

use super::*;
use crate::model::MigInstance;

fn device(event: char, reports_recovery: bool) -> DeviceWithFiles {
    let instance = |number: u32| MigInstance {
        uuid: number.to_string(),
        profile: String::new(),
        memory_mib: None,
        gpu_instance: number,
        compute_instance: 0,
        fault: None,
    };
    let device = Device {
        fault: (event == 'x').then(|| Problem::usual(Code::DeviceFault, "a fault")),
        mig: Some(vec![instance(1), instance(2)]),
        reports_recovery,
        ..Device::new(Vendor::Nvidia, 0, "a".into())
    };
    let missing = Missing::Node("/dev/a".into());
    (device, if event == 'n' { Err(missing) } else { Ok(DeviceFiles::default()) })
}

fn xid(event: char) -> Option<Xid> {
    let (number, instance) = match event {
        'a' => (31, Some((1, 0))),
        't' => (61, None),
        '1' | '2' | '9' => (61, Some((event.to_digit(10)?, 0))),
        'r' | 'c' => (95, Some((1, 0))),
        's' => (119, None),
        _ => return None,
    };
    Some(Xid { uuid: "a".into(), number, instance })
}

/// | Event | Meaning |
/// |---|---|
/// | `x`, `n` | A probe finds a fault, or a node missing |
/// | `a`, `t` | An Xid: an application's, or a transient one |
/// | `r`, `s` | Two Xids that need a reset |
/// | A digit | A transient Xid on that instance |
/// | `R`, `B`, `C` | The plugin restarts, the node reboots, or an administrator clears the fault |
/// | `c` | `C` and `r` at once |
/// | `I` | For this second, the configuration ignores the Xid of `r` |
///
/// A verdict is `#` for the whole device, `!` if that can be cleared, or the instance that is out.
fn check_driver(reports_recovery: bool, events: &str, expected: &str) {
    let [usual, ignoring] = ["", "95"].map(|xid| {
        let config = format!("node: {{quietPeriod: 2s, xids: {{ignore: [{xid}]}}}}");
        Config::parse(config.as_bytes()).unwrap()
    });
    let (mut health, start) = (Health::default(), Instant::now());
    let (mut boots, mut cleared, mut fault_id) = (0, Vec::new(), None);
    let verdicts = (0..).map(Duration::from_secs).zip(events.chars()).map(|(time, event)| {
        if "RB".contains(event) {
            let stored = serde_json::to_string(&health).unwrap();
            health = serde_json::from_str::<Health>(&stored).unwrap().after_restart();
            boots += u8::from(event == 'B');
            return event;
        }
        cleared.extend(fault_id.take().filter(|_| "Cc".contains(event)));
        let evidence = Evidence {
            config: if event == 'I' { &ignoring } else { &usual },
            xids: Vec::from_iter(xid(event)),
            cleared: &cleared,
            boot_id: Some(boots.to_string()),
            now: start + time,
            date: SystemTime::UNIX_EPOCH + time,
        };
        let mut devices = [device(event, reports_recovery)];
        health.judge_all(&mut devices, &evidence);
        let [(device, _)] = devices;
        fault_id = device.fault_id;
        let instance = device.mig.into_iter().flatten().find(|instance| instance.fault.is_some());
        match (device.fault, &fault_id) {
            (Some(_), Some(_)) => '!',
            (Some(_), None) => '#',
            (None, _) => instance.and_then(|it| it.uuid.chars().next()).unwrap_or('.'),
        }
    });
    assert_eq!(String::from_iter(verdicts), expected, "{events}");
}

fn check(events: &str, expected: &str) {
    check_driver(false, events, expected);
}

#[test]
fn returns_after_a_quiet_period() {
    check(".xx....", ".####..");
    check(".x.x.x....", ".#######..");
}

#[test]
fn each_relapse_waits_twice_as_long() {
    check("x...x.....x..........", "###.#####.#########..");
}

#[test]
fn a_long_calm_clears_the_record() {
    let calm = ".".repeat(33);
    check(&format!("x..{calm}x..."), &format!("###{calm}###."));
}

#[test]
fn a_restart_forgets_no_fault() {
    check("x.R....", "##R##..");
    check(".nRnn...", ".#R####.");
}

#[test]
fn a_late_node_is_no_fault_and_a_vanished_one_is() {
    check("nn.n...", "...###.");
    check(".Rn.", ".R..");
}

#[test]
fn an_xid_takes_out_no_more_than_it_must() {
    check(".a.t....", "...###..");
    check(".2.R....", ".22R22..");
    check("9...", "###.");
}

#[test]
fn a_fault_that_needs_a_reset_ends_with_a_reboot_or_when_it_is_cleared() {
    check(".r....R....B.", ".!!!!!R!!!!B.");
    check("r.C.r....C", "!!..!!!!!.");
    check("rxC...", "!!##..");
}

#[test]
fn the_end_of_one_fault_never_hides_another() {
    check("rBr.", "!B!!");
    check("rc.C", "!!!.");
    check("rI.", "!..");
    check("rsI.C", "!!!!.");
}

#[test]
fn a_driver_that_reports_recovery_is_believed() {
    check_driver(true, "r....", "###..");
    check_driver(true, "rxxxRxx...", "####R####.");
}
