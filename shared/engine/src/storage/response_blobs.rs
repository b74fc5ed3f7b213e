//! Outputs that are too large to keep with their rows: a batch's shared response, or a long `for_each`'s responses.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures::lock::Mutex;

use super::client::Storage;
use super::v1::{self, Stored};
use super::{codec, keys};
use crate::model::{Error, Output, Result, RunId, join_json_array};

/// Consecutive `for_each` elements lie in few blobs, but consecutive rows may be in a batch of each lane.
const MIN_CACHED_BLOBS: usize = 4;
const MAX_CACHED_BYTES: usize = 8 << 20;

impl Stored for Vec<Bytes> {
    type V1 = v1::Absent;
}

#[derive(Clone)]
pub(crate) struct ResponseBlobs<'a> {
    storage: &'a Storage,
    run_id: RunId,
    /// Locked during a read, so that the rows of a batch read their blob once.
    cache: Arc<Mutex<VecDeque<CachedBlob>>>,
}

struct CachedBlob {
    blob_id: u64,
    size: usize,
    outputs: Vec<Bytes>,
}

impl<'a> ResponseBlobs<'a> {
    pub fn new(storage: &'a Storage, run_id: RunId) -> Self {
        Self { storage, run_id, cache: Arc::default() }
    }

    /// Returns the blob's id, which is a hash of its content, so no writer can replace another's data.
    pub async fn write_blob(&self, outputs: &[Bytes]) -> Result<u64> {
        let encoded = codec::encode_value(outputs);
        let blob_id = keys::compute_short_hash([&encoded]);
        self.storage.put_blob(&keys::build_response_key(self.run_id, blob_id), encoded).await.map(|()| blob_id)
    }

    /// The whole of `output` as JSON.
    pub async fn load_output(&self, output: &Output) -> Result<Bytes> {
        let Output::Array(elements) = output else { return self.load_element(output).await };
        let mut loaded = Vec::with_capacity(elements.len());
        for element in elements {
            loaded.push(self.load_element(element).await?);
        }
        Ok(join_json_array(loaded))
    }

    async fn load_element(&self, output: &Output) -> Result<Bytes> {
        let (blob_id, index) = match *output {
            Output::Json(ref json) => return Ok(json.clone()),
            Output::Spilled { blob_id, index } => (blob_id, index as usize),
            Output::Shared { blob_id, .. } => (blob_id, 0),
            Output::Array(_) => unreachable!("a `for_each` has no nested `for_each`"),
        };
        let (mut cache, build_key) = (self.cache.lock().await, || keys::build_response_key(self.run_id, blob_id));
        if !cache.iter().any(|blob| blob.blob_id == blob_id) {
            let outputs: Vec<Bytes> = self.storage.get_blob_value(&build_key()).await?;
            cache.push_front(CachedBlob { blob_id, size: outputs.iter().map(Bytes::len).sum(), outputs });
            while cache.len() > MIN_CACHED_BLOBS && cache.iter().map(|blob| blob.size).sum::<usize>() > MAX_CACHED_BYTES
            {
                cache.pop_back();
            }
        }
        let json = cache.iter().find(|blob| blob.blob_id == blob_id).and_then(|blob| blob.outputs.get(index));
        json.cloned().ok_or_else(|| Error::Corrupt(self.storage.blobs.get_location(&build_key())))
    }
}
