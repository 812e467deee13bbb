//! What the two settings files set for one program, and what is wrong with them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Command};

use super::file::{self, Assignment};
use super::last_good::{self, Files};
use crate::text;

/// These describe the node, so a daemon that does not use one gives no warning about it.
const NODE_WIDE: [&str; 5] = [
    "RELIGHT_CNI_CONFIG",
    "RELIGHT_CNI_ROOT",
    "RELIGHT_KUBECONFIG",
    "RELIGHT_NODE_NAME",
    "RELIGHT_RUNTIME_ENDPOINT",
];

/// The keys that several daemons have and that the shared file may not set, each with the reason.
const NOT_SHARED: [(&str, &str); 4] = [
    ("RELIGHT_GRACE", "it is a different timer in each daemon"),
    ("RELIGHT_METRICS_ADDRESS", "two daemons cannot listen on one address"),
    ("RELIGHT_ONCE", "not all the daemons can make a single pass"),
    ("RELIGHT_RUN_DIR", "each daemon needs a folder of its own"),
];

/// A settings file as it is on the disk.
#[derive(Clone, Debug)]
pub struct Source {
    path: PathBuf,
    is_shared: bool,
    /// `None` if there is no such file. The error says why it cannot be read.
    text: Result<Option<String>, String>,
    /// Why the daemon could not run on this text, if it has tried.
    rejection: Option<String>,
}

impl Source {
    /// The shared file, and then the program's own.
    pub fn read_both(folder: &Path, program: &str) -> [Self; 2] {
        [("relight", true), (program, false)]
            .map(|(name, is_shared)| Self::read(folder.join(format!("{name}.env")), is_shared))
    }

    fn read(path: PathBuf, is_shared: bool) -> Self {
        let text = file::read(&path).map_err(|error| text::causes(&error));
        Self { path, is_shared, text, rejection: None }
    }

    pub fn has_changed(&self) -> bool {
        Self::read(self.path.clone(), self.is_shared).text != self.text
    }

    /// Makes the whole file count as a mistake, if `rejected` has it as it is now.
    pub fn reject_if_among(&mut self, rejected: &Files, why: &str) {
        let text = rejected.get(&self.path.display().to_string());
        if text.is_some() && self.text == Ok(text.cloned()) {
            self.rejection = Some(format!("{}: {why}", self.path.display()));
        }
    }
}

#[derive(Debug, Default)]
pub struct Values {
    pub by_key: BTreeMap<String, Value>,
    pub mistakes: Vec<String>,
    pub warnings: Vec<String>,
    /// The files that had no mistake, and the earlier copy of each that had.
    pub last_good: Files,
}

impl Values {
    pub fn texts(&self) -> BTreeMap<String, String> {
        self.by_key.iter().map(|(key, value)| (key.clone(), value.text.clone())).collect()
    }

    /// The first few mistakes, if there are any. A file of another kind has one on every line.
    pub fn summarize_mistakes(&self) -> Option<String> {
        let (first, rest) = self.mistakes.split_at(self.mistakes.len().min(3));
        match (first.len(), rest.len()) {
            (0, _) => None,
            (_, 0) => Some(first.join("; ")),
            (_, more) => Some(format!("{}; and {more} more", first.join("; "))),
        }
    }
}

#[derive(Debug)]
pub struct Value {
    pub text: String,
    /// The file and the line.
    pub place: String,
}

/// Checks and reads the settings files for one program.
pub struct Reader<'a> {
    pub program: &'a str,
    /// The program's flags, by the names of their variables.
    pub flags: BTreeMap<&'a str, &'a Arg>,
    /// The keys that mean something else in the shared file, and that this program leaves there.
    pub private: &'a [&'a str],
}

impl Reader<'_> {
    /// For a file with a mistake, its copy in `last_good` is used. Without a copy, its valid lines are.
    pub fn read(&self, sources: &[Source], last_good: &Files) -> Values {
        let mut values = Values::default();
        for source in sources {
            let path = source.path.display().to_string();
            let earlier = last_good.get(&path);
            let mistakes = self.mistakes(source, earlier);
            let current = source.text.as_ref().ok().and_then(Option::as_ref);
            let (to_apply, to_keep) = match earlier {
                _ if mistakes.is_empty() => (current, current),
                None if source.rejection.is_none() => (current, None),
                _ => (earlier, earlier),
            };
            if let Some(text) = to_apply {
                self.apply(source, text, &mut values);
            }
            values.last_good.extend(to_keep.map(|text| (path, text.clone())));
            values.mistakes.extend(mistakes);
        }
        values
    }

    fn mistakes(&self, source: &Source, earlier: Option<&String>) -> Vec<String> {
        match &source.text {
            _ if source.rejection.is_some() => source.rejection.iter().cloned().collect(),
            Err(why) => vec![format!("cannot read the settings: {why}")],
            Ok(None) => Vec::new(),
            Ok(Some(text)) if text.is_empty() && earlier.is_some_and(|it| !it.is_empty()) => {
                vec![last_good::lost_content(source.path.display())]
            }
            Ok(Some(text)) => self.apply(source, text, &mut Values::default()),
        }
    }

    /// Adds the valid lines of `text` to `values`, and returns what is wrong with the others.
    fn apply(&self, source: &Source, text: &str, values: &mut Values) -> Vec<String> {
        let mut in_this_file = BTreeSet::new();
        let mut mistakes = Vec::new();
        for (line, assignment) in file::parse(text) {
            let place = format!("{}:{line}", source.path.display());
            let applied = assignment.map_err(String::from).and_then(|assignment| {
                let is_repeated = !in_this_file.insert(assignment.key);
                self.apply_line(assignment, source.is_shared, is_repeated, &place, values)
            });
            mistakes.extend(applied.err().map(|problem| format!("{place}: {problem}")));
        }
        mistakes
    }

    fn apply_line(
        &self,
        Assignment { key, value }: Assignment<'_>,
        is_shared: bool,
        is_repeated: bool,
        place: &str,
        values: &mut Values,
    ) -> Result<(), String> {
        let program = self.program;
        let Some(flag) = self.flags.get(key) else {
            // A stray line may be a secret, and messages end up in bug reports.
            let key = if key.starts_with("RELIGHT_") { key } else { "a key without RELIGHT_" };
            if !is_shared {
                let known = self.flags.keys().copied().collect::<Vec<_>>().join(", ");
                return Err(format!("{key} is not a setting; these are: {known}"));
            }
            if !NODE_WIDE.contains(&key) {
                let warning = format!("{place}: ignoring {key}, which {program} does not know");
                values.warnings.push(warning);
            }
            return Ok(());
        };
        if is_shared && self.private.contains(&key) {
            return Ok(());
        }
        if value.is_empty() {
            values.by_key.remove(key);
            return Ok(());
        }
        if is_shared && let Some((_, why)) = NOT_SHARED.iter().find(|(it, _)| *it == key) {
            return Err(format!(
                "{key} cannot be shared, as {why}; \
                 move it to the file of the daemon that it is for, such as {program}.env"
            ));
        }
        check(flag, value).map_err(|why| format!("{key}: {why}"))?;
        // A flag that can be repeated can be repeated here too.
        let text = match (flag.get_value_delimiter(), values.by_key.get(key)) {
            (Some(comma), Some(earlier)) if is_repeated => {
                format!("{}{comma}{value}", earlier.text)
            }
            _ => value.into(),
        };
        values.by_key.insert(key.into(), Value { text, place: place.into() });
        Ok(())
    }
}

/// Tries `value` on the flag's own parser, while we still know which line it came from.
fn check(flag: &Arg, value: &str) -> Result<(), String> {
    // A relative path would mean one place to the unit, and another to a command run by hand.
    let is_path = flag.get_value_names().is_some_and(|names| names == ["PATH"]);
    if is_path && !value.starts_with('/') && !value.contains("://") {
        return Err(format!("the path {value} must start with /"));
    }
    let alone = Arg::new("value")
        .long(flag.get_long().unwrap_or("value").to_owned())
        .action(ArgAction::Set)
        .value_parser(flag.get_value_parser().clone())
        .value_delimiter(flag.get_value_delimiter())
        .ignore_case(flag.is_ignore_case_set());
    let argument = format!("--{}={value}", alone.get_long().unwrap_or_default());
    let command = Command::new("check").no_binary_name(true).disable_help_flag(true).arg(alone);
    command.try_get_matches_from([argument]).map(drop).map_err(|error| {
        // A URL may have a password in it.
        let is_secret = value.contains("://") && value.contains('@');
        let text = error.to_string().replace(value, if is_secret { "..." } else { value });
        text.trim_start_matches("error: ").split_whitespace().collect::<Vec<_>>().join(" ")
    })
}
