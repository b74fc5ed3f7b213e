//! A row of input: the cells of a table, or a JSON object.
//!
//! Rows are delimited by bytes that never occur in UTF-8, so cells need no escaping.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;

use crate::value::is_invisible;
use crate::{json_text, trim_blank};

const CELL_END: u8 = 0xFF;
const ROW_END: u8 = 0xFE;
/// Starts a cell that holds JSON, not text.
const JSON_CELL_PREFIX: u8 = 0xFD;
/// Terminates the parse error that prefixes an invalid row.
const PARSE_ERROR_END: u8 = 0xFC;
/// Encloses the error that prefixes an invalid cell.
const CELL_ERROR_MARK: u8 = 0xFB;

/// The column that `failed.csv` adds, by which intake recognises a re-imported output file.
pub const ERROR_COLUMN: &str = "paceline_error";
/// The column that `results.csv` adds as well.
pub const STATUS_COLUMN: &str = "paceline_status";
/// Names the row of a run that a re-imported row continues.
pub const ROW_ID_COLUMN: &str = "paceline_row_id";

#[derive(Debug)]
pub struct Columns {
    names: Vec<String>,
    /// Each name as a JSON key, ready to copy.
    json_keys: Vec<Vec<u8>>,
    index_by_name: foldhash::HashMap<String, usize>,
    /// Indexes by normalized name. `None` if two columns have the same normalized name.
    index_by_normalized_name: HashMap<String, Option<usize>>,
}

impl Columns {
    pub fn new(names: Vec<String>) -> Self {
        let mut loose = HashMap::new();
        for (index, name) in names.iter().enumerate() {
            loose.entry(Self::normalize_name(name)).and_modify(|found| *found = None).or_insert(Some(index));
        }
        let key = |name: &String| format!("{}:", serde_json::Value::from(name.as_str())).into_bytes();
        let exact = names.iter().cloned().zip(0..).collect();
        Self {
            json_keys: names.iter().map(key).collect(),
            index_by_name: exact,
            index_by_normalized_name: loose,
            names,
        }
    }

    /// A name without its letter case and padding, without invisible characters, and with every kind of space as U+0020.
    pub fn normalize_name(name: &str) -> String {
        let visible = trim_blank(name).chars().filter(|character| !is_invisible(*character));
        visible
            .map(|character| if character.is_whitespace() { ' ' } else { character })
            .collect::<String>()
            .to_lowercase()
    }

    pub fn get_names(&self) -> &[String] {
        &self.names
    }

    /// Whether `name` is the column `own_name` that Paceline wrote, also if a user has tidied it, as to `Paceline Row Id`.
    pub fn is_own_name(name: &str, own_name: &str) -> bool {
        Self::normalize_name(name).replace([' ', '-'], "_") == own_name
    }

    /// The column of that name, or else the only one that differs from it just in case or padding.
    pub fn find_index(&self, name: &str) -> Option<usize> {
        self.index_by_name
            .get(name)
            .copied()
            .or_else(|| *self.index_by_normalized_name.get(&Self::normalize_name(name))?)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    Text(&'a str),
    Json(&'a str),
}

impl<'a> Cell<'a> {
    pub(crate) fn decode(bytes: &'a [u8]) -> Self {
        let text = |bytes| simdutf8::basic::from_utf8(bytes).expect("cells are encoded from UTF-8");
        match split_cell_error(bytes).1 {
            [JSON_CELL_PREFIX, json @ ..] => Cell::Json(text(json)),
            bytes => Cell::Text(text(bytes)),
        }
    }

    /// The cell as a spreadsheet would show it.
    pub fn as_text(self) -> Cow<'a, str> {
        match self {
            Cell::Json("null") => "".into(),
            Cell::Json(json) if json.starts_with('"') => {
                serde_json::from_str::<String>(json).map_or(json.into(), Cow::Owned)
            }
            Cell::Text(text) | Cell::Json(text) => text.into(),
        }
    }
}

/// Splits an encoded cell into its error, if it has one, and its value.
pub(crate) fn split_cell_error(cell: &[u8]) -> (Option<&str>, &[u8]) {
    let [CELL_ERROR_MARK, rest @ ..] = cell else { return (None, cell) };
    let end = memchr::memchr(CELL_ERROR_MARK, rest).expect("a cell error is enclosed in two marks");
    (str::from_utf8(&rest[..end]).ok(), &rest[end + 1..])
}

/// Encoded rows for one segment.
#[derive(Debug, Default, PartialEq)]
pub struct RowBuffer {
    pub bytes: Vec<u8>,
    pub row_count: u32,
}

impl RowBuffer {
    pub fn push_cell(&mut self, cell: Cell<'_>) {
        match cell {
            Cell::Text(text) => self.bytes.extend_from_slice(text.as_bytes()),
            Cell::Json(json) => {
                self.bytes.push(JSON_CELL_PREFIX);
                self.bytes.extend_from_slice(json.as_bytes());
            }
        }
        self.bytes.push(CELL_END);
    }

    /// Marks the next cell as invalid, so that a template that reads it fails with `reason`.
    pub fn push_cell_error(&mut self, reason: &str) {
        self.bytes.push(CELL_ERROR_MARK);
        self.bytes.extend_from_slice(reason.as_bytes());
        self.bytes.push(CELL_ERROR_MARK);
    }

    /// Marks the next row as invalid, so that it fails with `reason`.
    pub fn push_parse_error(&mut self, reason: &str) {
        self.bytes.extend_from_slice(reason.as_bytes());
        self.bytes.push(PARSE_ERROR_END);
    }

    pub fn end_row(&mut self) {
        self.bytes.push(ROW_END);
        self.row_count += 1;
    }

    /// Adds a row from a valid JSON object on one line.
    pub fn push_object(&mut self, json: &[u8]) {
        self.bytes.extend_from_slice(json);
        self.end_row();
    }

    pub fn push_row(&mut self, row: &Row) {
        self.bytes.extend_from_slice(&row.encoded);
        self.end_row();
    }

    /// Adds `row` without its cell at `column_index` or, if it is a JSON object, its field `name`. Returns that text.
    pub fn push_row_without_column(&mut self, row: &Row, column_index: usize, name: &str) -> String {
        let mut removed = String::new();
        if row.columns.is_some() {
            row.get_parse_error().inspect(|reason| self.push_parse_error(reason));
            for (index, cell) in row.iter_encoded_cells().enumerate() {
                match index == column_index {
                    true => removed = Cell::decode(cell).as_text().into_owned(),
                    false => self.bytes.extend(cell.iter().chain(&[CELL_END])),
                }
            }
        } else {
            self.bytes.push(b'{');
            let _validated = json_text::for_each_field(&row.encoded, |key, value| {
                if key == name {
                    return removed = Cell::Json(value).as_text().into_owned();
                }
                json_text::write_key(&mut self.bytes, &key);
                self.bytes.extend_from_slice(value.as_bytes());
            });
            self.bytes.push(b'}');
        }
        self.end_row();
        removed
    }

    pub fn append(&mut self, other: RowBuffer) {
        if self.row_count == 0 {
            *self = other;
        } else {
            self.bytes.extend_from_slice(&other.bytes);
            self.row_count += other.row_count;
        }
    }
}

#[derive(Debug, Clone)]
pub struct Row {
    /// `None` when the row is a JSON object.
    pub(crate) columns: Option<Arc<Columns>>,
    pub(crate) encoded: Bytes,
}

impl Default for Row {
    fn default() -> Self {
        Self { columns: None, encoded: Bytes::from_static(b"{}") }
    }
}

impl Row {
    /// Decodes the rows that a [`RowBuffer`] encoded.
    pub fn decode_all(bytes: &Bytes, columns: Option<&Arc<Columns>>) -> Vec<Row> {
        let mut start = 0;
        let row = |end: usize| {
            let packed = bytes.slice(std::mem::replace(&mut start, end + 1)..end);
            Row { columns: columns.cloned(), encoded: packed }
        };
        memchr::memchr_iter(ROW_END, bytes).map(row).collect()
    }

    /// A copy that does not keep its whole segment in memory.
    pub fn to_owned_copy(&self) -> Row {
        Row { columns: self.columns.clone(), encoded: Bytes::copy_from_slice(&self.encoded) }
    }

    /// A copy to which `transform` has been applied, if the row is a JSON object.
    pub fn transform_json(&self, transform: impl FnOnce(Bytes) -> Bytes) -> Row {
        let encoded = if self.columns.is_none() { transform(self.encoded.clone()) } else { self.encoded.clone() };
        Row { columns: self.columns.clone(), encoded }
    }

    /// `None` unless the row is a JSON object.
    pub fn get_json_text(&self) -> Option<&str> {
        self.columns.is_none().then(|| str::from_utf8(&self.encoded).ok()).flatten()
    }

    pub fn get_size(&self) -> usize {
        self.encoded.len()
    }

    /// Why the row could not be read, if so.
    pub fn get_parse_error(&self) -> Option<&str> {
        str::from_utf8(&self.encoded[..memchr::memchr(PARSE_ERROR_END, &self.encoded)?]).ok()
    }

    /// The column name and error of the first invalid cell.
    pub(crate) fn find_cell_error(&self) -> Option<(&str, &str)> {
        memchr::memchr(CELL_ERROR_MARK, &self.encoded)?;
        let mut cells = self.columns.as_ref()?.names.iter().zip(self.iter_encoded_cells());
        cells.find_map(|(name, cell)| Some((name.as_str(), split_cell_error(cell).0?)))
    }

    pub(crate) fn iter_encoded_cells(&self) -> impl Iterator<Item = &[u8]> {
        let cells = &self.encoded[memchr::memchr(PARSE_ERROR_END, &self.encoded).map_or(0, |end| end + 1)..];
        let mut start = 0;
        memchr::memchr_iter(CELL_END, cells).map(move |end| &cells[std::mem::replace(&mut start, end + 1)..end])
    }

    /// The row's cells under `columns`, which for a JSON row are the keys of the whole input.
    pub fn collect_table_cells<'a>(&'a self, columns: &Columns, cells: &mut Vec<Cell<'a>>) {
        if self.columns.is_some() {
            return cells.extend(self.iter_encoded_cells().map(Cell::decode));
        }
        let first = cells.len();
        cells.resize(first + columns.names.len(), Cell::Text(""));
        let _validated = json_text::for_each_field(&self.encoded, |key, value| {
            if let Some(index) = columns.index_by_name.get(key.as_ref()) {
                cells[first + index] = Cell::Json(value);
            }
        });
    }

    /// The usual case, in one pass. Fails if a cell is not plain text, or has no column.
    fn write_unescaped_json(&self, columns: &Columns, out: &mut Vec<u8>) -> Option<()> {
        static IS_SPECIAL: [bool; 256] = {
            let (mut table, mut byte) = ([true; 256], b' ');
            while byte < CELL_ERROR_MARK {
                (table[byte as usize], byte) = (byte == b'"' || byte == b'\\', byte + 1);
            }
            table
        };
        out.reserve(self.encoded.len() + 16 * columns.json_keys.len());
        let (mut rest, mut keys, mut separator) = (&self.encoded[..], columns.json_keys.iter(), b'{');
        while let Some(length) = rest.iter().position(|byte| IS_SPECIAL[usize::from(*byte)]) {
            out.push(std::mem::replace(&mut separator, b','));
            out.extend_from_slice(keys.next().filter(|_| rest[length] == CELL_END)?);
            out.push(b'"');
            out.extend_from_slice(&rest[..length]);
            out.push(b'"');
            rest = &rest[length + 1..];
        }
        (separator == b',').then(|| out.push(b'}'))
    }

    /// Like [`Self::write_json`], with the field `paceline_row_id` added.
    pub fn write_json_with_id(&self, out: &mut Vec<u8>, row_id: impl std::fmt::Display) {
        self.write_json(out);
        out.pop();
        out.truncate(out.trim_ascii_end().len());
        json_text::write_key(out, ROW_ID_COLUMN);
        json_text::write_str(out, &row_id.to_string());
        out.push(b'}');
    }

    pub fn write_json(&self, out: &mut Vec<u8>) {
        let Some(columns) = &self.columns else { return out.extend_from_slice(&self.encoded) };
        let start = out.len();
        if self.write_unescaped_json(columns, out).is_some() {
            return;
        }
        out.truncate(start);
        out.push(b'{');
        for (index, cell) in self.iter_encoded_cells().enumerate() {
            json_text::write_comma(out);
            match columns.json_keys.get(index) {
                Some(key) => out.extend_from_slice(key),
                None => out.extend_from_slice(format!("\"extra_{}\":", index + 1).as_bytes()),
            }
            match Cell::decode(cell) {
                Cell::Text(text) => json_text::write_str(out, text),
                Cell::Json(json) => out.extend_from_slice(json.as_bytes()),
            }
        }
        out.push(b'}');
    }
}
