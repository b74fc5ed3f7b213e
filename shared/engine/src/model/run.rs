//! The stored record of a run.

use std::num::{NonZeroU16, NonZeroU64};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use paceline_job::{DurationSpec, Globals, Rate, Secrets, Vars, spec};
use serde::{Deserialize, Serialize};

use super::counters::RowCounts;
use super::history::RunHistory;
use super::ids::{ChainId, RunId};
use super::manifest::Omission;
use super::time::Timestamp;

/// Stored as JSON, and kept small because every worker reads it each second.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub id: RunId,
    /// Not validated, because a refused upload may name anything.
    #[serde(rename = "job")]
    pub job_name: String,
    pub(crate) job_digest: String,
    pub(crate) has_done_steps: bool,
    pub(crate) has_halted_steps: bool,
    pub vars: Vars,
    #[serde(rename = "origin")]
    pub input: InputRef,
    /// `None` if the input's hash is known only once the rows have been read.
    #[serde(rename = "content")]
    pub(crate) content_hash: Option<String>,
    /// Whether a finished run of the same rows does not make this one a duplicate.
    #[serde(rename = "repeat")]
    pub(crate) allows_repeat: bool,
    #[serde(rename = "created")]
    pub created_at: Timestamp,
    #[serde(rename = "changed")]
    pub(crate) updated_at: Timestamp,
    #[serde(rename = "finished")]
    pub finished_at: Option<Timestamp>,
    pub phase: Phase,
    pub stop: Option<RunStop>,
    #[serde(rename = "must_announce")]
    pub(crate) halt_hooks_pending: bool,
    /// `None` until intake has finished.
    #[serde(rename = "rows")]
    pub row_count: Option<u64>,
    /// Whether `1.200` may mean 1200 in the input.
    #[serde(default, rename = "points_may_group")]
    pub(crate) ambiguous_decimal_separator: bool,
    #[serde(default, rename = "omitted")]
    pub(crate) omissions: Vec<Omission>,
    #[serde(rename = "lanes")]
    pub(crate) lane_count: u16,
    #[serde(rename = "limit")]
    pub row_limit: Option<u64>,
    /// 0 processes every row, and each later index the rows that `rerun_kind` selects.
    #[serde(rename = "pass")]
    pub(crate) rerun_index: u32,
    #[serde(rename = "redo")]
    pub(crate) rerun_kind: Option<RerunKind>,
    /// Whether blobs list rows that this rerun must not send.
    #[serde(default)]
    pub(crate) has_superseded_rows: bool,
    /// How often the run has gone from inactive to active.
    #[serde(default, rename = "reopenings")]
    pub(crate) activation_count: u32,
    /// How many halts have been resumed.
    #[serde(rename = "resumes")]
    pub(crate) resume_count: u32,
    /// The failures before the last resume or rerun, which do not count towards `max_failures` again.
    #[serde(rename = "forgiven")]
    pub(crate) failure_baseline: u64,
    #[serde(default, rename = "earlier_halts")]
    pub(crate) halt_hook_totals: HaltHookTotals,
    pub tuning: Tuning,
    #[serde(default)]
    pub(crate) history: RunHistory,
    /// Set when the run finishes, so that a list of runs needs no other read.
    #[serde(rename = "counts")]
    pub(crate) final_counts: Option<RowCounts>,
    /// Random for each write, so that a writer can recognise its own.
    #[serde(rename = "tag")]
    pub(crate) writer_tag: u64,
    /// The stored item's version.
    #[serde(skip)]
    pub version: u64,
}

/// The requests, resends and failures of the halted steps of earlier halts, so that a summary need not read them all.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct HaltHookTotals(pub u64, pub i64, pub u64);

/// An object in a user's bucket, pinned by its version or, in a bucket without versioning, by its ETag.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub bucket: String,
    pub key: String,
    pub version: Option<String>,
    pub etag: String,
    pub size: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputRef {
    /// `stamp` is a fingerprint of the file's size and modification time.
    File {
        name: String,
        path: PathBuf,
        stamp: String,
    },
    Object {
        name: String,
        object: Object,
    },
    /// The job's `[source]`.
    Source,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Intake,
    /// The rows are being compared with those of the job's earlier runs.
    Matching,
    #[serde(rename = "working")]
    Processing,
    Aggregating,
    #[serde(rename = "closing")]
    DoneHooks,
    Finished,
    Refused {
        reason: String,
    },
    Duplicate {
        #[serde(rename = "of")]
        original_id: RunId,
    },
    /// A deletion has started, so any of the run's other state may be missing.
    Deleting,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunStop {
    Paused,
    /// Paused by its `row_limit`.
    #[serde(rename = "trial")]
    LimitReached,
    Halted {
        reason: String,
    },
    Cancelled,
}

/// [`Phase`] and [`RunStop`] combined, as users see them.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Reading,
    Running,
    Finishing,
    Finished,
    Paused,
    Halted,
    Cancelled,
    Refused,
    Duplicate,
    Deleting,
}

/// Which rows a rerun of a finished run reopens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RerunKind {
    Retry {
        in_doubt: bool,
    },
    /// Marks rows in doubt as succeeded: those with these numbers, or all if the list is empty.
    Settle {
        rows: Vec<u64>,
        /// The step's output for those rows, as JSON on one line.
        #[serde(default)]
        output: Option<String>,
    },
    /// Resolves the rows in doubt that a blob lists, each with its own kind of rerun.
    Resolve {
        blob_id: u64,
    },
    /// Reopens no row, and writes the outputs with the job's current columns and totals.
    Rewrite,
}

/// Settings that override the job's.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub rate: Vec<Rate>,
    pub concurrency: Option<NonZeroU16>,
    pub chunk_size: Option<NonZeroU64>,
    pub chunk_time: Option<Duration>,
    pub chunk_pause: Option<Duration>,
}

impl Tuning {
    pub(crate) fn apply_to_job_settings(&self, settings: &mut spec::Settings) {
        settings.concurrency = self.concurrency.or(settings.concurrency);
        settings.chunk.size = self.chunk_size.or(settings.chunk.size);
        settings.chunk.time = self.chunk_time.map_or(settings.chunk.time, DurationSpec);
        settings.chunk.pause = self.chunk_pause.map_or(settings.chunk.pause, DurationSpec);
    }

    /// Takes the settings that `update` has, and keeps the others.
    pub(crate) fn merge_from(&mut self, update: &Tuning) {
        if !update.rate.is_empty() {
            self.rate.clone_from(&update.rate);
        }
        self.concurrency = update.concurrency.or(self.concurrency);
        self.chunk_size = update.chunk_size.or(self.chunk_size);
        self.chunk_time = update.chunk_time.or(self.chunk_time);
        self.chunk_pause = update.chunk_pause.or(self.chunk_pause);
    }
}

impl InputRef {
    pub fn get_name(&self) -> &str {
        match self {
            InputRef::File { name, .. } | InputRef::Object { name, .. } => name,
            InputRef::Source => "the source",
        }
    }
}

impl std::fmt::Display for RunState {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

impl RunRecord {
    pub(crate) fn new(id: RunId, job_name: &str, input: InputRef, created_at: Timestamp) -> Self {
        Self {
            id,
            job_name: job_name.to_owned(),
            job_digest: String::new(),
            has_done_steps: false,
            has_halted_steps: false,
            vars: Vars::new(),
            input,
            content_hash: None,
            allows_repeat: false,
            created_at,
            updated_at: Timestamp::EPOCH,
            finished_at: None,
            phase: Phase::Intake,
            stop: None,
            halt_hooks_pending: false,
            row_count: None,
            ambiguous_decimal_separator: false,
            omissions: Vec::new(),
            lane_count: 1,
            row_limit: None,
            rerun_index: 0,
            rerun_kind: None,
            has_superseded_rows: false,
            activation_count: 0,
            resume_count: 0,
            failure_baseline: 0,
            halt_hook_totals: HaltHookTotals::default(),
            tuning: Tuning::default(),
            history: RunHistory::default(),
            final_counts: None,
            writer_tag: 0,
            version: 0,
        }
    }

    pub fn get_state(&self) -> RunState {
        match (&self.phase, &self.stop) {
            (Phase::Deleting, _) => RunState::Deleting,
            (Phase::Refused { .. }, _) => RunState::Refused,
            (Phase::Duplicate { .. }, _) => RunState::Duplicate,
            (Phase::Finished, _) => RunState::Finished,
            (_, Some(RunStop::Paused | RunStop::LimitReached)) => RunState::Paused,
            (_, Some(RunStop::Halted { .. })) => RunState::Halted,
            (_, Some(RunStop::Cancelled)) => RunState::Cancelled,
            (Phase::Intake | Phase::Matching, None) => RunState::Reading,
            (Phase::Processing, None) => RunState::Running,
            (Phase::Aggregating | Phase::DoneHooks, None) => RunState::Finishing,
        }
    }

    /// Whether it will send nothing more, unless it is rerun.
    pub fn is_terminal(&self) -> bool {
        use RunState::{Cancelled, Deleting, Duplicate, Finished, Refused};
        matches!(self.get_state(), Finished | Cancelled | Refused | Duplicate | Deleting)
    }

    /// Whether its workers have been allowed to send, and it is not being deleted.
    pub fn has_started_rows(&self) -> bool {
        matches!(self.phase, Phase::Processing | Phase::Aggregating | Phase::DoneHooks | Phase::Finished)
    }

    /// Its position among its job's runs.
    pub(crate) fn get_order_time(&self) -> Timestamp {
        self.history.matched_at.unwrap_or(self.created_at)
    }

    /// Whether one of its chains should be running or enqueued.
    pub fn is_active(&self) -> bool {
        !self.list_active_chains().is_empty()
    }

    pub(crate) fn list_active_chains(&self) -> Vec<ChainId> {
        let rerun_index = self.rerun_index;
        match self.phase {
            _ if self.halt_hooks_pending => vec![ChainId::HaltHooks { resume_count: self.resume_count }],
            _ if self.stop.is_some() => Vec::new(),
            Phase::Intake => vec![ChainId::Intake],
            Phase::Matching => vec![ChainId::Matcher],
            Phase::Processing => self.list_lanes(rerun_index).collect(),
            Phase::Aggregating => vec![ChainId::Aggregator { rerun_index }],
            Phase::DoneHooks => vec![ChainId::DoneHooks { rerun_index }],
            Phase::Finished | Phase::Refused { .. } | Phase::Duplicate { .. } | Phase::Deleting => Vec::new(),
        }
    }

    pub(crate) fn list_lanes(&self, rerun_index: u32) -> impl Iterator<Item = ChainId> + use<> {
        (0..self.lane_count).map(move |lane_index| ChainId::Lane { rerun_index, lane_index })
    }

    /// The template variables that all the run's rows share.
    pub(crate) fn build_globals(&self, secrets: &Arc<Secrets>) -> Arc<Globals> {
        let started = self.created_at.to_jiff().to_string();
        self.build_base_globals(secrets)
            .with_run(&self.id, &self.job_name, self.row_count.unwrap_or(0), &started)
            .into()
    }

    /// With `run` values that are the same for every run.
    pub(crate) fn build_neutral_globals(&self, secrets: &Arc<Secrets>) -> Arc<Globals> {
        self.build_base_globals(secrets).with_run("000000000000", "job", 1, "2000-01-01T00:00:00Z").into()
    }

    fn build_base_globals(&self, secrets: &Arc<Secrets>) -> Globals {
        let mut globals = Globals::new(&self.vars, secrets);
        globals.ambiguous_decimal_separator = self.ambiguous_decimal_separator;
        globals
    }
}
