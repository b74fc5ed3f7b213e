//! Splits rows into batches. Boundaries depend only on the rows, so a resumed read produces the same batches.

use indexmap::IndexSet;
use paceline_engine::Result;
use paceline_engine::ports::{OmittedRows, RowBatch, SEGMENT_BYTES, SEGMENT_ROWS};
use paceline_job::{Problem, RowBuffer};
use serde::Serialize;

use crate::channel::{Sender, create_cancelled_error};
use crate::input::Input;

pub struct BatchWriter {
    pub rows: RowBuffer,
    /// A table's header, or the keys of the JSON rows in the current batch.
    pub columns: IndexSet<String>,
    pub ambiguous_decimal_separator: bool,
    pub is_text_only: bool,
    is_table: bool,
    omitted_rows: Vec<OmittedRows>,
    /// How many more bytes of rows the input may expand to, and the error beyond that.
    expansion_budget: (u64, Problem),
    sender: Sender,
}

impl BatchWriter {
    pub fn new(sender: Sender, input: &Input) -> Self {
        Self {
            rows: RowBuffer::default(),
            columns: IndexSet::new(),
            ambiguous_decimal_separator: false,
            is_text_only: false,
            is_table: false,
            omitted_rows: Vec::new(),
            expansion_budget: (input.get_max_expanded_size(), input.create_expansion_problem()),
            sender,
        }
    }

    pub fn start_table(&mut self, names: &[String]) {
        (self.is_table, self.columns) = (true, names.iter().cloned().collect());
    }

    pub fn record_omitted_row(&mut self, reason: &str, line: u64) {
        match self.omitted_rows.last_mut() {
            Some(last) if last.reason == reason && *last.lines.end() + 1 == line => {
                last.lines = *last.lines.start()..=line
            }
            _ => self.omitted_rows.push(OmittedRows { reason: reason.to_owned(), lines: line..=line }),
        }
    }

    /// Call after each row. `position` is where the next one starts.
    pub fn flush_if_full<P: Serialize>(&mut self, position: impl FnOnce() -> P) -> Result<()> {
        if self.rows.row_count < SEGMENT_ROWS && self.rows.bytes.len() < SEGMENT_BYTES {
            return Ok(());
        }
        let capacity = self.rows.bytes.len().min(SEGMENT_BYTES);
        self.send_batch(Some(serde_json::to_string(&position()).expect("positions serialize")))?;
        self.rows.bytes.reserve(capacity + capacity / 8);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.send_batch(None)
    }

    fn send_batch(&mut self, position: Option<String>) -> Result<()> {
        let (remaining_bytes, problem) = &mut self.expansion_budget;
        *remaining_bytes = remaining_bytes.checked_sub(self.rows.bytes.len() as u64).ok_or_else(|| problem.clone())?;
        let columns = if self.is_table { self.columns.clone() } else { std::mem::take(&mut self.columns) };
        let (rows, columns) = (std::mem::take(&mut self.rows), columns.into_iter().collect());
        let batch = RowBatch {
            rows,
            columns,
            is_table: self.is_table,
            ambiguous_decimal_separator: self.ambiguous_decimal_separator,
            is_text_only: self.is_text_only,
            position,
            omitted_rows: std::mem::take(&mut self.omitted_rows),
        };
        Ok(self.sender.blocking_send(Ok(batch)).map_err(|_| create_cancelled_error())?)
    }
}
