//! The crash campaign: a node under a mixed load takes one fault after another.

mod checks;
pub mod controls;
mod ends;
mod etcd_load;
mod images;
mod inflict;
mod load;
mod node;
mod plan;
pub mod record;
pub mod report;
mod requests;
mod scene;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::node::Node;
pub use self::plan::Fault;
use self::plan::Plan;
use self::record::Record;
use crate::{Lab, Namespace, NodeKind, command, packages};

/// The machine's disk takes 2 GiB, and a stock node fails many rounds.
const MOST_DISKS: usize = 3;

#[derive(Debug)]
pub struct Campaign {
    pub kind: NodeKind,
    pub seed: u64,
    pub rounds: u64,
    pub has_relight: bool,
    /// Leaves out the rounds with any other fault.
    pub only: Option<Fault>,
    /// How long the node has, from the end of a fault.
    pub patience: Duration,
    /// How long it is left alone after the last round, before that is judged once more.
    pub rest: Duration,
    /// For the results, and for what a failed round leaves.
    pub folder: PathBuf,
}

impl Campaign {
    /// Plays the rounds that have no result yet, and returns all results.
    pub fn run(&self) -> Result<Vec<Record>> {
        self.play(|rounds| on_new_node(self.kind, self.has_relight, rounds))
    }

    /// Like [`Self::run`], on a node that is up and has Relight if it should. It leaves its load there.
    pub fn run_on(&self, lab: &Lab) -> Result<Vec<Record>> {
        self.play(|rounds| under_load(lab, self.has_relight, rounds))
    }

    /// `on_node` is given the rounds to play, which end with the first that fails.
    fn play(
        &self,
        on_node: impl Fn(&mut dyn FnMut(&mut Node<'_>) -> Result<()>) -> Result<()>,
    ) -> Result<Vec<Record>> {
        fs_err::create_dir_all(&self.folder)?;
        let results = self.folder.join(record::FILE);
        let mut done = record::read(&results)?;
        let mut due = (1..=self.rounds)
            .filter(|round| !done.iter().any(|record| record.round == *round))
            .map(|round| (round, Plan::draw(self.kind, self.seed, round)))
            .filter(|(_, plan)| self.has_relight || !plan.fault.needs_relight())
            .filter(|(_, plan)| self.only.is_none_or(|fault| fault == plan.fault))
            .collect::<Vec<_>>()
            .into_iter()
            .peekable();
        let build = self.has_relight.then(checksum_of_build).transpose()?;
        ensure!(
            done.iter().all(|record| record.build == build),
            "{} holds the rounds of another build; move it away to start again",
            self.folder.display()
        );

        while due.peek().is_some() {
            on_node(&mut |node| {
                while let Some((round, plan)) = due.next() {
                    let mut outcome = node.round(&plan, self.patience);
                    if due.peek().is_none() && outcome.findings.0.is_empty() {
                        outcome.findings = node.rest(self.rest);
                    }
                    let record = Record { round, fault: plan.fault, build: build.clone(), outcome };
                    println!("{}", report::line(&record));
                    done.push(record);
                    record::write(&results, &done)?;
                    let record = &done[done.len() - 1];
                    if !record.has_passed() {
                        let failures = done.iter().filter(|record| !record.has_passed()).count();
                        // The next round would only fail for the same reason.
                        return self.keep_evidence(
                            node.load.namespace.lab,
                            &plan,
                            record,
                            failures <= MOST_DISKS,
                        );
                    }
                }
                Ok(())
            })?;
        }
        Ok(done)
    }

    fn keep_evidence(
        &self,
        lab: &Lab,
        plan: &Plan,
        record: &Record,
        with_disk: bool,
    ) -> Result<()> {
        let folder = self.folder.join(format!("round-{}", record.round));
        lab.save_evidence_in(&folder)?;
        let account = format!("SEED={}\n{plan:#?}\n{record:#?}\n", self.seed);
        fs_err::write(folder.join("round.txt"), account)?;
        if with_disk {
            lab.cut()?;
            lab.save_disk(&folder.join("disk.img"))?;
        }
        println!("  what it has left is in {}", folder.display());
        Ok(())
    }
}

fn on_new_node<T>(
    kind: NodeKind,
    has_relight: bool,
    act: impl FnOnce(&mut Node<'_>) -> Result<T>,
) -> Result<T> {
    let lab = Lab::up(kind)?;
    if has_relight {
        packages::install(&lab)?;
    }
    under_load(&lab, has_relight, act)
}

fn under_load<T>(
    lab: &Lab,
    has_relight: bool,
    act: impl FnOnce(&mut Node<'_>) -> Result<T>,
) -> Result<T> {
    let namespace = Namespace::create(lab, "crash")?;
    let mut node = Node::start(&namespace, has_relight).or_else(|error| {
        Err(error
            .context(format!("the journal is in {}", lab.save_evidence("crash-test")?.display())))
    })?;
    act(&mut node)
}

fn checksum_of_build() -> Result<String> {
    let script = r#"cat "$0"/usr/bin/* | sha256sum | cut -c-12"#;
    command::run(Command::new("sh").args(["-ec", script]).arg(Lab::stage()?), b"")
}
