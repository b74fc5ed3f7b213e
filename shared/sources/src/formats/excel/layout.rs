//! Reads what calamine's cell readers omit: hidden rows, merged cells and formulas without a saved result.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use calamine::{Dimensions, Sheets};
use quick_xml::events::{BytesStart, Event};
use zip::ZipArchive;

use super::workbook::Workbook;
use crate::content::ContentReader;
use crate::input::Input;

type LayoutResult<T> = Result<T, Box<dyn Error>>;

/// Only the first unsaved formula in the table is reported, and at most titles precede it.
const MAX_UNSAVED_FORMULA_ROWS: usize = 1000;

/// Row numbers count from 1, and column indexes from 0.
#[derive(Default)]
pub struct SheetLayout {
    /// In ascending order.
    hidden_rows: Vec<Range<u64>>,
    /// The merges that span several rows, in order of their first row.
    pub merges: Vec<VerticalMerge>,
    /// The column of the first such formula in each row.
    pub unsaved_formulas: BTreeMap<u64, usize>,
}

pub struct VerticalMerge {
    pub rows: Range<u64>,
    /// The leftmost column, which holds the value.
    pub column: usize,
}

impl SheetLayout {
    pub fn read(input: &Input, workbook: &mut Workbook, sheet: &str) -> LayoutResult<Self> {
        let mut layout = Self::default();
        let open_archive = || ZipArchive::new(input.content.create_reader(0));
        match workbook {
            Sheets::Xlsx(_) => {
                let mut archive = open_archive()?;
                let path = find_xlsx_sheet_path(&mut archive, sheet)?;
                layout.scan_xlsx_sheet(open_part(&mut archive, &path)?)?;
            }
            Sheets::Ods(_) => layout.scan_ods_content(open_part(&mut open_archive()?, "content.xml")?, sheet)?,
            Sheets::Xls(workbook) => layout.add_merges(&workbook.merge_cells_by_sheet_name(sheet)?),
            Sheets::Xlsb(workbook) => layout.add_merges(&workbook.merge_cells_by_sheet_name(sheet)?),
        }
        layout.merges.retain(|merge| merge.rows.end > merge.rows.start + 1);
        layout.merges.sort_by_key(|merge| merge.rows.start);
        Ok(layout)
    }

    pub fn is_hidden(&self, row: u64) -> bool {
        let index = self.hidden_rows.partition_point(|rows| rows.end <= row);
        self.hidden_rows.get(index).is_some_and(|rows| rows.contains(&row))
    }

    fn add_hidden_rows(&mut self, rows: Range<u64>) {
        match self.hidden_rows.last_mut() {
            Some(last) if last.end == rows.start => last.end = rows.end,
            _ => self.hidden_rows.push(rows),
        }
    }

    fn add_merges(&mut self, regions: &[Dimensions]) {
        self.merges.extend(regions.iter().map(|Dimensions { start, end }| VerticalMerge {
            rows: u64::from(start.0) + 1..u64::from(end.0) + 2,
            column: start.1 as usize,
        }));
    }

    fn scan_xlsx_sheet(&mut self, xml: impl BufRead) -> LayoutResult<()> {
        let (mut row, mut column_count, mut lacks_result, mut is_string, mut is_in_value) = (0, 0, false, false, false);
        scan_xml(xml, |event| match event {
            Event::Start(tag) => match tag.local_name().as_ref() {
                "row" => {
                    (row, column_count) = (get_number(tag, "r").unwrap_or(row + 1), 0);
                    if matches!(get_attribute(tag, "hidden").as_deref(), Some("1" | "true")) {
                        self.add_hidden_rows(row..row + 1);
                    }
                }
                "c" => {
                    column_count = get_attribute(tag, "r")
                        .and_then(|cell| parse_cell_reference(&cell))
                        .map_or(column_count, |(_, column)| column)
                        + 1;
                    (lacks_result, is_string) = (false, tag.contains("\"str\""));
                }
                "f" => lacks_result = true,
                // The saved result of a string formula may be empty.
                "v" | "is" => (is_in_value, lacks_result) = (true, lacks_result && !is_string),
                "mergeCell" => self.merges.extend(get_attribute(tag, "ref").and_then(|range| parse_merge(&range))),
                _ => {}
            },
            Event::Text(_) | Event::GeneralRef(_) | Event::CData(_) if is_in_value => lacks_result = false,
            Event::End(tag) if tag.local_name().as_ref() == "c" => {
                if lacks_result && self.unsaved_formulas.len() < MAX_UNSAVED_FORMULA_ROWS {
                    self.unsaved_formulas.entry(row).or_insert(column_count.saturating_sub(1));
                }
            }
            Event::End(_) => is_in_value = false,
            _ => {}
        })
    }

    fn scan_ods_content(&mut self, xml: impl BufRead, sheet: &str) -> LayoutResult<()> {
        let (mut is_in_sheet, mut rows, mut column) = (false, 1..1, 0);
        scan_xml(xml, |event| {
            let Event::Start(tag) = event else { return };
            let get_count = |name| get_number(tag, name).unwrap_or(1);
            match tag.local_name().as_ref() {
                "table" => is_in_sheet = get_attribute(tag, "table:name").as_deref() == Some(sheet),
                "table-row" if is_in_sheet => {
                    (rows, column) = (rows.end..rows.end + get_count("table:number-rows-repeated"), 0);
                    if get_attribute(tag, "table:visibility").is_some_and(|visibility| visibility != "visible") {
                        self.add_hidden_rows(rows.clone());
                    }
                }
                "table-cell" | "covered-table-cell" if is_in_sheet => {
                    if let row_count @ 2.. = get_count("table:number-rows-spanned") {
                        self.merges.push(VerticalMerge { rows: rows.start..rows.start + row_count, column });
                    }
                    column += get_count("table:number-columns-repeated") as usize;
                }
                _ => {}
            }
        })
    }
}

fn open_part<'a>(
    archive: &'a mut ZipArchive<ContentReader>,
    path_suffix: &str,
) -> LayoutResult<impl BufRead + use<'a>> {
    let suffix = path_suffix.to_lowercase();
    let mut matches = Vec::new();
    for index in 0..archive.len() {
        let name = String::from_utf8_lossy(archive.by_index_raw(index)?.name_raw()).to_lowercase().replace('\\', "/");
        matches.extend(name.ends_with(&suffix).then_some((name.len(), index)));
    }
    // An embedded object can have a part of the same name, under a longer path.
    let (_, index) = matches.into_iter().min().ok_or_else(|| format!("{path_suffix} is missing"))?;
    Ok(BufReader::new(archive.by_index(index)?))
}

fn find_xlsx_sheet_path(archive: &mut ZipArchive<ContentReader>, sheet: &str) -> LayoutResult<String> {
    let mut find_attribute = |part: &str, (key, value): (&str, &str), result_key: &str| -> LayoutResult<String> {
        let mut result = None;
        scan_xml(open_part(archive, part)?, |event| match event {
            Event::Start(tag) if result.is_none() && get_attribute(tag, key).as_deref() == Some(value) => {
                let mut attributes = tag.attributes().flatten();
                result = attributes
                    .find(|found| found.key.local_name().as_ref() == result_key)
                    .map(|found| found.value.into_owned());
            }
            _ => {}
        })?;
        Ok(result.ok_or_else(|| format!("{part} has no entry for `{value}`"))?)
    };
    let relationship_id = find_attribute("workbook.xml", ("name", sheet), "id")?;
    let target = find_attribute("workbook.xml.rels", ("Id", &relationship_id), "Target")?;
    Ok(target.trim_start_matches(['/', '.']).to_owned())
}

/// Reports an empty element as a start and an end.
pub fn scan_xml(xml: impl BufRead, mut visit: impl FnMut(&Event<'_>)) -> LayoutResult<()> {
    let (mut reader, mut buffer) = (quick_xml::Reader::from_reader(xml), Vec::new());
    reader.config_mut().expand_empty_elements = true;
    reader.config_mut().check_end_names = false;
    loop {
        buffer.clear();
        match reader.read_event_into(&mut buffer)? {
            Event::Eof => return Ok(()),
            event => visit(&event),
        }
    }
}

fn get_attribute(tag: &BytesStart<'_>, name: &str) -> Option<String> {
    Some(quick_xml::escape::unescape(&tag.try_get_attribute(name).ok()??.value).ok()?.into_owned())
}

fn get_number(tag: &BytesStart<'_>, name: &str) -> Option<u64> {
    tag.try_get_attribute(name).ok()??.value.parse::<u32>().ok().map(u64::from)
}

/// The row number and column index of a reference such as `B7`.
fn parse_cell_reference(reference: &str) -> Option<(u64, usize)> {
    let (letters, digits) =
        reference.split_at(reference.find(|c: char| !c.is_ascii_uppercase()).filter(|length| *length <= 3)?);
    let column_number = letters.bytes().fold(0, |number, letter| number * 26 + usize::from(letter - b'A') + 1);
    Some((digits.parse::<u32>().ok()?.into(), column_number.checked_sub(1)?))
}

fn parse_merge(range: &str) -> Option<VerticalMerge> {
    let (start, end) = range.split_once(':')?;
    let ((first_row, column), (last_row, _)) = (parse_cell_reference(start)?, parse_cell_reference(end)?);
    Some(VerticalMerge { rows: first_row..last_row + 1, column })
}
