//! Turns a stated need into a size that is on offer, and refuses what no node could serve.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};
use shardgate_core::config::{Config, Memory, Mode, Size};
use shardgate_core::resource::{self, Kind};
use shardgate_core::text::quoted;
use shardgate_core::vendor::{Partitions, Vendor};

use super::draft::ContainerDraft;
use super::{Context, Denial, Draft, Mutation};
use crate::pod::amount;

/// A JSON object: for each container, the need that it stated.
const ANNOTATION: &str = "shardgate.dev/requested-slices";

const PERCENT: &str = "memory-percentage";
const MIB: &str = "memory-mib";
const CORES: &str = "cores-percentage";

pub(super) fn resolve(
    Context { config, pod, .. }: &Context<'_>,
    draft: &mut Draft<'_>,
) -> Result<(), Denial> {
    let mut needs = Map::new();
    for holder in &mut draft.containers {
        let name = &holder.original.name;
        let vendors =
            BTreeSet::from_iter(holder.requests().filter_map(|it| Vendor::of_resource(it.0)));
        // Where we cut nothing, another plugin may serve these names.
        for menu in vendors.into_iter().filter_map(|it| Menu::of(config, it)) {
            let asked = holder.resources.clone();
            let stated = Order::read(config, &asked, &menu)
                .settle(holder, &mut draft.mutation)
                .map_err(|problem| Denial::Request {
                    container: name.clone(),
                    problem,
                    on_offer: menu.to_string(),
                })?;
            if !stated.is_empty() {
                let record = needs.entry(name).or_insert(json!({}));
                json_patch::merge(record, &stated.into());
            }
        }
    }
    if !needs.is_empty() {
        // Another webhook may have added a container since our first pass.
        let earlier = pod.annotation(ANNOTATION).and_then(|it| serde_json::from_str(it).ok());
        let mut all: Map<String, Value> = earlier.unwrap_or_default();
        all.extend(needs);
        draft.annotations.insert(ANNOTATION, Value::from(all).to_string());
    }
    Ok(())
}

/// What the rules offer of one vendor.
struct Menu<'a> {
    vendor: Vendor,
    sizes: BTreeSet<&'a Size>,
    templates: BTreeSet<&'a str>,
}

impl<'a> Menu<'a> {
    fn of(config: &'a Config, vendor: Vendor) -> Option<Self> {
        let mut menu = Self { vendor, sizes: BTreeSet::new(), templates: BTreeSet::new() };
        let mut cuts = false;
        for rule in
            config.devices.iter().filter(|it| it.matcher.vendor.is_none_or(|it| it == vendor))
        {
            match (&rule.mode, vendor.profile().partitions) {
                (Mode::Sliced { slices, .. }, _) => menu.sizes.extend(slices),
                (Mode::Partitioned { templates, .. }, Some(Partitions::Templates)) => {
                    menu.templates.extend(templates.iter().map(String::as_str));
                }
                (Mode::Partitioned { .. }, Some(Partitions::Mig)) => {}
                _ => continue,
            }
            cuts = true;
        }
        cuts.then_some(menu)
    }

    fn has_profile(&self, name: &str) -> bool {
        // Only the nodes know their MIG instances.
        self.vendor.profile().partitions == Some(Partitions::Mig) || self.templates.contains(name)
    }
}

impl std::fmt::Display for Menu<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let base = self.vendor.profile().base;
        let sizes = self.sizes.iter().map(|size| format!("{base}.sliced.{size}"));
        let mig = self.has_profile("").then_some("mig-<profile>, where a node has one");
        let profiles = self.templates.iter().copied().chain(mig);
        let all = sizes.chain(profiles.map(|profile| resource::partitioned(base, profile)));
        f.write_str(&Vec::from_iter(all).join(", "))
    }
}

/// What one container asks of one vendor.
struct Order<'a> {
    asked: &'a BTreeMap<String, Value>,
    menu: &'a Menu<'a>,
    items: Vec<(&'a str, Kind<'a>, Option<f64>)>,
}

impl<'a> Order<'a> {
    fn read(config: &Config, asked: &'a BTreeMap<String, Value>, menu: &'a Menu<'a>) -> Self {
        let base = menu.vendor.profile().base;
        let renamed =
            |name: &str| config.devices.iter().find(|it| it.resource.as_deref() == Some(name));
        let kind = |name: &'a str| match renamed(name).map(|rule| &rule.mode) {
            Some(Mode::Whole) => Some(Kind::Whole),
            Some(_) => Some(Kind::Shared),
            None => Kind::of(base, name),
        };
        let own = asked.iter().filter(|(name, it)| {
            Vendor::of_resource(name) == Some(menu.vendor) && amount(it) != Some(0.0)
        });
        Self {
            asked,
            menu,
            items: own
                .filter_map(|(name, it)| Some((name.as_str(), kind(name)?, amount(it))))
                .collect(),
        }
    }

    /// Rewrites the request where that is needed, and returns the need that it replaced.
    fn settle(
        &self,
        holder: &mut ContainerDraft<'_>,
        mutation: &mut Mutation,
    ) -> Result<Map<String, Value>, String> {
        let modes = BTreeSet::from_iter(self.items.iter().map(|(_, kind, _)| kind.mode()));
        if modes.len() > 1 {
            return Err(format!(
                "mixes {} devices of one vendor; keep one kind",
                Vec::from_iter(modes).join(" and ")
            ));
        }
        let named = Vec::from_iter(
            self.items.iter().filter(|it| matches!(it.1, Kind::Size(_) | Kind::Profile(_))),
        );
        let has_need =
            self.items.iter().any(|it| matches!(it.1, Kind::Need(key) if key != "units"));
        let is_count = |kind: &Kind<'_>| {
            !matches!(
                kind,
                Kind::Whole | Kind::Shared | Kind::Need(_) | Kind::AnyPartition("units")
            )
        };
        let several =
            self.items.iter().any(|(_, kind, amount)| is_count(kind) && *amount != Some(1.0));
        // Manifests that use NVIDIA's own names for MIG may ask for any number, as they always could.
        let base = self.menu.vendor.profile().base;
        let is_vendor_named = self.items.iter().all(|(name, ..)| !name.starts_with(base));
        if !is_vendor_named && (several || named.len() + usize::from(has_need) > 1) {
            return Err("must ask for exactly one slice or partition".to_owned());
        }

        let mut stated = Map::new();
        let replacement = match (named.first(), modes.first().copied()) {
            (Some((name, Kind::Size(size), _)), _)
                if !self.menu.sizes.iter().any(|it| it.name == *size) =>
            {
                return Err(format!("asks for {}, which no rule offers", quoted(name)));
            }
            (Some((name, Kind::Profile(profile), _)), _) if !self.menu.has_profile(profile) => {
                return Err(format!("asks for {}, which no rule offers", quoted(name)));
            }
            (Some(_), _) => None,
            (None, Some("partitioned")) => {
                return Err("asks for a partition and names no profile".to_owned());
            }
            (None, Some("sliced")) => {
                stated.extend(self.items.iter().map(|(name, _, amount)| {
                    (name.to_string(), json!(amount.map(|it| it as i64)))
                }));
                Some(self.size_for_need(&holder.original.name, mutation)?)
            }
            (None, _) => return Ok(stated),
        };
        self.rewrite(replacement, holder, mutation);
        protect_quota(self.menu.vendor, holder, mutation);
        Ok(stated)
    }

    fn size_for_need(&self, container: &str, mutation: &mut Mutation) -> Result<String, String> {
        let base = self.menu.vendor.profile().base;
        let value = |key: &str, most: u32| {
            let name = resource::sliced(base, key);
            let in_range = |it: &f64| it.fract() == 0.0 && (1.0..=most.into()).contains(it);
            let checked = |amount: Option<f64>| amount.filter(in_range).map(|it| it as u32);
            let amount = self.asked.get(&name).map(amount);
            amount
                .map(|it| {
                    checked(it).ok_or(format!("needs a whole number from 1 to {most} for {name}"))
                })
                .transpose()
        };
        let cores = value(CORES, 100)?;
        let flagged = self.items.iter().any(|it| it.1 == Kind::AnySlice);
        let memory = match (value(PERCENT, 100)?, value(MIB, u32::MAX)?) {
            (Some(percent), None) if flagged => Memory::Part(percent * 100),
            (None, Some(mib)) if flagged => Memory::Mib(mib),
            _ => {
                return Err(format!(
                    "must name a size, or give {base}.sliced: 1 and either .sliced.{PERCENT} or .sliced.{MIB}"
                ));
            }
        };
        let need = format!(
            "{memory} memory{}",
            cores.map(|it| format!(" and {it}% cores")).unwrap_or_default()
        );
        let covers = |size: &&&Size| {
            std::mem::discriminant(&size.memory) == std::mem::discriminant(&memory)
                && size.memory >= memory
                && u32::from(size.cores) >= cores.unwrap_or(0)
        };
        let size = self.menu.sizes.iter().find(covers).ok_or_else(|| {
            format!("needs {need}, which no size covers (MiB are compared with MiB, and percent with percent)")
        })?;
        if size.memory != memory || cores.is_some_and(|cores| cores != u32::from(size.cores)) {
            mutation.warn(format!(
                "container {} needs {need}; rounded up to {size}",
                quoted(container)
            ));
        }
        Ok(resource::sliced(base, &size.name))
    }

    /// Drops the keys that no node offers.
    fn rewrite(
        &self,
        replacement: Option<String>,
        holder: &mut ContainerDraft<'_>,
        mutation: &mut Mutation,
    ) {
        let dropped =
            self.items.iter().filter(|it| !matches!(it.1, Kind::Size(_) | Kind::Profile(_)));
        if dropped.filter_map(|(name, ..)| holder.resources.remove(*name)).count() > 0 {
            let reason =
                replacement.as_ref().map_or("dropped keys that no node offers".to_owned(), |it| {
                    format!("{it} is the smallest size that covers the stated need")
                });
            mutation.record(holder.place.field(&["resources"]), reason);
        }
        holder.resources.extend(replacement.map(|name| (name, json!("1"))));
    }
}

/// A container's own variable beats the plugin's.
pub(super) fn protect_quota(
    vendor: Vendor,
    holder: &mut ContainerDraft<'_>,
    mutation: &mut Mutation,
) {
    let (prefixes, container) = (vendor.profile().quota_variables, holder.original);
    for variable in
        container.env.iter().filter(|it| prefixes.iter().any(|prefix| it.name.starts_with(prefix)))
    {
        if holder.remove_variable(variable) {
            let (variable, container) = (quoted(&variable.name), quoted(&container.name));
            let reason =
                format!("removed {variable} from container {container}: it would change the quota");
            mutation.announce(holder.place.field(&["env"]), reason);
        }
    }
}
