//! Compares what the outputs claim with what the API received.

mod check;
mod continued_rows;
mod operations;
mod rows;
mod system;

pub use check::check_invariants;

/// Returns the formatted violation unless the condition holds.
macro_rules! require {
    ($condition:expr, $($violation:tt)*) => {
        if !$condition {
            return Err(format!($($violation)*));
        }
    };
}
use require;

type CheckResult = Result<(), String>;

fn get_number(object: &serde_json::Value, field: &str) -> u64 {
    object[field].as_u64().unwrap_or(u64::MAX)
}
