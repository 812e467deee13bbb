//! Runs the tests one at a time, on a node that they share until one of them fails.

use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use relight_lab::verdict::{self, Skip};
use relight_lab::{Lab, Namespace};

pub struct Test {
    pub name: &'static str,
    pub body: Body,
}

#[derive(Clone, Copy)]
pub enum Body {
    /// Gets a namespace of its own, and leaves the node as it found it.
    OnNode(fn(&Namespace<'_>) -> Result<()>),
    /// Gets a stock node of its own, without Relight, and may change it at will.
    OnStockNode(fn(&Namespace<'_>) -> Result<()>),
    /// Runs with no lab up.
    Alone(fn() -> Result<()>),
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
    let shared = Arc::new(Mutex::new(None));
    let mut tests: Vec<_> = groups.into_iter().flatten().collect();
    tests.sort_by_key(|test| !matches!(test.body, Body::OnNode(_)));
    let trials = tests.into_iter().enumerate().map(|(number, Test { name, body })| {
        let (shared, name) = (Arc::clone(&shared), name.trim_start_matches("e2e::"));
        Trial::ignorable_test(name, move || {
            verdict::of(|| {
                attempt(
                    &mut shared.lock().unwrap_or_else(PoisonError::into_inner),
                    number,
                    name,
                    body,
                )
            })
        })
    });
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn attempt(shared: &mut Option<Lab>, number: usize, name: &str, body: Body) -> Result<()> {
    let test = match body {
        Body::OnNode(test) => test,
        Body::OnStockNode(test) => {
            *shared = None;
            let lab = Lab::up()?;
            return test(&Namespace::create(&lab, "test")?)
                .or_else(|error| with_evidence(&lab, name, error));
        }
        Body::Alone(test) => {
            *shared = None;
            return test();
        }
    };
    let (lab, installed) = match shared.take() {
        Some(lab) => (lab, Ok(())),
        None => {
            Lab::up().map(|lab| (lab.install(), lab)).map(|(installed, lab)| (lab, installed))?
        }
    };
    let result = installed.and_then(|()| {
        let namespace = Namespace::create(&lab, &format!("test-{number}"))?;
        test(&namespace)?;
        namespace.clear()
    });
    match result {
        Err(error) if !error.is::<Skip>() => with_evidence(&lab, name, error),
        result => {
            *shared = Some(lab);
            result
        }
    }
}

fn with_evidence(lab: &Lab, name: &str, error: anyhow::Error) -> Result<()> {
    let evidence = lab.save_evidence(name)?;
    Err(error.context(format!("the node's journal is in {}", evidence.display())))
}
