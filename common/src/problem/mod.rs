//! The one type that says what is wrong, or what was repaired.
//!
//! `status`, the journal, metrics, events, Node conditions and the troubleshooting page are all made
//! from a [`Problem`] and its code, so they cannot disagree.

mod code;

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub use self::code::{Code, CommonCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// It needs a person. `status` exits 3, and the daemon's Node condition is True.
    Error,
    /// It is worth knowing, and stops nothing.
    Warning,
    /// The daemon has repaired it.
    Repaired,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Problem {
    pub severity: Severity,
    /// The name of a [`Code`]. Scripts and alerts match on it.
    pub code: String,
    /// What has the problem, such as `NAMESPACE/NAME`, a path or a unit.
    pub object: String,
    /// What is wrong and what that causes, in whole sentences.
    pub message: String,
    /// What to do, in whole sentences. It is empty for a repair.
    pub remedy: String,
    /// The shell command that does it, if there is one.
    pub command: Option<String>,
    #[serde(skip)]
    pub(crate) is_expected_at_boot: bool,
}

impl Problem {
    pub fn error(
        code: impl Code,
        object: impl Display,
        message: impl Display,
        remedy: impl Display,
    ) -> Self {
        Self {
            severity: Severity::Error,
            code: code.name().into(),
            object: object.to_string(),
            message: message.to_string(),
            remedy: remedy.to_string(),
            command: None,
            is_expected_at_boot: false,
        }
    }

    pub fn warning(
        code: impl Code,
        object: impl Display,
        message: impl Display,
        remedy: impl Display,
    ) -> Self {
        Self { severity: Severity::Warning, ..Self::error(code, object, message, remedy) }
    }

    pub fn repaired(code: impl Code, object: impl Display, message: impl Display) -> Self {
        Self { severity: Severity::Repaired, ..Self::error(code, object, message, "") }
    }

    /// Adds the command. Pass each name and path in it through [`crate::text::shell_word`].
    #[must_use]
    pub fn with_command(self, command: impl Display) -> Self {
        Self { command: Some(command.to_string()), ..self }
    }

    /// Marks a wait that every boot has, such as for the API server, the kubelet or the runtime.
    ///
    /// A running daemon only logs it as information until the boot is five minutes old.
    #[must_use]
    pub fn expected_at_boot(self) -> Self {
        Self { is_expected_at_boot: true, ..self }
    }

    /// Makes it a warning in a case where it stops nothing.
    #[must_use]
    pub fn only_warn_if(self, is_harmless: bool) -> Self {
        if is_harmless { Self { severity: Severity::Warning, ..self } } else { self }
    }

    pub fn is(&self, code: impl Code) -> bool {
        self.code == code.name()
    }

    pub fn needs_attention(&self) -> bool {
        self.severity == Severity::Error
    }

    /// The container runtime at `socket` does not answer, for the reason `why`.
    pub fn runtime_unreachable(socket: impl Display, why: impl Display) -> Self {
        Self::error(
            CommonCode::RuntimeUnreachable,
            socket,
            format!("The container runtime does not answer ({why}), so no pod can start."),
            "Start the runtime. If it runs, set RELIGHT_RUNTIME_ENDPOINT in relight.env to its socket.",
        )
        .expected_at_boot()
    }

    /// No kubelet answers in the folder `root`.
    pub fn kubelet_unreachable(root: impl Display, why: impl Display) -> Self {
        Self::error(
            CommonCode::KubeletUnreachable,
            root,
            format!("The kubelet does not answer ({why}), so no pod can start."),
            "Start the kubelet. If it keeps stopping, its journal gives the cause.",
        )
        .expected_at_boot()
    }
}

/// The message, the remedy and the command, on one line.
impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.message)?;
        if !self.remedy.is_empty() {
            write!(f, " {}", self.remedy)?;
        }
        self.command.iter().try_for_each(|command| write!(f, " Run: {command}"))
    }
}
