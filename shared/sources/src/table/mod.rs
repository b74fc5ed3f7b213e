//! The header and the row validation that CSV files and workbooks share.

mod damaged_cells;
pub mod header;
pub mod names;
mod record;
mod row_writer;

use paceline_job::{Columns, ERROR_COLUMN, Problem, ROW_ID_COLUMN, STATUS_COLUMN, strip_formula_guard};
use serde::{Deserialize, Serialize};

pub use record::Record;
pub use row_writer::{RecordContext, RowWriter};

use crate::input::Input;

/// The most cells in a row, as in Excel.
pub const MAX_WIDTH: usize = 16_384;
/// Labels of total rows, excluding words that are also common names.
#[rustfmt::skip]
const TOTAL_LABELS: &[&str] = &[
    "total", "totals", "subtotal", "grand total", "sum",
    "summe", "gesamt", "gesamtsumme", "gesamtergebnis", "zwischensumme", "ergebnis",
    "total général", "sous-total", "total general", "total geral", "totale", "totale complessivo",
    "totaal", "eindtotaal", "subtotaal", "totalt", "razem", "Итого", "合计", "总计", "合計", "総計", "합계",
];

/// Why a row is invalid, and how to fix it.
type RowError = (String, &'static str);

/// Stored in the positions of CSV files and workbooks.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Table {
    pub names: Vec<String>,
    /// The header's line. 0 if there is none.
    pub header_line: u64,
    /// The raw header cells, for detecting a repeated header.
    written: Vec<String>,
    /// The cell index of each name.
    kept: Vec<usize>,
    /// Columns with no name and nothing in them, which spreadsheets leave around a table.
    margins: Vec<usize>,
    width: usize,
    /// The file is a failed.csv or results.csv that is re-imported.
    is_own_output: bool,
    /// The cell indexes of the columns that hold long integers, in ascending order.
    #[serde(default)]
    identifier_columns: Vec<usize>,
    #[serde(default)]
    statistics: RowStatistics,
}

/// The shape of the rows so far, against which a truncated row or a footer stands out.
#[derive(Debug, Default, Serialize, Deserialize)]
struct RowStatistics {
    row_count: u64,
    /// Rows with fewer cells than the header.
    short_count: u64,
    sparse_count: u64,
    after_blank_count: u64,
}

impl Table {
    /// Derives the columns from the first non-blank rows. An error includes its line number.
    pub fn new(input: &Input, sample: &[Record]) -> Result<Self, (u64, Problem)> {
        let index = match input.settings.header_row {
            None | Some(0) if sample.is_empty() => return Ok(Self::default()),
            None => header::find_header_index(sample, &input.required_columns)?,
            Some(0) => {
                let width = sample.iter().map(Record::get_width).max().unwrap_or(0);
                let names = names::make_unique_names(&vec![""; width]);
                let identifier_columns =
                    (0..width).filter(|index| damaged_cells::is_identifier_column("", *index, sample)).collect();
                return Ok(Self { names, kept: (0..width).collect(), width, identifier_columns, ..Self::default() });
            }
            Some(line) => sample.iter().position(|record| record.line == line).ok_or_else(|| {
                (line, Problem::new("there is no header here").help("correct `header_row` under [input]"))
            })?,
        };
        Ok(Self::from_header(&sample[index], &sample[index + 1..], &input.required_columns))
    }

    fn from_header(header: &Record, rows: &[Record], required_columns: &[String]) -> Self {
        let is_empty = |index: usize| !header.is_filled(index) && !rows.iter().any(|row| row.is_filled(index));
        // Some programs end every row but the header with a delimiter.
        let narrowest = rows.iter().map(Record::get_width).min().unwrap_or(0);
        let width = header.get_width() + (header.get_width()..narrowest).take_while(|index| is_empty(*index)).count();
        let is_own_output = header.iter_texts().any(|name| equals_word_ignoring_case_and_spaces(ERROR_COLUMN, name));
        let written = (0..width).map(|index| header.get_text(index));
        let written: Vec<&str> =
            written.map(|name| if is_own_output { strip_formula_guard(name) } else { name }).collect();

        let mut table = Self { header_line: header.line, width, is_own_output, ..Self::default() };
        table.written = header.iter_texts().map(str::to_owned).collect();
        for (index, name) in names::make_unique_names(&written).into_iter().enumerate() {
            if is_empty(index) && !required_columns.iter().any(|column| Columns::normalize_name(column) == name) {
                table.margins.push(index);
            } else if !(is_own_output
                && [ERROR_COLUMN, STATUS_COLUMN]
                    .iter()
                    .any(|own| equals_word_ignoring_case_and_spaces(own, written[index])))
            {
                table
                    .identifier_columns
                    .extend(damaged_cells::is_identifier_column(&name, index, rows).then_some(index));
                table.kept.push(index);
                table.names.push(name);
            }
        }
        table
    }

    /// A failed.csv may lack the rows that identified the column, so the row's earlier error counts too.
    fn is_identifier_cell(&self, record: &Record, index: usize) -> bool {
        let has_identifier_name =
            || self.written.get(index).is_some_and(|name| damaged_cells::is_identifier_name(name));
        self.identifier_columns.binary_search(&index).is_ok()
            && (!damaged_cells::has_short_mantissa(record.get_text(index)) || has_identifier_name())
            || self.is_own_output && record.iter_texts().any(|text| text.contains(damaged_cells::LOST_DIGITS))
    }

    /// False for a row that a user has added to a failed.csv, which has no id.
    fn is_written_by_paceline(&self, record: &Record) -> bool {
        let id_index = self.written.iter().rposition(|name| equals_word_ignoring_case_and_spaces(ROW_ID_COLUMN, name));
        self.is_own_output && id_index.is_none_or(|index| record.is_filled(index))
    }

    fn is_row_marked_as_sent(&self, record: &Record) -> bool {
        let status = || self.written.iter().rposition(|name| equals_word_ignoring_case_and_spaces(STATUS_COLUMN, name));
        self.is_own_output
            && status().is_some_and(|index| {
                ["ok", "in_doubt"].iter().any(|sent| equals_word_ignoring_case_and_spaces(sent, record.get_text(index)))
            })
    }

    /// Whether the row has a label such as "Total" at `first`, and then gaps or only figures.
    fn is_total_row(&self, record: &Record, first: usize) -> bool {
        let label = record.get_text(first).trim_ascii();
        let label = label.strip_suffix(':').unwrap_or(label);
        let others = || self.kept.iter().copied().filter(|index| *index != first);
        TOTAL_LABELS.iter().any(|known| label.eq_ignore_ascii_case(known))
            && !self.is_written_by_paceline(record)
            && others().next().is_some()
            && (others().any(|index| !record.is_filled(index))
                || !others().any(|index| record.get_text(index).contains(char::is_alphabetic)))
    }

    fn find_row_error(&self, record: &Record) -> Option<RowError> {
        if record.get_width() > self.width {
            let row_error = format!("this row has {} cells, but the table is {} wide", record.get_width(), self.width);
            return Some((
                row_error,
                "name every column, quote cells that hold the delimiter, or set `delimiter` or `header_row`",
            ));
        }
        if let Some(index) = self.margins.iter().find(|index| record.is_filled(**index)) {
            return Some((
                format!("this row has a value in column {}, which has no name", index + 1),
                "name the column",
            ));
        }
        // Files that were joined keep their headers, and their byte order marks.
        let texts = record.iter_texts().map(|text| text.strip_prefix("\u{FEFF}").unwrap_or(text));
        let is_header = self.names.len() > 1 && texts.eq(self.written.iter().map(String::as_str));
        is_header.then(|| ("this row repeats the header".into(), "remove it"))
    }
}

/// Whether `text` equals `word`, ignoring case, padding, and spaces in place of underscores.
pub fn equals_word_ignoring_case_and_spaces(word: &str, text: &str) -> bool {
    text.trim().chars().map(|c| if c == ' ' { '_' } else { c.to_ascii_lowercase() }).eq(word.chars())
}
