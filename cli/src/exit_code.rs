//! The process's exit codes, besides 128 plus the number of a signal.

pub const EXIT_SUCCESS: u8 = 0;
pub const EXIT_HALTED: u8 = 1;
pub const EXIT_REFUSED: u8 = 2;
pub const EXIT_ROWS_FAILED: u8 = 3;
