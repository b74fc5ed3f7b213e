//! A lane's counters and control state. Every log record carries them, so the latest record gives the status.

use serde::{Deserialize, Serialize};

use super::outcome::TokenUsage;
use super::row::RowStatus;
use super::time::{SECOND, Timestamp};

pub(super) const MAX_ERROR_KINDS: usize = 20;
pub(super) const OTHER_ERROR_KIND: &str = "other";

/// Signed, because a rerun's lanes subtract rows from `failed` and `in_doubt`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct RowCounts {
    pub ok: i64,
    pub skipped: i64,
    pub failed: i64,
    pub in_doubt: i64,
}

impl RowCounts {
    pub(crate) fn add_rows(&mut self, status: RowStatus, delta: i64) {
        match status {
            RowStatus::Ok => self.ok += delta,
            RowStatus::Skipped => self.skipped += delta,
            RowStatus::Failed => self.failed += delta,
            RowStatus::InDoubt => self.in_doubt += delta,
            RowStatus::Pending => {}
        }
    }

    pub fn get_completed_count(&self) -> u64 {
        self.sum_all_statuses().max(0) as u64
    }

    fn sum_all_statuses(&self) -> i64 {
        self.ok + self.skipped + self.failed + self.in_doubt
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub rows: RowCounts,
    /// Rows for each error kind.
    pub errors: Vec<(String, i64)>,
    /// Incremented by anything that shows that the chain is making progress.
    pub progress_count: u64,
    /// Rows that failed or ended in doubt, other than by a crash.
    pub failure_count: u64,
    pub hook_failure_count: u64,
    pub request_count: u64,
    pub resent_count: i64,
    pub throttled_count: u64,
    pub tokens: TokenUsage,
    pub chunk_count: u64,
    pub restart_count: u64,
}

impl Counters {
    pub fn add_errors(&mut self, kind: &str, delta: i64) {
        let is_known = self.errors.iter().any(|(known, _)| known == kind);
        let kind = if is_known || self.errors.len() < MAX_ERROR_KINDS { kind } else { OTHER_ERROR_KIND };
        match self.errors.iter_mut().find(|(known, _)| known == kind) {
            Some((_, count)) => *count += delta,
            None => self.errors.push((kind.to_owned(), delta)),
        }
    }

    /// Adds another lane's counters.
    pub fn merge_from(&mut self, other: &Counters) {
        self.rows.ok += other.rows.ok;
        self.rows.skipped += other.rows.skipped;
        self.rows.failed += other.rows.failed;
        self.rows.in_doubt += other.rows.in_doubt;
        other.errors.iter().for_each(|(kind, count)| self.add_errors(kind, *count));
        self.failure_count += other.failure_count;
        self.hook_failure_count += other.hook_failure_count;
        self.request_count += other.request_count;
        self.resent_count += other.resent_count;
        self.throttled_count += other.throttled_count;
        self.tokens += other.tokens;
        self.chunk_count += other.chunk_count;
        self.restart_count += other.restart_count;
    }
}

/// What a lane needs across invocations to decide when to halt and when to run its progress steps.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ControlState {
    /// For each step, the failures since its last success.
    pub consecutive_failures: Vec<u32>,
    pub halt_reason: Option<String>,
    /// The run's `resume_count` when `halt_reason` and `consecutive_failures` were last cleared.
    pub resume_count: u32,
    /// For each progress step, the chunk count or the Unix nanoseconds at its last execution, according to `every`.
    pub progress_hook_marks: Vec<i64>,
    pub progress_hook_count: u64,
    /// Whether a task is in the state `HandedOff`.
    #[serde(default)]
    pub has_handed_off_tasks: bool,
    /// What holds the lane under its rate at present. Completes "limited by ...".
    #[serde(default)]
    pub bottleneck: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct ThroughputSample {
    pub taken_at: Timestamp,
    pub row_count: i64,
    pub request_count: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct LaneStatus {
    pub counters: Counters,
    pub control: ControlState,
    pub updated_at: Timestamp,
    /// The older sample is the baseline of the current throughput.
    pub samples: [ThroughputSample; 2],
}

impl LaneStatus {
    pub fn sample_throughput(&mut self, now: Timestamp) {
        let (row_count, request_count) = (self.counters.rows.sum_all_statuses(), self.counters.request_count);
        let (sample, latest) = (ThroughputSample { taken_at: now, row_count, request_count }, self.samples[1]);
        if self.updated_at == Timestamp::EPOCH {
            self.samples = [sample; 2];
        } else if now - latest.taken_at > 5 * SECOND && request_count > latest.request_count {
            self.samples = [latest, sample];
        }
        self.updated_at = now;
    }

    /// Recent rows per second and requests per second.
    pub fn compute_throughput(&self, now: Timestamp) -> (f64, f64) {
        let baseline = self.samples[0];
        let seconds = (now.max(self.updated_at) - baseline.taken_at).max(1) as f64 / SECOND as f64;
        let row_count = (self.counters.rows.sum_all_statuses() - baseline.row_count).max(0);
        (row_count as f64 / seconds, (self.counters.request_count - baseline.request_count) as f64 / seconds)
    }
}
