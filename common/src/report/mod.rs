//! Where problems and repairs go.
//!
//! A running daemon tells its [`Reporter`], which writes the journal, the metrics and the history of
//! repairs, and from which the Node's condition is made. A command such as `status` prints a [`Report`].

pub mod history;
pub mod logging;
pub(crate) mod metrics;
mod metrics_server;
mod open_problems;
mod reporter;
mod status;

pub(crate) use self::metrics_server::serve_metrics;
pub use self::open_problems::OpenProblems;
pub use self::reporter::Reporter;
pub use self::status::{Outcome, Output, Report, Row, describe, print, print_json};
