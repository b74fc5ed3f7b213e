//! The engine: runs, the chains of invocations that execute them, the write-ahead log and rate limiting.
//!
//! It uses the [`ports`], and knows neither AWS nor SQLite nor HTTP. Each module depends only on the layers above it:
//!
//! ```text
//! model
//! ports, step
//! storage
//! plan
//! output, rate_limit
//! chain
//! executor
//! status
//! intake, history, worker, aggregator
//! control
//! ```

mod aggregator;
mod chain;
mod control;
mod executor;
mod history;
mod intake;
mod model;
mod output;
mod plan;
pub mod ports;
mod rate_limit;
mod status;
pub mod step;
mod storage;
mod worker;

pub use chain::Message;
pub use control::{DescriptorLimit, Engine, StartOptions, StartRequest};
pub use history::{SearchHit, StepOutcome};
pub use model::{
    Error, InputRef, MatchCounts, Omission, OutputFile, Phase, RerunKind, Result, RowCounts, RowStatus, RunId,
    RunRecord, RunState, RunStatus, RunStop, Stage, Summary, Tuning, time,
};
pub use plan::{Kinds, Plan};
pub use ports::Ports;
pub use status::{Preview, SummaryFiles};
pub use storage::{FileClaim, FileWriter, SavedFileRegistry};
