//! Checks of the plugin on each node, and of its devices.

use std::collections::BTreeMap;

use kube::ResourceExt as _;
use shardgate_core::node::TAINT;
use shardgate_core::reason::Code;
use shardgate_core::status::Device;
use shardgate_core::vendor::Vendor;

use super::survey::{Survey, stock};
use super::{Findings, Level, count};

pub(super) fn registered(survey: &Survey, findings: &mut Findings) {
    let kubectl = survey.kubectl();
    let answering = BTreeMap::from_iter(survey.plugins());
    for node in &survey.nodes {
        let name = &*node.name_any();
        let mut taints = node.spec.iter().flat_map(|it| it.taints.iter().flatten());
        if taints.any(|it| it.key == TAINT) {
            if answering.contains_key(name) {
                findings.note(
                    name,
                    "the node takes no pods while IDs are withdrawn",
                    "wait; it takes some ten seconds",
                );
            } else {
                findings.problem(
                    name,
                    "the node takes no pods, and no plugin is there to lift its taint",
                    format!("kubectl taint node NODE {TAINT}-"),
                );
            }
        }
        let resources = answering.get(name).into_iter().flat_map(|it| &it.resources);
        for (resource, _) in
            resources.filter(|it| it.1.registered && !stock(node).contains_key(it.0.as_str()))
        {
            findings.note(
                name,
                format!("the Node does not show {resource} yet"),
                "wait; the kubelet reports every ten seconds",
            );
        }
        if node.labels().get("shardgate.dev/plugin").is_some_and(|it| it == "paused") {
            findings.note(name, "it is paused", "kubectl label node NODE shardgate.dev/plugin-");
        }
    }
    match survey.plugins_wanted {
        None if survey.namespace.is_none() => return,
        None => return findings.otherwise("switched off"),
        Some(0) => findings.problem("", "it is meant for no node", "label your nodes as the chart's plugin.nodeSelector says"),
        Some(wanted) if wanted > survey.plugin.len() => findings.problem(
            "",
            format!("it has a pod on {} of {}", survey.plugin.len(), count(wanted, "node")),
            format!("read the events in `{kubectl} describe daemonset shardgate-plugin`; its namespace must allow privileged pods"),
        ),
        Some(_) => {}
    }
    for replica in &survey.plugin {
        match replica.status.as_ref().map(|it| it.waiting_for.as_ref()) {
            Err(_) if survey.is_down(&replica.node) => findings.note(&replica.node, "the node is not ready, so its plugin cannot be asked", "read the conditions in `kubectl describe node NODE`"),
            Err(silence) => findings.problem(&replica.node, format!("it {silence}"), silence.remedy(&kubectl)),
            Ok(Some(cause)) => findings.problem(&replica.node, cause, "if this lasts, check that the kubelet runs, and has its socket below plugin.kubeletDir"),
            Ok(None) => {}
        }
    }
    let serving = answering.values().filter(|it| !it.resources.is_empty()).count();
    findings.otherwise(format!("registered on {}", count(serving, "node")));
}

pub(super) fn alone(survey: &Survey, findings: &mut Findings) {
    const REMEDY: &str =
        "keep the other plugin off this node, or the two will hand out the same cards";
    let plugins = BTreeMap::from_iter(survey.plugins());
    for node in &survey.nodes {
        let name = &*node.name_any();
        let Some(plugin) = plugins.get(name) else { continue };
        for (resource, _) in plugin.resources.iter().filter(|it| it.1.contested) {
            findings.problem(name, format!("another plugin serves {resource} too"), REMEDY);
        }
        // Hiding cards is how they are left to another plugin.
        let has_cards = |vendor: Vendor| {
            plugin.devices.iter().filter(move |it| it.known_vendor() == Some(vendor))
        };
        let is_all_ours = |vendor: Vendor| {
            has_cards(vendor).next().is_some() && has_cards(vendor).all(|it| it.mode != "hidden")
        };
        for (resource, stock) in stock(node) {
            if stock.healthy > 0
                && !plugin.resources.contains_key(resource)
                && Vendor::of_resource(resource).is_some_and(is_all_ours)
            {
                findings.problem(name, format!("another plugin serves {resource}"), REMEDY);
            }
        }
    }
    if !plugins.is_empty() {
        findings.otherwise("none serves the same cards");
    }
}

pub(super) fn injection(survey: &Survey, findings: &mut Findings) {
    for (node, plugin) in survey.plugins() {
        for device in &plugin.devices {
            if let Some(injection) = device.injection() {
                findings.add(Level::Ok, node, injection, None);
            } else if let Some(why) = &device.allocation_reason {
                let (cause, remedy) = why.rsplit_once("; ").unwrap_or((why, "change its rule"));
                findings.problem(
                    node,
                    format!("{} cannot be injected: {cause}", device.vendor),
                    remedy,
                );
            }
        }
    }
}

pub(super) fn devices(survey: &Survey, findings: &mut Findings) {
    let mut healthy = 0;
    for (node, plugin) in survey.plugins() {
        for device in &plugin.devices {
            healthy += usize::from(device.is_offered());
            examine(node, device, findings);
        }
        for (code, warning) in plugin.coded_warnings() {
            match code {
                // `examine` has reported the device.
                Some(Code::NotOffered) => {}
                Some(Code::DriverMissing) => findings.problem(
                    node,
                    warning,
                    "install or load the vendor's driver; the cards then appear by themselves",
                ),
                // The plugin's own text holds the remedy, where there is one.
                _ => findings.add(Level::Note, node, warning.to_owned(), None),
            }
        }
    }
    if survey.plugins().any(|(_, it)| !it.devices.is_empty()) {
        findings.otherwise(format!("{healthy} healthy and offered"));
    } else if survey.plugins().next().is_some() {
        findings.problem("", "no plugin has found a device", "check plugin.nodeSelector, and the vendor's driver; plugin.driverRoot names a containerised one");
    }
}

fn examine(node: &str, device: &Device, findings: &mut Findings) {
    let Device { vendor, index, .. } = device;
    match (&device.fault, Code::known(device.fault_code.as_deref())) {
        // The check of the injection reports this one.
        (None, _) | (_, Some(Code::InjectionUnavailable)) => {}
        (Some(fault), Some(Code::HeldByOtherPlugin)) => findings.note(
            node,
            format!("{vendor} {index} is not offered yet: {fault}"),
            "wait for those pods to end, or delete them",
        ),
        (Some(fault), _) => findings.problem(
            node,
            format!("{vendor} {index} is unhealthy: {fault}"),
            "mend the card or its driver; it returns by itself after node.quietPeriod",
        ),
    }
    if device.cordoned {
        findings.note(
            node,
            format!("{vendor} {index} is cordoned"),
            format!("kubectl shardgate uncordon {node} {vendor}/{index}"),
        );
    } else if let Some(why) = &device.withheld {
        let (cause, remedy) = why.split_once("; ").unwrap_or((why, "change its rule"));
        let lacks_enforcer =
            Code::known(device.withheld_code.as_deref()) == Some(Code::EnforcerMissing);
        let first = if lacks_enforcer { "install the enforcer, or " } else { "" };
        findings.problem(
            node,
            format!("{vendor} {index} is not offered: {cause}"),
            format!("{first}{remedy}"),
        );
    }
    if device.retiring > 0 && !device.cordoned {
        findings.note(
            node,
            format!("{vendor} {index} waits for the pods of its earlier layout"),
            "to hurry it, delete the pods that `kubectl shardgate status` shows",
        );
    }
}
