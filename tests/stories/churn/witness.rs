//! Judges what the tenants say of themselves by what the kubelet gave them.

use std::collections::{BTreeMap, BTreeSet};

use super::modes::Mode;

#[derive(Default)]
pub(super) struct Witness {
    /// Each pod's IDs.
    pub(super) claims: BTreeMap<String, String>,
    /// The IDs and the mode of each pod that has started, and not said that it ended.
    running: BTreeMap<String, (String, Mode)>,
    /// Pods whose place has gone to another, and how.
    displaced: BTreeMap<String, String>,
    /// The pods with claims as they started, each with the earlier ones that have spoken since.
    beside: Vec<(String, BTreeSet<String>)>,
}

impl Witness {
    pub(super) fn hear(&mut self, line: &str) -> Result<(), String> {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["start", uid, mode, ref seen @ ..] => {
                let mode = Mode::ALL.into_iter().find(|it| it.name() == mode).unwrap();
                if seen.join(" ") != mode.evidence() {
                    return Err(format!("a tenant saw another card: {line}"));
                }
                return self.start(uid, mode);
            }
            ["alive" | "end", uid] if self.displaced.contains_key(uid) => {
                return Err(format!("{uid} still runs: {}", self.displaced[uid]));
            }
            ["alive", uid] => return self.count_beside_later_claims(uid),
            ["end", uid] => {
                self.count_beside_later_claims(uid)?;
                self.running.remove(uid);
            }
            ["reboot"] => self.running.clear(),
            _ => return Err(format!("the log is damaged: {line}")),
        }
        Ok(())
    }

    fn start(&mut self, uid: &str, mode: Mode) -> Result<(), String> {
        let ids = if mode == Mode::Dynamic { uid } else { &self.claims[uid] };
        let held = (ids.to_owned(), mode);
        let is_displaced = |_: &String, (theirs, other): &mut (String, Mode)| {
            other.vendor() == mode.vendor() && (*theirs == held.0 || *other != mode)
        };
        // Only its next word can show that it was not killed unheard.
        for (earlier, theirs) in self.running.extract_if(.., is_displaced) {
            println!("{earlier} has not said that it ended");
            self.displaced.insert(earlier, format!("it has {theirs:?}, and {uid} got {held:?}"));
        }
        self.running.insert(uid.to_owned(), held);
        if mode == Mode::Dynamic {
            self.beside.push((uid.to_owned(), BTreeSet::new()));
        } else if self.running.values().filter(|it| it.1 == mode).count() > mode.room() {
            return Err(format!("over-committed: {:?}", self.running));
        }
        Ok(())
    }

    /// A claim has no ID that could show whose place it took. But a pod that speaks now was running
    /// when each later one started.
    fn count_beside_later_claims(&mut self, uid: &str) -> Result<(), String> {
        for (later, others) in self.beside.iter_mut().skip_while(|it| it.0 != uid).skip(1) {
            others.insert(uid.to_owned());
            if others.len() >= Mode::Dynamic.room() {
                return Err(format!("over-committed: {later} started beside {others:?}"));
            }
        }
        Ok(())
    }
}

#[test]
fn the_witness_objects_to_each_planted_fault() {
    let cases = [
        ("start a shared; start twin shared; alive a", "a still runs"),
        ("start a shared; start b sliced; end a", "a still runs"),
        ("start a sliced; start b sliced; start c sliced", "over-committed"),
        ("start a whole; start b whole", "over-committed"),
        ("start a dynamic; start b dynamic; start c dynamic; alive a; end b", "over-committed"),
        ("start a dynamic; start b whole; alive a", "a still runs"),
        ("start a dynamic; start b dynamic; start c dynamic; alive b; end c", "fine"),
        ("start a partitioned; start b scheduled; alive a", "a still runs"),
        ("start a scheduled; start b scheduled; start c scheduled", "over-committed"),
        ("start a scheduled; start b scheduled; start c whole; alive a", "fine"),
        ("start a sliced /dev/nvidia3", "another card"),
        ("start a scheduled /dev/nvidia4", "another card"),
        ("start a shared; start b shared; end a; start twin shared; alive b", "fine"),
        ("start a shared; start twin shared; end twin", "fine"),
    ];
    for (log, verdict) in cases {
        let claims = [("a", "1"), ("twin", "1"), ("b", "2"), ("c", "3")];
        let claims = claims.map(|(pod, id)| (pod.to_owned(), id.to_owned())).into();
        let mut witness = Witness { claims, ..Witness::default() };
        let heard = log.split("; ").try_for_each(|line| {
            let mode = Mode::ALL.into_iter().find(|mode| line.contains(&mode.name()));
            witness.hear(&format!("{line} {}", mode.map(Mode::evidence).unwrap_or_default()))
        });
        let said = heard.err().unwrap_or("fine".to_owned());
        assert!(said.contains(verdict), "{log}: {said}");
    }
}
