//! The key-value store and the blob store, with retries and with idempotent conditional writes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::v1::Stored;
use super::{codec, keys};
use crate::model::{BlobKey, Error, Payload, Result};
use crate::ports::{BlobStore, Item, Key, KeyValueStore, Page, PortResult, Ports, PutOutcome};

/// The port calls that one operation may have in flight.
pub(crate) const MAX_PARALLEL_CALLS: usize = 32;
/// Keeps every item far below DynamoDB's 400 KB.
pub(super) const MAX_INLINE_BYTES: usize = 32 * 1024;

pub(crate) struct Storage {
    store: Arc<dyn KeyValueStore>,
    pub blobs: Arc<dyn BlobStore>,
}

/// Retries `call`, which must be idempotent, for about three seconds.
pub(crate) async fn retry_port_call<T, F: Future<Output = PortResult<T>>>(call: impl Fn() -> F) -> Result<T> {
    for delay_millis in [25, 100, 300, 800, 1_800] {
        match call().await {
            Ok(value) => return Ok(value),
            Err(error) => tracing::warn!(%error, "retrying"),
        }
        tokio::time::sleep(Duration::from_millis(delay_millis)).await;
    }
    Ok(call().await?)
}

async fn collect_pages<T, F: Future<Output = PortResult<Page<T>>>>(
    fetch_page: impl Fn(Option<String>) -> F,
) -> Result<Vec<(String, T)>> {
    let (mut entries, mut after) = (Vec::new(), None);
    loop {
        let page = retry_port_call(|| fetch_page(after.clone())).await?;
        entries.extend(page.entries);
        after = page.next;
        if after.is_none() {
            return Ok(entries);
        }
    }
}

impl Storage {
    pub fn new(ports: &Ports) -> Self {
        Self { store: ports.store.clone(), blobs: ports.blobs.clone() }
    }

    pub fn is_billed_by_size(&self) -> bool {
        self.store.is_billed_by_size()
    }

    pub async fn get_item(&self, key: &Key) -> Result<Option<Item>> {
        retry_port_call(|| self.store.get_item(key)).await
    }

    /// The decoded value at `key`, and its version.
    pub async fn get_value<T: Stored>(&self, key: &Key) -> Result<Option<(T, u64)>> {
        let Some(item) = self.get_item(key).await? else { return Ok(None) };
        Ok(Some((codec::decode_value(&item.body, key)?, item.version)))
    }

    /// A conflict with an identical item counts as success, so the body of a contended key must carry a writer's tag.
    pub async fn put_item(&self, key: &Key, version: u64, body: Bytes) -> Result<PutOutcome> {
        let item = Item { version, body };
        Ok(match retry_port_call(|| self.store.put_item(key, item.clone())).await? {
            PutOutcome::Conflict(existing) if existing == item => PutOutcome::Stored,
            outcome => outcome,
        })
    }

    /// Writes `body` unless the item has changed since it was read at `read_version`. Returns whether it did.
    pub async fn compare_and_swap(&self, key: &Key, read_version: u64, body: Bytes) -> Result<bool> {
        Ok(self.put_item(key, read_version + 1, body).await? == PutOutcome::Stored)
    }

    pub async fn overwrite_item(&self, key: &Key, body: Bytes) -> Result<()> {
        let mut version = 1;
        while let PutOutcome::Conflict(existing) = self.put_item(key, version, body.clone()).await? {
            version = existing.version + 1;
        }
        Ok(())
    }

    pub async fn list_items(&self, partition: &str) -> Result<Vec<(String, Item)>> {
        collect_pages(|after| async move { self.store.list_items(partition, after.as_deref()).await }).await
    }

    pub async fn delete_item(&self, key: &Key) -> Result<()> {
        retry_port_call(|| self.store.delete_item(key)).await
    }

    /// Returns the number of items deleted.
    pub async fn delete_partition(&self, partition: &str) -> Result<usize> {
        let mut deleted_count = 0;
        loop {
            let page = retry_port_call(|| self.store.list_items(partition, None)).await?;
            deleted_count += page.entries.len();
            let delete =
                |(sort, _): (String, Item)| async move { self.delete_item(&keys::build_key(partition, &sort)).await };
            stream::iter(page.entries).map(delete).buffer_unordered(MAX_PARALLEL_CALLS).try_collect::<()>().await?;
            if page.next.is_none() {
                return Ok(deleted_count);
            }
        }
    }

    pub async fn put_blob(&self, key: &BlobKey, bytes: Bytes) -> Result<()> {
        retry_port_call(|| self.blobs.put_blob(key, bytes.clone())).await
    }

    /// A missing blob is an error.
    pub async fn get_blob(&self, key: &BlobKey) -> Result<Bytes> {
        retry_port_call(|| self.blobs.get_blob(key)).await?.ok_or_else(|| Error::Corrupt(self.blobs.get_location(key)))
    }

    /// A blob that is missing, or that ends before `offset`, is reported as damaged.
    pub async fn get_blob_range(&self, key: &BlobKey, offset: u64, length: u64) -> Result<Bytes> {
        if let Ok(bytes) = self.blobs.get_blob_range(key, offset, length).await {
            return Ok(bytes);
        }
        let metadata = retry_port_call(|| self.blobs.find_blob(key)).await?;
        metadata.is_some_and(|blob| blob.size > offset).ok_or_else(|| Error::Corrupt(self.blobs.get_location(key)))?;
        retry_port_call(|| self.blobs.get_blob_range(key, offset, length)).await
    }

    pub async fn get_blob_value<T: Stored>(&self, key: &BlobKey) -> Result<T> {
        codec::decode_value(&self.get_blob(key).await?, self.blobs.get_location(key))
    }

    /// Omits names that are not valid keys, since Paceline cannot have written those.
    pub async fn list_blobs(&self, prefix: &BlobKey) -> Result<Vec<BlobKey>> {
        let blobs = collect_pages(|after| async move { self.blobs.list_blobs(prefix, after.as_deref()).await }).await?;
        Ok(blobs.into_iter().filter_map(|(name, _)| name.try_into().ok()).collect())
    }

    pub async fn delete_blobs(&self, keys: Vec<BlobKey>) -> Result<()> {
        let delete = |key: BlobKey| async move { retry_port_call(|| self.blobs.delete_blob(&key)).await };
        stream::iter(keys).map(delete).buffer_unordered(MAX_PARALLEL_CALLS).try_collect().await
    }

    /// Writes `encoded` to a blob if it is too large for an item.
    pub async fn spill_large_value(&self, encoded: Bytes, build_key: impl FnOnce() -> BlobKey) -> Result<Payload> {
        if encoded.len() <= MAX_INLINE_BYTES {
            return Ok(Payload::Inline(encoded));
        }
        let key = build_key();
        self.put_blob(&key, encoded).await?;
        Ok(Payload::Blob(key))
    }

    pub async fn load_payload<T: Stored>(&self, payload: &Payload) -> Result<T> {
        match payload {
            Payload::Inline(bytes) => codec::decode_value(bytes, "a value inside an item"),
            Payload::Blob(key) => self.get_blob_value(key).await,
        }
    }
}
