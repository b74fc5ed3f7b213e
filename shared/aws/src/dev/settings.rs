//! The function settings that the template would provide.

use std::time::Duration;

/// How long an invocation may last under `cargo lambda watch`, which sets no deadline of its own.
pub const FUNCTION_TIMEOUT: Duration = Duration::from_secs(120);

/// The maximum concurrent invocations of each function.
pub const CONCURRENCY: usize = 4;
