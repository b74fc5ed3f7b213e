//! Data types and the rules about them, with no I/O and no async runtime.

mod aggregation;
mod blob_key;
mod chain;
mod circuit_breaker;
mod concurrency;
mod counters;
mod error;
mod history;
mod ids;
mod lineage;
mod manifest;
mod metrics;
mod outcome;
mod output;
mod rate;
mod rerun;
mod retry;
mod row;
mod row_state_machine;
mod run;
mod summary;
pub mod time;

pub use aggregation::OutputFile;
pub(crate) use aggregation::{
    AggregatorState, MultipartState, MultipartUpload, OUTPUT_COLUMN, RESOLUTION_COLUMN, ResultAggregates, Total,
};
pub use blob_key::BlobKey;
pub(crate) use blob_key::Payload;
pub(crate) use chain::{ChainOutcome, ChainProgress, ChainRecord, Continuation, WaitReason};
pub(crate) use circuit_breaker::{CircuitBreaker, Health, HealthSample, compute_probe_interval};
pub(crate) use concurrency::{ConcurrencyBounds, ConcurrencyController, LatencySample};
pub use counters::RowCounts;
pub(crate) use counters::{ControlState, Counters, LaneStatus};
pub use error::{Error, PortError, Result};
pub use history::MatchCounts;
pub(crate) use history::{InheritedRows, RepeatPolicy, RowRef, RunHistory};
pub(crate) use ids::{ChainId, FencingToken, RowId, TaskId};
pub use ids::{RunId, Stage};
pub(crate) use lineage::{Comparison, Fingerprints, InheritedStep, Lineage, combine_hashes};
pub use manifest::Omission;
pub(crate) use manifest::{Manifest, PaginationState};
pub(crate) use metrics::{RunMetrics, TimeBucket};
pub use outcome::{Cause, ErrorDetail, TokenUsage};
pub(crate) use output::{Output, join_json_array};
pub(crate) use rate::{Amount, RateRule};
pub(crate) use rerun::{Successor, SupersededRow, is_selected_for_rerun, reopen_row, reopen_superseded_row};
pub(crate) use retry::{FailedAttempt, FailureAction, Idempotency, RetryPolicy, ServiceState, StepRole};
pub use row::RowStatus;
pub(crate) use row::{Reconciliation, RequestRecord, RowContext, RowFailure, RowResult, RowState, StepTask, TaskState};
pub(crate) use row_state_machine::{LaneSnapshot, RowEvent, RowStateMachine};
pub(crate) use run::HaltHookTotals;
pub use run::{InputRef, Object, Phase, RerunKind, RunRecord, RunState, RunStop, Tuning};
pub(crate) use summary::DoneSteps;
pub use summary::{RunStatus, Summary};
