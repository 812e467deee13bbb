//! Time as a daemon needs it: this boot's ID and uptime, and how long to pause before trying again.

mod backoff;
mod boot;
mod pace;

pub use self::backoff::Backoff;
pub use self::boot::{BUSY_BOOT, Boot, uptime};
pub use self::pace::Pace;
