//! Reads ahead the rows that a lane opens next: its share of the input or, in a rerun, of the selected results.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use paceline_job::{Globals, Row};

use crate::model::{
    InheritedRows, RerunKind, Result, RowResult, RowStateMachine, RowStatus, RunRecord, Successor, SupersededRow,
    is_selected_for_rerun,
};
use crate::plan::Plan;
use crate::storage::{ResultReader, SegmentReader, keys, load_takeovers};

/// Bounds what the next chunk must read to restore its open rows.
const MAX_OPEN_SEGMENTS: usize = 128;
const MIN_BUFFERED_ROWS: usize = 1024;
const MIN_BUFFERED_BYTES: usize = 1 << 20;

pub(super) struct PendingRow {
    pub row_index: u64,
    pub row: Row,
    /// Its result before this rerun, or what it has inherited from an earlier run.
    pub previous_result: Option<RowResult>,
    pub superseded_by: Option<Successor>,
    /// Its own kind of rerun, from `settle --from`.
    pub resolution: Option<Box<RerunKind>>,
}

impl PendingRow {
    fn new(row_index: u64, row: Row, previous_result: Option<RowResult>) -> Self {
        Self { row_index, row, previous_result, superseded_by: None, resolution: None }
    }
}

pub(super) struct LoadedRows {
    rows: Vec<PendingRow>,
    /// The input index after the last row that was examined.
    end_index: u64,
}

/// The rows of one lane.
#[derive(Clone, Copy)]
pub(super) struct LanePartition<'a> {
    pub run: &'a RunRecord,
    pub plan: &'a Plan,
    pub segments: &'a SegmentReader<'a>,
    pub lane_index: u16,
}

#[derive(Default)]
pub(super) struct RowPrefetcher<'a> {
    /// `None` for the done and halted chains.
    partition: Option<LanePartition<'a>>,
    buffer: VecDeque<PendingRow>,
    unread: Range<u64>,
    /// Whether the run's row limit ends the lane before its last row.
    is_truncated: bool,
    is_loading: bool,
}

impl LanePartition<'_> {
    /// The segment's rows, each with its input index. They may include other lanes' rows.
    pub async fn read_rows(self, segment_index: usize) -> Result<Vec<(u64, Row)>> {
        match self.reads_lane_groups() {
            true => self.segments.read_lane_group(segment_index, self.lane_index).await,
            false => Ok(self.segments.read_segment(segment_index).await?.collect()),
        }
    }

    fn reads_lane_groups(self) -> bool {
        self.segments.manifest.has_lane_groups && !self.reads_results()
    }

    /// Whether rows are read together with their results.
    fn reads_results(self) -> bool {
        self.run.rerun_kind.is_some() || self.run.history.inherited != InheritedRows::default()
    }
}

impl<'a> RowPrefetcher<'a> {
    /// Without a key, lanes divide the input into ranges. With one, they divide it by the key's hash.
    pub fn new(partition: LanePartition<'a>, cursor: u64) -> Self {
        let LanePartition { run, plan, lane_index, .. } = partition;
        let row_count = run.row_count.unwrap_or(0);
        let get_boundary = |lane_index: u16| row_count * u64::from(lane_index) / u64::from(run.lane_count);
        let range =
            if plan.schema.has_key() { 0..row_count } else { get_boundary(lane_index)..get_boundary(lane_index + 1) };
        let first_pending_index = if run.rerun_kind.is_none() { run.history.inherited.first_pending_index } else { 0 };
        let start = range.start.max(cursor).max(first_pending_index);
        let end = range.end.min(run.row_limit.unwrap_or(row_count)).max(start);
        Self { partition: Some(partition), unread: start..end, is_truncated: end < range.end, ..Self::default() }
    }

    pub fn get_partition(&self) -> Option<LanePartition<'a>> {
        self.partition
    }

    pub fn is_exhausted(&self) -> bool {
        self.buffer.is_empty() && self.unread.is_empty()
    }

    pub fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    pub fn is_loading(&self) -> bool {
        self.is_loading
    }

    pub fn get_next_unread_index(&self) -> u64 {
        self.unread.start
    }

    pub fn pop_row(&mut self) -> Option<PendingRow> {
        self.buffer.pop_front()
    }

    /// Whether a row is buffered, or can be loaded without another having to close first.
    pub fn can_supply_rows(&self, rows: &RowStateMachine) -> bool {
        !self.buffer.is_empty() || self.is_loading || self.can_load_rows(rows)
    }

    /// Whether no load is in progress, and the buffer is small and holds fewer than `required_count` rows.
    pub fn needs_rows(&self, required_count: u64) -> bool {
        let buffered_count = self.buffer.len();
        !self.is_loading
            && buffered_count < MIN_BUFFERED_ROWS
            && (buffered_count as u64) < required_count
            && self.buffer.back().is_none_or(|last| last.row.get_size() * buffered_count < MIN_BUFFERED_BYTES)
    }

    pub fn start_loading(
        &mut self,
        rows: &RowStateMachine,
        globals: &Arc<Globals>,
    ) -> Option<impl Future<Output = Result<LoadedRows>> + use<'a>> {
        let partition = self.partition.filter(|_| self.can_load_rows(rows))?;
        self.is_loading = true;
        Some(load_rows(partition, globals.clone(), self.unread.clone()))
    }

    /// Returns the new cursor if the buffer is still empty, in which case no row before it remains to be opened.
    pub fn handle_rows_loaded(&mut self, loaded: Result<LoadedRows>) -> Result<Option<u64>> {
        self.is_loading = false;
        let LoadedRows { rows, end_index } = loaded?;
        self.buffer.extend(rows);
        self.unread.start = end_index;
        Ok(self.buffer.is_empty().then_some(end_index))
    }

    fn can_load_rows(&self, rows: &RowStateMachine) -> bool {
        let Some(partition) = self.partition.filter(|_| !self.unread.is_empty()) else { return false };
        let manifest = &partition.segments.manifest;
        let list_segments = || rows.list_open_indexes().map(|index| manifest.find_segment_index(index));
        rows.open_rows.len() < MAX_OPEN_SEGMENTS || list_segments().collect::<BTreeSet<_>>().len() < MAX_OPEN_SEGMENTS
    }
}

/// Reads from the start of `unread`, at most to the end of a segment.
async fn load_rows(partition: LanePartition<'_>, globals: Arc<Globals>, unread: Range<u64>) -> Result<LoadedRows> {
    let LanePartition { run, plan, segments, lane_index } = partition;
    let belongs_to_lane = |row_index: u64, row: &Row| {
        let is_filtered = run.lane_count == 1 || !plan.schema.has_key() || partition.reads_lane_groups();
        unread.contains(&row_index)
            && (is_filtered || plan.schema.find_lane(&globals, row_index, row, run.lane_count) == lane_index)
    };
    let segment_index = segments.manifest.find_segment_index(unread.start);
    let (mut rows, end_index): (Vec<_>, _) = if partition.reads_results() {
        let is_selected = |row_index: u64, status| match &run.rerun_kind {
            Some(kind) => is_selected_for_rerun(kind, row_index + 1, status),
            None => status == RowStatus::Pending,
        };
        let mut results =
            ResultReader::new(segments, unread.start, run.rerun_index.saturating_sub(1)).with_filter(&is_selected);
        let rows = results.read_batch().await?.into_iter().filter(|row| belongs_to_lane(row.row_index, &row.row));
        (rows.map(|row| PendingRow::new(row.row_index, row.row, row.result)).collect(), results.get_cursor())
    } else {
        let rows = partition.read_rows(segment_index).await?.into_iter();
        let rows = rows.filter(|(row_index, row)| belongs_to_lane(*row_index, row));
        let rows = rows.map(|(row_index, row)| PendingRow::new(row_index, row, None));
        (rows.collect(), segments.manifest.get_row_range(segment_index).end)
    };
    if !rows.is_empty() {
        mark_superseded_rows(partition, segment_index, &mut rows).await?;
    }
    if let (Some(RerunKind::Resolve { blob_id }), false) = (&run.rerun_kind, rows.is_empty()) {
        let key = keys::build_resolutions_key(run.id, *blob_id);
        let mut resolutions: BTreeMap<u64, RerunKind> = segments.storage.get_blob_value(&key).await?;
        rows.iter_mut().for_each(|row| row.resolution = resolutions.remove(&row.row_index).map(Box::new));
        rows.retain(|row| row.resolution.is_some());
    }
    Ok(LoadedRows { rows, end_index: end_index.min(unread.end) })
}

async fn mark_superseded_rows(
    partition: LanePartition<'_>,
    segment_index: usize,
    rows: &mut [PendingRow],
) -> Result<()> {
    let (run, storage) = (partition.run, partition.segments.storage);
    let superseded: Vec<SupersededRow> = match run.has_superseded_rows {
        true => {
            storage.get_blob_value(&keys::build_superseded_rows_key(run.id, run.rerun_index, segment_index)).await?
        }
        false => Vec::new(),
    };
    let takeovers = load_takeovers(storage, run, segment_index).await?;
    let by_row = superseded.iter().map(|row| (row.row_index, Successor::Row(row.by_index)));
    for (row_index, successor) in
        by_row.chain(takeovers.iter().map(|(index, row)| (*index, Successor::Run(row.run_id))))
    {
        if let Ok(index) = rows.binary_search_by_key(&row_index, |row| row.row_index) {
            rows[index].superseded_by = Some(successor);
        }
    }
    Ok(())
}
