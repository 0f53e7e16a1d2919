//! The fuzzer's checks over edits of its seeds, the same ones in every run.

use std::cell::Cell;
use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

const WORDS: [&str; 20] = [
    "",
    "0",
    "1",
    "9",
    "-",
    ".",
    "e999",
    "99999999999999999999",
    "null",
    "[]",
    "{}",
    "\"",
    ",",
    ":",
    ";",
    " ",
    "\n",
    "\\u001b",
    "\x1b[2J",
    "é",
];

#[track_caller]
fn check(name: &str, target: fn(&[u8]) -> bool) {
    let seeds = fs::read_dir(format!("seeds/{name}"))
        .unwrap()
        .map(|it| fs::read(it.unwrap().path()).unwrap());
    let mut seeds = Vec::from_iter(seeds);
    seeds.sort();
    let edits = prop::collection::vec((any::<Index>(), 0..4usize, select(&WORDS[..])), 1..4);
    let config = Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(config).run(&(select(seeds), edits), |(mut input, edits)| {
        for (place, length, word) in edits {
            let start = place.index(input.len() + 1);
            input.splice(start..(start + length).min(input.len()), word.bytes());
        }
        accepted.update(|count| count + u32::from(target(&input)));
        Ok(())
    });
    outcome.unwrap();
    assert!((50..1950).contains(&accepted.get()), "{} were accepted", accepted.get());
}

#[test]
fn review() {
    check("review", super::review);
}

#[test]
fn quantity() {
    check("quantity", super::quantity);
}

#[test]
fn resource() {
    check("resource", super::resource);
}

#[test]
fn shard() {
    check("shard", super::shard);
}

#[test]
fn config() {
    check("config", super::config);
}

#[test]
fn vnpu() {
    check("vnpu", super::vnpu);
}
