//! Tests of the built binaries, from outside.
#![allow(clippy::unwrap_used)]

mod agreement;
mod chart;
mod cli;
mod configuration;
mod files;
mod generated;
mod ops;
mod plugin;
mod proxy;
mod requests;
mod shipped;
mod stand_ins;
mod watches;
mod webhook;

use shardgate_tests::assert_says;
