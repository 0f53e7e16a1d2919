//! Checks of the plugin on each node, and of its devices.
//!
//! The plugin may be of another release, so these checks decide by [`Code`] and only quote texts.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt as _;
use shardgate_core::config::ModeName;
use shardgate_core::dra::DRIVER;
use shardgate_core::node::TAINT;
use shardgate_core::problem::Code;
use shardgate_core::status::{DeviceStatus, PluginStatus};
use shardgate_core::text::count;
use shardgate_core::vendor::Vendor;

use super::findings::{CLUSTER, Findings, Severity};
use super::survey::{Survey, capacities};
use crate::cordon;

pub(super) fn registration(survey: &Survey, findings: &mut Findings) {
    let plugins = BTreeMap::from_iter(survey.plugins());
    for node in &survey.nodes {
        check_node(node, plugins.get(&*node.name_any()).copied(), findings);
    }
    match survey.plugins_wanted {
        None if survey.namespace.is_none() => return,
        None => return findings.otherwise_ok("switched off"),
        Some(0) => {
            let remedy = "label your nodes as the chart's plugin.nodeSelector says";
            findings.problem(CLUSTER, "the DaemonSet selects no node", remedy);
        }
        Some(wanted) if wanted > survey.plugin.len() => findings.problem(
            CLUSTER,
            &format!("the plugin has a pod on {} of {}", survey.plugin.len(), count(wanted, "node")),
            &format!("read the events in `{} describe daemonset shardgate-plugin`; its namespace must allow privileged pods", survey.kubectl()),
        ),
        Some(_) => {}
    }
    let down = survey.down_nodes();
    for pod in &survey.plugin {
        match pod.status.as_ref().map(|it| it.waiting_for.as_ref()) {
            Err(_) if down.contains(&pod.node) => {
                let message = "the node is not ready, so its plugin cannot be reached";
                findings.note(
                    &pod.node,
                    message,
                    "read the conditions in `kubectl describe node NODE`",
                );
            }
            Err(error) => findings.problem(&pod.node, &error.cause, &error.remedy),
            Ok(Some(cause)) => {
                let remedy = "if this lasts, check that the kubelet runs, and has its socket below plugin.kubeletDir";
                findings.problem(&pod.node, cause, remedy);
            }
            Ok(None) => {}
        }
    }
    let serving = plugins.values().filter(|it| !it.resources.is_empty()).count();
    findings.otherwise_ok(&format!("registered on {}", count(serving, "node")));
}

/// Checks the Node object. `plugin` is `None` if no plugin on the node has answered.
fn check_node(node: &Node, plugin: Option<&PluginStatus>, findings: &mut Findings) {
    let name = &node.name_any();
    let is_tainted = node.spec.iter().flat_map(|it| &it.taints).flatten().any(|it| it.key == TAINT);
    if is_tainted && plugin.is_some() {
        let message = "the node takes no pods while the plugin withdraws shards or is replaced";
        findings.note(name, message, "wait; this takes about ten seconds");
    } else if is_tainted {
        let message = "the node takes no pods, and no plugin is there to lift its taint";
        findings.problem(name, message, &format!("kubectl taint node NODE {TAINT}-"));
    }
    for (resource, state) in plugin.iter().flat_map(|it| &it.resources) {
        if state.registered
            && resource != DRIVER
            && !capacities(node).contains_key(resource.as_str())
        {
            let message = format!("the Node does not show {resource} yet");
            findings.note(name, &message, "wait; the kubelet reports every ten seconds");
        }
    }
    if node.labels().get("shardgate.dev/plugin").is_some_and(|it| it == "paused") {
        findings.note(
            name,
            "the plugin is paused",
            "kubectl label node NODE shardgate.dev/plugin-",
        );
    }
}

pub(super) fn other_plugins(survey: &Survey, findings: &mut Findings) {
    let remedy = "keep the other plugin off this node, or both will allocate the same devices";
    let plugins = BTreeMap::from_iter(survey.plugins());
    for node in &survey.nodes {
        let name = &*node.name_any();
        let Some(plugin) = plugins.get(name) else { continue };
        for (resource, _) in plugin.resources.iter().filter(|(_, state)| state.contested) {
            findings.problem(name, &format!("another plugin serves {resource} too"), remedy);
        }
        // An administrator who hides a device means to leave it to another plugin.
        let is_all_ours = |vendor: Vendor| {
            let mut devices = plugin.devices.iter().filter(|it| it.known_vendor() == Some(vendor));
            devices.clone().next().is_some() && devices.all(|it| it.mode != ModeName::Hidden)
        };
        for (resource, healthy) in capacities(node) {
            let is_foreign = healthy > 0 && !plugin.resources.contains_key(resource);
            if is_foreign && Vendor::of_resource(resource).is_some_and(is_all_ours) {
                findings.problem(name, &format!("another plugin serves {resource}"), remedy);
            }
        }
    }
    if !plugins.is_empty() {
        findings.otherwise_ok("none serves the same devices");
    }
}

pub(super) fn injection(survey: &Survey, findings: &mut Findings) {
    for (node, device) in survey.devices() {
        if let Some(injection) = device.injection() {
            findings.add(Severity::Ok, node, &injection, None);
        } else if let Some(problem) = device.injection_problem() {
            findings.report(
                Severity::Problem,
                node,
                problem.context(format!("{} cannot be injected", device.vendor)),
            );
        }
    }
}

pub(super) fn devices(survey: &Survey, findings: &mut Findings) {
    let reasons = survey.nodes.iter().flat_map(|node| cordon::reasons(node.annotations()));
    let reasons = BTreeMap::from_iter(reasons);
    for (node, device) in survey.devices() {
        check_device(node, device, reasons.get(&device.uuid), findings);
    }
    for (node, plugin) in survey.plugins() {
        for warning in plugin.warnings() {
            match warning.code {
                // `check_device` has already reported the device.
                Code::NotOffered => {}
                Code::DriverMissing | Code::WatchRefused => {
                    findings.report(Severity::Problem, node, warning)
                }
                _ => findings.report(Severity::Note, node, warning),
            }
        }
    }
    if survey.devices().next().is_some() {
        let offered = survey.devices().filter(|(_, device)| device.is_offered()).count();
        findings.otherwise_ok(&format!("{offered} healthy and offered"));
    } else if survey.plugins().next().is_some() {
        let remedy = "check plugin.nodeSelector and the vendor's driver; for a containerised driver, set plugin.driverRoot";
        findings.problem(CLUSTER, "no plugin has found a device", remedy);
    }
}

fn check_device(
    node: &str,
    device: &DeviceStatus,
    why_drained: Option<&String>,
    findings: &mut Findings,
) {
    let DeviceStatus { vendor, index, .. } = device;
    if let Some(mut fault) = device.fault() {
        match fault.code {
            // The `injection` check reports a device that cannot be injected.
            Code::InjectionUnavailable => {}
            Code::HeldByOtherPlugin | Code::HeldByEarlierLayout => {
                let fault = fault.context(format!("{vendor} {index} is not offered yet"));
                findings.report(Severity::Note, node, fault);
            }
            Code::DraUnavailable => {
                findings.report(
                    Severity::Problem,
                    node,
                    fault.context("dynamic devices are not offered"),
                );
            }
            _ => {
                if device.fault_id.is_some() {
                    fault.remedy = format!(
                        "reboot the node or, after a reset, run `kubectl shardgate clear-fault {node} {vendor}/{index}`"
                    );
                }
                let fault = fault.context(format!("{vendor} {index} is unhealthy"));
                findings.report(Severity::Problem, node, fault);
            }
        }
    }
    if device.cordoned {
        let remedy = format!("kubectl shardgate uncordon {node} {vendor}/{index}");
        let why = why_drained.map(|reason| format!(": {reason}")).unwrap_or_default();
        return findings.note(node, &format!("{vendor} {index} is cordoned{why}"), &remedy);
    }
    if let Some(problem) = device.withheld() {
        findings.report(
            Severity::Problem,
            node,
            problem.context(format!("{vendor} {index} is not offered")),
        );
    }
    if device.retiring > 0 {
        let message = format!("{vendor} {index} waits for the pods of its earlier layout");
        findings.note(
            node,
            &message,
            "wait, or delete the pods that `kubectl shardgate status` shows",
        );
    }
}
