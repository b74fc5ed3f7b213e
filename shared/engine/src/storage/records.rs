//! Run records, chain records and the jobs that runs refer to.

use std::collections::BTreeMap;
use std::path::PathBuf;

use futures::{StreamExt, TryStreamExt, stream};
use paceline_job::{Job, Problem};

use super::client::{MAX_PARALLEL_CALLS, Storage};
use super::v1::{self, Stored};
use super::{codec, keys};
use crate::model::{
    ChainId, ChainRecord, Error, Manifest, OutputFile, RerunKind, Result, RunId, RunRecord, SupersededRow,
};
use crate::ports::{Environment, Item};

/// A chain that has never run has the default record, at version 0.
pub(crate) struct ChainEntry {
    pub chain: ChainId,
    pub record: ChainRecord,
    pub version: u64,
}

pub(crate) fn compute_job_digest(job: &Job) -> String {
    keys::compute_digest(&[&job.text, &job.directory.to_string_lossy()])
}

/// The file name, the directory and the text.
type StoredJob = (String, PathBuf, String);

impl Stored for StoredJob {
    type V1 = v1::StoredJob;
}

impl Stored for Vec<SupersededRow> {
    type V1 = v1::Absent;
}

impl Stored for BTreeMap<u64, RerunKind> {
    type V1 = v1::Absent;
}

fn decode_run(run_id: &str, item: &Item) -> Result<RunRecord> {
    let key = keys::build_key(keys::RUNS_PARTITION, run_id);
    let json = codec::unwrap_bytes(&item.body, &key)?;
    let run = serde_json::from_slice(&json).map_err(|_| Error::Corrupt(key.to_string()))?;
    Ok(RunRecord { version: item.version, ..run })
}

impl Storage {
    pub async fn find_run(&self, run_id: RunId) -> Result<Option<RunRecord>> {
        self.get_item(&keys::build_run_key(run_id)).await?.map(|item| decode_run(&run_id, &item)).transpose()
    }

    pub async fn get_run(&self, run_id: RunId) -> Result<RunRecord> {
        Ok(self.find_run(run_id).await?.ok_or_else(|| Problem::new(format!("there is no run {run_id}")))?)
    }

    /// Newest first.
    pub async fn list_runs(&self) -> Result<Vec<RunRecord>> {
        let items = self.list_items(keys::RUNS_PARTITION).await?;
        let mut runs = items.iter().map(|(run_id, item)| decode_run(run_id, item)).collect::<Result<Vec<_>>>()?;
        runs.sort_by_key(|run| std::cmp::Reverse(run.created_at));
        Ok(runs)
    }

    /// Writes `run` unless its record has changed since it was read. Returns whether it did.
    pub async fn replace_run(&self, run: &RunRecord, environment: &Environment) -> Result<bool> {
        let updated =
            RunRecord { writer_tag: environment.generate_random(), updated_at: environment.get_time(), ..run.clone() };
        let json = serde_json::to_vec(&updated).expect("a run record serializes");
        self.compare_and_swap(&keys::build_run_key(run.id), run.version, codec::wrap_bytes(&json)).await
    }

    /// Adds the run to the watchdog's list.
    pub async fn mark_run_active(&self, run: &RunRecord) -> Result<()> {
        self.put_item(&keys::build_active_key(run.id, run.activation_count), 1, codec::encode_value(&()))
            .await
            .map(drop)
    }

    /// Deletes only the keys that a run writes. The run record goes last, so an interrupted deletion can be repeated.
    pub async fn delete_run_state(&self, run: &RunRecord) -> Result<()> {
        for prefix in keys::build_internal_prefixes(run.id) {
            self.delete_blobs(self.list_blobs(&prefix).await?).await?;
        }
        // One at a time, because a backend may compare an output with the summary before it deletes it.
        for file_name in OutputFile::list_all_names() {
            self.delete_blobs(vec![keys::build_output_key(run.id, file_name)]).await?;
        }
        self.blobs.delete_unfinished_uploads_and_directories(&keys::build_run_prefix(run.id)).await?;
        let run_partition = keys::build_run_partition(run.id);
        for (chain, _) in self.list_items(&run_partition).await? {
            self.delete_partition(&keys::build_wal_partition(run.id, chain)).await?;
        }
        self.delete_partition(&run_partition).await?;
        for activation_count in 0..=run.activation_count {
            self.delete_item(&keys::build_active_key(run.id, activation_count)).await?;
        }
        self.delete_item(&keys::build_run_key(run.id)).await
    }

    /// The version of the job that `run` currently uses.
    pub async fn load_job(&self, run: &RunRecord) -> Result<Job> {
        let stored = self.get_value::<StoredJob>(&keys::build_job_key(run.id, &run.job_digest)).await?;
        let ((file, directory, text), _) =
            stored.ok_or_else(|| Error::Corrupt(format!("the job of run {}", run.id)))?;
        let mut job = Job::parse(&file, &text)?;
        (job.name, job.directory) = (run.job_name.parse()?, directory);
        Ok(job)
    }

    pub async fn store_job(&self, run_id: RunId, job: &Job) -> Result<()> {
        let body = codec::encode_value(&(&job.file, job.directory.to_string_lossy(), &*job.text));
        self.put_item(&keys::build_job_key(run_id, &compute_job_digest(job)), 1, body).await.map(drop)
    }

    pub async fn get_chain(&self, run_id: RunId, chain: ChainId) -> Result<ChainEntry> {
        let (record, version) = self.get_value(&keys::build_chain_key(run_id, chain)).await?.unwrap_or_default();
        Ok(ChainEntry { chain, record, version })
    }

    pub async fn get_chains(&self, run_id: RunId, chains: Vec<ChainId>) -> Result<Vec<ChainEntry>> {
        stream::iter(chains).map(|chain| self.get_chain(run_id, chain)).buffered(MAX_PARALLEL_CALLS).try_collect().await
    }

    pub async fn get_active_chains(&self, run: &RunRecord) -> Result<Vec<ChainEntry>> {
        self.get_chains(run.id, run.list_active_chains()).await
    }

    /// Writes `entry.record` unless the stored record is newer than `entry.version`. Returns whether it did.
    pub async fn replace_chain(&self, run_id: RunId, entry: &ChainEntry) -> Result<bool> {
        let body = codec::encode_value(&entry.record);
        self.compare_and_swap(&keys::build_chain_key(run_id, entry.chain), entry.version, body).await
    }

    pub async fn load_snapshot<S: Stored + Default>(&self, record: &ChainRecord) -> Result<S> {
        match &record.snapshot {
            Some(snapshot) => self.load_payload(snapshot).await,
            None => Ok(S::default()),
        }
    }

    pub async fn load_chain_snapshot<S: Stored + Default>(&self, run_id: RunId, chain: ChainId) -> Result<S> {
        self.read_chain_with_retry(run_id, chain, |record| async move { self.load_snapshot(&record).await }).await
    }

    /// Calls `read` with the chain's record, and again if the lease holder has meanwhile deleted a blob that it needs.
    pub async fn read_chain_with_retry<T, F: Future<Output = Result<T>>>(
        &self,
        run_id: RunId,
        chain: ChainId,
        read: impl Fn(ChainRecord) -> F,
    ) -> Result<T> {
        let mut entry = self.get_chain(run_id, chain).await?;
        loop {
            let (result, read_version) = (read(entry.record).await, entry.version);
            if !matches!(result, Err(Error::Corrupt(_) | Error::Fenced)) {
                return result;
            }
            entry = self.get_chain(run_id, chain).await?;
            if entry.version == read_version {
                return result;
            }
        }
    }

    pub async fn load_manifest(&self, run_id: RunId) -> Result<Manifest> {
        self.load_chain_snapshot(run_id, ChainId::Intake).await
    }
}
