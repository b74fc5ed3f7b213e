//! What the CLI and the functions call: starting runs, their lifecycle, message handling and the watchdog.

mod deployed;
mod engine;
mod lifecycle;
mod messages;
mod resolutions;
mod schedule;
mod start;
mod transitions;
mod watchdog;

pub use engine::{DescriptorLimit, Engine};
pub use start::{StartOptions, StartRequest};
