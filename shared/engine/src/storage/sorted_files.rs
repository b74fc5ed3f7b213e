//! Blobs of fixed-size records, sorted by their first word, from which a range of that word can be read.

use std::ops::RangeInclusive;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::client::{MAX_PARALLEL_CALLS, Storage};
use super::codec;
use crate::model::{BlobKey, Error, Result};

/// Each block has its own checksum.
const BLOCK_RECORDS: usize = 1024;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SortedFile {
    pub key: BlobKey,
    pub record_count: u64,
    /// The first word of each block's first record.
    block_starts: Vec<u64>,
}

impl SortedFile {
    /// `records` must not be empty.
    pub async fn write_records<const N: usize>(
        storage: &Storage,
        key: BlobKey,
        mut records: Vec<[u64; N]>,
    ) -> Result<Self> {
        records.sort_unstable_by_key(|record| record[0]);
        let mut blob = Vec::with_capacity(records.len().div_ceil(BLOCK_RECORDS) * get_block_size::<N>());
        for block in records.chunks(BLOCK_RECORDS) {
            let words: Vec<[u8; 8]> = block.as_flattened().iter().map(|word| word.to_le_bytes()).collect();
            blob.extend_from_slice(&codec::wrap_bytes(words.as_flattened()));
        }
        let block_starts = records.chunks(BLOCK_RECORDS).map(|block| block[0][0]).collect();
        let file = Self { key, record_count: records.len() as u64, block_starts };
        drop(records);
        storage.put_blob(&file.key, blob.into()).await.map(|()| file)
    }

    async fn read_range<const N: usize>(&self, storage: &Storage, range: RangeInclusive<u64>) -> Result<Vec<[u64; N]>> {
        let first_block = self.block_starts.partition_point(|start| start < range.start()).saturating_sub(1);
        let end_block = self.block_starts.partition_point(|start| start <= range.end());
        if end_block == 0 {
            return Ok(Vec::new());
        }
        let (block_size, location) = (get_block_size::<N>(), storage.blobs.get_location(&self.key));
        let (offset, length) = (first_block * block_size, (end_block - first_block) * block_size);
        let bytes = storage.get_blob_range(&self.key, offset as u64, length as u64).await?;
        (bytes.len() + block_size > length).ok_or_else(|| Error::Corrupt(location.clone()))?;
        let mut records = Vec::new();
        for block in bytes.chunks(block_size) {
            let body = codec::unwrap_bytes(&bytes.slice_ref(block), &location)?;
            let decoded = body.as_chunks::<8>().0.as_chunks::<N>().0.iter().map(|words| words.map(u64::from_le_bytes));
            records.extend(decoded.filter(|record| range.contains(&record[0])));
        }
        Ok(records)
    }
}

fn get_block_size<const N: usize>() -> usize {
    codec::HEADER_BYTES + BLOCK_RECORDS * size_of::<[u64; N]>()
}

/// The records of all `files` whose first word is in `range`, in no particular order.
pub(crate) async fn read_sorted_range<const N: usize>(
    storage: &Storage,
    files: &[SortedFile],
    range: RangeInclusive<u64>,
) -> Result<Vec<[u64; N]>> {
    let reads = stream::iter(0..files.len()).map(|index| files[index].read_range(storage, range.clone()));
    reads.buffered(MAX_PARALLEL_CALLS).try_concat().await
}

/// The lowest first word in `files` that is at least `start`.
pub(crate) async fn find_next_sorted_key<const N: usize>(
    storage: &Storage,
    files: &[SortedFile],
    start: u64,
) -> Result<Option<u64>> {
    let block_starts = files.iter().flat_map(|file| &file.block_starts).copied();
    let end = block_starts.filter(|block_start| *block_start >= start).min().unwrap_or(u64::MAX);
    Ok(read_sorted_range::<N>(storage, files, start..=end).await?.iter().map(|record| record[0]).min())
}
