//! The problems and repairs that clock-guard can report.

use strum::{EnumMessage, IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumMessage, IntoStaticStr, VariantArray)]
pub enum Code {
    /// The clock is behind a time at which this node has already run, so pods may not start. Set the right
    /// time, or run `clock-guard run --once --force`. If the clock is right, run `clock-guard reset`.
    ClockBehind,
    /// The node is a container, or the process lacks `CAP_SYS_TIME`, so `clock-guard` does nothing. Run it
    /// on the host, and disable its unit here.
    ClockNotSettable,
    /// The time is not being saved, so the next boot may leave the clock behind. Check that
    /// `clock-guard-save.timer` is active, and that the state folder can be written.
    TimeNotSaved,
    /// Repaired: the clock was behind a time at which this node had already run, and was moved forward. If
    /// every boot needs this, the box has no clock battery, or a dead one.
    ClockAdvanced,
    /// Repaired: the saved time was wrongly ahead, and was replaced with the clock's.
    SavedTimeLowered,
}
