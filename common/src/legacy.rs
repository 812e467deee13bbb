//! TEMPORARY: keeps the daemons compiling until each has moved to `Context` and `Problem`.
#![allow(missing_docs, clippy::all)]
use std::sync::OnceLock;

use crate::problem::{CommonCode, Problem};
use crate::program::Context;
use crate::report::Reporter;

static CONTEXT: OnceLock<Context> = OnceLock::new();
pub(crate) fn install(context: &Context) {
    let _ = CONTEXT.set(context.clone());
}
pub fn context() -> &'static Context {
    CONTEXT.get_or_init(Context::default)
}
pub fn reporter() -> &'static Reporter {
    &context().reporter
}
fn error(text: String) -> Problem {
    Problem::error(CommonCode::UnitStateUnknown, "", text, "")
}
pub fn status(line: &str) {
    reporter().set_status(line);
}
pub const WAY_OUT: &str = "the plugin offers itself again every 10 s at most, so mend any cause that does not pass by itself";
pub mod logging {
    use std::fmt::Display;
    pub fn change(action: &'static str, reason: &str, object: impl Display, message: impl Display) {
        super::reporter().changed(action, reason, object, message);
    }
    #[derive(Debug)]
    pub struct Lasting(crate::report::OpenProblems);
    impl Default for Lasting {
        fn default() -> Self {
            Self(super::reporter().open_problems())
        }
    }
    impl Lasting {
        pub fn set(&mut self, problems: impl IntoIterator<Item = String>) {
            self.set_with_waits(problems, []);
        }
        pub fn set_with_waits(
            &mut self,
            problems: impl IntoIterator<Item = String>,
            waits: impl IntoIterator<Item = String>,
        ) {
            let waits = waits.into_iter().map(|it| super::error(it).expected_at_boot());
            self.0.set(problems.into_iter().map(super::error).chain(waits));
        }
    }
}
pub mod metrics {
    use super::reporter;
    pub fn is_enabled() -> bool {
        reporter().has_metrics()
    }
    pub fn pass_succeeded() {
        reporter().pass_succeeded();
    }
    pub fn set(name: &'static str, help: &str, value: u64) {
        reporter().set_gauge(name, help, value);
    }
    pub async fn asked<T>(_: &str, call: impl Future<Output = T>) -> T {
        reporter().time_socket_call(call).await
    }
}
pub mod safe_mode {
    pub fn reason() -> Option<String> {
        super::context().safe_mode.reason()
    }
    pub fn enter(why: String, changed: impl Fn() -> bool + Send + 'static) {
        super::context().safe_mode.enter(super::reporter(), why, changed);
    }
}
#[derive(Debug)]
pub struct Report<R> {
    pub summary: String,
    pub items: Vec<R>,
    pub attention: Vec<String>,
    pub warnings: Vec<String>,
}
impl<R> Default for Report<R> {
    fn default() -> Self {
        Self {
            summary: String::new(),
            items: Vec::new(),
            attention: Vec::new(),
            warnings: Vec::new(),
        }
    }
}
impl<R: crate::report::Row> Report<R> {
    pub fn new_style(self) -> crate::report::Report<R> {
        let warnings = self
            .warnings
            .into_iter()
            .map(|it| Problem::warning(CommonCode::UnitStateUnknown, "", it, ""));
        let problems = self.attention.into_iter().map(error).chain(warnings).collect();
        crate::report::Report { summary: self.summary, items: self.items, problems }
    }
    pub fn print(self, output: crate::report::Output) -> anyhow::Result<crate::report::Outcome> {
        self.new_style().print(output)
    }
    pub fn print_with(
        self,
        output: crate::report::Output,
        more: impl serde::Serialize,
    ) -> anyhow::Result<crate::report::Outcome> {
        self.new_style().print_with(output, more)
    }
}
