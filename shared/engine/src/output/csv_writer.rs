//! CSV that Excel opens correctly, and in which no cell is evaluated as a formula.

use std::borrow::Cow;

use paceline_job::needs_formula_guard;

/// Tells Excel that the file is UTF-8.
pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Written by hand because the `csv` crate quotes only for its own delimiter, and spreadsheets split at others too.
pub(super) struct CsvWriter {
    buffer: Vec<u8>,
    delimiter: u8,
}

impl CsvWriter {
    pub fn new(buffer: Vec<u8>, delimiter: u8) -> Self {
        Self { buffer, delimiter }
    }

    /// Prefixes an apostrophe to text that could start a formula. Intake removes it when the file is re-imported.
    pub fn write_cell(&mut self, text: &str) {
        let text: Cow<'_, str> = if needs_formula_guard(text) { format!("'{text}").into() } else { text.into() };
        if text.bytes().any(|byte| matches!(byte, b',' | b';' | b'"' | ..b' ')) {
            self.buffer.extend_from_slice(format!("\"{}\"", text.replace('"', "\"\"")).as_bytes());
        } else {
            self.buffer.extend_from_slice(text.as_bytes());
        }
        self.buffer.push(self.delimiter);
    }

    /// The row must have a cell.
    pub fn end_row(&mut self) {
        self.buffer.pop();
        self.buffer.extend_from_slice(b"\r\n");
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.buffer
    }
}
