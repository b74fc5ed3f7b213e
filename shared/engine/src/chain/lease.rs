//! The lease under which one invocation at a time may write a chain's record.

use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;

use crate::model::time::{MILLISECOND, Nanos, SECOND, Timestamp, to_nanos};
use crate::model::{
    BlobKey, ChainOutcome, ChainProgress, ChainRecord, Continuation, Error, FencingToken, Payload, Result, RunRecord,
    WaitReason,
};
use crate::ports::{Environment, MAX_DELAY};
use crate::storage::v1::Stored;
use crate::storage::{ChainEntry, Storage, keys};

/// For a longer wait, a delayed message costs less than sleeping.
pub(crate) const MAX_SLEEP: Nanos = 2_600 * MILLISECOND;
/// How often a holder reads the run record, to notice a pause or new settings.
pub(crate) const RUN_POLL_INTERVAL: Nanos = SECOND;
/// Far more than contention for a rate limit causes. Waits of the queue's maximum delay do not count.
const MAX_IDLE_INVOCATIONS: u32 = 1_000;

pub(crate) struct LeaseTerms {
    pub message_nonce: u32,
    pub expires_at: Timestamp,
    /// How long the whole invocation may last.
    pub time_budget: Nanos,
}

pub(crate) struct Lease<'a> {
    pub storage: &'a Storage,
    pub environment: &'a Environment,
    pub run: RunRecord,
    pub token: FencingToken,
    pub time_budget: Nanos,
    /// The chain's record as it was before this lease.
    pub previous: ChainRecord,
    expires_at: Timestamp,
    /// The record that this holder last wrote, with its version.
    current: Mutex<(u64, ChainRecord)>,
}

/// The time at the end of an invocation that is kept for the last snapshot and the next message.
pub(crate) fn compute_shutdown_reserve(time_budget: Nanos) -> Nanos {
    (time_budget / 4).clamp(SECOND / 2, 10 * SECOND)
}

fn get_snapshot_key(record: &ChainRecord) -> Option<BlobKey> {
    match &record.snapshot {
        Some(Payload::Blob(key)) => Some(key.clone()),
        _ => None,
    }
}

impl<'a> Lease<'a> {
    /// `None` if another invocation has written the record since `entry` was read.
    pub async fn acquire_lease(
        storage: &'a Storage,
        environment: &'a Environment,
        run: RunRecord,
        entry: ChainEntry,
        terms: LeaseTerms,
    ) -> Result<Option<Self>> {
        let ChainEntry { chain, record: previous, version } = entry;
        let LeaseTerms { message_nonce, expires_at, time_budget } = terms;
        let acquired = ChainRecord {
            lease_expires_at: Some(expires_at),
            writer_tag: environment.generate_random(),
            message_nonce,
            is_dirty: true,
            crash_count: previous.crash_count + u32::from(previous.lease_expires_at.is_some()),
            outcome: None,
            wait_reason: None,
            ..previous.clone()
        };
        let token = FencingToken { run_id: run.id, chain, epoch: version + 1 };
        let current = Mutex::new((version, acquired.clone()));
        let lease = Self { storage, environment, run, token, time_budget, previous, expires_at, current };
        match lease.write_record(acquired).await {
            Err(Error::Fenced) => Ok(None),
            result => result.map(|()| Some(lease)),
        }
    }

    pub fn get_record(&self) -> ChainRecord {
        self.lock_current_record().1.clone()
    }

    pub fn get_expiry_time(&self) -> Timestamp {
        self.expires_at
    }

    /// The latest time at which work may still be in progress.
    pub fn get_work_deadline(&self) -> Timestamp {
        self.expires_at - compute_shutdown_reserve(self.time_budget)
    }

    pub fn should_stop(&self) -> bool {
        self.environment.get_time() >= self.get_work_deadline() || self.environment.stop_token.is_cancelled()
    }

    pub fn create_halt_continuation(&self, reason: impl Into<String>) -> Continuation {
        Continuation::End(ChainOutcome::Halted { reason: reason.into(), resume_count: self.run.resume_count })
    }

    /// Polls for another run at growing intervals. `condition` completes "waiting for ...".
    pub fn wait_for_run(&self, condition: String) -> Continuation {
        let now = self.environment.get_time();
        let delay = ((now - self.run.updated_at) / 8).clamp(SECOND, to_nanos(MAX_DELAY) + SECOND);
        Continuation::ContinueAt { wake_at: now + delay, waiting_for: Some(condition) }
    }

    pub async fn load_snapshot<S: Stored + Default>(&self) -> Result<S> {
        self.storage.load_snapshot(&self.previous).await
    }

    /// Whether the run record has changed since the lease was acquired. False if it cannot be read.
    pub async fn has_run_changed(&self) -> bool {
        let run = self.storage.find_run(self.run.id).await;
        run.is_ok_and(|run| run.is_none_or(|run| run.version != self.run.version))
    }

    /// Returns `Error::Fenced` if another holder has taken over.
    pub async fn verify_ownership(&self) -> Result<()> {
        let stored_version = self.storage.get_chain(self.run.id, self.token.chain).await?.version;
        (stored_version == self.lock_current_record().0).ok_or(Error::Fenced)
    }

    /// Stores `error` in the chain record without releasing the lease, which expires at `expires_at`.
    pub async fn record_last_error(&self, error: &Error) -> Result<()> {
        let wait_reason = Some(WaitReason::PortError(error.to_string()));
        self.write_record(ChainRecord { wait_reason, wake_at: self.expires_at, ..self.get_record() }).await
    }

    /// Stores the encoded `snapshot`, and keeps the lease.
    pub async fn save_snapshot(&self, snapshot: Bytes, progress: ChainProgress) -> Result<()> {
        self.write_record(self.build_record_with_snapshot(snapshot, progress).await?).await
    }

    pub async fn save_and_release(&self, snapshot: Bytes, progress: ChainProgress, next: Continuation) -> Result<()> {
        let record = ChainRecord { is_dirty: false, ..self.build_record_with_snapshot(snapshot, progress).await? };
        self.release_lease(record, next).await?;
        if self.previous.is_dirty {
            // A blob that cannot be deleted only takes up space.
            let _ = self.delete_orphaned_blobs().await;
        }
        Ok(())
    }

    pub async fn release_without_saving(&self, next: Continuation) -> Result<()> {
        self.release_lease(self.get_record(), next).await
    }

    async fn build_record_with_snapshot(&self, snapshot: Bytes, progress: ChainProgress) -> Result<ChainRecord> {
        let (version, mut record) = self.lock_current_record().clone();
        if progress.status.counters.progress_count > record.progress.status.counters.progress_count {
            (record.crash_count, record.idle_invocation_count) = (0, 0);
        }
        let snapshot = self.storage.spill_large_value(snapshot, || keys::build_spill_key(self.token, "state", version));
        Ok(ChainRecord { snapshot: Some(snapshot.await?), progress, ..record })
    }

    async fn release_lease(&self, mut record: ChainRecord, mut next: Continuation) -> Result<()> {
        let (now, chain) = (self.environment.get_time(), self.token.chain);
        record.sequence_number += 1;
        (record.lease_expires_at, record.wake_at, record.crash_count) = (None, now, 0);
        if record.idle_invocation_count >= MAX_IDLE_INVOCATIONS {
            next = self.create_halt_continuation(format!(
                "chain {chain} made no progress in {MAX_IDLE_INVOCATIONS} consecutive invocations"
            ));
        }
        match next {
            Continuation::End(outcome) => (record.outcome, record.idle_invocation_count) = (Some(outcome), 0),
            Continuation::ContinueAt { wake_at, waiting_for } => {
                record.idle_invocation_count += u32::from(wake_at - now < to_nanos(MAX_DELAY));
                (record.wake_at, record.wait_reason) = (wake_at.max(now), waiting_for.map(WaitReason::Condition));
            }
        }
        self.write_record(record).await
    }

    async fn write_record(&self, record: ChainRecord) -> Result<()> {
        let entry = ChainEntry { chain: self.token.chain, record, version: self.lock_current_record().0 };
        self.storage.replace_chain(self.run.id, &entry).await?.ok_or(Error::Fenced)?;
        let current_key = get_snapshot_key(&entry.record);
        let (_, replaced) = std::mem::replace(&mut *self.lock_current_record(), (entry.version + 1, entry.record));
        if get_snapshot_key(&replaced) != current_key {
            // A blob that cannot be deleted only takes up space.
            let _ = self.storage.delete_blobs(get_snapshot_key(&replaced).into_iter().collect()).await;
        }
        Ok(())
    }

    /// Deletes the blobs that crashed holders left. This holder must have saved a snapshot.
    async fn delete_orphaned_blobs(&self) -> Result<()> {
        let mut blob_keys = self.storage.list_blobs(&keys::build_spill_prefix(self.run.id)).await?;
        blob_keys.retain(|key| keys::is_earlier_spill_key(key, self.token));
        self.storage.delete_blobs(blob_keys).await
    }

    fn lock_current_record(&self) -> MutexGuard<'_, (u64, ChainRecord)> {
        self.current.lock().expect("the lock is not poisoned")
    }
}
