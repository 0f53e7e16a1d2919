//! `mode: scheduled`: Volcano picks chip and quota and writes them on the pod, and we carry that out.
//!
//! This is the one mode in which Allocate talks to the API server. Nothing here makes a call
//! unless some chip is in it.

mod allocate;
pub(crate) mod assignment;
mod lock;
mod upkeep;

use std::collections::VecDeque;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use shardgate_core::config::Slicing;
use shardgate_daemon::objects::Pod;
use tokio::sync::Mutex;

pub(crate) use self::upkeep::keep_up;
use crate::card::{Card, Served};
use crate::host::Host;
use crate::layout::Cut;
use crate::node::Access;

/// What a chip's tickets stand for. It is stored in the ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Vnpu {
    pub(crate) slicing: Slicing,
    /// The enforcer; absent for hard slicing, and for accounting only.
    pub(crate) library: Option<String>,
}

pub(crate) struct Volcano {
    access: Option<Access>,
    host: Host,
    /// Has a directory for each pod, named by its UID.
    directory: PathBuf,
    /// UIDs of the latest pods that were dealt with, whose status may not show it yet.
    served: Mutex<VecDeque<String>>,
}

impl Volcano {
    pub(crate) fn new(access: Option<Access>, host: Host, directory: PathBuf) -> Self {
        Self { access, host, directory, served: Mutex::default() }
    }
}

/// A ticket of a chip in this mode, and its terms.
fn ticket(card: &Card) -> Option<(&Served, &Vnpu)> {
    card.shares.iter().find_map(|served| match &served.share.terms.cut {
        Cut::Scheduled(terms) => Some((served, terms)),
        _ => None,
    })
}

fn annotation<'a>(pod: &'a Pod, key: &str) -> Option<&'a str> {
    pod.metadata.annotations.as_ref()?.get(key).map(String::as_str)
}
