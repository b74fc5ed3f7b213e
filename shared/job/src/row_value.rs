//! A table row as a template value.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use minijinja::value::{Enumerator, Object, Value};

use crate::json_reader::read_value;
use crate::row::split_cell_error;
use crate::{Cell, Row, create_invalid_value};

/// A cell below this index is found by scanning, which is faster than building the index for a few lookups.
const MAX_SCANNED_CELLS: usize = 32;

#[derive(Debug)]
pub(crate) struct RowValue {
    row: Row,
    cell_ranges: OnceLock<Vec<Range<usize>>>,
    ignores_cell_errors: bool,
    /// The template being evaluated, in upper case. A cell with an error code that occurs in it reads as text.
    template_source: String,
}

impl RowValue {
    pub fn new(row: Row) -> Self {
        Self { row, cell_ranges: OnceLock::new(), ignores_cell_errors: false, template_source: String::new() }
    }

    /// The same row with invalid cells readable as their text.
    pub fn ignore_cell_errors(&self) -> Self {
        Self { ignores_cell_errors: true, ..Self::new(self.row.clone()) }
    }

    /// The same row with the error codes that `source` names readable as text. `None` if it has no invalid cell.
    pub fn allow_named_error_codes(&self, source: &str) -> Option<Self> {
        self.row.find_cell_error().filter(|_| !self.ignores_cell_errors)?;
        Some(Self { template_source: source.to_ascii_uppercase(), ..Self::new(self.row.clone()) })
    }

    pub fn write_json(&self, out: &mut Vec<u8>) -> Result<(), String> {
        if let Some((column, reason)) = self.row.find_cell_error().filter(|_| !self.ignores_cell_errors) {
            return Err(format!("column `{column}`: {reason}"));
        }
        self.row.write_json(out);
        Ok(())
    }

    fn get_encoded_cell(&self, index: usize) -> Option<&[u8]> {
        if index < MAX_SCANNED_CELLS {
            return self.row.iter_encoded_cells().nth(index);
        }
        let get_range = |cell: &[u8]| {
            let start = cell.as_ptr().addr() - self.row.encoded.as_ptr().addr();
            start..start + cell.len()
        };
        let ranges = self.cell_ranges.get_or_init(|| self.row.iter_encoded_cells().map(get_range).collect());
        Some(&self.row.encoded[ranges.get(index)?.clone()])
    }
}

impl Object for RowValue {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        let (error, cell) = split_cell_error(self.get_encoded_cell(self.row.columns.as_ref()?.find_index(key)?)?);
        Some(match (error, Cell::decode(cell)) {
            (Some(_), Cell::Text(code)) if code.starts_with('#') && self.template_source.contains(code) => code.into(),
            (Some(reason), _) if !self.ignores_cell_errors => create_invalid_value(reason),
            (_, Cell::Text(text)) => Value::from(text),
            (_, Cell::Json(json)) => read_value(&self.row.encoded.slice_ref(json.as_bytes())),
        })
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let names = self.row.columns.iter().flat_map(|columns| columns.get_names());
        Enumerator::Values(names.map(|name| Value::from(name.as_str())).collect())
    }
}

impl Row {
    pub fn into_value(self) -> Value {
        if self.columns.is_some() { Value::from_object(RowValue::new(self)) } else { read_value(&self.encoded) }
    }
}
