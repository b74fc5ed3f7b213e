//! A lane's write-ahead log. One record holds both completed tasks and new send intents.
//!
//! Record `n` is written at version `n` to slot `n % SLOT_COUNT`. A replaced writer therefore finds its next slot
//! taken, which fences it, and old records need no deletion.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::client::{MAX_INLINE_BYTES, Storage};
use super::v1::{self, Stored};
use super::{codec, keys};
use crate::model::time::Timestamp;
use crate::model::{
    BlobKey, ChainId, ChainProgress, ChainRecord, Error, FencingToken, LaneSnapshot, LaneStatus, Payload, Result,
    RowEvent, RunId, RunRecord,
};
use crate::ports::{Environment, Item, Key, PutOutcome};

/// A writer takes a snapshot before it reuses the slot of a record that the last snapshot lacks.
pub(crate) const SLOT_COUNT: u64 = 512;

#[derive(Serialize, Deserialize)]
struct WalRecord {
    epoch: u64,
    status: LaneStatus,
    /// Concatenated events.
    events: Payload,
}

/// A lane as of its latest log record.
pub(crate) struct RecoveredLane {
    pub snapshot: LaneSnapshot,
    pub status: LaneStatus,
    pub next_sequence: u64,
}

impl Stored for WalRecord {
    type V1 = v1::WalRecord;
}

fn build_slot_key(run_id: RunId, chain: ChainId, sequence: u64) -> Key {
    keys::build_key(&keys::build_wal_partition(run_id, chain), &format!("{:03}", sequence % SLOT_COUNT))
}

/// The item in the slot of `sequence`, unless it is an older record.
async fn find_record(storage: &Storage, run_id: RunId, chain: ChainId, sequence: u64) -> Result<Option<Item>> {
    Ok(storage.get_item(&build_slot_key(run_id, chain, sequence)).await?.filter(|item| item.version >= sequence))
}

impl RecoveredLane {
    /// Loads the snapshot and replays the records after it. Writes nothing.
    pub async fn replay_log(storage: &Storage, run: &RunRecord, chain: ChainId, record: &ChainRecord) -> Result<Self> {
        let ChainProgress { status, wal_start } = record.progress.clone();
        let mut lane = Self { snapshot: storage.load_snapshot(record).await?, status, next_sequence: wal_start.max(1) };
        while record.is_dirty
            && let Some(item) = find_record(storage, run.id, chain, lane.next_sequence).await?
        {
            lane.replay_record(storage, run, chain, &item).await?;
        }
        Ok(lane)
    }

    /// Like [`Self::replay_log`], and appends an empty record that fences a previous holder that never released.
    pub async fn recover_and_fence(
        storage: &Storage,
        environment: &Environment,
        run: &RunRecord,
        token: FencingToken,
        record: &ChainRecord,
    ) -> Result<Self> {
        let mut lane = Self::replay_log(storage, run, token.chain, record).await?;
        if !record.is_dirty {
            return Ok(lane);
        }
        // Records are written in order, so a later record proves that this one exists, unless it has been lost.
        if find_record(storage, run.id, token.chain, lane.next_sequence + 1).await?.is_some()
            && find_record(storage, run.id, token.chain, lane.next_sequence).await?.is_none()
        {
            return Err(Error::Corrupt(build_slot_key(run.id, token.chain, lane.next_sequence).to_string()));
        }
        loop {
            let mut status = lane.status.clone();
            status.counters.restart_count += 1;
            status.sample_throughput(environment.get_time());
            match append_record(storage, token, lane.next_sequence, &status, Bytes::new()).await?.0 {
                PutOutcome::Conflict(item) => lane.replay_record(storage, run, token.chain, &item).await?,
                PutOutcome::Stored => {
                    lane.advance_sequence(run.created_at, status);
                    return Ok(lane);
                }
            }
        }
    }

    async fn replay_record(&mut self, storage: &Storage, run: &RunRecord, chain: ChainId, item: &Item) -> Result<()> {
        if item.version != self.next_sequence {
            return Err(Error::Fenced);
        }
        let key = build_slot_key(run.id, chain, item.version);
        let record: WalRecord = codec::decode_value(&item.body, &key)?;
        let events: Vec<RowEvent> = match &record.events {
            Payload::Inline(bytes) => codec::decode_sequence(bytes, &key)?,
            Payload::Blob(key) => {
                codec::decode_sequence(&storage.get_blob(key).await?, storage.blobs.get_location(key))?
            }
        };
        events.into_iter().for_each(|event| self.snapshot.rows.apply_event(event));
        self.advance_sequence(run.created_at, record.status);
        Ok(())
    }

    fn advance_sequence(&mut self, run_started_at: Timestamp, status: LaneStatus) {
        // The log has no send times, so requests count as of their record.
        let request_count = status.counters.request_count - self.status.counters.request_count;
        self.snapshot.metrics.record_requests(status.updated_at - run_started_at, request_count);
        self.snapshot.metrics.record_throttles_and_restarts(run_started_at, &self.status, &status);
        (self.status, self.next_sequence) = (status, self.next_sequence + 1);
    }
}

async fn append_record(
    storage: &Storage,
    token: FencingToken,
    sequence: u64,
    status: &LaneStatus,
    events: Bytes,
) -> Result<(PutOutcome, Payload)> {
    let build_spill_key = || keys::build_spill_key(token, "log", sequence);
    let should_compress = storage.is_billed_by_size() || codec::HEADER_BYTES + events.len() > MAX_INLINE_BYTES;
    let events = if should_compress { codec::wrap_and_compress_if_large(&events) } else { codec::wrap_bytes(&events) };
    let events = storage.spill_large_value(events, build_spill_key).await?;
    let record = WalRecord { epoch: token.epoch, status: status.clone(), events };
    let key = build_slot_key(token.run_id, token.chain, sequence);
    Ok((storage.put_item(&key, sequence, codec::encode_uncompressed(&record)).await?, record.events))
}

/// Commits a record. Returns the key of the blob that its events were spilled to, if any.
pub(crate) async fn commit_record(
    storage: &Storage,
    token: FencingToken,
    sequence: u64,
    status: LaneStatus,
    events: Bytes,
) -> Result<Option<BlobKey>> {
    // Try `append_record` up to 3 times on `Error::Port`: a failed commit leaves every in-flight request in doubt.
    let mut remaining_attempts = 3;
    loop {
        match append_record(storage, token, sequence, &status, events.clone()).await {
            Ok((PutOutcome::Stored, Payload::Blob(key))) => return Ok(Some(key)),
            Ok((PutOutcome::Stored, Payload::Inline(_))) => return Ok(None),
            Ok((PutOutcome::Conflict(_), _)) => return Err(Error::Fenced),
            Err(Error::Port(_)) if remaining_attempts > 1 => remaining_attempts -= 1,
            Err(error) => return Err(error),
        }
    }
}

/// The status in the chain's latest record, found by binary search.
pub(crate) async fn find_latest_status(
    storage: &Storage,
    run_id: RunId,
    chain: ChainId,
    record: &ChainRecord,
) -> Result<LaneStatus> {
    let (mut status, mut low) = (record.progress.status.clone(), record.progress.wal_start.max(1));
    let mut high = if record.is_dirty { low + SLOT_COUNT } else { low };
    while low < high {
        let middle = low.midpoint(high);
        match find_record(storage, run_id, chain, middle).await? {
            Some(item) => {
                (status, low) = (
                    codec::decode_value::<WalRecord>(&item.body, build_slot_key(run_id, chain, middle))?.status,
                    middle + 1,
                );
            }
            None => high = middle,
        }
    }
    Ok(status)
}
