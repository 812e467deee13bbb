//! Problems for people to read: those that are alike make one line, with a count.

use std::collections::BTreeMap;
use std::path::Path;

use common::text;

use crate::verdict::Problem;

/// By their way out: the first one in full, and how many there are.
#[derive(Debug, Default)]
pub struct Problems(BTreeMap<&'static str, (String, usize)>);

impl Problems {
    pub fn add(&mut self, path: &Path, problem: &Problem) {
        let line = format!("{}: {}", path.display(), problem.what);
        tracing::debug!("{}", text::printable(&line));
        self.0.entry(problem.way_out).or_insert((line, 0)).1 += 1;
    }

    pub fn count(&self) -> usize {
        self.0.values().map(|(_, count)| count).sum()
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(way_out, (first, count))| match count {
            1 => format!("{first}; {way_out}"),
            _ => format!("{count} alike, such as {first}; {way_out}"),
        })
    }
}
