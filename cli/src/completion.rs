//! Completions: a script for `kubectl-shardgate`, and answers for `kubectl shardgate`.

use std::path::Path;

use clap::Command;
use clap_complete::Shell;

use crate::{Verdict, output};

/// kubectl completes a plugin's arguments by running a program of this name.
const COMPLETER: &str = "kubectl_complete-shardgate";

pub(crate) fn script(mut command: Command, shell: Shell) -> anyhow::Result<Verdict> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "kubectl-shardgate", &mut script);
    output::print(&String::from_utf8(script)?)?;
    Ok(Verdict::Fine)
}

/// What has been typed, if we were started through a link with the completer's name.
pub(crate) fn words_from_kubectl() -> Option<Vec<String>> {
    let mut words = std::env::args_os();
    let is_completer = Path::new(&words.next()?).file_name()? == COMPLETER;
    is_completer.then(|| words.map(|word| word.to_string_lossy().into_owned()).collect())
}

/// One candidate to a line. With none, the shell offers file names.
pub(crate) fn answer_kubectl(mut root: Command, words: &[String]) -> anyhow::Result<Verdict> {
    root.build();
    let (typed, before) = words.split_last().map_or(("", words), |(last, rest)| (last, rest));
    let command = before.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let spellings = |flag: &clap::Arg| {
        [flag.get_long().map(|it| format!("--{it}")), flag.get_short().map(|it| format!("-{it}"))]
    };
    let open =
        command.get_arguments().filter(|flag| flag.get_action().takes_values()).find(|flag| {
            before.last().is_some_and(|last| spellings(flag).iter().flatten().any(|it| it == last))
        });
    let candidates: Vec<String> = match open.or(command.get_positionals().next()) {
        _ if typed.starts_with('-') => {
            command.get_arguments().flat_map(spellings).flatten().collect()
        }
        Some(flag) => flag.get_possible_values().iter().map(|it| it.get_name().into()).collect(),
        None => command.get_subcommands().map(|it| it.get_name().into()).collect(),
    };
    let matching = candidates.into_iter().filter(|it| it.starts_with(typed));
    output::print(&String::from_iter(matching.map(|it| it + "\n")))?;
    Ok(Verdict::Fine)
}
