//! The runner of the end-to-end tests.
//!
//! Creating a node is slow, so tests share one, and some run two at a time. After a failure the next
//! test gets a new node.

use std::collections::HashMap;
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
    /// Runs after all other tests on the namespace node, in the order of the list, and need not clean up.
    LastOnNode(WithNode),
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

/// Two lists of `OnNode` tests, which run side by side on the shared node. Each test is given by a
/// prefix of its name.
pub struct Overlap {
    pub background: &'static [&'static str],
    pub foreground: &'static [&'static str],
}

fn is_among(prefixes: &[&str], test: &Test) -> bool {
    prefixes.iter().any(|prefix| test.name.starts_with(prefix))
}

pub fn run(groups: impl IntoIterator<Item = Vec<Test>>, overlaps: &[Overlap]) -> ExitCode {
    let mut arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let mut tests: Vec<_> = groups.into_iter().flatten().collect();
    tests.iter_mut().for_each(|test| test.name = test.name.trim_start_matches("e2e::"));
    // Put the background tests right after those that they overlap. Their results are collected there.
    for prefix in overlaps.iter().flat_map(|it| it.foreground.iter().chain(it.background)) {
        if !tests.iter().any(|test| test.name.starts_with(prefix)) {
            println!("an overlap names {prefix}, and there is no such test");
            return ExitCode::FAILURE;
        }
        tests.sort_by_key(|test| test.name.starts_with(prefix));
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
        Body::LastOnNode(_) => 3,
        _ => 4,
    });

    let is_selected = |test: &Test| {
        !arguments.list && !arguments.is_filtered_out(&Trial::test(test.name, || Ok(())))
    };
    let shared = Arc::new(Mutex::new(SharedNode::default()));
    let trials = tests.iter().map(|&test| {
        let overlap = overlaps.iter().find(|overlap| is_among(overlap.foreground, &test));
        let background: Vec<_> = (tests.iter().copied().filter(is_selected))
            .filter(|it| overlap.is_some_and(|overlap| is_among(overlap.background, it)))
            .collect();
        let beside = match test.body {
            Body::Beside(body) if is_selected(&test) => Some(std::thread::spawn(body)),
            _ => None,
        };
        let shared = Arc::clone(&shared);
        Trial::test(test.name, move || {
            let shared = &mut shared.lock().unwrap_or_else(PoisonError::into_inner);
            verdict::of(|| beside.map_or_else(|| shared.attempt(test, background), join))
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

type Results = HashMap<&'static str, Result<()>>;

#[derive(Default)]
struct SharedNode {
    lab: Option<Arc<Lab>>,
    background: Option<JoinHandle<Results>>,
    /// The results of the background tests that have not been reported yet.
    finished: Results,
}

impl SharedNode {
    /// Runs `test` with the `background` tests beside it. The node is kept only after a success.
    fn attempt(&mut self, test: Test, background: Vec<Test>) -> Result<()> {
        if background.is_empty() {
            self.await_background();
        }
        let result = match self.finished.remove(test.name) {
            Some(result) => return result,
            None => self.run(test, background),
        };
        result.inspect_err(|_| self.await_background())
    }

    /// Starts those of `tests` that have not run yet. It stops at the first that fails.
    fn start_background(&mut self, lab: &Arc<Lab>, mut tests: Vec<Test>) {
        tests.retain(|test| !self.finished.contains_key(test.name));
        if tests.is_empty() {
            return;
        }
        let lab = Arc::clone(lab);
        let run_all = move || {
            let mut results = Results::new();
            for Test { name, body } in tests {
                if let (Body::OnNode(body), true) = (body, results.values().all(Result::is_ok)) {
                    results.insert(name, in_namespace(&lab, name, body));
                }
            }
            results
        };
        self.background.get_or_insert_with(|| std::thread::spawn(run_all));
    }

    fn await_background(&mut self) {
        // After a panic there are no results, so those tests run again, in the foreground.
        let Some(results) = self.background.take().map(JoinHandle::join) else { return };
        if !results.as_ref().is_ok_and(|results| results.values().all(Result::is_ok)) {
            self.lab = None;
        }
        self.finished.extend(results.unwrap_or_default());
    }

    fn run(&mut self, Test { name, body }: Test, background: Vec<Test>) -> Result<()> {
        let previous = self.lab.take();
        self.lab = match body {
            Body::OnNode(body) => {
                let lab = shared_node(previous, NodeKind::chosen(), name)?;
                self.start_background(&lab, background);
                in_namespace(&lab, name, body)?;
                Some(lab)
            }
            Body::LastOnNode(body) => {
                let lab = shared_node(previous, NodeKind::Namespace, name)?;
                without_cleanup(&lab, name, body)?;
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
                return without_cleanup(&Lab::up(NodeKind::Namespace)?, name, body);
            }
            Body::OnStockNodeWithContainerd1(body) => {
                drop(previous);
                return without_cleanup(&Lab::up_with_containerd_1()?, name, body);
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

fn new_namespace(lab: &Lab) -> Result<Namespace<'_>> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    Namespace::create(lab, &format!("test-{}", NEXT.fetch_add(1, Ordering::Relaxed)))
}

fn in_namespace(lab: &Lab, name: &str, test: WithNode) -> Result<()> {
    new_namespace(lab)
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

fn without_cleanup(lab: &Lab, name: &str, test: WithNode) -> Result<()> {
    test(&new_namespace(lab)?).or_else(|error| with_evidence(lab, name, error))
}

/// Saves the node's journal and objects, and returns `error` with their location.
fn with_evidence(lab: &Lab, name: &str, error: anyhow::Error) -> Result<()> {
    let evidence = lab.save_evidence(name)?;
    Err(error.context(format!("the node's journal is in {}", evidence.display())))
}
