//! The stored record of a chain. It is authoritative; messages only trigger invocations.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::blob_key::Payload;
use super::counters::LaneStatus;
use super::run::RunRecord;
use super::time::Timestamp;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ChainRecord {
    /// Incremented each time the lease is released.
    pub sequence_number: u64,
    pub lease_expires_at: Option<Timestamp>,
    /// Random for each lease, so that a holder can recognise its own write.
    pub writer_tag: u64,
    /// The nonce of the message that started the last invocation.
    pub message_nonce: u32,
    pub wake_at: Timestamp,
    pub wait_reason: Option<WaitReason>,
    /// Whether the log may hold records that `snapshot` lacks.
    pub is_dirty: bool,
    /// Consecutive invocations that crashed with no progress.
    pub crash_count: u32,
    /// Consecutive invocations that ended normally with no progress.
    pub idle_invocation_count: u32,
    pub outcome: Option<ChainOutcome>,
    pub progress: ChainProgress,
    pub snapshot: Option<Payload>,
}

/// What can be read about a chain without loading its snapshot.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ChainProgress {
    pub status: LaneStatus,
    /// The sequence number of the first log record that the snapshot does not include.
    pub wal_start: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum ChainOutcome {
    Finished,
    /// The lane has completed its share of the rows up to this `--limit`.
    LimitReached(u64),
    Halted {
        reason: String,
        resume_count: u32,
    },
    Refused(String),
}

/// Why the next invocation is delayed.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) enum WaitReason {
    /// The last holder stopped with this error, and its lease has to expire.
    PortError(String),
    /// Completes "waiting for ...".
    Condition(String),
}

/// What to enqueue when an invocation releases its lease.
pub(crate) enum Continuation {
    ContinueAt { wake_at: Timestamp, waiting_for: Option<String> },
    End(ChainOutcome),
}

impl Continuation {
    pub const IMMEDIATE: Self = Self::ContinueAt { wake_at: Timestamp::EPOCH, waiting_for: None };
}

impl ChainRecord {
    /// The outcome, unless a resume of `run` has cleared it.
    pub fn get_current_outcome(&self, run: &RunRecord) -> Option<&ChainOutcome> {
        self.outcome.as_ref().filter(|outcome| match outcome {
            ChainOutcome::Finished | ChainOutcome::Refused(_) => true,
            ChainOutcome::LimitReached(limit) => run.row_limit == Some(*limit),
            ChainOutcome::Halted { resume_count, .. } => *resume_count >= run.resume_count,
        })
    }

    /// Why the last holder crashed.
    pub fn get_last_error(&self) -> &str {
        match &self.wait_reason {
            Some(WaitReason::PortError(error)) => error,
            _ => "see the function's logs for the cause",
        }
    }
}

impl ChainProgress {
    /// For intake and the aggregator, which have no log.
    pub fn from_progress_count(progress_count: u64) -> Self {
        let mut progress = Self { wal_start: 1, ..Self::default() };
        progress.status.counters.progress_count = progress_count;
        progress
    }
}

impl WaitReason {
    const PORT_ERROR_PREFIX: &str = "another try, after this error: ";
}

impl fmt::Display for WaitReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PortError(error) => write!(formatter, "{}{error}", Self::PORT_ERROR_PREFIX),
            Self::Condition(condition) => formatter.write_str(condition),
        }
    }
}

impl From<String> for WaitReason {
    fn from(text: String) -> Self {
        text.strip_prefix(Self::PORT_ERROR_PREFIX).map(String::from).map_or(Self::Condition(text), Self::PortError)
    }
}

impl From<WaitReason> for String {
    fn from(reason: WaitReason) -> String {
        reason.to_string()
    }
}
