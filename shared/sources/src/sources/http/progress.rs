//! What earlier pages contained, by which a list that shifts, repeats or ends early is detected.

use std::collections::HashSet;

use paceline_job::{Value, json};
use serde::{Deserialize, Serialize};

/// The rows at the end of a page that the next one is compared with. They are stored in every position.
const MAX_COMPARED_ROWS: usize = 200;
/// Marks a position that has a [`Progress`]. Any other position is a bare cursor.
const CURSOR_KEY: &str = "paceline_cursor";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    /// `None` if the read began at a bare cursor, or did not begin at the start of the list.
    row_count: Option<u64>,
    /// The lowest total that a page has reported.
    total: Option<u64>,
    last_row_hashes: Vec<u64>,
    /// The cursor at the last page whose number is a power of two, which any cycle returns to (Brent's algorithm).
    checkpoint_hash: Option<u64>,
}

fn hash_value(value: &Value) -> u64 {
    let hash = blake3::hash(&json::to_bytes(value).unwrap_or_default());
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

impl Progress {
    /// `skipped_count` is the number of rows before the first page, if it is known.
    pub fn at_start(skipped_count: Option<u64>) -> Self {
        Self { row_count: skipped_count, ..Self::default() }
    }

    /// Splits a stored position into its cursor and its progress.
    pub fn decode_position(position: Value) -> (Value, Self) {
        let Some(cursor) = position.get_attr(CURSOR_KEY).ok().filter(|cursor| !cursor.is_undefined()) else {
            return (position, Self::default());
        };
        let progress = position.get_attr("progress").ok().and_then(|progress| json::to_bytes(&progress).ok());
        (cursor, progress.and_then(|progress| serde_json::from_slice(&progress).ok()).unwrap_or_default())
    }

    pub fn encode_position(mut self, cursor: Value, page_index: u64) -> Result<Value, String> {
        let cursor_hash = Some(hash_value(&cursor));
        if cursor_hash == self.checkpoint_hash {
            return Err(
                "repeated cursor: it leads back to an earlier page; check the expression for the next page".into()
            );
        }
        if (page_index + 1).is_power_of_two() {
            self.checkpoint_hash = cursor_hash;
        }
        let progress = json::read_value(&serde_json::to_vec(&self).expect("numbers serialize").into());
        Ok(Value::from_pairs([(CURSOR_KEY, cursor), ("progress", progress)]))
    }

    /// Fails if `rows` repeats a row of the previous page.
    pub fn check_overlap(&mut self, rows: &[Value]) -> Result<(), String> {
        let hashes: Vec<u64> = rows.iter().map(hash_value).collect();
        let previous: HashSet<u64> = self.last_row_hashes.iter().copied().collect();
        // Plain values, and rows that repeat within a page, may be equal without being the same record.
        let has_identities = rows.iter().all(|row| row.as_object().is_some())
            && hashes.iter().collect::<HashSet<_>>().len() == hashes.len();
        self.last_row_hashes =
            hashes.iter().copied().rev().take(if has_identities { MAX_COMPARED_ROWS } else { 0 }).collect();
        match hashes.iter().filter(|hash| has_identities && previous.contains(hash)).count() {
            0 => Ok(()),
            count if count == previous.len() && count > 1 => Err(
                "repeated page: it has the same rows as the one before; check that the API reads the paging parameter"
                    .into(),
            ),
            count => Err(format!(
                "{count} of its rows were on the previous page, so the list changed or has no stable order; \
                 run the job again, sort the list by a fixed key, or set allow_repeats = true"
            )),
        }
    }

    /// Counts a page. With `is_offset_based` pagination, a deletion shifts an unread row onto a page that was read.
    pub fn add_page(&mut self, page_row_count: u64, total: Option<u64>, is_offset_based: bool) -> Result<(), String> {
        let is_first = self.row_count == Some(0);
        self.row_count = self.row_count.map(|count| count + page_row_count);
        // Some APIs call a page's own length its total, or report 0 past the end.
        let Some(total) = total.filter(|total| *total > page_row_count && (page_row_count > 0 || is_first)) else {
            return Ok(());
        };
        if let Some(earlier) = self.total.filter(|earlier| is_offset_based && total < *earlier) {
            return Err(format!(
                "the list's total fell from {earlier} to {total} during the read, so rows may be missing; run the job again"
            ));
        }
        self.total = Some(self.total.map_or(total, |earlier| earlier.min(total)));
        Ok(())
    }

    /// Call after the last page. `hint` is the likely fix for the pagination strategy.
    pub fn check_complete(&self, hint: &str) -> Result<(), String> {
        match (self.row_count, self.total) {
            (Some(count), Some(total)) if count < total => Err(format!(
                "the list ends after {count} rows, but its total is {total}; {hint}, or set total = \"none\" if that is not its length"
            )),
            _ => Ok(()),
        }
    }
}
