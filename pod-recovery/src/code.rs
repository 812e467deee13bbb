//! The problems that pod-recovery can report, and the repairs that it can make.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// To be replaced.
    Placeholder,
}
