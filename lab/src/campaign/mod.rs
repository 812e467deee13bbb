//! The crash test: it injects one fault after another into a node under load. See
//! docs/crash-test.md.
//!
//! In each round, `plan` chooses a fault, `inject` carries it out while `load` changes the
//! workloads, and `node` compares the state of the node with `checks` until all of them pass.

mod checks;
pub mod controls;
mod exits;
mod harm;
mod inject;
mod load;
mod node;
mod plan;
pub mod record;
pub mod report;
mod requests;
mod state;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::checks::Standard;
use self::node::Node;
use self::plan::Plan;
pub use self::plan::{Disk, Fault};
use self::record::Record;
use crate::{Lab, Namespace, NodeKind, command, packages, snapshots};

/// How many failed rounds keep a copy of their disk. The machine's takes 2 GiB, and a node without
/// Relight fails many rounds.
const MAX_SAVED_DISKS: usize = 3;

/// The settings of one run of the crash test.
#[derive(Debug)]
pub struct Campaign {
    pub kind: NodeKind,
    pub disk: Disk,
    pub seed: u64,
    pub rounds: RangeInclusive<u64>,
    pub has_relight: bool,
    /// If set, only the rounds with this fault are run.
    pub only: Option<Fault>,
    /// If set, the rounds with this fault are left out.
    pub skip: Option<Fault>,
    /// How long the node has to recover, from the end of a fault.
    pub patience: Duration,
    /// How long the node is left alone after the last round, before it is checked once more.
    pub rest: Duration,
    /// Where the results and the evidence of failed rounds go.
    pub folder: PathBuf,
}

impl Campaign {
    /// Runs the rounds that have no result yet, and returns all results.
    pub fn run(&self) -> Result<Vec<Record>> {
        self.play(|rounds| on_new_node(self.kind, self.has_relight, rounds))
    }

    /// Like [`Self::run`], on a node that the caller has prepared. The workloads stay on the node.
    pub fn run_on(&self, lab: &Lab) -> Result<Vec<Record>> {
        self.play(|rounds| under_load(lab, self.has_relight, rounds))
    }

    /// `on_node` provides a node, and calls its argument to run rounds there. After a round fails,
    /// it is called again for the remaining rounds.
    fn play(
        &self,
        on_node: impl Fn(&mut dyn FnMut(&mut Node<'_>) -> Result<()>) -> Result<()>,
    ) -> Result<Vec<Record>> {
        ensure!(
            self.disk == Disk::Honest || self.kind == NodeKind::Machine,
            "only the machine has a disk that can lie; set LAB_NODE=machine"
        );
        ensure!(!self.rounds.is_empty(), "FIRST is past ROUNDS, which is the last round");
        fs_err::create_dir_all(&self.folder)?;
        let results = self.folder.join(record::FILE);
        let mut done = record::read(&results)?;
        let mut pending = self
            .rounds
            .clone()
            .filter(|round| !done.iter().any(|record| record.round == *round))
            .map(|round| (round, Plan::draw(self.kind, self.disk, self.seed, round)))
            .filter(|(_, plan)| self.has_relight || !plan.fault.needs_relight())
            .filter(|(_, plan)| self.only.is_none_or(|fault| fault == plan.fault))
            .filter(|(_, plan)| self.skip != Some(plan.fault))
            .collect::<Vec<_>>()
            .into_iter()
            .peekable();
        let build = self.has_relight.then(checksum_of_build).transpose()?;
        ensure!(
            done.iter().all(|record| record.build == build),
            "{} holds the rounds of another build; move it away to start again",
            self.folder.display()
        );

        while pending.peek().is_some() {
            on_node(&mut |node| {
                while let Some((round, plan)) = pending.next() {
                    let mut outcome = node.round(&plan, self.patience);
                    let has_passed = outcome.findings.0.is_empty();
                    if pending.peek().is_none() && has_passed && node.standard == Standard::Full {
                        node.rest(self.rest, &mut outcome);
                    }
                    let record = Record { round, fault: plan.fault, build: build.clone(), outcome };
                    println!("{}", report::line(&record));
                    done.push(record);
                    record::write(&results, &done)?;
                    let record = &done[done.len() - 1];
                    if !record.has_passed() {
                        let failures = done.iter().filter(|record| !record.has_passed()).count();
                        // Give up this node, where the next round would fail for the same reason.
                        return self.keep_evidence(
                            node.load.namespace.lab,
                            &plan,
                            record,
                            failures <= MAX_SAVED_DISKS,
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
        let description = format!("SEED={}\n{plan:#?}\n{record:#?}\n", self.seed);
        fs_err::write(folder.join("round.txt"), description)?;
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
        // A csi-plugin that runs already would take a minute to notice this API.
        snapshots::install_api(&lab)?;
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

/// Tells one build of Relight from another, so that a campaign does not mix their rounds.
pub fn checksum_of_build() -> Result<String> {
    let script = r#"cat "$0"/usr/bin/* | sha256sum | cut -c-12"#;
    command::run(Command::new("sh").args(["-ec", script]).arg(Lab::stage()?), b"")
}
