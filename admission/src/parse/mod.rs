//! Reads what each container asks for.
//!
//! Each reader takes the names that it knows out of [`Unread`], so no name is read twice. The order
//! is that of meaning: a LimitRange's defaults give way to the author's names, `rewrite` renames
//! those, HAMi's names may come of that, and what is left is ours or another plugin's.

mod claims;
mod defaults;
mod gpustack;
mod hami;
mod hami_annotations;
mod indexes;
mod misspelt;
mod native;
mod rewrite;
mod unread;

use shardgate_core::dra::{MODELS, UUIDS};

pub(crate) use self::defaults::defaulted;
pub(crate) use self::indexes::{SELECTED_CONTAINER, lists_devices};
use self::unread::Unread;
use crate::claim::{Pick, PickAnnotation, PodClaims};
use crate::context::Context;
use crate::corrections::{Change, ChangeKind, Remarks};
use crate::denial::{Denial, Flaw};
use crate::mutation::WrittenTemplates;
use crate::pod::PodContainer;
use crate::request::{AsWritten, DeviceRequest, Resource};

const PICKS: [PickAnnotation<'static>; 2] =
    [PickAnnotation::models(MODELS), PickAnnotation::uuids(UUIDS)];

pub(crate) struct PodRequests<'a> {
    pub(crate) containers: Vec<ContainerRequests<'a>>,
    /// The claims on our devices that the pod came with.
    pub(crate) claims: PodClaims,
    /// Those of the pod's annotations. Each request has the ones that apply to it.
    pub(crate) picks: Vec<Pick>,
    /// The container that an annotation lists devices for.
    pub(crate) selected_container: Option<&'a str>,
}

pub(crate) struct ContainerRequests<'a> {
    pub(crate) container: PodContainer<'a>,
    /// At most one for each vendor.
    pub(crate) requests: Vec<DeviceRequest<'a>>,
    /// The names of other plugins, which need no route.
    pub(crate) foreign: Vec<Resource<'a>>,
    /// Each of these leaves the pod, unless a target has it again. An amount of 0 always stays,
    /// because a LimitRange could fill in its default.
    pub(crate) as_written: AsWritten<'a>,
    /// Why they were not taken at their word.
    pub(crate) translations: Vec<Change>,
}

pub(crate) fn pod<'a>(
    context: &Context<'a>,
    templates: &WrittenTemplates,
    remarks: &mut Remarks,
) -> Result<PodRequests<'a>, Denial> {
    hami::check_scheduler(context, remarks);
    let mut picks = hami_annotations::read(context, remarks)?;
    for annotation in PICKS {
        picks.extend(annotation.read(context.pod, None)?);
    }
    let mut containers = Vec::new();
    for container in context.pod.containers() {
        let parsed = read_container(context, container, &picks, remarks);
        containers.push(parsed.map_err(|flaw| flaw.of_container(&container.name))?);
    }
    let claims = claims::read(context, templates, &mut containers)?;
    let mut pod =
        PodRequests { containers, claims, picks: picks.clone(), selected_container: None };
    indexes::read(context, &picks, &mut pod)?;
    gpustack::read_preference(context, &mut pod, remarks);
    if pod.containers.iter().any(|container| !container.requests.is_empty()) {
        misspelt::check_annotations(context, remarks);
    }
    Ok(pod)
}

fn read_container<'a>(
    context: &Context<'a>,
    container: PodContainer<'a>,
    picks: &[Pick],
    remarks: &mut Remarks,
) -> Result<ContainerRequests<'a>, Flaw> {
    misspelt::check_resources(context, container, remarks)?;
    let mut unread = Unread::of(context, container)?;
    let mut parsed = ContainerRequests {
        container,
        requests: Vec::new(),
        foreign: Vec::new(),
        as_written: unread.counts().filter(|(_, count)| *count > 0).collect(),
        translations: Vec::new(),
    };
    defaults::drop_needless(context, &mut unread, &mut parsed);
    rewrite::apply(context, &mut unread, &mut parsed);
    let chips = hami::read(context, &mut unread, &mut parsed, remarks)?;
    native::read(context, &mut unread, &mut parsed)?;
    for request in &mut parsed.requests {
        request.picks = Pick::for_vendor(picks.iter().chain(&chips), request.vendor);
    }
    Ok(parsed)
}

impl<'a> ContainerRequests<'a> {
    /// An enforcer or a variable could serve only one of two requests of a vendor.
    fn add(&mut self, request: DeviceRequest<'a>) -> Result<(), Flaw> {
        if let Some(other) = self.requests.iter().find(|other| other.vendor == request.vendor) {
            let cause = format!(
                "asks for {} devices in more than one way, by {} and by {}",
                request.vendor,
                other.spelling(),
                request.spelling()
            );
            return Err(Flaw::new(cause, "keep one of the two"));
        }
        self.requests.push(request);
        Ok(())
    }

    fn translated(&mut self, reason: impl Into<String>) {
        self.translations.push(change_of_resources(self.container, reason));
    }
}

pub(crate) fn change_of_resources(
    container: PodContainer<'_>,
    reason: impl Into<String>,
) -> Change {
    ChangeKind::Resources.at(container.field(&["resources"]), reason)
}
