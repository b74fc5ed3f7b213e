//! Checks a workbook's decompressed size before calamine opens it, because a small archive can expand without bound.

use std::io::{self, BufReader, Read};

use paceline_engine::Result;
use quick_xml::events::{BytesStart, Event};

use super::layout::scan_xml;
use super::workbook::ZIP;
use crate::input::{Input, MAX_ROW_BYTES, UNLIMITED_BYTES};

/// Sheets stream, but must be read from the top within one invocation. Pictures are only checked.
const STREAMED: [&str; 4] = ["xl/worksheets/", "content.xml", "xl/media/", "pictures/"];
const MAX_STREAMED_BYTES: u64 = 2 << 30;
/// The other parts are held in memory, as are the cells of an .ods or .xls.
const MAX_BUFFERED_BYTES: u64 = 512 << 20;
/// Beyond `UNLIMITED_BYTES`, an archive may unpack to this many times its size. Spreadsheet programs reach about 20.
const MAX_ARCHIVE_EXPANSION: u64 = 100;
/// The memory for a shared string apart from its text, divided among its four tags.
const BYTES_PER_SHARED_STRING_TAG: u64 = 16;

/// Discards XML, and measures the tags and the text between them.
#[derive(Default)]
struct XmlMeter {
    tag_count: u64,
    bytes_since_tag: usize,
}

impl io::Write for XmlMeter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.tag_count += memchr::memchr_iter(b'<', bytes).count() as u64;
        self.bytes_since_tag =
            memchr::memrchr(b'<', bytes).map_or(self.bytes_since_tag + bytes.len(), |index| bytes.len() - index);
        if self.bytes_since_tag > MAX_ROW_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn check_size_limits(input: &Input) -> Result<()> {
    let too_large = || {
        let message = format!(
            "is too large: a workbook may unpack to {MAX_ARCHIVE_EXPANSION} times its size and {} GiB of sheets, \
             have cells of {} MiB, and need {} MiB of memory",
            MAX_STREAMED_BYTES >> 30,
            MAX_ROW_BYTES >> 20,
            MAX_BUFFERED_BYTES >> 20
        );
        Err(input.create_error(message, "save the sheet as CSV, which has no limit"))
    };
    if input.content.read_at(0, ZIP.len()).map_err(|error| input.create_corrupt_error(error))? != ZIP {
        return if input.content.get_size() > MAX_BUFFERED_BYTES { too_large() } else { Ok(()) };
    }
    let mut archive =
        zip::ZipArchive::new(input.content.create_reader(0)).map_err(|error| input.create_corrupt_error(error))?;
    let (mut streamed, mut held) = (MAX_STREAMED_BYTES, MAX_BUFFERED_BYTES);
    let mut archive_budget = UNLIMITED_BYTES + input.content.get_size() * MAX_ARCHIVE_EXPANSION;
    for index in 0..archive.len() {
        let mut part = archive.by_index(index).map_err(|error| input.create_corrupt_error(error))?;
        let (name, size) = (String::from_utf8_lossy(part.name_raw()).to_lowercase(), part.size());
        let is_streamed = STREAMED.iter().any(|start| name.starts_with(start));
        let budget = if is_streamed { &mut streamed } else { &mut held };
        if size > archive_budget.min(*budget) {
            return too_large();
        }
        // Reading a part to its end verifies its checksum and its declared size.
        let (mut bytes, mut meter) = (part.by_ref().take(size + 1), XmlMeter::default());
        match if name.ends_with(".xml") {
            io::copy(&mut bytes, &mut meter)
        } else {
            io::copy(&mut bytes, &mut io::sink())
        } {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => return too_large(),
            Err(error) => return Err(input.create_corrupt_error(error)),
            Ok(length) if length > size => {
                return Err(input.create_corrupt_error(format_args!("{name} is larger than its declared size")));
            }
            Ok(_) => drop(part),
        }
        let overhead =
            if name.ends_with("sharedstrings.xml") { meter.tag_count * BYTES_PER_SHARED_STRING_TAG } else { 0 };
        let Some(remaining) = budget.checked_sub(size + overhead) else { return too_large() };
        (*budget, archive_budget) = (remaining, archive_budget - size);
        if name == "content.xml" {
            let part = archive.by_index(index).map_err(|error| input.create_corrupt_error(error))?;
            if estimate_ods_memory(BufReader::new(part)).map_err(|error| input.create_corrupt_error(error))?
                > MAX_BUFFERED_BYTES as f64
            {
                return too_large();
            }
        }
    }
    Ok(())
}

/// Estimates the memory for an OpenDocument's sheets after repeated rows and cells are expanded.
fn estimate_ods_memory(xml: impl io::BufRead) -> Result<f64, Box<dyn std::error::Error>> {
    // Set so that the largest file that passes fits intake's 1,024 MB.
    const BYTES_PER_CELL: f64 = 80.0;
    let repeats = |tag: &BytesStart<'_>, name: &str| {
        let count = tag.try_get_attribute(name).ok().flatten().and_then(|count| count.value.parse::<u64>().ok());
        count.unwrap_or(1) as f64
    };
    let (mut size, mut rows, mut columns, mut row_repeats, mut copies) = (0.0, 0.0, 0.0, 1.0, 1.0);
    // The last row and column that have a value in the current sheet.
    let mut corner = (0.0, 0.0_f64);
    scan_xml(xml, |event| match event {
        Event::Start(tag) => match tag.local_name().as_ref() {
            "table-row" => {
                row_repeats = repeats(tag, "table:number-rows-repeated");
                (rows, columns) = (rows + row_repeats, 0.0);
            }
            "table-cell" | "covered-table-cell" => {
                let cell_repeats = repeats(tag, "table:number-columns-repeated");
                (columns, copies) = (columns + cell_repeats, cell_repeats * row_repeats);
                if tag.contains("office:") || tag.contains("table:formula") {
                    corner = (rows, corner.1.max(columns));
                    let texts =
                        ["office:string-value", "table:formula"].map(|name| tag.try_get_attribute(name).ok().flatten());
                    size += copies * texts.iter().flatten().map(|text| text.value.len()).sum::<usize>() as f64;
                }
            }
            _ => {}
        },
        Event::Text(text) => size += copies * text.trim().len() as f64,
        Event::End(tag) if tag.local_name().as_ref() == "table" => {
            size += corner.0 * corner.1 * BYTES_PER_CELL;
            (rows, copies, corner) = (0.0, 1.0, (0.0, 0.0));
        }
        _ => {}
    })?;
    Ok(size + corner.0 * corner.1 * BYTES_PER_CELL)
}
