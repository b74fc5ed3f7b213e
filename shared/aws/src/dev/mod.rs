//! A stack on an emulator, whose functions run under `cargo lambda watch`.

mod resources;
mod settings;
mod triggers;

pub use resources::create_dev_stack;
pub use settings::{CONCURRENCY, FUNCTION_TIMEOUT};
pub use triggers::Triggers;
