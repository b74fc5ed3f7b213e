//! A chain is a sequence of invocations that own one piece of state in turn, each under a lease.
//!
//! Intake, each lane, the aggregator and the done and halted steps are all chains.

mod lease;
mod message;
mod publish;
mod snapshot_timer;

pub(crate) use lease::{Lease, LeaseTerms, MAX_SLEEP, RUN_POLL_INTERVAL, compute_shutdown_reserve};
pub use message::Message;
pub(crate) use message::enqueue_message;
pub(crate) use publish::publish_outputs;
pub(crate) use snapshot_timer::SnapshotTimer;
