//! Why a pod does not fit, as its author reads it. No text names another pod or its namespace.

use shardgate_core::dra::Selector;
use shardgate_core::dra::attribute::{MEMORY_MIB, VENDOR};
use shardgate_core::pod::{CANNOT_FIT, NO_ROOM};
use shardgate_core::problem::Problem;
use shardgate_core::text::{count, quoted, some_of};
use shardgate_core::vendor::Vendor;
use shardgate_core::{hami, resource};

use super::diagnosis::{About, Condition, Diagnosis, Lack};
use crate::objects::{CPU, Demand, MEMORY, PODS};

const WAIT: &str = "wait for other pods to end";
const ASK_DOCTOR: &str = "ask an administrator to run `kubectl shardgate doctor`";

#[derive(Clone, Debug, PartialEq)]
pub struct Misfit {
    /// Its code is the reason of the Event.
    pub problem: Problem<&'static str>,
    pub subject: Option<Subject>,
}

/// The part of the pod that a misfit is about. Admission knows how its author spelt that.
#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Resource(String),
    Pick(Selector),
}

impl Misfit {
    /// Whether the pod would fit if other pods ended.
    pub fn is_for_lack_of_room(&self) -> bool {
        self.problem.code == NO_ROOM
    }

    pub(super) fn new(diagnosis: &Diagnosis<'_, '_>) -> Self {
        let (lack, node) = match diagnosis.nearest() {
            Some((lack, node)) => (lack, node.name.as_str()),
            None => (diagnosis.lack_without_nodes(), ""),
        };
        let (cause, remedy) = match lack.about {
            _ if lack.condition == Condition::Offered => unoffered(lack.about, diagnosis),
            About::Resource(name) => of_resource(name, lack, node),
            About::Pick(selector) => of_pick(selector, diagnosis),
            About::Devices(_) => of_devices(lack, node, diagnosis),
            About::Taint(key) => of_taint(key, lack.condition, node),
            About::Node => of_node(lack.condition, node),
        };
        let subject = match lack.about {
            About::Resource(name) => Some(Subject::Resource(name.to_owned())),
            About::Pick(selector) => Some(Subject::Pick(selector.clone())),
            _ => None,
        };
        let code = if lack.condition >= Condition::Neighbours { NO_ROOM } else { CANNOT_FIT };
        Self { problem: Problem::new(code, cause + &tally(diagnosis), remedy), subject }
    }
}

/// A claim that lists fewer devices than it asks for, or that excludes all which it picks.
pub(super) fn contradiction(demand: &Demand) -> Option<Misfit> {
    let needed = demand.needs.iter().filter(|need| **need == demand.needs[0]).count();
    let selectors = Vec::from_iter(demand.needs[0].alternatives().first()?.selectors());
    selectors.iter().find_map(|selector| {
        let left = selector.choices_beside(&selectors)?;
        let cause = match left {
            0 => "the pod excludes all that it picks".to_owned(),
            _ if left >= needed || !selector.names_devices() => return None,
            _ => format!("the pod needs {needed} different devices, and allows only {left}"),
        };
        let remedy = "list more devices, exclude fewer, or ask for fewer";
        let subject = Some(Subject::Pick(Selector::clone(selector)));
        Some(Misfit { problem: Problem::new(CANNOT_FIT, cause, remedy), subject })
    })
}

fn unoffered(about: About<'_>, diagnosis: &Diagnosis<'_, '_>) -> (String, String) {
    let add = "ask an administrator for a node that has it";
    let About::Resource(name) = about else {
        let vendor =
            if let About::Devices(Some(it)) = about { format!("{it} ") } else { "".into() };
        return (format!("no node has a dynamic {vendor}device"), add.to_owned());
    };
    // Some node lists it then, and lacks another of the pod's resources.
    if diagnosis.resources.contains(name) {
        let cause = format!("no node offers {} beside the pod's other requests", quoted(name));
        return (cause, "ask for one kind of device in a pod".to_owned());
    }
    let accelerators = diagnosis.resources.iter().filter(|it| Vendor::of_resource(it).is_some());
    let is_accelerator = Vendor::of_resource(name).or(hami::vendor_of(name)).is_some();
    let remedy = match (hami::meant_by(name), resource::closest(name, accelerators.copied())) {
        (Some(meant), _) => format!("did you mean {meant}?"),
        (None, Some(other)) if is_accelerator => format!("the nearest on offer is {other}"),
        _ => format!("correct the name, or {add}"),
    };
    (format!("no node offers {}", quoted(name)), remedy)
}

fn of_resource(name: &str, lack: Lack<'_>, node: &str) -> (String, String) {
    let amount = |amount: u64| match name {
        CPU => (amount as f64 / 1000.0).to_string(),
        MEMORY => format!("{}Mi", amount >> 20),
        _ => amount.to_string(),
    };
    let found = amount(lack.found);
    let needs = format!("the pod needs {} of {name}", amount(lack.needed));
    match lack.condition {
        Condition::Count => (
            format!("{needs}; no node that it may use has more than {found}"),
            format!("ask for {found} or fewer, or spread the work over several pods"),
        ),
        Condition::NodeSize => (
            format!("{needs}; the nodes with its devices have at most {found}"),
            format!("lower its request for {name}"),
        ),
        Condition::NodeRoom if name == PODS => {
            (format!("{node} has its devices free, but takes no more pods"), WAIT.to_owned())
        }
        Condition::NodeRoom => (
            format!("{needs}; {node} has its devices free, but only {found} of {name}"),
            format!("lower its request for {name}, or {WAIT}"),
        ),
        _ if lack.found == 0 => {
            (format!("{needs}; none is free on the nodes that it may use"), WAIT.to_owned())
        }
        _ => (
            format!("{needs} on one node; the most that is free is {found}, on {node}"),
            format!("ask for {found} or fewer, or {WAIT}"),
        ),
    }
}

fn of_pick(selector: &Selector, diagnosis: &Diagnosis<'_, '_>) -> (String, String) {
    let listed = |entries: &[String]| quoted(&entries.join(","));
    let cause = match selector {
        Selector::ModelContainsAny(parts) => {
            format!("no device's model contains {}", listed(parts))
        }
        Selector::ModelEndsWith(chip) => format!("no device's model ends in {}", quoted(chip)),
        Selector::Uuids(uuids) => format!("no device has a UUID among {}", listed(uuids)),
        Selector::Not(_) => "the pod excludes every device that is left".to_owned(),
        Selector::Equals(MEMORY_MIB, _) => {
            let cause = "the pod's percentage was written for other sizes of device";
            return (cause.to_owned(), "create it again, or ask in MiB".to_owned());
        }
        Selector::Equals(VENDOR, vendor) => format!("no device is of the vendor {vendor}"),
        _ => "no device is among those that the pod picks".to_owned(),
    };
    let has_other_nodes = diagnosis.tally.contains_key(&Condition::Selector);
    let scope = if has_other_nodes { "on the nodes that the pod selects, " } else { "" };
    let models = some_of(&diagnosis.models);
    (format!("{scope}{cause}"), format!("change or remove the pick (the models are {models})"))
}

fn of_devices(lack: Lack<'_>, node: &str, diagnosis: &Diagnosis<'_, '_>) -> (String, String) {
    let Lack { condition, needed, found, .. } = lack;
    let demands = &diagnosis.waiting.demands;
    let alike = if demands.iter().any(|it| it.needs_one_size) { " of one size" } else { "" };
    let claims = || Vec::from_iter(diagnosis.waiting.needs().map(ToString::to_string)).join(" + ");
    let share = "ask for less, or move a container into a pod of its own";
    let (cause, remedy) = match condition {
        Condition::Slicing => (
            "no device that the pod may use can be sliced".to_owned(),
            "ask for a whole device, or ask an administrator for the enforcer".to_owned(),
        ),
        Condition::Size => (
            format!(
                "the pod needs {needed} MiB on one device; the largest that it may use has \
                 {found}, on {node}"
            ),
            format!("ask for at most {found} MiB"),
        ),
        Condition::Count => (
            format!(
                "the pod needs {needed} devices{alike}; no node has more than {found} that suit"
            ),
            format!("ask for {found} or fewer, or spread the work over several pods"),
        ),
        Condition::Together => (
            format!(
                "the pod's containers need {} at once; the devices of {node} have {found} MiB, and \
                 cannot hold them all",
                claims()
            ),
            share.to_owned(),
        ),
        Condition::Health => return of_node(condition, node),
        Condition::Hold => (
            "the devices that the pod may use are held for a pod that is ahead of it".to_owned(),
            "wait for that pod to start".to_owned(),
        ),
        Condition::FreeMemory if found == 0 => (
            format!("the pod needs {needed} MiB on one device; none that it may use has any free"),
            WAIT.to_owned(),
        ),
        Condition::FreeMemory => (
            format!(
                "the pod needs {needed} MiB on one device; the largest gap is {found}, on {node}"
            ),
            format!("ask for at most {found} MiB, or {WAIT}"),
        ),
        Condition::FreeCores => (
            format!(
                "the pod needs {needed}% of one device's cores; the most that is free beside its \
                 memory is {found}%, on {node}"
            ),
            format!("ask for at most {found}% of the cores, or {WAIT}"),
        ),
        Condition::FreeHolders if needed > 0 => (
            "the pod needs a device to itself, and each has other holders".to_owned(),
            format!("ask for less than all of the cores, or {WAIT}"),
        ),
        Condition::FreeHolders => (
            format!("the devices with room have their most holders, which is {found} on {node}"),
            format!("{WAIT}, or ask an administrator to raise `shards`"),
        ),
        Condition::FreeCount => (
            format!(
                "the pod needs room on {needed} devices{alike} of one node; the most is {found}, on \
                 {node}"
            ),
            format!("ask for {found} or fewer, or {WAIT}"),
        ),
        Condition::FreeTogether => (
            format!(
                "the pod's containers need {} at once; the devices of {node} have {found} MiB free, \
                 and cannot hold them all",
                claims()
            ),
            format!("{share}, or {WAIT}"),
        ),
        _ => {
            ("other pods have all of each device that the pod may use".to_owned(), WAIT.to_owned())
        }
    };
    (cause, remedy)
}

fn of_taint(key: &str, condition: Condition, node: &str) -> (String, String) {
    if condition == Condition::NodeInService {
        let cause = format!("{node} would suit the pod, but takes no pods for now ({key})");
        return (cause, "wait for the node, or ask an administrator".to_owned());
    }
    let cause = format!("{node} would suit the pod, but has the taint {key}");
    (cause, "add a toleration for it, if the node is meant for you".to_owned())
}

fn of_node(condition: Condition, node: &str) -> (String, String) {
    let (cause, remedy) = match condition {
        Condition::Selector => (
            "the pod's nodeSelector, affinity or volumes allow no node that has its devices"
                .to_owned(),
            "correct or remove that constraint",
        ),
        Condition::Neighbours => (
            format!(
                "{node} would suit the pod, but its pod affinity or spread rules that node out"
            ),
            "loosen that rule, or run fewer replicas",
        ),
        _ => (
            format!("the devices that would suit the pod, as on {node}, are unhealthy or cordoned"),
            ASK_DOCTOR,
        ),
    };
    (cause, remedy.to_owned())
}

/// Such as ` (of 8 devices: 6 short of free memory, 2 out of service)`.
fn tally(diagnosis: &Diagnosis<'_, '_>) -> String {
    let total: usize = diagnosis.tally.values().sum();
    if total < 2 {
        return String::new();
    }
    let noun = if diagnosis.waiting.is_for_whole_devices() { "node" } else { "device" };
    let mut parts = Vec::<(&str, usize)>::new();
    for (label, number) in diagnosis.tally.iter().rev().map(|(it, number)| (label(*it), *number)) {
        match parts.iter_mut().find(|(other, _)| *other == label) {
            Some((_, sum)) => *sum += number,
            None => parts.push((label, number)),
        }
    }
    let parts = parts.iter().map(|(label, number)| format!("{number} {label}"));
    format!(" (of {}: {})", count(total, noun), Vec::from_iter(parts).join(", "))
}

fn label(condition: Condition) -> &'static str {
    match condition {
        Condition::Offered | Condition::Pick => "not picked",
        Condition::Selector => "not selected",
        Condition::Slicing => "not sliceable",
        Condition::Size | Condition::Together => "too small",
        Condition::Count => "with too few to a node",
        Condition::NodeSize => "short of other resources",
        Condition::Taint => "tainted",
        Condition::NodeInService | Condition::Health => "out of service",
        Condition::Neighbours => "ruled out by other pods",
        Condition::Taken => "taken whole",
        Condition::Hold => "held for another pod",
        Condition::FreeMemory | Condition::FreeTogether => "short of free memory",
        Condition::FreeCores => "short of free cores",
        Condition::FreeHolders => "with too many holders",
        Condition::FreeCount => "with too few free to a node",
        Condition::NodeRoom => "short of other free resources",
    }
}
