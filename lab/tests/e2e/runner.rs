//! The runner of the end-to-end tests.
//!
//! Creating a node is slow, so tests run one after another on a shared node. After a failure the
//! next test gets a new one.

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

/// A test's function, and what it needs to run on.
#[derive(Clone, Copy)]
pub enum Body {
    /// Gets its own Kubernetes namespace on the shared node, whose kind `LAB_NODE` selects. It must
    /// leave the node as it found it.
    OnNode(WithNode),
    /// Like `OnNode`, but always on the machine.
    OnMachine(WithNode),
    /// Runs after all other tests on the machine, in the order of the list, and need not clean up.
    LastOnMachine(fn(&Lab) -> Result<()>),
    /// Gets a namespace node of its own, without Relight, and may change anything on it.
    OnStockNode(WithNode),
    /// Like `OnStockNode`, with containerd 1.x.
    OnStockNodeWithContainerd1(WithNode),
    /// Runs while no cluster exists, so it can create its own.
    Alone(fn() -> Result<()>),
    /// Does not use the lab, so it runs on its own thread from the start.
    Beside(fn() -> Result<()>),
}

/// Defines `tests()`, which lists the given functions as tests named `module::function`.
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

/// A long test that runs in the background on the shared node, while the `meanwhile` tests run on
/// it one by one. Each is given by a prefix of its name.
pub struct Overlap {
    pub long: &'static str,
    pub meanwhile: &'static [&'static str],
}

pub fn run(groups: impl IntoIterator<Item = Vec<Test>>, overlaps: &[Overlap]) -> ExitCode {
    let mut arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let mut tests: Vec<_> = groups.into_iter().flatten().collect();
    tests.iter_mut().for_each(|test| test.name = test.name.trim_start_matches("e2e::"));
    // Put each long test right after the tests that it overlaps. Its result is collected there.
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
    // Run the machine's tests first. It uses one processor, which leaves the other for the `Beside`
    // tests.
    tests.sort_by_key(|test| match test.body {
        Body::OnMachine(_) => 0,
        Body::OnNode(_) if NodeKind::chosen() == NodeKind::Machine => 0,
        Body::LastOnMachine(_) => 1,
        Body::OnNode(_) => 2,
        _ => 3,
    });

    let is_selected = |test: &Test| {
        !arguments.list && !arguments.is_filtered_out(&Trial::test(test.name, || Ok(())))
    };
    let shared = Arc::new(Mutex::new(SharedNode::default()));
    let trials = tests.iter().map(|&test| {
        let is_named = |start: &&str| test.name.starts_with(start);
        let long = overlaps
            .iter()
            .find(|overlap| overlap.meanwhile.iter().any(is_named))
            .and_then(|overlap| tests.iter().copied().find(|it| it.name.starts_with(overlap.long)))
            .filter(is_selected);
        let beside = match test.body {
            Body::Beside(body) if is_selected(&test) => Some(std::thread::spawn(body)),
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
struct SharedNode {
    lab: Option<Arc<Lab>>,
    /// The long test of an overlap, while it runs in the background.
    long: Option<JoinHandle<Result<()>>>,
}

impl SharedNode {
    /// Runs `test`, and first starts `long` if that does not run yet. The node is kept only after a success.
    fn attempt(&mut self, test: Test, long: Option<Test>) -> Result<()> {
        let (previous, Test { name, body }) = (self.lab.take(), test);
        self.lab = match body {
            // This is the long test, which is already running. Wait for its result.
            Body::OnNode(_) if long.is_none() && self.long.is_some() => {
                self.long.take().map_or(Ok(()), join)?;
                previous
            }
            Body::OnNode(body) => {
                let lab = shared_node(previous, NodeKind::chosen(), name)?;
                if let Some(Test { name, body: Body::OnNode(body) }) = long {
                    let lab = Arc::clone(&lab);
                    self.long.get_or_insert_with(|| {
                        std::thread::spawn(move || in_namespace(&lab, name, body))
                    });
                }
                // After a failure, wait for the long test before the node is removed. It starts
                // again on the next node.
                in_namespace(&lab, name, body).inspect_err(|_| drop(self.long.take().map(join)))?;
                Some(lab)
            }
            Body::OnMachine(body) => {
                let lab = shared_node(previous, NodeKind::Machine, name)?;
                in_namespace(&lab, name, body)?;
                Some(lab)
            }
            Body::LastOnMachine(body) => {
                let lab = shared_node(previous, NodeKind::Machine, name)?;
                body(&lab).or_else(|error| with_evidence(&lab, name, error))?;
                Some(lab)
            }
            Body::OnStockNode(body) => {
                drop(previous);
                return on_own_node(&Lab::up(NodeKind::Namespace)?, name, body);
            }
            Body::OnStockNodeWithContainerd1(body) => {
                drop(previous);
                return on_own_node(&Lab::up_with_containerd_1()?, name, body);
            }
            Body::Alone(body) | Body::Beside(body) => {
                drop(previous);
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

/// Returns the previous test's node if it is of this kind, or else a new one with Relight
/// installed.
fn shared_node(previous: Option<Arc<Lab>>, kind: NodeKind, name: &str) -> Result<Arc<Lab>> {
    if let Some(lab) = previous.filter(|lab| lab.kind == kind) {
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

/// Saves the node's journal and objects, and returns `error` with their location.
fn with_evidence(lab: &Lab, name: &str, error: anyhow::Error) -> Result<()> {
    let evidence = lab.save_evidence(name)?;
    Err(error.context(format!("the node's journal is in {}", evidence.display())))
}
