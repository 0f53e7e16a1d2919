//! Printing. Only a terminal gets colour, and control characters in the text become spaces.

use std::io::{ErrorKind, Write as _};

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use shardgate_core::text::printable;

pub(crate) const PLAIN: Style = Style::new();
pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
pub(crate) const ODD: Style = AnsiColor::Yellow.on_default();
pub(crate) const BAD: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum OutputFormat {
    Text,
    Wide,
    Json,
    Yaml,
}

/// The text form of a command's output.
#[derive(Default)]
pub(crate) struct Page(String);

impl Page {
    pub(crate) fn line<'a>(&mut self, parts: impl IntoIterator<Item = (Style, &'a str)>) {
        for (style, text) in parts {
            self.0 += &format!("{style}{}{style:#}", printable(text));
        }
        self.0.push('\n');
    }

    /// Makes each column as wide as its widest cell. Empty cells at the end of a row are left out.
    pub(crate) fn table<const N: usize>(&mut self, rows: &[[(Style, String); N]]) {
        let width = |column: usize| rows.iter().map(|row| row[column].1.chars().count()).max();
        let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0) + 3);
        for row in rows {
            let last = row.iter().rposition(|cell| !cell.1.is_empty()).unwrap_or(0);
            let padded = row[..=last].iter().enumerate().map(|(column, (style, text))| {
                let gap = if column == last { 0 } else { widths[column] - text.chars().count() };
                (*style, format!("{text}{}", " ".repeat(gap)))
            });
            self.line(Vec::from_iter(padded).iter().map(|(style, text)| (*style, text.as_str())));
        }
    }
}

impl OutputFormat {
    pub(crate) fn is_for_people(self) -> bool {
        matches!(self, Self::Text | Self::Wide)
    }

    /// Prints `value` as JSON or YAML, or as the text that `describe` writes.
    pub(crate) fn print<T: Serialize>(
        self,
        value: &T,
        describe: impl FnOnce(&T, &mut Page),
    ) -> anyhow::Result<()> {
        print(&match self {
            Self::Json => serde_json::to_string_pretty(value)? + "\n",
            Self::Yaml => serde_saphyr::to_string(value)?,
            Self::Text | Self::Wide => {
                let mut page = Page::default();
                describe(value, &mut page);
                page.0
            }
        })
    }
}

/// A closed pipe is not an error, because a reader such as `head` may stop early.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match anstream::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Goes to standard error, so that a command's result stays apart.
pub(crate) fn progress(text: &str) {
    drop(writeln!(anstream::stderr(), "{}", printable(text)));
}

/// A line that counts the objects of a long step, and then vanishes. Only a terminal gets it.
pub(crate) fn counter(step: String, total: Option<usize>) -> ProgressBar {
    let template = if total.is_some() { "{msg}: {pos} of {len}" } else { "{msg}: {pos}" };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let line = ProgressBar::new(total.unwrap_or(0) as u64).with_style(style);
    line.with_message(step).with_finish(ProgressFinish::AndClear)
}

pub(crate) fn complain(level: &str, text: &str) {
    drop(writeln!(anstream::stderr(), "{BOLD}{level}:{BOLD:#} {}", printable(text)));
}

/// A row without styles.
pub(crate) fn plain<const N: usize>(cells: [&str; N]) -> [(Style, String); N] {
    cells.map(|text| (PLAIN, text.to_owned()))
}

/// A figure that is unknown is a dash.
pub(crate) fn percent(ratio: Option<f64>) -> String {
    ratio.map_or("-".to_owned(), |ratio| format!("{:.0}%", ratio * 100.0))
}

/// The bar is empty only when `part` is 0, and full only when it is all.
pub(crate) fn bar(part: u64, all: u64) -> String {
    layered_bar(part, 0, all)
}

/// Shows what is `used` in a dark shade, and what is `reserved` beyond that in a lighter one.
pub(crate) fn layered_bar(used: u64, reserved: u64, all: u64) -> String {
    const WIDTH: u64 = 10;
    let cells = |part: u64| (part.saturating_mul(WIDTH) / all.max(1)).clamp(part.min(1), WIDTH);
    let shade = |cell| match cell {
        _ if cell < cells(used) => '█',
        _ if cell < cells(reserved) => '▒',
        _ => '░',
    };
    (0..WIDTH).map(shade).collect()
}
