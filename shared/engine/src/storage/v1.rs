//! The types of format 1, as released. They never change.
//!
//! Format 1 is postcard. A value is migrated by encoding it again as format 2, which the live types decode, so each
//! variant here carries its format 2 name. Run records and messages are JSON, and segments are rows, in both formats.

use std::collections::BTreeMap;

use bytes::Bytes;
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};

use crate::model;

pub(super) const VERSION: u8 = 1;
pub(super) const UNCOMPRESSED: u8 = 0;
pub(super) const LZ4: u8 = 1;

/// A type that is stored as a whole value.
pub(crate) trait Stored: DeserializeOwned {
    type V1: Serialize + DeserializeOwned;
}

/// Decodes one value from the start of `remaining`, and advances it.
pub(super) fn migrate_next_value<T: Stored>(remaining: &mut &[u8]) -> Option<T> {
    let value: T::V1;
    (value, *remaining) = postcard::take_from_bytes(remaining).ok()?;
    rmp_serde::from_slice(&rmp_serde::to_vec(&value).ok()?).ok()
}

/// A sequence is a byte string of concatenated values.
pub(super) fn migrate_sequence<T: Stored>(body: &[u8]) -> Option<Vec<T>> {
    let mut remaining: &[u8] = postcard::from_bytes(body).ok()?;
    std::iter::from_fn(|| (!remaining.is_empty()).then(|| migrate_next_value(&mut remaining))).collect()
}

macro_rules! impl_stored {
    ($($live:ty => $frozen:ty,)*) => { $(impl Stored for $live { type V1 = $frozen; })* };
}

impl_stored! {
    model::AggregatorState => AggregatorState,
    model::ChainRecord => ChainRecord,
    model::LaneSnapshot => LaneSnapshot,
    model::Manifest => Manifest,
    model::Payload => Payload,
    model::RowEvent => RowEvent,
    model::RowResult => RowResult,
    model::RunId => String,
    model::time::Timestamp => Timestamp,
    Bytes => Bytes,
}

macro_rules! frozen {
    ($($item:item)*) => { $(#[derive(Serialize, Deserialize)] $item)* };
}

type Timestamp = i64;
type Nanos = i64;
type RowId = u64;
/// A row and a `for_each` element.
type TaskId = (RowId, u32);
/// Ok, skipped, failed and in doubt.
type RowCounts = [i64; 4];
/// Requests and cost.
type Amount = (i64, i64);
/// The file name, directory and text.
pub(super) type StoredJob = (String, String, String);

/// An output was always inline JSON.
#[derive(Deserialize)]
pub(crate) struct Output(Bytes);

impl Serialize for Output {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_variant("Output", 0, "j", &self.0)
    }
}

frozen! {
    /// For a type that format 1 did not have.
    pub(crate) enum Absent {}

    pub(crate) enum Payload { Inline(Bytes), Blob(String) }

    pub(crate) struct ChainRecord {
        sequence_number: u64,
        lease_expires_at: Option<Timestamp>,
        writer_tag: u64,
        message_nonce: u32,
        wake_at: Timestamp,
        wait_reason: Option<String>,
        is_dirty: bool,
        crash_count: u32,
        idle_invocation_count: u32,
        outcome: Option<ChainOutcome>,
        status_and_wal_start: (LaneStatus, u64),
        snapshot: Option<Payload>,
    }

    enum ChainOutcome { Finished, LimitReached(u64), Halted { reason: String, resume_count: u32 }, Refused(String) }

    struct LaneStatus {
        counters: Counters,
        control: ControlState,
        updated_at: Timestamp,
        samples: [(Timestamp, i64, u64); 2],
    }

    struct Counters {
        rows: RowCounts,
        errors: Vec<(String, i64)>,
        progress_count: u64,
        failure_count: u64,
        hook_failure_count: u64,
        request_count: u64,
        resent_count: i64,
        throttled_count: u64,
        tokens: (u64, u64),
        chunk_count: u64,
        restart_count: u64,
    }

    struct ControlState {
        consecutive_failures: Vec<u32>,
        halt_reason: Option<String>,
        resume_count: u32,
        progress_hook_marks: Vec<i64>,
        progress_hook_count: u64,
    }

    pub(crate) struct Manifest {
        row_count: u64,
        columns: Vec<String>,
        is_table: bool,
        segments: Vec<(u64, u64)>,
        content_hash: [u8; 32],
        position: Option<String>,
        pagination: PaginationState,
        ambiguous_decimal_separator: bool,
    }

    struct PaginationState {
        page_count: u64,
        visited_position_hashes: Vec<u64>,
        last_page_hash: u64,
        failed_attempt_count: u32,
        retry_at: Timestamp,
    }

    pub(crate) struct WalRecord { epoch: u64, status: LaneStatus, events: Payload }

    pub(crate) struct LaneSnapshot { rows: RowStateMachine, metrics: RunMetrics, paused_until: Timestamp }

    struct RowStateMachine { cursor: u64, open_rows: BTreeMap<RowId, RowState>, last_hook_result: Option<RowResult> }

    struct RunMetrics { buckets: Vec<(u64, u64, u64)>, doubling_count: u32, latency_bins: Vec<u64> }

    pub(crate) enum RowEvent {
        #[serde(rename = "o")] Opened(RowId, Option<Box<RowState>>),
        CursorAdvanced(u64),
        #[serde(rename = "x")] ContextLoaded(RowId, RowContext),
        #[serde(rename = "r")] OutputRecorded { row_id: RowId, step_index: u16, output: Bytes },
        #[serde(rename = "e")] StepEntered { row_id: RowId, step_index: u16, task_count: u32 },
        #[serde(rename = "t")] TaskUpdated(TaskId, StepTask),
        #[serde(rename = "s")] StepCompleted { row_id: RowId, is_for_each: bool },
        StepFailed { row_id: RowId, step_index: u16, detail: ErrorDetail },
        #[serde(rename = "c")] Closed(RowId, RowStatus),
    }

    pub(crate) struct RowState {
        step_index: u16,
        tasks: Vec<StepTask>,
        outputs: Vec<(u16, Output)>,
        failure: Option<RowFailure>,
        previous_failure: Option<RowFailure>,
        context: Option<RowContext>,
        generation: u32,
    }

    pub(crate) struct StepTask {
        state: TaskState,
        failed_attempt_count: u32,
        generation: u32,
        in_doubt_since: Option<Timestamp>,
        batch: Option<(TaskId, u16)>,
    }

    enum TaskState {
        Ready,
        #[serde(rename = "i")] SendIntent(Timestamp),
        RetryAt(Timestamp),
        RetriesExhausted(ErrorDetail),
        #[serde(rename = "s")] Succeeded(Output),
        Failed(ErrorDetail),
    }

    pub(crate) struct ErrorDetail { kind: String, message: String, output: Option<Bytes> }

    struct RowFailure { step_index: u16, detail: ErrorDetail, tasks: Vec<StepTask> }

    pub(crate) enum RowContext {
        KeyedState { key: String, version: u64, outputs: Bytes },
        Summary { summary: Bytes, skipped_steps: Vec<u16> },
    }

    #[serde(rename_all = "snake_case")]
    pub(crate) enum RowStatus { Ok, Skipped, Failed, InDoubt, Pending }

    pub(crate) struct RowResult {
        status: RowStatus,
        outputs: Vec<(u16, Output)>,
        failure: Option<RowFailure>,
        previous_failure: Option<RowFailure>,
        context: Option<RowContext>,
    }

    pub(crate) struct ResultPage { rerun_index: u32, entries: Vec<(u64, PageEntry)> }

    enum PageEntry {
        #[serde(rename = "i")] Inline(Box<RowResult>),
        #[serde(rename = "p")] Packed { status: RowStatus, offset: u64, length: u64 },
    }

    pub(crate) struct AggregatorState {
        cursor: u64,
        aggregates: ResultAggregates,
        finished_at: Option<Timestamp>,
        uploads_and_pending_bytes: ([MultipartUpload; 4], [Bytes; 4]),
    }

    struct MultipartUpload { id: Option<String>, part_count: u32, uploaded_bytes: u64, part_etags: Vec<String> }

    struct ResultAggregates {
        counts: RowCounts,
        pending_count: u64,
        errors: IndexMap<String, ErrorGroup>,
        totals: IndexMap<String, Total>,
    }

    struct ErrorGroup { count: u64, examples: Vec<(u64, String, String)> }

    enum Total { Sum([u8; 16]), Count(u64), CountBy(IndexMap<String, u64>), Error(String) }

    pub(crate) struct SharedLimiterState {
        clients: Vec<LimiterClient>,
        usage: UsageLog,
        adaptive_rate: AdaptiveRate,
        configured_interval: Nanos,
    }

    struct LimiterClient {
        id: String,
        last_report_id: (u64, u64),
        active_until: Timestamp,
        rules: Vec<(i64, Nanos, bool)>,
        desired_share: f64,
        next_slot_at: Timestamp,
        busy_until: Timestamp,
        spans: Vec<(Timestamp, Timestamp)>,
        allowance: Amount,
        allowance_expires_at: Timestamp,
    }

    struct UsageLog { windows: Vec<(Nanos, Vec<(Timestamp, Amount)>)> }

    struct AdaptiveRate {
        backoff_until: Timestamp,
        consecutive_backoffs: u32,
        last_throttled_at: Timestamp,
        throttle_count: u32,
        accepted_count: f64,
        measurement_start: Timestamp,
        last_report_at: Timestamp,
        ceiling: Option<(f64, Nanos, Timestamp, Nanos)>,
    }
}
