//! Catches the panics that the Excel and Parquet libraries raise on some corrupt files.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local!(static IS_EXPECTED: Cell<bool> = const { Cell::new(false) });

/// Returns `None` if `operation` panics. The panic message is logged instead of printed.
pub fn catch_parser_panic<T>(operation: impl FnOnce() -> T) -> Option<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic| match IS_EXPECTED.get() {
            true => tracing::warn!(%panic, "a parser panicked"),
            false => previous_hook(panic),
        }));
    });
    IS_EXPECTED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(operation));
    IS_EXPECTED.set(false);
    outcome.ok()
}
