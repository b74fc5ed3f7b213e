//! Copies the value of a merged cell into the rows below its first.

use std::collections::BTreeMap;

use paceline_job::Cell;

use super::layout::VerticalMerge;
use crate::table::Record;

pub struct MergeFiller<'a> {
    /// The merges whose first row has not been reached.
    upcoming: &'a [VerticalMerge],
    /// For each column in a merge, the row after its last, its value, and whether that value is JSON.
    active: BTreeMap<usize, (u64, String, bool)>,
}

impl<'a> MergeFiller<'a> {
    pub fn new(merges: &'a [VerticalMerge]) -> Self {
        Self { upcoming: merges, active: BTreeMap::new() }
    }

    /// Call for each row below the header, in order. A row without values of its own stays blank.
    pub fn fill_record(&mut self, record: &mut Record) {
        if record.is_blank() {
            return;
        }
        self.active.retain(|_, (end_row, ..)| record.line < *end_row);
        for (&column, (_, text, is_json)) in &self.active {
            record.set_cell(column, if *is_json { Cell::Json(text) } else { Cell::Text(text) });
        }
        let (reached, upcoming) =
            self.upcoming.split_at(self.upcoming.partition_point(|merge| merge.rows.start <= record.line));
        for merge in reached.iter().filter(|merge| merge.rows.start == record.line && record.is_filled(merge.column)) {
            let is_json = matches!(record.get_cell(merge.column), Cell::Json(_));
            self.active.insert(merge.column, (merge.rows.end, record.get_text(merge.column).to_owned(), is_json));
        }
        self.upcoming = upcoming;
    }
}
