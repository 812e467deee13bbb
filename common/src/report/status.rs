//! What `status` prints: a table and advice for people, or JSON for scripts.

use std::io::{self, Write};

use serde::Serialize;
use tabwriter::TabWriter;

use crate::problem::Problem;
use crate::text;

/// How a command that did its job ends. An error is exit code 1, and bad usage is 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// Exit code 0.
    Fine,
    /// Exit code 3.
    NeedsAttention,
}

impl Outcome {
    pub fn attention_if(needed: bool) -> Self {
        if needed { Self::NeedsAttention } else { Self::Fine }
    }

    /// How work that a signal has stopped ends: well for a daemon, and with an error for `--once`.
    /// `goal` continues "stopped before".
    pub fn stopped(once: bool, goal: &str) -> anyhow::Result<Self> {
        anyhow::ensure!(!once, "stopped before {goal}");
        Ok(Self::Fine)
    }

    pub fn of(problems: &[Problem]) -> Self {
        Self::attention_if(problems.iter().any(Problem::needs_attention))
    }
}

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

#[derive(Debug)]
pub struct Report<R> {
    /// One sentence for people. Scripts should not parse it.
    pub summary: String,
    pub items: Vec<R>,
    /// Causes come before their effects. Any error makes the exit code 3.
    pub problems: Vec<Problem>,
}

impl<R> Default for Report<R> {
    fn default() -> Self {
        Self { summary: String::new(), items: Vec::new(), problems: Vec::new() }
    }
}

#[derive(Serialize)]
struct Json<'a, R, More> {
    summary: &'a str,
    items: &'a [R],
    /// The errors among `problems`, each as one line of text.
    attention: Vec<String>,
    /// The others, in the same way.
    warnings: Vec<String>,
    problems: &'a [Problem],
    #[serde(flatten)]
    more: More,
}

impl<R: Row> Report<R> {
    pub fn print(self, output: Output) -> anyhow::Result<Outcome> {
        self.print_with(output, ())
    }

    /// Like [`Self::print`], for a command whose JSON also has the fields of `more`.
    pub fn print_with(self, output: Output, more: impl Serialize) -> anyhow::Result<Outcome> {
        let Self { summary, items, problems } = &self;
        if output.is_json() {
            let lines = |errors| {
                let chosen = problems.iter().filter(|it| it.needs_attention() == errors);
                chosen.map(Problem::to_string).collect()
            };
            let (attention, warnings) = (lines(true), lines(false));
            print_json(&Json { summary, items, attention, warnings, problems, more })?;
        } else {
            print(&self.table()?)?;
        }
        Ok(Outcome::of(problems))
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
        let (errors, warnings): (Vec<_>, Vec<_>) =
            self.problems.iter().partition(|problem| problem.needs_attention());
        for problem in errors.into_iter().chain(warnings) {
            write!(table, "\n{}", describe(problem))?;
        }
        Ok(String::from_utf8(table.into_inner()?)?)
    }
}

/// A problem as a person reads it in a terminal: a heading, and a line for each of its parts.
pub fn describe(problem: &Problem) -> String {
    let Problem { code, object, message, remedy, command, .. } = problem;
    let kind = if problem.needs_attention() { "Needs attention" } else { "Warning" };
    let command = command.as_ref().map(|command| format!("Run: {command}")).unwrap_or_default();
    let parts = [message, remedy, &command].into_iter().filter(|part| !part.is_empty());
    let parts: String = parts.map(|part| format!("  {}\n", text::printable(part))).collect();
    format!("{}\n{parts}", text::printable(&format!("{kind}: {code}  {object}")))
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    print(&(text::printable_json(&serde_json::to_string_pretty(value)?) + "\n"))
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
    use crate::problem::CommonCode;

    impl Row for [&'static str; 2] {
        const HEADER: &[&str] = &["NAME", "STATE"];

        fn cells(&self) -> Vec<String> {
            self.map(String::from).into()
        }
    }

    #[test]
    fn columns_line_up_and_a_name_cannot_break_them() {
        let items = vec![["a\tb\nc", "dead"], ["d", "live"]];
        let problems = vec![
            Problem::warning(CommonCode::IgnoredSetting, "a.env", "It is odd.", "Look."),
            Problem::error(CommonCode::DryRun, "b\n", "It is wrong.", "Mend it.")
                .with_command("mend"),
        ];
        let report = Report { summary: "2 things".into(), items, problems };
        let expected = "NAME      STATE\na\\tb\\nc   dead\nd         live\n\n2 things\n\n\
            Needs attention: DryRun  b\\n\n  It is wrong.\n  Mend it.\n  Run: mend\n\n\
            Warning: IgnoredSetting  a.env\n  It is odd.\n  Look.\n";
        assert_eq!(report.table().unwrap(), expected);
    }
}
