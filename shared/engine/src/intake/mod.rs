//! Intake reads and validates the whole input before anything is sent, and stores it as segments.

mod carried_rows;
mod invocation;
mod paginator;
mod row_ids;
mod segment_writer;

pub(crate) use invocation::run_intake;
