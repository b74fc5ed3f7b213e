//! Applies events to a lane's rows, group-commits them to the log, and compacts the log into snapshots.

use bytes::Bytes;

use crate::chain::Lease;
use crate::model::time::{MILLISECOND, Nanos, Timestamp};
use crate::model::{
    BlobKey, ChainProgress, ConcurrencyController, Continuation, ControlState, Counters, LaneSnapshot, LaneStatus,
    Result, RowEvent, RowResult, RowStateMachine,
};
use crate::plan::{Plan, compute_keyed_state_update};
use crate::storage::keyed_state::write_keyed_state;
use crate::storage::wal::{self, RecoveredLane, SLOT_COUNT};
use crate::storage::{PageKind, SegmentReader, codec, write_result_pages};

/// How long an event may wait for a commit that is needed anyway.
const MAX_LINGER: Nanos = 250 * MILLISECOND;
const RECORD_BYTES: usize = 256 * 1024;
/// A little below a power of two, so that the list of closed rows rarely doubles beyond it.
const SNAPSHOT_ROWS: usize = 3840;
const SNAPSHOT_BYTES: usize = 3 << 19;
/// Slots that are left free for the fencing records of later holders.
const RESERVED_SLOTS: u64 = 32;

pub(super) struct WalWriter<'a> {
    lease: &'a Lease<'a>,
    plan: &'a Plan,
    segments: Option<&'a SegmentReader<'a>>,
    state: LaneSnapshot,
    status: LaneStatus,
    /// The status in the previous record.
    flushed_status: LaneStatus,
    /// Events that are applied but not yet in a record.
    buffer: Vec<u8>,
    buffered_since: Timestamp,
    buffered_intent_count: usize,
    /// The sequence number that `buffer` will get.
    next_sequence: u64,
    /// Records before this one are durable.
    durable_sequence: u64,
    /// Records before this one are in the stored snapshot.
    snapshot_sequence: u64,
    flushed_at: Timestamp,
    commit_latency: Nanos,
    snapshot_state: SnapshotState,
    /// The blobs of the records since the last snapshot.
    spilled_keys: Vec<BlobKey>,
}

enum SnapshotState {
    Idle,
    /// It is written once the record in flight is durable.
    AwaitingCommit(Box<Snapshot>),
    Writing,
    /// The failed snapshot's results are only in the log, so no later snapshot may move past them.
    Failed,
}

struct Snapshot {
    encoded: Bytes,
    progress: ChainProgress,
    closed_rows: Vec<(u64, RowResult)>,
    /// The blobs of the records that the snapshot replaces.
    obsolete_keys: Vec<BlobKey>,
}

pub(super) struct SavedSnapshot {
    wal_start: u64,
    written_keyed_state: Vec<(String, u64)>,
}

/// The committed send intents that are still unsent.
pub(super) struct IntentSupply {
    pub count: usize,
    /// How long they keep the steps busy.
    pub duration: Nanos,
}

impl<'a> WalWriter<'a> {
    pub fn new(
        lease: &'a Lease<'a>,
        plan: &'a Plan,
        segments: Option<&'a SegmentReader<'a>>,
        lane: RecoveredLane,
    ) -> Self {
        let RecoveredLane { snapshot: state, status, next_sequence } = lane;
        Self {
            lease,
            plan,
            segments,
            state,
            flushed_status: status.clone(),
            status,
            buffer: Vec::new(),
            buffered_since: Timestamp::EPOCH,
            buffered_intent_count: 0,
            next_sequence,
            durable_sequence: next_sequence,
            snapshot_sequence: next_sequence,
            flushed_at: Timestamp::EPOCH,
            commit_latency: 0,
            snapshot_state: SnapshotState::Idle,
            spilled_keys: Vec::new(),
        }
    }

    pub fn get_rows(&self) -> &RowStateMachine {
        &self.state.rows
    }

    pub fn get_counters(&self) -> &Counters {
        &self.status.counters
    }

    pub fn get_counters_mut(&mut self) -> &mut Counters {
        &mut self.status.counters
    }

    pub fn get_control(&self) -> &ControlState {
        &self.status.control
    }

    pub fn get_control_mut(&mut self) -> &mut ControlState {
        &mut self.status.control
    }

    pub fn get_concurrency_controller(&self, index: usize) -> Option<ConcurrencyController> {
        self.state.concurrency_controllers.get(&index).copied()
    }

    pub fn get_chunk_pause_end(&self) -> Timestamp {
        self.state.paused_until
    }

    /// This and the next four change state that only snapshots store.
    pub fn set_chunk_pause_end(&mut self, paused_until: Timestamp) {
        self.state.paused_until = paused_until;
    }

    pub fn set_concurrency_controller(&mut self, index: usize, controller: ConcurrencyController) {
        self.state.concurrency_controllers.insert(index, controller);
    }

    /// Also sets the bottleneck that `status` shows.
    pub fn record_bottleneck(&mut self, description: Option<String>, duration: Nanos) {
        description.iter().for_each(|description| self.state.metrics.record_bottleneck(description, duration));
        self.status.control.bottleneck = description;
    }

    pub fn set_last_hook_result(&mut self, result: Option<RowResult>) {
        self.state.rows.last_hook_result = result;
    }

    pub fn record_response(&mut self, sent_at: Timestamp, received_at: Timestamp) {
        self.state.metrics.record_requests(sent_at - self.lease.run.created_at, 1);
        self.state.metrics.record_latency(received_at - sent_at);
    }

    pub fn append_event(&mut self, event: RowEvent, now: Timestamp) {
        if self.buffer.is_empty() {
            self.buffered_since = now;
        }
        codec::append_value(&event, &mut self.buffer);
        self.state.rows.apply_event(event);
    }

    /// Counts a send intent whose events are buffered. Returns the sequence number of the record that will hold it.
    pub fn register_intent(&mut self) -> u64 {
        self.buffered_intent_count += 1;
        self.next_sequence
    }

    pub fn is_durable(&self, sequence: u64) -> bool {
        sequence < self.durable_sequence
    }

    pub fn has_writes_in_flight(&self) -> bool {
        self.durable_sequence < self.next_sequence
            || matches!(self.snapshot_state, SnapshotState::AwaitingCommit(_) | SnapshotState::Writing)
    }

    /// Whether a snapshot could be saved now.
    pub fn is_idle(&self) -> bool {
        self.durable_sequence == self.next_sequence && matches!(self.snapshot_state, SnapshotState::Idle)
    }

    /// Whether new work must wait for the store.
    pub fn has_backpressure(&self) -> bool {
        let rows = &self.state.rows;
        self.buffer.len() > 4 * RECORD_BYTES
            || rows.closed_rows.len() > 2 * SNAPSHOT_ROWS
            || rows.closed_bytes > 2 * SNAPSHOT_BYTES
    }

    /// When the next commit is worth its cost.
    pub fn get_commit_time(&self, get_supply: impl FnOnce() -> IntentSupply) -> Timestamp {
        let has_free_slot = self.next_sequence - self.snapshot_sequence < SLOT_COUNT - RESERVED_SLOTS;
        let needs_snapshot = self.needs_snapshot();
        if self.durable_sequence < self.next_sequence || !has_free_slot || self.buffer.is_empty() && !needs_snapshot {
            return Timestamp::NEVER;
        }
        let supply = get_supply();
        let is_supply_low = self.buffered_intent_count >= supply.count.max(1)
            && supply.duration <= 2 * self.commit_latency + 10 * MILLISECOND;
        match needs_snapshot || is_supply_low || self.buffer.len() >= RECORD_BYTES {
            true => Timestamp::EPOCH,
            false => self.buffered_since + MAX_LINGER,
        }
    }

    /// Commits the buffered events. Pass the result to [`Self::complete_commit`].
    pub fn start_commit(&mut self, now: Timestamp) -> impl Future<Output = Result<Option<BlobKey>>> + use<'a> {
        let needs_snapshot = self.needs_snapshot();
        let commit = self.flush_buffered_events(now);
        if needs_snapshot {
            self.snapshot_state = SnapshotState::AwaitingCommit(Box::new(self.capture_snapshot(now)));
        }
        commit
    }

    /// Returns the write of a snapshot that waited for this commit. Pass its result to [`Self::complete_snapshot`].
    pub fn complete_commit(
        &mut self,
        spilled_key: Option<BlobKey>,
        now: Timestamp,
    ) -> Option<impl Future<Output = Result<SavedSnapshot>> + use<'a>> {
        (self.durable_sequence, self.commit_latency) = (self.next_sequence, now - self.flushed_at);
        match std::mem::replace(&mut self.snapshot_state, SnapshotState::Writing) {
            SnapshotState::AwaitingCommit(mut snapshot) => {
                snapshot.obsolete_keys.extend(spilled_key);
                Some(write_snapshot(self.lease, self.plan, self.segments, *snapshot, None))
            }
            unchanged => {
                self.snapshot_state = unchanged;
                self.spilled_keys.extend(spilled_key);
                None
            }
        }
    }

    /// Returns the keys and versions of the keyed state that was written with the snapshot.
    pub fn complete_snapshot(&mut self, saved: Result<SavedSnapshot>) -> Result<Vec<(String, u64)>> {
        let saved = saved.inspect_err(|_| self.snapshot_state = SnapshotState::Failed)?;
        (self.snapshot_sequence, self.snapshot_state) = (saved.wal_start, SnapshotState::Idle);
        Ok(saved.written_keyed_state)
    }

    /// Commits the buffered events and waits for that. No other write may be in flight.
    pub async fn commit_buffer(&mut self, now: Timestamp) -> Result<()> {
        if !self.buffer.is_empty() {
            let spilled_key = self.flush_buffered_events(now).await?;
            drop(self.complete_commit(spilled_key, now));
        }
        Ok(())
    }

    /// Saves a snapshot, and releases the lease if `next` is given. No other write may be in flight.
    pub async fn save_snapshot(&mut self, next: Option<Continuation>, now: Timestamp) -> Result<()> {
        self.commit_buffer(now).await?;
        let saved = write_snapshot(self.lease, self.plan, self.segments, self.capture_snapshot(now), next).await;
        self.complete_snapshot(saved).map(drop)
    }

    fn needs_snapshot(&self) -> bool {
        let rows = &self.state.rows;
        matches!(self.snapshot_state, SnapshotState::Idle)
            && (rows.closed_rows.len() >= SNAPSHOT_ROWS
                || rows.closed_bytes >= SNAPSHOT_BYTES
                || self.next_sequence - self.snapshot_sequence >= SLOT_COUNT / 2)
    }

    fn flush_buffered_events(&mut self, now: Timestamp) -> impl Future<Output = Result<Option<BlobKey>>> + use<'a> {
        self.update_metrics(now);
        let events = std::mem::replace(&mut self.buffer, Vec::with_capacity(RECORD_BYTES / 16)).into();
        let sequence = self.next_sequence;
        (self.next_sequence, self.buffered_intent_count, self.flushed_at) = (sequence + 1, 0, now);
        wal::commit_record(self.lease.storage, self.lease.token, sequence, self.status.clone(), events)
    }

    fn capture_snapshot(&mut self, now: Timestamp) -> Snapshot {
        self.update_metrics(now);
        self.state.rows.closed_bytes = 0;
        Snapshot {
            closed_rows: std::mem::take(&mut self.state.rows.closed_rows),
            encoded: codec::encode_value(&self.state),
            progress: ChainProgress { status: self.status.clone(), wal_start: self.next_sequence },
            obsolete_keys: std::mem::take(&mut self.spilled_keys),
        }
    }

    fn update_metrics(&mut self, now: Timestamp) {
        self.status.sample_throughput(now);
        self.state.metrics.record_throttles_and_restarts(self.lease.run.created_at, &self.flushed_status, &self.status);
        self.flushed_status.clone_from(&self.status);
    }
}

/// Writes only results that the log has made durable, so a page is correct even if its writer has been replaced.
async fn write_snapshot(
    lease: &Lease<'_>,
    plan: &Plan,
    segments: Option<&SegmentReader<'_>>,
    snapshot: Snapshot,
    next: Option<Continuation>,
) -> Result<SavedSnapshot> {
    let Snapshot { encoded, progress, closed_rows, obsolete_keys } = snapshot;
    let updates =
        closed_rows.iter().filter_map(|(_, result)| compute_keyed_state_update(&plan.schema, result)).collect();
    let written_keyed_state = write_keyed_state(lease.storage, &plan.job.name, updates).await?;
    let wal_start = progress.wal_start;
    if let Some(segments) = segments {
        write_result_pages(segments, PageKind::Results, lease.token, lease.run.rerun_index, wal_start, closed_rows)
            .await?;
    }
    match next {
        Some(next) => lease.save_and_release(encoded, progress, next).await?,
        None => lease.save_snapshot(encoded, progress).await?,
    }
    // A blob that cannot be deleted only takes up space.
    let _ = lease.storage.delete_blobs(obsolete_keys).await;
    Ok(SavedSnapshot { wal_start, written_keyed_state })
}
