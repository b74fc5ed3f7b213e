//! Excel and OpenDocument workbooks.

mod cells;
mod layout;
mod limits;
mod merges;
mod rows;
mod workbook;

use calamine::{Reader, SheetType, SheetVisible};
use paceline_engine::Result;
use paceline_job::{Problem, suggest_name};
use serde::{Deserialize, Serialize};

use self::layout::SheetLayout;
use self::merges::MergeFiller;
use self::rows::Rows;
use self::workbook::{Workbook, ZIP, open_workbook};
use super::format::Format;
use crate::batches::BatchWriter;
use crate::input::{Input, MAX_ROW_BYTES};
use crate::table::{Record, RecordContext, RowWriter, Table, header};

pub const FORMAT: Format = Format {
    name: "excel",
    extensions: &["xlsx", "xlsm", "xlsb", "xls", "ods"],
    signatures: &[ZIP, b"\xD0\xCF\x11\xE0"],
    read_rows,
};

#[derive(Serialize, Deserialize)]
struct Position<S, T> {
    sheet: S,
    table: T,
    /// The last row that was read. A sheet can only be read from its top.
    after: u64,
}

fn read_rows(input: &Input, batches: &mut BatchWriter) -> Result<()> {
    let position: Option<Position<String, Table>> = input.parse_position()?;
    if position.is_none() {
        limits::check_size_limits(input)?;
    }
    let mut workbook = open_workbook(input)?;
    let Position { sheet, table, after } = match position {
        Some(position) => position,
        None => read_header(input, &mut workbook)?,
    };
    let layout = SheetLayout::read(input, &mut workbook, &sheet).map_err(|error| input.create_corrupt_error(error))?;
    let to_error = |(row, problem)| rows::create_row_error(input, &sheet, row, problem);
    check_formula_results(input, &layout, table.header_line).map_err(to_error)?;
    let (header_line, mut merges) = (table.header_line, MergeFiller::new(&layout.merges));
    let mut writer = RowWriter::new(table, &input.settings, batches);
    let (mut rows, mut record, mut previous_line) = (Rows::open(input, &mut workbook, &sheet)?, Record::default(), 0);
    while rows.read_into(&mut record)? {
        let follows_blank_line = record.line > std::mem::replace(&mut previous_line, record.line) + 1;
        if record.line > header_line {
            merges.fill_record(&mut record);
        }
        if record.line > after {
            let context =
                RecordContext { follows_blank_line, is_hidden: layout.is_hidden(record.line), is_unterminated: false };
            writer.push_record(&record, context, || record.line, batches).map_err(to_error)?;
            if writer.is_at_resumable_position() {
                batches.flush_if_full(|| Position { sheet: &sheet, table: &writer.table, after: record.line })?;
            }
        }
    }
    writer.finish(batches).map_err(to_error)
}

/// A formula without a saved result reads as an empty cell. A header of such cells would be taken for a blank row.
fn check_formula_results(input: &Input, layout: &SheetLayout, header_line: u64) -> Result<(), (u64, Problem)> {
    let first_row = input.settings.header_row.unwrap_or(header_line.saturating_sub(1));
    let Some((&row, column)) = layout.unsaved_formulas.range(first_row..).next() else { return Ok(()) };
    let problem = Problem::new(format!("the formula in column {} has no saved result", column + 1));
    Err((row, problem.help("open the workbook in a spreadsheet program and save it")))
}

fn read_header(input: &Input, workbook: &mut Workbook) -> Result<Position<String, Table>> {
    let sheet = match &input.settings.sheet {
        Some(name) => find_sheet_by_name(input, workbook, name)?,
        None => select_default_sheet(input, workbook)?,
    };
    let table = Table::new(input, &read_sample(input, workbook, &sheet)?);
    let table = table.map_err(|(row, problem)| rows::create_row_error(input, &sheet, row, problem))?;
    Ok(Position { sheet, after: table.header_line, table })
}

fn find_sheet_by_name(input: &Input, workbook: &Workbook, requested_name: &str) -> Result<String> {
    let names = workbook.sheet_names();
    let found = names.iter().find(|name| name.trim().to_lowercase() == requested_name.trim().to_lowercase());
    let found = names.iter().find(|name| *name == requested_name).or(found);
    found.cloned().ok_or_else(|| {
        input.create_error(format_args!("has no sheet `{requested_name}`"), suggest_name(requested_name, &names))
    })
}

/// Selects the only visible non-empty sheet or, among several, the only one with the job's columns.
fn select_default_sheet(input: &Input, workbook: &mut Workbook) -> Result<String> {
    let sheets = workbook.sheets_metadata().iter();
    let visible = sheets.filter(|sheet| sheet.visible == SheetVisible::Visible && sheet.typ == SheetType::WorkSheet);
    let visible: Vec<String> = visible.map(|sheet| sheet.name.clone()).collect();
    let (mut non_empty, mut with_columns) = (Vec::new(), Vec::new());
    for name in &visible {
        let sample = read_sample(input, workbook, name)?;
        non_empty.extend((!sample.is_empty()).then_some(name));
        with_columns.extend(header::find_row_with_columns(&sample, &input.required_columns).map(|_| name));
    }
    match (non_empty.as_slice(), with_columns.as_slice(), visible.first()) {
        ([only], ..) | (_, [only], _) => Ok((*only).clone()),
        ([], _, Some(first)) => Ok(first.clone()),
        ([], _, None) => Err(input.create_error("has no visible sheet", "name one with `sheet` under [input]")),
        ([first, ..], ..) => {
            let names: Vec<String> = non_empty.iter().map(|name| format!("`{name}`")).collect();
            let message = format!("has rows on several sheets: {}", names.join(", "));
            Err(input.create_error(message, format!("choose one under [input], such as sheet = \"{first}\"")))
        }
    }
}

/// The first non-blank rows, padded to the same width as in a CSV export.
fn read_sample(input: &Input, workbook: &mut Workbook, sheet: &str) -> Result<Vec<Record>> {
    let (mut rows, mut record) = (Rows::open(input, workbook, sheet)?, Record::default());
    let (mut sample, mut size) = (Vec::new(), 0);
    while sample.len() < header::SAMPLE_ROWS && size < MAX_ROW_BYTES && rows.read_into(&mut record)? {
        if record.line >= input.settings.header_row.unwrap_or(0) && !record.is_blank() {
            size += record.get_size();
            sample.push(record.clone());
        }
    }
    let width = sample.iter().map(Record::get_width).max().unwrap_or(0);
    sample.iter_mut().for_each(|record| record.pad_to_width(width));
    Ok(sample)
}
