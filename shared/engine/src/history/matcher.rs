//! The matcher's state, and the files that hold its intermediate results.

use serde::{Deserialize, Serialize};

use super::index::{IndexedRun, JobIndex, MAX_FILE_RECORDS};
use crate::chain::Lease;
use crate::model::time::Timestamp;
use crate::model::{BlobKey, ChainProgress, InheritedRows, MatchCounts, RepeatPolicy, Result, RowResult, RunId};
use crate::plan::{Kinds, Plan};
use crate::ports::SecretStore;
use crate::storage::v1::{self, Stored};
use crate::storage::{PageKind, SegmentReader, SortedFile, Storage, codec, keys, write_result_pages};

/// Whether no process can be executing a run. Only a backend with process locks can tell.
pub(crate) type AbandonmentProbe = dyn Fn(RunId) -> bool + Send + Sync;

/// Where the earlier runs are, and what is needed to compile their jobs.
#[derive(Clone, Copy)]
pub(crate) struct HistorySource<'a> {
    pub storage: &'a Storage,
    /// A dry run has its own storage, and writes nothing to this one.
    pub is_read_only: bool,
    pub is_abandoned: &'a AbandonmentProbe,
    pub secret_store: &'a dyn SecretStore,
    pub kinds: &'a Kinds,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum MatchStage {
    #[default]
    ListRuns,
    /// The cursor is a run's ordinal and a row index.
    IndexRuns,
    /// The cursor is a segment index.
    IndexInput,
    /// The cursor is the index of a range of identities.
    Join,
    /// The cursor is an earlier row's location.
    Inherit,
    /// The cursor is a row index.
    Decide,
    Finished,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct MatcherState {
    pub matched_at: Option<Timestamp>,
    pub counts: MatchCounts,
    pub inherited: InheritedRows,
    pub(super) stage: MatchStage,
    pub(super) cursor: u64,
    pub(super) progress_count: u64,
    pub(super) index: JobIndex,
    /// The runs that may still change. Their ordinals follow those of the index.
    pub(super) unfinished_runs: Vec<IndexedRun>,
    /// The ok rows that the run being indexed has recorded, less those found so far.
    pub(super) unseen_ok_count: i64,
    pub(super) deleted_ordinals: Vec<u32>,
    pub(super) unfinished_files: Vec<SortedFile>,
    pub(super) input_files: Vec<SortedFile>,
    pub(super) merged_files: Vec<SortedFile>,
    pub(super) pair_files: Vec<SortedFile>,
    /// Pairs whose earlier row another run has taken over, now with that run's row.
    pub(super) redirected_files: Vec<SortedFile>,
    /// Earlier rows with an effect that the input lacks, and input rows with no earlier row.
    pub(super) missing_count: u64,
    pub(super) unpaired_count: u64,
    /// The latest run in which a paired row had an effect.
    pub(super) sender: Option<(Timestamp, RunId)>,
}

impl Stored for MatcherState {
    type V1 = v1::Absent;
}

impl MatcherState {
    pub(super) fn list_runs(&self) -> impl Iterator<Item = &IndexedRun> {
        self.index.runs.iter().chain(&self.unfinished_runs)
    }

    pub(super) fn find_run(&self, ordinal: u32) -> Option<&IndexedRun> {
        self.list_runs().nth(ordinal as usize)
    }

    pub(super) fn find_ordinal(&self, run_id: RunId) -> Option<u32> {
        let ordinals = self.list_runs().zip(0..).filter(|(run, _)| run.id == run_id).map(|(_, ordinal)| ordinal);
        ordinals.filter(|ordinal| !self.deleted_ordinals.contains(ordinal)).last()
    }

    pub(super) fn enter_stage(&mut self, stage: MatchStage) {
        (self.stage, self.cursor) = (stage, 0);
    }
}

pub(super) struct Matcher<'a> {
    pub lease: &'a Lease<'a>,
    pub plan: &'a Plan,
    pub source: HistorySource<'a>,
    pub segments: &'a SegmentReader<'a>,
    pub state: MatcherState,
    /// These hold what the present stage has produced but not written.
    pub entries: Vec<[u64; 4]>,
    pub pairs: Vec<[u64; 2]>,
    pub candidates: Vec<(u64, RowResult)>,
    pub written_count: u64,
}

impl Matcher<'_> {
    pub fn get_policy(&self) -> RepeatPolicy {
        self.lease.run.history.policy
    }

    /// Whether a row continues the earlier row that has its identity, rather than starting from its first step.
    pub fn inherits_by_identity(&self) -> bool {
        self.get_policy() == RepeatPolicy::Incremental || self.plan.job.settings.remember
    }

    pub fn pairs_by_identity(&self) -> bool {
        self.inherits_by_identity() || self.get_policy() == RepeatPolicy::Refuse && self.plan.has_unrepeatable_steps()
    }

    pub async fn flush_buffers_if_full(&mut self) -> Result<()> {
        match self.entries.len() >= MAX_FILE_RECORDS || self.pairs.len() >= 2 * MAX_FILE_RECORDS {
            true => self.flush_buffers().await,
            false => Ok(()),
        }
    }

    /// The state is saved first, so that no later invocation needs the blobs.
    pub async fn save_state_and_delete_blobs(&self, blob_keys: Vec<BlobKey>) -> Result<()> {
        let progress = ChainProgress::from_progress_count(self.state.progress_count);
        self.lease.save_snapshot(codec::encode_value(&self.state), progress).await?;
        self.lease.storage.delete_blobs(blob_keys).await
    }

    /// Writes the buffers, so that `state` can be saved or the stage can end.
    pub async fn flush_buffers(&mut self) -> Result<()> {
        let (storage, token, state) = (self.lease.storage, self.lease.token, &mut self.state);
        self.written_count += 1;
        let build_key = |owner_id, kind| keys::build_match_file_key(owner_id, token, kind, self.written_count);
        if !self.entries.is_empty() {
            let indexed_id = state.index.runs.get((state.cursor >> 32) as usize).map(|run| run.id);
            let (owner_id, files) = match state.stage {
                MatchStage::IndexRuns if indexed_id.is_some() => (indexed_id, &mut state.index.files),
                MatchStage::IndexRuns => (None, &mut state.unfinished_files),
                MatchStage::IndexInput => (None, &mut state.input_files),
                _ => (state.index.find_newest_run_id(), &mut state.merged_files),
            };
            let key = build_key(owner_id.unwrap_or(token.run_id), "entries");
            files.push(SortedFile::write_records(storage, key, std::mem::take(&mut self.entries)).await?);
        }
        if !self.pairs.is_empty() {
            let files =
                if state.stage == MatchStage::Join { &mut state.pair_files } else { &mut state.redirected_files };
            let key = build_key(token.run_id, "pairs");
            files.push(SortedFile::write_records(storage, key, std::mem::take(&mut self.pairs)).await?);
        }
        let kind = if state.stage == MatchStage::Inherit { PageKind::Candidates } else { PageKind::Results };
        write_result_pages(self.segments, kind, token, 0, self.written_count, std::mem::take(&mut self.candidates))
            .await
    }
}
