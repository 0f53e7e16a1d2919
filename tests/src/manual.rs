//! The fenced blocks of the README and the manual.

use std::fs;

use crate::repository;

pub struct Example {
    pub page: String,
    /// The info string.
    pub kind: String,
    pub text: String,
}

impl Example {
    /// The README's first.
    pub fn all() -> Vec<Self> {
        Self::pages().iter().flat_map(|page| Self::of(page)).collect()
    }

    pub fn pages() -> Vec<String> {
        let name = |it: fs::DirEntry| format!("docs/{}", it.file_name().display());
        let mut pages =
            Vec::from_iter(fs::read_dir(repository("docs")).unwrap().flatten().map(name));
        pages.push("README.md".to_owned());
        pages.sort();
        pages
    }

    pub fn of(page: &str) -> Vec<Self> {
        let text = fs::read_to_string(repository(page)).unwrap();
        let example = |block: &str| {
            let (kind, text) = block.split_once('\n').unwrap();
            Self { page: page.to_owned(), kind: kind.to_owned(), text: text.to_owned() }
        };
        text.split("\n```").skip(1).step_by(2).map(example).collect()
    }
}
