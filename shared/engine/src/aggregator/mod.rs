//! Streams every result into the output files, a bounded amount in each invocation, and reconciles the counts.

mod invocation;
mod multipart_writer;

pub(crate) use invocation::run_aggregator;
