//! The numbered, immutable segments in which intake stores a run's rows.
//!
//! If a key divides the rows among lanes, a second blob holds each segment's rows grouped by lane, so that a lane reads
//! only its own. It starts with the end offset of each lane's group.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use paceline_job::{Columns, Row, RowBuffer, json};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::client::Storage;
use super::v1::{self, Stored};
use super::{codec, keys};
use crate::model::{BlobKey, Error, Manifest, Result, RowRef, RunId, RunRecord};

/// The earlier row that each re-imported row continues, by input index.
pub(crate) type RowIds = BTreeMap<u64, RowRef>;

pub(crate) struct SegmentReader<'a> {
    pub storage: &'a Storage,
    pub run_id: RunId,
    pub manifest: Manifest,
    pub columns: Arc<Columns>,
    lane_count: u16,
}

#[derive(Serialize, Deserialize)]
struct LaneGroup {
    row_indexes: Vec<u64>,
    rows: Bytes,
}

impl Stored for LaneGroup {
    type V1 = v1::Absent;
}

/// Each of `rows` has its lane index and its input index.
pub(crate) fn encode_lane_groups(lane_count: u16, rows: impl Iterator<Item = (u16, u64, Row)>) -> Bytes {
    let mut groups: Vec<(Vec<u64>, RowBuffer)> = (0..lane_count).map(|_| Default::default()).collect();
    for (lane_index, row_index, row) in rows {
        let (row_indexes, buffer) = &mut groups[usize::from(lane_index)];
        row_indexes.push(row_index);
        buffer.push_row(&row);
    }
    let (mut end_offsets, mut body) = (Vec::new(), Vec::new());
    for (row_indexes, buffer) in groups {
        body.extend(codec::encode_value(&LaneGroup { row_indexes, rows: buffer.bytes.into() }));
        end_offsets.extend((body.len() as u64).to_le_bytes());
    }
    [&codec::wrap_bytes(&end_offsets), &body[..]].concat().into()
}

impl<'a> SegmentReader<'a> {
    /// Has no rows until the run's intake has finished.
    pub async fn open(storage: &'a Storage, run: &RunRecord) -> Result<Self> {
        let mut manifest = storage.load_manifest(run.id).await?;
        if run.row_count.is_some_and(|row_count| row_count != manifest.row_count) {
            return Err(Error::Corrupt(format!("the item {}/intake", keys::build_run_partition(run.id))));
        }
        manifest.row_count = run.row_count.unwrap_or(0);
        Ok(Self::from_manifest(storage, run, manifest))
    }

    pub fn from_manifest(storage: &'a Storage, run: &RunRecord, manifest: Manifest) -> Self {
        let columns = Arc::new(Columns::new(manifest.columns.clone()));
        Self { storage, run_id: run.id, columns, manifest, lane_count: run.lane_count }
    }

    pub async fn read_row_ids(&self, segment_index: usize) -> Result<RowIds> {
        match self.manifest.row_id_segments.binary_search(&segment_index) {
            Ok(_) => {
                self.storage.get_blob_value(&keys::build_row_ids_key(&self.build_segment_key(segment_index))).await
            }
            Err(_) => Ok(RowIds::new()),
        }
    }

    /// The order of the columns, and blank cells, make no difference.
    pub fn hash_cells(&self, row: &Row) -> u64 {
        let mut sum = 0_u64;
        let mut add_cell = |name: &str, text: &str| {
            let hash = XxHash64::oneshot(XxHash64::oneshot(0, name.as_bytes()), text.as_bytes());
            sum = sum.wrapping_add(if text.is_empty() { 0 } else { hash });
        };
        if let Some(json) = row.get_json_text() {
            let _validated = json::for_each_field(json.as_bytes(), |name, value| add_cell(&name, value));
        } else {
            let mut cells = Vec::new();
            row.collect_table_cells(&self.columns, &mut cells);
            self.columns.get_names().iter().zip(cells).for_each(|(name, cell)| add_cell(name, &cell.as_text()));
        }
        sum
    }

    /// The segment's rows, each with its input index.
    pub async fn read_segment(&self, segment_index: usize) -> Result<impl Iterator<Item = (u64, Row)> + use<>> {
        let key = self.build_segment_key(segment_index);
        let location = self.storage.blobs.get_location(&key);
        let rows = self.decode_rows(&codec::unwrap_bytes(&self.storage.get_blob(&key).await?, &location)?);
        let range = self.manifest.get_row_range(segment_index);
        (rows.len() as u64 == range.end - range.start).ok_or(Error::Corrupt(location))?;
        Ok(range.zip(rows))
    }

    /// The segment's rows that belong to one lane. The manifest must have `has_lane_groups`.
    pub async fn read_lane_group(&self, segment_index: usize, lane_index: u16) -> Result<Vec<(u64, Row)>> {
        let key = keys::build_lane_groups_key(&self.build_segment_key(segment_index));
        let location = self.storage.blobs.get_location(&key);
        let read_range = |offset, length| self.storage.get_blob_range(&key, offset, length);
        let header_length = (codec::HEADER_BYTES + size_of::<u64>() * usize::from(self.lane_count)) as u64;
        let header = codec::unwrap_bytes(&read_range(0, header_length).await?, &location)?;
        let get_end_offset = |index: u16| u64::from_le_bytes(header.as_chunks().0[usize::from(index)]);
        let (start, end) = (lane_index.checked_sub(1).map_or(0, get_end_offset), get_end_offset(lane_index));
        let group: LaneGroup = codec::decode_value(&read_range(header_length + start, end - start).await?, location)?;
        Ok(group.row_indexes.into_iter().zip(self.decode_rows(&group.rows)).collect())
    }

    fn build_segment_key(&self, segment_index: usize) -> BlobKey {
        keys::build_segment_key(self.run_id, segment_index, self.manifest.segments[segment_index].1)
    }

    fn decode_rows(&self, bytes: &Bytes) -> Vec<Row> {
        Row::decode_all(bytes, self.manifest.is_table.then_some(&self.columns))
    }
}
