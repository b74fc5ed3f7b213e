//! The state behind `remember`: each key's last successful outputs, kept between a job's runs.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use paceline_job::JobName;

use super::client::Storage;
use super::{codec, keys};
use crate::model::{Payload, Result, RowContext};

/// Higher than for other calls, because the local store commits concurrent writes together.
const MAX_PARALLEL_WRITES: usize = 128;

pub(crate) struct KeyedStateUpdate {
    pub key: String,
    pub version: u64,
    pub outputs: Bytes,
}

pub(crate) async fn load_keyed_state(storage: &Storage, job_name: &JobName, key: String) -> Result<RowContext> {
    Ok(match storage.get_value::<Payload>(&keys::build_keyed_state_key(job_name, &key)).await? {
        Some((payload, version)) => {
            RowContext::KeyedState { key, version, outputs: storage.load_payload(&payload).await? }
        }
        None => RowContext::KeyedState { key, version: 0, outputs: "null".into() },
    })
}

/// Idempotent, since each version is stored only once. Returns the keys and versions written.
pub(crate) async fn write_keyed_state(
    storage: &Storage,
    job_name: &JobName,
    updates: Vec<KeyedStateUpdate>,
) -> Result<Vec<(String, u64)>> {
    let write = |KeyedStateUpdate { key, version, outputs }| async move {
        let build_blob_key = || keys::build_keyed_state_blob_key(job_name, blake3::hash(&outputs));
        let payload = storage.spill_large_value(codec::encode_value(&outputs), build_blob_key).await?;
        let item_key = keys::build_keyed_state_key(job_name, &key);
        storage.put_item(&item_key, version, codec::encode_uncompressed(&payload)).await?;
        Ok((key, version))
    };
    stream::iter(updates).map(write).buffer_unordered(MAX_PARALLEL_WRITES).try_collect().await
}

/// Returns whether the job had any keyed state. Items go first, so that none is left that refers to a deleted blob.
pub(crate) async fn delete_keyed_state(storage: &Storage, job_name: &JobName) -> Result<bool> {
    let prefix = keys::build_keyed_state_prefix(job_name);
    let item_count = storage.delete_partition(&prefix).await?;
    let mut blob_keys = storage.list_blobs(&prefix).await?;
    blob_keys.retain(|key| blake3::Hash::from_hex(&key[prefix.len() + 1..]).is_ok());
    let existed = item_count > 0 || !blob_keys.is_empty();
    if existed {
        storage.delete_blobs(blob_keys).await?;
        storage.blobs.delete_unfinished_uploads_and_directories(&prefix).await?;
    }
    Ok(existed)
}
