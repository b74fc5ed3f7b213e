//! Identifies rows. The rows of every run are identified by the present job, so a `key` may be added or changed.

use std::sync::Arc;

use paceline_job::{Globals, Row};
use twox_hash::XxHash64;

use crate::model::{RowResult, RunRecord};
use crate::plan::{Plan, RowEvaluator};
use crate::storage::SegmentReader;

/// A row in an index file.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct IndexEntry {
    /// The hash of the row's key or, if it has none, of its first request.
    pub identity: u64,
    /// These two tell apart the rows that share an identity.
    pub request_hash: u32,
    pub cells_hash: u32,
    /// An index into the matcher's list of runs.
    pub run_ordinal: u32,
    pub row_index: u32,
    pub origin: u64,
    /// Whether its run has recorded anything about the row.
    pub has_result: bool,
    /// Whether a request that is not naturally idempotent has succeeded or is in doubt.
    pub has_effect: bool,
    /// For a row of the input: `origin` is the location of the row that its `paceline_row_id` names.
    pub is_linked: bool,
}

impl IndexEntry {
    pub fn encode(self) -> [u64; 4] {
        let flags = u32::from(self.has_result) | u32::from(self.has_effect) << 1 | u32::from(self.is_linked) << 2;
        let hashes = join_words(self.request_hash, self.cells_hash);
        [self.identity, hashes, join_words(self.run_ordinal << 8 | flags, self.row_index), self.origin]
    }

    pub fn decode([identity, hashes, location, origin]: [u64; 4]) -> Self {
        let ((request_hash, cells_hash), (ordinal_and_flags, row_index)) = (split_word(hashes), split_word(location));
        let [has_result, has_effect, is_linked] = [1, 2, 4].map(|flag| ordinal_and_flags & flag != 0);
        let run_ordinal = ordinal_and_flags >> 8;
        Self { identity, request_hash, cells_hash, run_ordinal, row_index, origin, has_result, has_effect, is_linked }
    }

    pub fn get_location(&self) -> u64 {
        join_words(self.run_ordinal, self.row_index)
    }
}

pub(super) fn join_words(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

pub(super) fn split_word(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

pub(super) fn get_origin(run: &RunRecord, row_index: u64, result: Option<&RowResult>) -> u64 {
    let create_origin = || join_words(XxHash64::oneshot(0, run.id.as_bytes()) as u32, row_index as u32);
    result.and_then(|result| result.lineage.as_ref()).map_or_else(create_origin, |lineage| lineage.origin)
}

pub(super) struct RowIdentifier<'a> {
    plan: &'a Plan,
    globals: Arc<Globals>,
    segments: &'a SegmentReader<'a>,
}

impl<'a> RowIdentifier<'a> {
    /// `run` is the run that is being matched, and `segments` are those of the rows to identify.
    pub fn new(plan: &'a Plan, run: &RunRecord, segments: &'a SegmentReader<'a>) -> Self {
        let mut globals = run.build_neutral_globals(&plan.secrets);
        Arc::make_mut(&mut globals).ambiguous_decimal_separator = segments.manifest.ambiguous_decimal_separator;
        Self { plan, globals, segments }
    }

    /// `None` if the row has neither a key nor a request.
    pub fn identify_row(&self, row_index: u64, row: &Row, result: Option<&RowResult>) -> Option<IndexEntry> {
        // An earlier row may lack a column that the job uses now.
        let find_recorded_hash = || result?.requests.first()?.request_hash;
        let request_hash =
            RowEvaluator::new(self.plan, &self.globals, 0, row, None).hash_first_request().or_else(find_recorded_hash);
        let key = self.plan.schema.render_key(&self.globals, row_index + 1, row).unwrap_or_default();
        Some(IndexEntry {
            identity: key.map(|key| XxHash64::oneshot(1, key.as_bytes())).or(request_hash)?,
            request_hash: request_hash.unwrap_or(0) as u32,
            cells_hash: self.segments.hash_cells(row) as u32,
            row_index: row_index as u32,
            ..IndexEntry::default()
        })
    }
}
