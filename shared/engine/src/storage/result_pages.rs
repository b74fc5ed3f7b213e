//! Pages of row results, grouped by segment, and a reader that merges them in input order in bounded memory.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use paceline_job::Row;
use serde::{Deserialize, Serialize};

use super::client::MAX_PARALLEL_CALLS;
use super::segments::SegmentReader;
use super::v1::{self, Stored};
use super::{codec, keys};
use crate::model::{BlobKey, Error, FencingToken, Result, RowResult, RowStatus, RunId};

/// A larger result goes into a pack blob beside the page, so that all of a segment's pages fit in memory.
const MAX_INLINE_BYTES: usize = 1024;
/// With smaller outputs on average, a page consists mostly of hashes and times, and shrinks little.
const MIN_COMPRESSIBLE_BYTES: usize = 64;
const MAX_BATCH_BYTES: u64 = 1 << 20;
const MAX_BATCH_ROWS: usize = 1024;
/// Small chunks leave a page and a pack for each row, and a reader must return before it has read them all.
const MAX_BATCH_READS: usize = 8;
const PACK_RANGE_BYTES: u64 = 512 * 1024;
const MAX_CACHED_RANGES: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum PageKind {
    Results,
    /// The earlier runs' results that the matcher has paired with the input's rows.
    Candidates,
}

impl PageKind {
    fn build_prefix(self, run_id: RunId, segment_index: usize) -> BlobKey {
        match self {
            Self::Results => keys::build_pages_prefix(run_id, segment_index),
            Self::Candidates => keys::build_candidate_pages_prefix(run_id, segment_index),
        }
    }
}

#[derive(Serialize, Deserialize)]
enum PageEntry {
    #[serde(rename = "i")]
    Inline(RowResult),
    #[serde(rename = "p")]
    Packed { status: RowStatus, offset: u64, length: u64 },
}

#[derive(Serialize, Deserialize)]
struct ResultPage {
    rerun_index: u32,
    entries: Vec<(u64, PageEntry)>,
}

impl PageEntry {
    fn get_status(&self) -> RowStatus {
        let (Self::Inline(RowResult { status, .. }) | Self::Packed { status, .. }) = self;
        *status
    }

    /// The highest takes precedence. A pending entry holds what a row inherited, and its result replaces that.
    fn get_rank(&self, rerun_index: u32) -> (u32, bool) {
        (rerun_index, self.get_status() != RowStatus::Pending)
    }

    fn estimate_inline_size(&self) -> usize {
        if let Self::Inline(result) = self { result.estimate_size() } else { 0 }
    }
}

impl Stored for ResultPage {
    type V1 = v1::ResultPage;
}

#[derive(Default)]
struct PageBuilder {
    entries: Vec<(u64, PageEntry)>,
    pack: Vec<Bytes>,
    pack_length: u64,
}

impl PageBuilder {
    fn add_result(&mut self, row_index: u64, result: RowResult) {
        if result.estimate_size() <= MAX_INLINE_BYTES {
            return self.entries.push((row_index, PageEntry::Inline(result)));
        }
        let encoded = codec::encode_value(&result);
        let (offset, length) = (self.pack_length, encoded.len() as u64);
        self.entries.push((row_index, PageEntry::Packed { status: result.status, offset, length }));
        self.pack_length += length;
        self.pack.push(encoded);
    }
}

/// `serial` must be unique among the calls of one lease.
pub(crate) async fn write_result_pages(
    segments: &SegmentReader<'_>,
    kind: PageKind,
    token: FencingToken,
    rerun_index: u32,
    serial: u64,
    mut results: Vec<(u64, RowResult)>,
) -> Result<()> {
    results.sort_by_cached_key(|(row_index, _)| *row_index);
    let mut builders = BTreeMap::<usize, PageBuilder>::new();
    for (row_index, result) in results {
        builders.entry(segments.manifest.find_segment_index(row_index)).or_default().add_result(row_index, result);
    }
    let encode_page = |(segment_index, PageBuilder { entries, pack, .. })| {
        let key = keys::build_page_key(
            &kind.build_prefix(token.run_id, segment_index),
            token,
            serial,
            entries[0].0..entries[entries.len() - 1].0 + 1,
        );
        let output_bytes: usize = entries.iter().map(|(_, entry)| entry.estimate_inline_size()).sum();
        let should_compress =
            segments.storage.is_billed_by_size() || output_bytes > MIN_COMPRESSIBLE_BYTES * entries.len();
        let encode = if should_compress { codec::encode_value } else { codec::encode_uncompressed };
        (key, encode(&ResultPage { rerun_index, entries }), pack.concat())
    };
    let write_page = |(key, page, pack): (BlobKey, Bytes, Vec<u8>)| async move {
        if !pack.is_empty() {
            segments.storage.put_blob(&keys::build_pack_key(&key), pack.into()).await?;
        }
        segments.storage.put_blob(&key, page).await
    };
    let pages: Vec<_> = builders.into_iter().map(encode_page).collect();
    stream::iter(pages).map(write_page).buffer_unordered(MAX_PARALLEL_CALLS).try_collect().await
}

/// The row indexes that a page may hold. That is any index if its key has no range.
fn parse_row_range(page_key: &str) -> Range<u64> {
    let mut numbers = page_key.rsplit('_').map_while(|number| number.parse().ok());
    numbers.next().zip(numbers.next()).map_or(0..u64::MAX, |(end, start)| start..end)
}

pub(crate) struct ResultRow {
    pub row_index: u64,
    pub row: Row,
    /// `None` while the row is pending.
    pub result: Option<RowResult>,
}

struct RowSlot {
    row_index: u64,
    row: Row,
    /// The latest entry, with its rerun index and the index of its page.
    latest: Option<(PageEntry, u32, usize)>,
}

struct PackRange {
    page_index: usize,
    offset: u64,
    bytes: Bytes,
}

type RowFilter<'a> = &'a (dyn Fn(u64, RowStatus) -> bool + Sync);

/// Reads every row from a cursor on, each with its latest result.
pub(crate) struct ResultReader<'a> {
    segments: &'a SegmentReader<'a>,
    cursor: u64,
    max_rerun_index: u32,
    page_kind: PageKind,
    filter: Option<RowFilter<'a>>,
    slots: VecDeque<RowSlot>,
    /// The segment's pages by first row index. The first `loaded_page_count` are in `slots`.
    page_keys: Vec<BlobKey>,
    loaded_page_count: usize,
    cached_ranges: VecDeque<PackRange>,
    batch_read_count: usize,
}

impl<'a> ResultReader<'a> {
    pub fn new(segments: &'a SegmentReader<'a>, cursor: u64, max_rerun_index: u32) -> Self {
        Self {
            segments,
            cursor,
            max_rerun_index,
            page_kind: PageKind::Results,
            filter: None,
            slots: VecDeque::new(),
            page_keys: Vec::new(),
            loaded_page_count: 0,
            cached_ranges: VecDeque::new(),
            batch_read_count: 0,
        }
    }

    /// Returns only the rows whose index and status satisfy `filter`.
    pub fn with_filter(self, filter: RowFilter<'a>) -> Self {
        Self { filter: Some(filter), ..self }
    }

    pub fn with_page_kind(self, page_kind: PageKind) -> Self {
        Self { page_kind, ..self }
    }

    /// The input index of the next row.
    pub fn get_cursor(&self) -> u64 {
        self.cursor
    }

    pub fn is_exhausted(&self) -> bool {
        self.cursor >= self.segments.manifest.row_count
    }

    /// The next rows, at most to the end of a segment.
    pub async fn read_batch(&mut self) -> Result<Vec<ResultRow>> {
        if self.slots.is_empty() {
            self.load_segment().await?;
        }
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        self.batch_read_count = 0;
        while batch_bytes < MAX_BATCH_BYTES
            && self.batch_read_count < MAX_BATCH_READS
            && (batch.len() < MAX_BATCH_ROWS || self.filter.is_some())
            && !self.slots.is_empty()
        {
            let (RowSlot { row_index, row, latest }, status) = self.pop_next_row_slot().await?;
            let result = match latest {
                _ if self.filter.is_some_and(|filter| !filter(row_index, status)) => continue,
                None => None,
                Some((PageEntry::Inline(result), ..)) => Some(result),
                Some((PageEntry::Packed { offset, length, .. }, _, page_index)) => {
                    Some(self.read_packed_result(page_index, offset, length).await?)
                }
            };
            batch_bytes += result.as_ref().map_or(0, RowResult::estimate_size) as u64;
            batch.push(ResultRow { row_index, row, result });
        }
        Ok(batch)
    }

    /// The next row's input index, cells and status. Its result is included only if that needs no read of a pack.
    pub async fn read_next_row_status(&mut self) -> Result<(ResultRow, RowStatus)> {
        if self.slots.is_empty() {
            self.load_segment().await?;
        }
        let (RowSlot { row_index, row, latest }, status) = self.pop_next_row_slot().await?;
        let result = if let Some((PageEntry::Inline(result), ..)) = latest { Some(result) } else { None };
        Ok((ResultRow { row_index, row, result }, status))
    }

    async fn pop_next_row_slot(&mut self) -> Result<(RowSlot, RowStatus)> {
        while self.page_keys.get(self.loaded_page_count).is_some_and(|key| parse_row_range(key).start <= self.cursor) {
            self.load_pages().await?;
        }
        let slot = self.slots.pop_front().expect("`slots` is not empty");
        self.cursor = slot.row_index + 1;
        let status = slot.latest.as_ref().map_or(RowStatus::Pending, |(entry, ..)| entry.get_status());
        Ok((slot, status))
    }

    async fn load_segment(&mut self) -> Result<()> {
        let (segments, cursor) = (self.segments, self.cursor);
        let segment_index = segments.manifest.find_segment_index(cursor);
        let prefix = self.page_kind.build_prefix(segments.run_id, segment_index);
        let (rows, mut page_keys) =
            futures::try_join!(segments.read_segment(segment_index), segments.storage.list_blobs(&prefix))?;
        page_keys.retain(|key| !key.ends_with(keys::PACK_SUFFIX) && parse_row_range(key).end > cursor);
        page_keys.sort_by_key(|key| parse_row_range(key).start);
        let rows = rows.filter(|(row_index, _)| *row_index >= cursor);
        self.slots.extend(rows.map(|(row_index, row)| RowSlot { row_index, row, latest: None }));
        (self.page_keys, self.loaded_page_count, self.cached_ranges) = (page_keys, 0, VecDeque::new());
        Ok(())
    }

    async fn load_pages(&mut self) -> Result<()> {
        let (storage, cursor) = (self.segments.storage, self.cursor);
        let indexes = self.loaded_page_count..self.page_keys.len().min(self.loaded_page_count + MAX_PARALLEL_CALLS);
        let blobs = try_join_all(self.page_keys[indexes.clone()].iter().map(|key| storage.get_blob(key))).await?;
        for (page_index, blob) in indexes.clone().zip(blobs) {
            let key = &self.page_keys[page_index];
            let ResultPage { rerun_index, entries } = codec::decode_value(&blob, storage.blobs.get_location(key))?;
            let is_relevant = |(row_index, _): &(u64, _)| *row_index >= cursor && rerun_index <= self.max_rerun_index;
            for (row_index, entry) in entries.into_iter().filter(is_relevant) {
                let slot = self.slots.get_mut((row_index - cursor) as usize);
                let slot = slot.ok_or_else(|| Error::Corrupt(key.to_string()))?;
                if slot
                    .latest
                    .as_ref()
                    .is_none_or(|(latest, index, _)| latest.get_rank(*index) < entry.get_rank(rerun_index))
                {
                    slot.latest = Some((entry, rerun_index, page_index));
                }
            }
        }
        self.loaded_page_count = indexes.end;
        self.batch_read_count += if self.filter.is_some() { 0 } else { indexes.len() };
        Ok(())
    }

    async fn read_packed_result(&mut self, page_index: usize, offset: u64, length: u64) -> Result<RowResult> {
        let key = keys::build_pack_key(&self.page_keys[page_index]);
        let contains_result = |range: &&PackRange| {
            let end = range.offset + range.bytes.len() as u64;
            range.page_index == page_index && range.offset <= offset && offset + length <= end
        };
        if self.cached_ranges.iter().find(contains_result).is_none() {
            let bytes = self.segments.storage.get_blob_range(&key, offset, length.max(PACK_RANGE_BYTES)).await?;
            self.batch_read_count += 1;
            self.cached_ranges.truncate(MAX_CACHED_RANGES - 1);
            self.cached_ranges.push_front(PackRange { page_index, offset, bytes });
        }
        let range = self.cached_ranges.iter().find(contains_result).ok_or_else(|| Error::Corrupt(key.to_string()))?;
        let start = (offset - range.offset) as usize;
        codec::decode_value(
            &range.bytes.slice(start..start + length as usize),
            self.segments.storage.blobs.get_location(&key),
        )
    }
}
