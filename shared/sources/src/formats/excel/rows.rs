//! Groups a sheet's cells into rows.

use calamine::{Data, Reader, Sheets};
use paceline_engine::{Error, Result};
use paceline_job::Problem;

use super::cells;
use super::workbook::Workbook;
use crate::input::{Input, MAX_ROW_BYTES, create_row_size_problem};
use crate::table::{MAX_WIDTH, Record};

struct SheetCell {
    /// The row and column, from 0.
    position: (u32, u32),
    value: Data,
}

type Cells<'a> = Box<dyn Iterator<Item = Result<SheetCell, calamine::Error>> + 'a>;

pub struct Rows<'a> {
    input: &'a Input,
    sheet: &'a str,
    cells: std::iter::Peekable<Cells<'a>>,
}

pub fn create_row_error(input: &Input, sheet: &str, row: u64, problem: Problem) -> Error {
    input.create_error_at(format_args!("sheet `{sheet}`, row {row}"), problem)
}

impl<'a> Rows<'a> {
    pub fn open(input: &'a Input, workbook: &'a mut Workbook, sheet: &'a str) -> Result<Self> {
        let cells = iter_sheet_cells(workbook, sheet).map_err(|error| input.create_corrupt_error(error))?;
        let filled: Cells<'a> =
            Box::new(cells.filter(|cell| !matches!(cell, Ok(SheetCell { value: Data::Empty, .. }))));
        Ok(Self { input, sheet, cells: filled.peekable() })
    }

    /// Reads the next row that has cells. False at the end.
    pub fn read_into(&mut self, record: &mut Record) -> Result<bool> {
        record.reset("");
        let mut current = None;
        let is_in = |current: Option<u32>, cell: &SheetCell| current.is_none_or(|row| cell.position.0 <= row);
        while let Some(cell) = self.cells.next_if(|cell| cell.as_ref().map_or(true, |cell| is_in(current, cell))) {
            let SheetCell { position: (row, column), value } =
                cell.map_err(|error| self.input.create_corrupt_error(error))?;
            let column = column as usize;
            if row < *current.get_or_insert(row) || !(record.get_width()..MAX_WIDTH).contains(&column) {
                return Err(self.input.create_corrupt_error("its cells are out of order"));
            }
            record.line = u64::from(row) + 1;
            record.pad_to_width(column);
            cells::push_value(record, &value);
            if record.get_size() > MAX_ROW_BYTES {
                return Err(create_row_error(self.input, self.sheet, record.line, create_row_size_problem()));
            }
        }
        Ok(current.is_some())
    }
}

/// The newer Excel formats stream. The others are in memory already.
fn iter_sheet_cells<'a>(workbook: &'a mut Workbook, sheet: &str) -> Result<Cells<'a>, calamine::Error> {
    Ok(match workbook {
        Sheets::Xlsx(workbook) => {
            let mut reader = workbook.worksheet_cells_reader(sheet)?;
            let get_pattern =
                |style: &calamine::Style| cells::parse_digit_pattern(&style.number_format.as_ref()?.format_code);
            let digit_patterns: Vec<Option<String>> = reader.styles().iter().map(get_pattern).collect();
            Box::new(std::iter::from_fn(move || reader.next_cell_with_style_id().transpose()).map(move |cell| {
                let (cell, style_id) = cell?;
                let value = Data::from(cell.get_value().clone());
                let padded = digit_patterns
                    .get(style_id)
                    .and_then(|pattern| cells::apply_digit_pattern(pattern.as_ref()?, &value));
                Ok(SheetCell { position: cell.get_position(), value: padded.map_or(value, Data::String) })
            }))
        }
        Sheets::Xlsb(workbook) => {
            let mut reader = workbook.worksheet_cells_reader(sheet)?;
            Box::new(std::iter::from_fn(move || reader.next_cell().transpose()).map(|cell| {
                let cell = cell?;
                Ok(SheetCell { position: cell.get_position(), value: cell.get_value().clone().into() })
            }))
        }
        other => {
            let range = other.worksheet_range(sheet)?;
            let (top, left) = range.start().unwrap_or_default();
            Box::new((top..).zip(range.into_rows()).flat_map(move |(row, values)| {
                (left..).zip(values).map(move |(column, value)| Ok(SheetCell { position: (row, column), value }))
            }))
        }
    })
}
