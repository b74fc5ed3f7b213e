//! The worker: one invocation executes one chunk, in an event loop that owns all its state.
//!
//! A row is read ahead (`prefetcher`), opened (`admission`), and evaluated up to a step with an effect (`row_runner`).
//! Its tasks wait there (`task_queue`), are rendered as requests (`request_builder`), and are sent (`dispatcher`) within
//! their rate (`rate_groups`) and the limits on requests in flight (`capacity`). The response completes them
//! (`responses`, `reconcile`). Each change is an event, which `wal_writer` applies and commits.

mod admission;
mod capacity;
mod channel;
mod chunk;
mod completion;
mod deadlines;
mod dispatcher;
mod event_loop;
mod handoff;
mod hooks;
mod idle_groups;
mod inherited;
mod intents;
mod invocation;
mod keyed_state_cache;
mod lane;
mod prefetcher;
mod queue_table;
mod rate_groups;
mod reconcile;
mod request;
mod request_builder;
mod response_spill;
mod responses;
mod row_runner;
mod row_table;
mod task_queue;
mod wal_writer;

pub(crate) use invocation::{MAX_LANE_CRASHES, check_timeouts, compute_max_chunk_duration, run_chunk};
