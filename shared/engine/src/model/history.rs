//! How a run relates to the other runs of its job.

use std::fmt;
use std::str::FromStr;

use paceline_job::Problem;
use serde::{Deserialize, Serialize};

use super::ids::RunId;
use super::time::Timestamp;

/// What a run does about the requests that earlier runs sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RepeatPolicy {
    /// Sends every row, by `--again`.
    #[default]
    Again,
    /// Sends every row except those of a re-imported file, by the job's `repeat`.
    Repeat,
    Refuse,
    Incremental,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunHistory {
    pub policy: RepeatPolicy,
    /// Whether the job has `remember`, so that its runs are matched under any policy.
    pub has_memory: bool,
    /// Orders the job's runs, whatever their machines' clocks say. `None` if the run was not matched.
    pub matched_at: Option<Timestamp>,
    /// The unfinished run that this one cancels once it has been matched.
    pub replaced_run_id: Option<RunId>,
    /// The job's last finished run when this one was created, if the source reads `last_run`.
    pub last_run: Option<(RunId, Timestamp)>,
    /// Whether the job's memory is adopted although another job file or destination wrote it.
    pub accepts_moved_job: bool,
    /// The later runs that may have taken over rows of this one.
    pub successor_ids: Vec<RunId>,
    pub inherited: InheritedRows,
}

/// The results that the matcher wrote before any worker started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct InheritedRows {
    pub ok_count: i64,
    pub skipped_count: i64,
    pub pending_count: i64,
    /// Every row before this input index has its result.
    pub first_pending_index: u64,
}

/// An input's rows, compared with earlier runs. The field names are those of `check --json`.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct MatchCounts {
    pub new: u64,
    /// Rows that need no request.
    pub reused: u64,
    /// Rows with a request that differs from the one that was sent.
    pub changed: u64,
    /// Rows with a step that failed or was not reached.
    pub unfinished: u64,
    pub in_doubt: u64,
    /// Rows, of any of these kinds, for which a run from the first step would repeat an effect.
    pub repeated: u64,
}

/// A row of a run, as the column `paceline_row_id` names it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct RowRef {
    pub run_id: RunId,
    pub row_index: u64,
}

impl fmt::Display for RowRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.run_id, self.row_index + 1)
    }
}

impl FromStr for RowRef {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let parse = || {
            let (run_id, row_number) = text.split_once('-')?;
            let row_index = row_number.parse::<u32>().ok()?.checked_sub(1)?.into();
            Some(Self { run_id: run_id.to_ascii_lowercase().parse().ok()?, row_index })
        };
        parse().ok_or_else(|| {
            Problem::new(format!("`{}` is not a {}", text.escape_debug(), paceline_job::ROW_ID_COLUMN))
                .help("restore the value that Paceline wrote, such as 0123456789ab-7")
        })
    }
}
