//! Runs the tests in turn, on a node that they share until one of them fails.

use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use anyhow::{Result, bail};
use libtest_mimic::{Arguments, Trial};
use relight_lab::{Lab, Namespace, NodeKind, packages, verdict};

#[derive(Clone, Copy)]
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

/// A long test on the shared node, and the tests that take their turns on that node while it runs.
/// Each is given by the start of its name.
pub struct Overlap {
    pub long: &'static str,
    pub meanwhile: &'static [&'static str],
}

pub fn run(groups: impl IntoIterator<Item = Vec<Test>>, overlaps: &[Overlap]) -> ExitCode {
    let mut arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let mut tests: Vec<_> = groups.into_iter().flatten().collect();
    tests.iter_mut().for_each(|test| test.name = test.name.trim_start_matches("e2e::"));
    // Each long test comes right after the others of its overlap, to collect its result.
    for start in overlaps.iter().flat_map(|it| it.meanwhile.iter().chain([&it.long])) {
        let Some(at) = tests.iter().position(|test| test.name.starts_with(start)) else {
            println!("an overlap names {start}, and there is no such test");
            return ExitCode::FAILURE;
        };
        tests[at..].rotate_left(1);
    }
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

    let is_due = |test: &Test| {
        !arguments.list && !arguments.is_filtered_out(&Trial::test(test.name, || Ok(())))
    };
    let shared = Arc::new(Mutex::new(Shared::default()));
    let trials = tests.iter().map(|&test| {
        let is_named = |start: &&str| test.name.starts_with(start);
        let long = overlaps
            .iter()
            .find(|overlap| overlap.meanwhile.iter().any(is_named))
            .and_then(|overlap| tests.iter().copied().find(|it| it.name.starts_with(overlap.long)))
            .filter(is_due);
        let beside = match test.body {
            Body::Beside(body) if is_due(&test) => Some(std::thread::spawn(body)),
            _ => None,
        };
        let shared = Arc::clone(&shared);
        Trial::test(test.name, move || {
            let shared = &mut shared.lock().unwrap_or_else(PoisonError::into_inner);
            verdict::of(|| beside.map_or_else(|| shared.attempt(test, long), join))
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

#[derive(Default)]
struct Shared {
    lab: Option<Arc<Lab>>,
    /// The long test of an overlap, while it runs on that lab.
    long: Option<JoinHandle<Result<()>>>,
}

impl Shared {
    /// Runs `test`, and first starts `long` if that does not run yet. The node is kept only after a success.
    fn attempt(&mut self, test: Test, long: Option<Test>) -> Result<()> {
        let (last, Test { name, body }) = (self.lab.take(), test);
        self.lab = match body {
            // Its turn has come, and it is already running.
            Body::OnNode(_) if long.is_none() && self.long.is_some() => {
                self.long.take().map_or(Ok(()), join)?;
                last
            }
            Body::OnNode(body) => {
                let lab = shared_node(last, NodeKind::chosen(), name)?;
                if let Some(Test { name, body: Body::OnNode(body) }) = long {
                    let lab = Arc::clone(&lab);
                    self.long.get_or_insert_with(|| {
                        std::thread::spawn(move || in_namespace(&lab, name, body))
                    });
                }
                // The node cannot go from under the long test, which starts again on the next.
                in_namespace(&lab, name, body).inspect_err(|_| drop(self.long.take().map(join)))?;
                Some(lab)
            }
            Body::OnMachine(body) => {
                let lab = shared_node(last, NodeKind::Machine, name)?;
                in_namespace(&lab, name, body)?;
                Some(lab)
            }
            Body::LastOnMachine(body) => {
                let lab = shared_node(last, NodeKind::Machine, name)?;
                body(&lab).or_else(|error| with_evidence(&lab, name, error))?;
                Some(lab)
            }
            Body::OnStockNode(body) => {
                drop(last);
                return on_own_node(&Lab::up(NodeKind::Namespace)?, name, body);
            }
            Body::OnStockNodeWithContainerd1(body) => {
                drop(last);
                return on_own_node(&Lab::up_with_containerd_1()?, name, body);
            }
            Body::Alone(body) | Body::Beside(body) => {
                drop(last);
                return body();
            }
        };
        Ok(())
    }
}

fn join(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread.join().unwrap_or_else(|_| bail!("it panicked"))
}

fn in_namespace(lab: &Lab, name: &str, test: WithNode) -> Result<()> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    Namespace::create(lab, &format!("test-{}", NEXT.fetch_add(1, Ordering::Relaxed)))
        .and_then(|namespace| test(&namespace).and_then(|()| namespace.clear()))
        .or_else(|error| with_evidence(lab, name, error))
}

/// The last test's node if it is of this kind, or else a new one with Relight installed.
fn shared_node(last: Option<Arc<Lab>>, kind: NodeKind, name: &str) -> Result<Arc<Lab>> {
    if let Some(lab) = last.filter(|lab| lab.kind == kind) {
        return Ok(lab);
    }
    let lab = Lab::up(kind)?;
    let installed = match kind {
        NodeKind::Machine => packages::install(&lab),
        NodeKind::Namespace => lab.install(),
    };
    installed.or_else(|error| with_evidence(&lab, name, error))?;
    Ok(Arc::new(lab))
}

fn on_own_node(lab: &Lab, name: &str, test: WithNode) -> Result<()> {
    test(&Namespace::create(lab, "test")?).or_else(|error| with_evidence(lab, name, error))
}

fn with_evidence(lab: &Lab, name: &str, error: anyhow::Error) -> Result<()> {
    let evidence = lab.save_evidence(name)?;
    Err(error.context(format!("the node's journal is in {}", evidence.display())))
}
