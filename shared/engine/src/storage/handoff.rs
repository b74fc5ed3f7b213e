//! The responses that a worker forwards to its successor, after it has released its lease with requests in flight.

use serde::{Deserialize, Serialize};

use super::client::Storage;
use super::v1::{self, Stored};
use super::{codec, keys};
use crate::model::time::Timestamp;
use crate::model::{BlobKey, FencingToken, Payload, Result, TaskId};
use crate::ports::Key;
use crate::step::Reply;

#[derive(Serialize, Deserialize)]
pub(crate) struct ForwardedResponse {
    pub task_ids: Vec<TaskId>,
    /// `None` if the request missed its slot and was not sent.
    pub response: Option<Reply>,
    pub sent_at: Timestamp,
    pub received_at: Timestamp,
    /// The blob that holds a batch's response, if it was spilled.
    pub blob_id: Option<u64>,
}

pub(crate) struct HandoffRecord {
    pub responses: Vec<ForwardedResponse>,
    pub location: RecordLocation,
}

#[derive(Clone)]
pub(crate) struct RecordLocation(Key, Option<BlobKey>);

impl Stored for Vec<ForwardedResponse> {
    type V1 = v1::Absent;
}

/// The records are in the log's partition, so that they are deleted with it.
fn build_record_key(sender: FencingToken, index: u64) -> Key {
    keys::build_key(
        &keys::build_wal_partition(sender.run_id, sender.chain),
        &format!("handoff/{}/{index}", sender.epoch),
    )
}

pub(crate) async fn write_record(
    storage: &Storage,
    sender: FencingToken,
    index: u64,
    responses: &[ForwardedResponse],
) -> Result<()> {
    let build_blob_key = || keys::build_handoff_blob_key(sender, index);
    let payload = storage.spill_large_value(codec::encode_value(responses), build_blob_key).await?;
    storage.put_item(&build_record_key(sender, index), 1, codec::encode_value(&payload)).await.map(drop)
}

/// The consecutive records from `first_index`.
pub(crate) async fn read_records(
    storage: &Storage,
    sender: FencingToken,
    first_index: u64,
) -> Result<Vec<HandoffRecord>> {
    let mut records = Vec::new();
    loop {
        let key = build_record_key(sender, first_index + records.len() as u64);
        let Some((payload, _)) = storage.get_value::<Payload>(&key).await? else { return Ok(records) };
        let responses = storage.load_payload(&payload).await?;
        let blob_key = if let Payload::Blob(key) = payload { Some(key) } else { None };
        records.push(HandoffRecord { responses, location: RecordLocation(key, blob_key) });
    }
}

pub(crate) async fn delete_records(storage: &Storage, locations: Vec<RecordLocation>) -> Result<()> {
    futures::future::try_join_all(locations.iter().map(|RecordLocation(key, _)| storage.delete_item(key))).await?;
    storage.delete_blobs(locations.into_iter().filter_map(|RecordLocation(_, blob_key)| blob_key).collect()).await
}
