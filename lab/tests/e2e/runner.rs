//! Runs the tests one at a time, on a node that they share until one of them fails.

use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use libtest_mimic::{Arguments, Trial};
use relight_lab::{Lab, Namespace, NodeKind, packages, verdict};

pub struct Test {
    pub name: &'static str,
    pub body: Body,
}

type WithNode = fn(&Namespace<'_>) -> Result<()>;

#[derive(Clone, Copy)]
pub enum Body {
    /// Gets a namespace of its own on the kind of node that `LAB_NODE` names, and leaves the node as it found it.
    OnNode(WithNode),
    /// The same, always on the machine.
    OnMachine(WithNode),
    /// Comes after those on their machine, in the order of the list, and does not clear up after itself.
    LastOnMachine(fn(&Lab) -> Result<()>),
    /// Gets a stock namespace node of its own, without Relight, and may change it at will.
    OnStockNode(WithNode),
    /// The same, with containerd 1.x.
    OnStockNodeWithContainerd1(WithNode),
    /// Runs with no lab up.
    Alone(fn() -> Result<()>),
    /// Needs no lab and disturbs none, so it runs on a thread of its own from the start.
    Beside(fn() -> Result<()>),
}

/// Lists functions as tests, named for their module and themselves.
macro_rules! tests {
    ($($kind:ident: $($function:ident),+;)+) => {
        pub fn tests() -> Vec<$crate::runner::Test> {
            vec![$($($crate::runner::Test {
                name: concat!(module_path!(), "::", stringify!($function)),
                body: $crate::runner::Body::$kind($function),
            }),+),+]
        }
    };
}
pub(crate) use tests;

pub fn run(groups: impl IntoIterator<Item = Vec<Test>>) -> ExitCode {
    let mut arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let mut tests: Vec<_> = groups.into_iter().flatten().collect();
    // The filter is a list of words, any of which picks a test.
    if let Some(words) = arguments.filter.take().filter(|words| !words.trim().is_empty()) {
        tests.retain(|test| words.split_whitespace().any(|word| test.name.contains(word)));
        if tests.is_empty() {
            println!("no test has any of these words in its name: {words}");
            return ExitCode::FAILURE;
        }
    }
    // The machine comes first. It uses one processor, and leaves the other to what runs beside it.
    tests.sort_by_key(|test| match test.body {
        Body::OnMachine(_) => 0,
        Body::OnNode(_) if NodeKind::chosen() == NodeKind::Machine => 0,
        Body::LastOnMachine(_) => 1,
        Body::OnNode(_) => 2,
        _ => 3,
    });
    let shared = Arc::new(Mutex::new(None));
    let trials = tests.into_iter().enumerate().map(|(number, Test { name, body })| {
        let (shared, name) = (Arc::clone(&shared), name.trim_start_matches("e2e::"));
        let is_due = !arguments.list && !arguments.is_filtered_out(&Trial::test(name, || Ok(())));
        let started = match body {
            Body::Beside(test) if is_due => Some(std::thread::spawn(test)),
            _ => None,
        };
        Trial::test(name, move || {
            let shared = &mut shared.lock().unwrap_or_else(PoisonError::into_inner);
            verdict::of(|| match started {
                Some(thread) => thread.join().unwrap_or_else(|_| bail!("it panicked")),
                None => attempt(shared, number, name, body),
            })
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn attempt(shared: &mut Option<Lab>, number: usize, name: &str, body: Body) -> Result<()> {
    let last = shared.take();
    let (lab, test) = match body {
        Body::OnNode(test) => (shared_node(last, NodeKind::chosen(), name)?, test),
        Body::OnMachine(test) => (shared_node(last, NodeKind::Machine, name)?, test),
        Body::LastOnMachine(test) => {
            let lab = shared_node(last, NodeKind::Machine, name)?;
            test(&lab).or_else(|error| with_evidence(&lab, name, error))?;
            *shared = Some(lab);
            return Ok(());
        }
        Body::OnStockNode(test) => {
            drop(last);
            return on_own_node(&Lab::up(NodeKind::Namespace)?, name, test);
        }
        Body::OnStockNodeWithContainerd1(test) => {
            drop(last);
            return on_own_node(&Lab::up_with_containerd_1()?, name, test);
        }
        Body::Alone(test) | Body::Beside(test) => {
            drop(last);
            return test();
        }
    };
    let result = Namespace::create(&lab, &format!("test-{number}"))
        .and_then(|namespace| test(&namespace).and_then(|()| namespace.clear()));
    result.or_else(|error| with_evidence(&lab, name, error))?;
    *shared = Some(lab);
    Ok(())
}

/// The last test's node if it is of this kind, or else a new one with Relight installed.
fn shared_node(last: Option<Lab>, kind: NodeKind, name: &str) -> Result<Lab> {
    if let Some(lab) = last.filter(|lab| lab.kind == kind) {
        return Ok(lab);
    }
    let lab = Lab::up(kind)?;
    let installed = match kind {
        NodeKind::Machine => packages::install(&lab),
        NodeKind::Namespace => lab.install(),
    };
    installed.or_else(|error| with_evidence(&lab, name, error))?;
    Ok(lab)
}

fn on_own_node(lab: &Lab, name: &str, test: WithNode) -> Result<()> {
    test(&Namespace::create(lab, "test")?).or_else(|error| with_evidence(lab, name, error))
}

fn with_evidence(lab: &Lab, name: &str, error: anyhow::Error) -> Result<()> {
    let evidence = lab.save_evidence(name)?;
    Err(error.context(format!("the node's journal is in {}", evidence.display())))
}
