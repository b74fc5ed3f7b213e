//! Intake's state while it reads, and the index of the input's segments once it has finished.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use super::time::Timestamp;

const MAX_OMITTED_RANGES: usize = 10;
/// A JSON input with more keys is sparse if its CSV form would have this many empty cells for each byte of data.
const MAX_DENSE_COLUMNS: usize = 256;
const MAX_CELLS_PER_BYTE: u64 = 4;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub row_count: u64,
    pub columns: Vec<String>,
    pub is_table: bool,
    /// Each segment's first row index, and the lease epoch that wrote it.
    pub segments: Vec<(u64, u64)>,
    /// Chained over the segments.
    pub content_hash: [u8; 32],
    /// Where the reader resumes. `None` before the first batch and after the last.
    pub position: Option<String>,
    pub pagination: PaginationState,
    pub ambiguous_decimal_separator: bool,
    /// The encoded size of all rows.
    #[serde(default)]
    pub row_bytes: u64,
    /// Whether each segment also has its rows grouped by lane.
    #[serde(default)]
    pub has_lane_groups: bool,
    /// Whether every cell is text, as in a CSV file.
    #[serde(default)]
    pub is_text_only: bool,
    #[serde(default)]
    pub omissions: Vec<Omission>,
    /// The sorted indexes of the segments that have a blob of re-imported row ids.
    #[serde(default)]
    pub row_id_segments: Vec<usize>,
    /// Of the job's secrets at intake. `None` if its requests may also depend on `run` values.
    #[serde(default)]
    pub secrets_hash: Option<u64>,
}

/// The input rows that intake left out for one reason. The field names are part of the user interface.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Omission {
    pub reason: String,
    pub rows: u64,
    /// The first and last line of each of the first `MAX_OMITTED_RANGES` ranges.
    pub lines: Vec<(u64, u64)>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct PaginationState {
    pub page_count: u64,
    pub visited_position_hashes: BTreeSet<u64>,
    pub last_page_hash: u64,
    pub failed_attempt_count: u32,
    pub retry_at: Timestamp,
    /// When the current page's attempts were exhausted by service errors.
    #[serde(default)]
    pub outage_started_at: Option<Timestamp>,
}

impl Manifest {
    pub fn record_omission(&mut self, reason: String, lines: RangeInclusive<u64>) {
        let omission = match self.omissions.iter().position(|omission| omission.reason == reason) {
            Some(index) => &mut self.omissions[index],
            None => self.omissions.push_mut(Omission { reason, rows: 0, lines: Vec::new() }),
        };
        let (first, last) = lines.into_inner();
        omission.rows += last - first + 1;
        match omission.lines.last_mut() {
            Some((_, previous_last)) if *previous_last + 1 == first => *previous_last = last,
            _ => omission.lines.push((first, last)),
        }
        omission.lines.truncate(MAX_OMITTED_RANGES);
    }

    /// Whether a CSV file with a column for each key would be out of proportion to the data.
    pub fn is_sparse(&self) -> bool {
        let cell_count = self.columns.len() as u64 * self.row_count;
        !self.is_table
            && self.columns.len() > MAX_DENSE_COLUMNS
            && (1..cell_count / MAX_CELLS_PER_BYTE).contains(&self.row_bytes)
    }

    /// The index of the segment that holds `row_index`.
    pub fn find_segment_index(&self, row_index: u64) -> usize {
        self.segments.partition_point(|(first_row, _)| *first_row <= row_index) - 1
    }

    pub fn get_row_range(&self, segment_index: usize) -> Range<u64> {
        let end = self.segments.get(segment_index + 1).map_or(self.row_count, |(first_row, _)| *first_row);
        self.segments[segment_index].0..end
    }
}
