//! A run's state as `summary.json`, hooks and `status` show it. The field names are part of the user interface.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::value::RawValue;

use super::counters::{Counters, RowCounts};
use super::ids::RunId;
use super::manifest::Omission;
use super::row::RowStatus;
use super::run::{Phase, RunRecord, RunState, RunStop};

#[derive(Debug, Clone, Serialize)]
pub struct Summary {
    pub run: RunId,
    pub job: String,
    pub input: String,
    pub state: RunState,
    /// Why the run is halted, refused or a duplicate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub rows: u64,
    #[serde(flatten)]
    pub counts: RowCounts,
    pub pending: u64,
    /// Input rows that intake left out, which `rows` does not count.
    pub omitted: Vec<Omission>,
    /// Rows that have the output of an earlier run's identical request.
    pub reused: u64,
    /// Rows with a request that differs from the one that an earlier run sent, and that was not sent.
    pub changed_not_sent: u64,
    /// Requests in doubt that were sent again.
    pub resent: u64,
    pub requests: u64,
    pub throttled: u64,
    pub chunks: u64,
    /// The number of the latest chunk.
    pub chunk: u64,
    pub restarts: u64,
    pub started: jiff::Timestamp,
    pub finished: Option<jiff::Timestamp>,
    pub seconds: f64,
    /// Rows by step and error kind, most frequent first.
    pub errors: IndexMap<String, u64>,
    pub totals: IndexMap<String, Box<RawValue>>,
    pub usage: UsageSummary,
    pub hook_failures: u64,
    /// The error of the last progress or halted step, if it failed.
    pub hook_error: Option<String>,
    /// The outcome of the done steps, once they have run.
    pub done: Option<DoneSteps>,
    /// The directory or key prefix of the output files.
    pub results: String,
    /// The commands that would continue the run, each with its purpose.
    pub next: IndexMap<String, String>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct UsageSummary {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub total_tokens: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct DoneSteps {
    pub status: RowStatus,
    pub error: Option<String>,
}

/// The summary, and what the run is doing at present.
#[derive(Debug, Clone, Serialize)]
pub struct RunStatus {
    #[serde(flatten)]
    pub summary: Summary,
    pub rows_per_second: f64,
    pub requests_per_second: f64,
    pub seconds_left: Option<f64>,
    pub waiting_for: Option<String>,
    pub waiting_until: Option<jiff::Timestamp>,
    /// What holds the run under its rate.
    pub limited_by: Option<String>,
}

impl Summary {
    /// The fields that hook templates may look up.
    pub(crate) const FIELDS: &str = "run job input state reason rows ok skipped failed in_doubt pending omitted resent \
        reused changed_not_sent \
        requests throttled chunks chunk restarts started finished seconds errors totals usage hook_failures \
        hook_error done results next";

    /// The fields that follow from `run` and `counters`. The others are empty.
    pub(crate) fn from_counters(run: &RunRecord, counters: &Counters) -> Self {
        let (tokens, rows) = (counters.tokens, run.row_count.unwrap_or(0));
        let errors = counters.errors.iter().filter(|(_, count)| *count > 0);
        Self {
            run: run.id,
            job: run.job_name.clone(),
            input: run.input.get_name().to_owned(),
            state: run.get_state(),
            reason: match (&run.phase, &run.stop) {
                (Phase::Refused { reason }, _) | (_, Some(RunStop::Halted { reason })) => Some(reason.clone()),
                (Phase::Duplicate { original_id }, _) => Some(format!("run {original_id} has the same rows")),
                (Phase::Deleting, _) => Some("the run is partly deleted".into()),
                _ => None,
            },
            rows,
            counts: counters.rows,
            pending: rows.saturating_sub(counters.rows.get_completed_count()),
            omitted: run.omissions.clone(),
            reused: 0,
            changed_not_sent: 0,
            resent: counters.resent_count.max(0) as u64,
            requests: counters.request_count,
            throttled: counters.throttled_count,
            chunks: counters.chunk_count,
            chunk: counters.chunk_count,
            restarts: counters.restart_count,
            started: run.created_at.to_jiff(),
            finished: None,
            seconds: 0.0,
            errors: errors.map(|(kind, count)| (kind.clone(), *count as u64)).collect(),
            totals: IndexMap::new(),
            usage: UsageSummary {
                input_tokens: tokens.input,
                output_tokens: tokens.output,
                total_tokens: tokens.get_total(),
            },
            hook_failures: counters.hook_failure_count,
            hook_error: None,
            done: None,
            results: String::new(),
            next: IndexMap::new(),
        }
    }

    pub fn has_failures_or_doubts(&self) -> bool {
        self.has_failures() || self.has_doubts()
    }

    /// Whether a row or a done step failed.
    pub fn has_failures(&self) -> bool {
        self.counts.failed > 0 || self.done.as_ref().is_some_and(|done| done.status == RowStatus::Failed)
    }

    /// Whether a row or a done step is in doubt.
    pub fn has_doubts(&self) -> bool {
        self.counts.in_doubt > 0 || self.done.as_ref().is_some_and(|done| done.status == RowStatus::InDoubt)
    }
}
