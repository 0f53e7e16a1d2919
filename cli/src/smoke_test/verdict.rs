//! Judges a test pod by its status and by what it saw.

use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;
use shardgate_core::config::{ClassChoice, Rules};
use shardgate_core::keywords;
use shardgate_core::status::{ContainerFiles, DeviceStatus};
use shardgate_core::vendor::{InjectionMethod, Vendor};

use super::pod::{CONTAINER, Sight};

const RUN_CHECK: &str = "`shardgate-plugin check` on the node shows what is installed";

keywords! {
    pub(super) enum Grade {
        Passed = "passed",
        Skipped = "skipped",
        Failed = "failed",
    }
}

#[derive(Debug, Serialize)]
pub(super) struct TrialVerdict {
    pub(super) result: Grade,
    pub(super) detail: String,
    pub(super) remedy: Option<String>,
}

/// What became of the RuntimeClass that runs the vendor's container runtime.
pub(super) enum ClassState {
    Set(String),
    /// It exists, and the pod did not get it.
    Unset(String),
    Missing(String),
    /// The configuration maps the vendor to none.
    Unwanted,
}

impl TrialVerdict {
    pub(super) fn failed(detail: &str, remedy: &str) -> Self {
        Self { result: Grade::Failed, detail: detail.to_owned(), remedy: Some(remedy.to_owned()) }
    }

    pub(super) fn skipped(detail: &str) -> Self {
        Self { result: Grade::Skipped, detail: detail.to_owned(), remedy: None }
    }

    pub(super) fn busy() -> Self {
        Self::skipped("every shard is busy")
    }
}

/// The RuntimeClass that the webhook should give a vendor's pods under these rules.
pub(super) fn class_for(rules: &Rules, vendor: Vendor) -> Option<String> {
    match rules.runtime_class.choice_for(vendor.profile().base) {
        ClassChoice::Mapped(name) | ClassChoice::Fallback(name) => Some(name.to_owned()),
        _ => None,
    }
}

/// The verdict on a pod that will not get as far as looking around.
pub(super) fn of_start(pod: &Pod) -> Option<TrialVerdict> {
    let status = pod.status.clone()?;
    let container = status.container_statuses.into_iter().flatten().find(|it| it.name == CONTAINER);
    let state = container.and_then(|container| container.state).unwrap_or_default();
    let lacks_library = state.terminated.as_ref().is_some_and(|end| end.exit_code == 127);
    let is_starting = |reason: &str| ["ContainerCreating", "PodInitializing"].contains(&reason);
    let (reason, message) = if status.phase.as_deref() == Some("Failed") && status.reason.is_some()
    {
        (status.reason, status.message)
    } else if let Some(end) = state.terminated {
        (end.reason, end.message)
    } else if let Some(wait) = state.waiting
        && !wait.reason.as_deref().is_none_or(is_starting)
    {
        (wait.reason, wait.message)
    } else {
        return None;
    };
    let is_about_image = reason.as_ref().is_some_and(|reason| reason.contains("Image"));
    let cause = Vec::from_iter(reason.into_iter().chain(message)).join(": ");
    let remedy = if is_about_image {
        "name an image that the node can pull with --image"
    } else if lacks_library {
        "status 127 means that the image lacks `sh` or a library; a slice needs libdl.so.2, librt.so.1 and the driver's"
    } else {
        RUN_CHECK
    };
    Some(TrialVerdict::failed(&format!("the pod did not run: {cause}"), remedy))
}

/// Compares what a pod saw with the device that it holds.
pub(super) fn of_sight(
    device: &DeviceStatus,
    resource: &str,
    seen: &Sight,
    class: &ClassState,
) -> TrialVerdict {
    let part = if seen.is_slice { "a slice of " } else { "" };
    let name = format!("{part}{} {}", device.vendor, device.index);
    let Some(ContainerFiles { nodes, mounts }) = device.files.get(resource) else {
        let detail = match &device.fault {
            Some(fault) => format!("{name} became unhealthy: {fault}"),
            None => format!("{name} is no longer offered as {resource}"),
        };
        return TrialVerdict::failed(&detail, RUN_CHECK);
    };
    let Some(vendor) = device.known_vendor() else {
        return TrialVerdict::skipped("only a later release of this command knows the vendor");
    };
    let profile = vendor.profile();
    let is_device_node = |path: &&String| {
        let numbers = profile.device_nodes.iter().filter(|node| node.required);
        numbers
            .filter_map(|node| path.strip_prefix(node.prefix))
            .any(|number| number.parse::<u32>().is_ok())
    };
    let extra = list(seen.nodes.difference(nodes).filter(is_device_node));
    if !nodes.is_empty() && !extra.is_empty() {
        let remedy =
            "the vendor's runtime adds more than it is asked for; see `kubectl shardgate doctor`";
        return TrialVerdict::failed(&format!("holds {name}, but also sees {extra}"), remedy);
    }
    let lacks =
        |library: &&&str| !seen.libraries.iter().any(|path| path.contains(&format!("/{library}")));
    let files =
        nodes.difference(&seen.nodes).chain(mounts.difference(&seen.mounts)).map(String::as_str);
    let missing = list(files.chain(profile.container_libraries.iter().filter(lacks).copied()));
    if !missing.is_empty() {
        return of_missing(device, class, &format!("holds {name}, but lacks {missing}"));
    }
    let closed = list(nodes.difference(&seen.opened));
    if !closed.is_empty() {
        let remedy = "if the nodes belong to a group, turn CDI on, or give non-root pods that group in `supplementalGroups`";
        return TrialVerdict::failed(&format!("holds {name}, but cannot open {closed}"), remedy);
    }
    let found =
        list(nodes.iter().map(String::as_str).chain(profile.container_libraries.iter().copied()));
    if found.is_empty() {
        return TrialVerdict::skipped(&format!(
            "runs with {name}, whose files only its runtime knows"
        ));
    }
    TrialVerdict { result: Grade::Passed, detail: format!("{name}: {found}"), remedy: None }
}

fn of_missing(device: &DeviceStatus, class: &ClassState, lack: &str) -> TrialVerdict {
    let method = device.allocation.clone().unwrap_or_default();
    let is_by_runtime = matches!(method.clone().try_into(), Ok(InjectionMethod::Env));
    let (cause, remedy) = match class {
        _ if !is_by_runtime => (format!("injection by {method} did not add that"), RUN_CHECK),
        ClassState::Missing(name) => (
            format!("the RuntimeClass {name} does not exist"),
            "create it, as the vendor's toolkit does",
        ),
        ClassState::Unset(name) => (
            format!("the pod did not get the RuntimeClass {name}"),
            "use -n to pick a namespace in which the webhook changes pods",
        ),
        ClassState::Set(name) => {
            (format!("the runtime of the RuntimeClass {name} did not add that"), RUN_CHECK)
        }
        ClassState::Unwanted => (
            "the node's default runtime did not add that".to_owned(),
            "name the vendor's RuntimeClass in admission.runtimeClass.map",
        ),
    };
    TrialVerdict::failed(&format!("{lack}: {cause}"), remedy)
}

fn list(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    Vec::from_iter(names.map(|name| name.as_ref().to_owned())).join(", ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_must_see_exactly_what_it_was_given() {
        let files = json!({"r": {"nodes": ["/dev/nvidia1"], "mounts": ["/etc/ld.so.preload"]}});
        let device =
            json!({"vendor": "nvidia", "allocation": "env", "healthy": true, "files": files});
        let device: DeviceStatus = serde_json::from_value(device).unwrap();
        let good = "node /dev/nvidia1\nnode /dev/nvidia-uvm\nopen /dev/nvidia1\nmount /etc/ld.so.preload\n\
                    library /a/libcuda.so.1\nlibrary /a/libnvidia-ml.so.580\nend\n";
        let cases = [
            ("", "", "passed nvidia 0: /dev/nvidia1, libcuda.so, libnvidia-ml.so"),
            ("nvidia-uvm", "nvidia10", "failed holds nvidia 0, but also sees /dev/nvidia10"),
            (
                "node /dev/nvidia1",
                "",
                "failed holds nvidia 0, but lacks /dev/nvidia1: the RuntimeClass n does not exist",
            ),
            ("open", "", "failed holds nvidia 0, but cannot open /dev/nvidia1"),
            ("mount", "", "failed holds nvidia 0, but lacks /etc/ld.so.preload: "),
            ("libcuda.so", "libcudart.so", "failed holds nvidia 0, but lacks libcuda.so: "),
        ];
        for (from, to, expected) in cases {
            let seen = Sight::parse(&good.replace(from, to)).unwrap();
            let verdict = of_sight(&device, "r", &seen, &ClassState::Missing("n".into()));
            let said = format!("{} {}", verdict.result, verdict.detail);
            assert!(said.starts_with(expected), "{said}");
        }
        assert!(Sight::parse(&good.replace("end", "")).is_none());
    }

    #[test]
    fn a_device_that_fails_under_the_pod_fails_the_test() {
        let device = json!({"vendor": "nvidia", "fault": "Xid 79"});
        let device = serde_json::from_value(device).unwrap();
        let TrialVerdict { result, detail, .. } =
            of_sight(&device, "r", &Sight::default(), &ClassState::Unwanted);
        assert_eq!((result, &*detail), (Grade::Failed, "nvidia 0 became unhealthy: Xid 79"));
    }

    #[test]
    fn a_device_that_names_no_files_fails_the_test() {
        let device = serde_json::from_value(json!({"vendor": "nvidia", "healthy": true})).unwrap();
        let verdict = of_sight(&device, "r", &Sight::default(), &ClassState::Unwanted);
        assert_eq!(verdict.result, Grade::Failed);
        assert_eq!(verdict.detail, "nvidia 0 is no longer offered as r");
    }

    #[test]
    fn a_pod_that_cannot_start_is_not_waited_for() {
        let state = |state| json!({"containerStatuses": [{"name": CONTAINER, "state": state}]});
        let cases = [
            (json!({"phase": "Pending"}), None),
            (state(json!({"waiting": {"reason": "ContainerCreating"}})), None),
            (state(json!({"running": {}})), None),
            (json!({"conditions": [{"reason": "Unschedulable"}]}), None),
            (state(json!({"waiting": {"reason": "ErrImagePull"}})), Some(Grade::Failed)),
            (state(json!({"terminated": {"reason": "StartError"}})), Some(Grade::Failed)),
            (json!({"phase": "Failed", "reason": "UnexpectedAdmissionError"}), Some(Grade::Failed)),
        ];
        for (status, expected) in cases {
            let pod = serde_json::from_value(json!({"status": status})).unwrap();
            assert_eq!(of_start(&pod).map(|verdict| verdict.result), expected, "{status}");
        }
    }
}
