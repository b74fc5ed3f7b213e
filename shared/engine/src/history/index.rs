//! A job's index of the rows of its ended runs. It is derived from their results, so it can always be rebuilt.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::model::time::Timestamp;
use crate::model::{Error, FencingToken, Payload, Result, RunId, RunRecord};
use crate::plan::Plan;
use crate::ports::Key;
use crate::storage::v1::{self, Stored};
use crate::storage::{SortedFile, Storage, codec, keys};

/// Bounds the records that the matcher holds in memory, and so the size of a file.
pub(super) const MAX_FILE_RECORDS: usize = 1 << 17;
/// The files that may be added before all are merged.
const MAX_UNMERGED_FILES: usize = 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct IndexedRun {
    pub id: RunId,
    pub ordered_at: Timestamp,
    /// A run is indexed again after a rerun.
    pub rerun_index: u32,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct JobIndex {
    /// A digest of everything that the entries' hashes depend on.
    scheme: String,
    /// By ordinal.
    pub runs: Vec<IndexedRun>,
    /// Each is stored with the newest run that has an entry in it, and is deleted with that run.
    pub files: Vec<SortedFile>,
    /// How many of the first `files` the last merge wrote.
    pub merged_file_count: usize,
}

impl Stored for JobIndex {
    type V1 = v1::Absent;
}

impl IndexedRun {
    pub fn from_run(run: &RunRecord) -> Self {
        Self { id: run.id, ordered_at: run.get_order_time(), rerun_index: run.rerun_index }
    }
}

pub(super) fn build_index_key(plan: &Plan, run: &RunRecord) -> Key {
    keys::build_job_index_key(&run.job_name, &plan.serialize_step_vars(&run.vars))
}

impl JobIndex {
    pub fn new(plan: &Plan) -> Self {
        let parts = [plan.job.describe_row_steps(), plan.hash_secrets().to_string()];
        Self { scheme: keys::compute_digest(&parts.each_ref().map(String::as_str)), ..Self::default() }
    }

    /// The stored index, or an empty one if that does not fit `plan` or the `existing_runs`.
    pub async fn load_index(storage: &Storage, key: &Key, plan: &Plan, existing_runs: &[RunRecord]) -> Result<Self> {
        let load_stored = async {
            let Some((payload, _)) = storage.get_value::<Payload>(key).await? else { return Ok(None) };
            storage.load_payload::<Self>(&payload).await.map(Some)
        };
        let (mut index, empty) = match load_stored.await {
            Ok(None) | Err(Error::Corrupt(_)) => return Ok(Self::new(plan)),
            stored => (stored?.unwrap_or_default(), Self::new(plan)),
        };
        let existing_ids: HashSet<&str> = existing_runs.iter().map(|run| &*run.id).collect();
        let (kept, deleted): (Vec<_>, Vec<_>) = index.runs.iter().partition(|run| existing_ids.contains(&*run.id));
        // A merge drops an entry in favour of a later run's, so only the oldest runs can be deleted from an index.
        let oldest_kept_at = kept.iter().map(|run| run.ordered_at).min().unwrap_or(Timestamp::EPOCH);
        if index.scheme != empty.scheme || deleted.iter().any(|run| run.ordered_at >= oldest_kept_at) {
            storage.delete_item(key).await?;
            storage.delete_blobs(index.files.into_iter().map(|file| file.key).collect()).await?;
            return Ok(empty);
        }
        index.files.retain(|file| keys::parse_run_id(&file.key).is_some_and(|run_id| existing_ids.contains(run_id)));
        index.merged_file_count = index.merged_file_count.min(index.files.len());
        Ok(index)
    }

    pub async fn save_index(&self, storage: &Storage, key: &Key, token: FencingToken) -> Result<()> {
        let owner_id = self.find_newest_run_id().unwrap_or(token.run_id);
        let build_blob_key = || keys::build_match_file_key(owner_id, token, "index", self.merged_file_count as u64);
        let payload = storage.spill_large_value(codec::encode_value(self), build_blob_key).await?;
        storage.overwrite_item(key, codec::encode_uncompressed(&payload)).await
    }

    pub fn find_newest_run_id(&self) -> Option<RunId> {
        self.runs.iter().max_by_key(|run| run.ordered_at).map(|run| run.id)
    }

    /// A merge reads and writes every entry, so it waits until there are many files or the entries have doubled.
    pub fn needs_merge(&self) -> bool {
        let (merged, added) = self.files.split_at(self.merged_file_count);
        let owner_ids: HashSet<_> = added.iter().map(|file| keys::parse_run_id(&file.key)).collect();
        let has_doubled = count_records(added) > count_records(merged).max(MAX_FILE_RECORDS as u64);
        owner_ids.len() > MAX_UNMERGED_FILES || owner_ids.len() > 1 && has_doubled
    }
}

pub(super) fn count_records(files: &[SortedFile]) -> u64 {
    files.iter().map(|file| file.record_count).sum()
}
