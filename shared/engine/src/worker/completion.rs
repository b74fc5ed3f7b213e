//! The results of the asynchronous operations that the event loop waits for.

use bytes::Bytes;

use super::prefetcher::LoadedRows;
use super::request::Request;
use super::wal_writer::SavedSnapshot;
use crate::executor::AttemptResult;
use crate::model::time::Timestamp;
use crate::model::{BlobKey, Result, RowContext, RowId};
use crate::rate_limit::Renewal;
use crate::storage::handoff::HandoffRecord;

pub(super) enum Completion {
    /// With the id of the blob that holds a batch's response, if it was spilled.
    Attempt(Request, AttemptResult, Option<u64>),
    /// With the key of the blob that the record's events were spilled to.
    WalCommit(Result<Option<BlobKey>>),
    Snapshot(Result<SavedSnapshot>),
    RowsLoaded(Result<LoadedRows>),
    KeyedStateLoaded(RowId, Result<RowContext>),
    /// The JSON of an earlier step's spilled output, with that step's index.
    OutputLoaded(RowId, u16, Result<Bytes>),
    ResponsesSpilled(Result<SpilledResponses>),
    PermitRenewal {
        group_id: usize,
        renewal: Result<Renewal>,
    },
    HandoffPolled(Result<HandoffPoll>),
    RunPolled {
        has_changed: bool,
    },
}

/// The `for_each` elements of a row whose outputs a blob now holds, in its order.
pub(super) struct SpilledResponses {
    pub row_id: RowId,
    pub step_index: u16,
    pub element_indexes: Vec<u32>,
    pub blob_id: u64,
}

/// The records that the holder of `epoch` had forwarded by `started_at`, other than those already read.
pub(super) struct HandoffPoll {
    pub epoch: u64,
    pub started_at: Timestamp,
    pub records: Vec<HandoffRecord>,
}
