//! The cells of one line of a table, in buffers that are reused for each line.

use std::ops::Range;

use paceline_job::Cell;

#[derive(Debug, Clone, Default)]
pub struct Record {
    /// Its line or row in the file, from 1. For CSV, set only in the header sample and in footers.
    pub line: u64,
    text: String,
    /// Each cell's byte range in `text`, and whether it is JSON.
    cells: Vec<(Range<usize>, bool)>,
}

impl Record {
    /// Starts again, with `text` to take cells from.
    pub fn reset(&mut self, text: &str) {
        self.cells.clear();
        self.text.clear();
        self.text.push_str(text);
    }

    pub fn push_range(&mut self, range: Range<usize>) {
        self.cells.push((range, false));
    }

    pub fn push_cell(&mut self, cell: Cell<'_>) {
        let (Cell::Text(text) | Cell::Json(text), start) = (cell, self.text.len());
        self.text.push_str(text);
        self.cells.push((start..self.text.len(), matches!(cell, Cell::Json(_))));
    }

    pub fn set_cell(&mut self, index: usize, cell: Cell<'_>) {
        self.pad_to_width(index + 1);
        self.push_cell(cell);
        self.cells.swap_remove(index);
    }

    pub fn clone_with_line(&self, line: u64) -> Self {
        Self { line, ..self.clone() }
    }

    /// Adds empty cells up to `width`.
    pub fn pad_to_width(&mut self, width: usize) {
        self.cells.resize(width.max(self.cells.len()), (0..0, false));
    }

    pub fn get_width(&self) -> usize {
        self.cells.len()
    }

    pub fn get_size(&self) -> usize {
        self.text.len()
    }

    /// Empty past the last cell.
    pub fn get_cell(&self, index: usize) -> Cell<'_> {
        match self.cells.get(index) {
            Some((range, true)) => Cell::Json(&self.text[range.clone()]),
            Some((range, false)) => Cell::Text(&self.text[range.clone()]),
            None => Cell::Text(""),
        }
    }

    pub fn get_text(&self, index: usize) -> &str {
        let (Cell::Text(text) | Cell::Json(text)) = self.get_cell(index);
        text
    }

    pub fn iter_texts(&self) -> impl Iterator<Item = &str> {
        (0..self.get_width()).map(|index| self.get_text(index))
    }

    pub fn is_filled(&self, index: usize) -> bool {
        let text = self.get_text(index);
        text.as_bytes().first().is_some_and(u8::is_ascii_graphic) || !text.trim_start().is_empty()
    }

    /// The indexes of the cells that hold more than spaces.
    pub fn iter_filled_indexes(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.get_width()).filter(|index| self.is_filled(*index))
    }

    pub fn is_blank(&self) -> bool {
        self.iter_filled_indexes().next().is_none()
    }
}
