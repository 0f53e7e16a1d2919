//! Completions: a script for `kubectl-shardgate`, and answers for `kubectl shardgate`.

use std::path::Path;

use clap::Command;
use clap_complete::Shell;

use crate::exit::Exit;
use crate::output;

/// kubectl completes a plugin's arguments by running a program of this name.
const COMPLETER: &str = "kubectl_complete-shardgate";

pub(crate) fn script(mut command: Command, shell: Shell) -> anyhow::Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "kubectl-shardgate", &mut script);
    output::print(&String::from_utf8(script)?)?;
    Ok(Exit::Fine)
}

/// Returns the words typed so far, if kubectl started this program through the completer's link.
pub(crate) fn words_from_kubectl() -> Option<Vec<String>> {
    let mut words = std::env::args_os();
    let is_completer = Path::new(&words.next()?).file_name()? == COMPLETER;
    is_completer.then(|| words.map(|word| word.to_string_lossy().into_owned()).collect())
}

fn spellings(flag: &clap::Arg) -> impl Iterator<Item = String> {
    let long = flag.get_long().map(|name| format!("--{name}"));
    long.into_iter().chain(flag.get_short().map(|letter| format!("-{letter}")))
}

/// Prints one candidate per line. If there is none, the shell offers file names.
pub(crate) fn answer_kubectl(mut root: Command, words: &[String]) -> anyhow::Result<Exit> {
    root.build();
    let (typed, before) = words.split_last().map_or(("", words), |(last, rest)| (last, rest));
    let command = before.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let awaiting_value = command.get_arguments().find(|flag| {
        flag.get_action().takes_values() && spellings(flag).any(|it| before.last() == Some(&it))
    });
    let candidates: Vec<String> = match awaiting_value.or(command.get_positionals().next()) {
        _ if typed.starts_with('-') => command.get_arguments().flat_map(spellings).collect(),
        Some(flag) => flag.get_possible_values().iter().map(|it| it.get_name().into()).collect(),
        None => command.get_subcommands().map(|it| it.get_name().into()).collect(),
    };
    let matching = candidates.into_iter().filter(|it| it.starts_with(typed));
    output::print(&String::from_iter(matching.map(|it| it + "\n")))?;
    Ok(Exit::Fine)
}
