//! The kinds of pass. They differ in what they examine, and in whom they ask.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The pass that the boot waits for. It handles only torn files, and does not ask the API server.
    Boot,
    /// The service's other passes. They ask the API server only about folders that the runtime does not know.
    Routine,
    /// `run --once`, which always asks the API server, so that a wrong setting shows.
    Once,
    /// `status`, which lists every pod folder, and treats `--grace` and the settle time as over.
    Status,
}
