//! What `status` prints: a table and advice for people, or JSON for scripts.

use std::io::{self, Write};
use std::sync::OnceLock;

use serde::Serialize;
use tabwriter::TabWriter;

use crate::program::Outcome;
use crate::text;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Output {
    /// How to print it
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

impl Output {
    pub fn is_json(self) -> bool {
        matches!(self.output, Format::Json)
    }
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    #[value(alias = "text")]
    Table,
    Json,
}

/// One line of the table, and one element of `items` in the JSON.
pub trait Row: Serialize {
    const HEADER: &[&str];

    fn cells(&self) -> Vec<String>;
}

#[derive(Debug, Serialize)]
pub struct Report<R> {
    /// One sentence for people. Scripts should not parse it.
    pub summary: String,
    pub items: Vec<R>,
    /// What needs a person, each with the way out. Any entry makes the exit code 3.
    pub attention: Vec<String>,
    /// What is worth knowing, and stops nothing.
    pub warnings: Vec<String>,
}

impl<R> Default for Report<R> {
    fn default() -> Self {
        Self {
            summary: String::new(),
            items: Vec::new(),
            attention: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

/// What needs a person whichever daemon this is, such as a stopped unit. It is set for `status` alone.
pub(crate) static GENERAL_ATTENTION: OnceLock<Vec<String>> = OnceLock::new();

#[derive(Serialize)]
struct Joined<A, B> {
    #[serde(flatten)]
    report: A,
    #[serde(flatten)]
    more: B,
}

impl<R: Row> Report<R> {
    pub fn print(self, output: Output) -> anyhow::Result<Outcome> {
        self.print_with(output, ())
    }

    /// [`Self::print`], for a program whose JSON also has the fields of `more`.
    pub fn print_with(mut self, output: Output, more: impl Serialize) -> anyhow::Result<Outcome> {
        // First, as they are the likely cause of the others.
        self.attention.splice(..0, GENERAL_ATTENTION.get().into_iter().flatten().cloned());
        let text = match output.output {
            Format::Table => self.table()?,
            Format::Json => {
                let json = serde_json::to_string_pretty(&Joined { report: &self, more })?;
                text::printable_json(&json) + "\n"
            }
        };
        print(&text)?;
        Ok(Outcome::attention_if(!self.attention.is_empty()))
    }

    fn table(&self) -> anyhow::Result<String> {
        let mut table = TabWriter::new(Vec::new()).padding(3);
        if !self.items.is_empty() {
            writeln!(table, "{}", R::HEADER.join("\t"))?;
            for item in &self.items {
                let cells: Vec<_> = item.cells().iter().map(|cell| text::printable(cell)).collect();
                writeln!(table, "{}", cells.join("\t"))?;
            }
            writeln!(table)?;
        }
        writeln!(table, "{}", text::printable(&self.summary))?;
        for warning in &self.warnings {
            writeln!(table, "Warning: {}", text::printable(warning))?;
        }
        for advice in &self.attention {
            writeln!(table, "Needs attention: {}", text::printable(advice))?;
        }
        Ok(String::from_utf8(table.into_inner()?)?)
    }
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Row for [&'static str; 2] {
        const HEADER: &[&str] = &["NAME", "STATE"];

        fn cells(&self) -> Vec<String> {
            self.map(String::from).into()
        }
    }

    #[test]
    fn columns_line_up_and_a_name_cannot_break_them() {
        let items = vec![["a\tb\nc", "dead"], ["d", "live"]];
        let report = Report {
            summary: "2 things".into(),
            items,
            attention: vec!["look".into()],
            ..Report::default()
        };
        let expected = "NAME      STATE\na\\tb\\nc   dead\nd         live\n\n2 things\nNeeds attention: look\n";
        assert_eq!(report.table().unwrap(), expected);
    }
}
