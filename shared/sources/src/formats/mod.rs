//! The file formats, one module each, and format detection.

mod csv;
mod excel;
mod format;
mod json;
mod jsonl;
mod parquet;

use paceline_engine::Result;
use paceline_job::{Problem, spec, suggest_name};

use self::format::Format;
use crate::input::Input;
use crate::text::{TextPosition, TextReader, reject_utf8_declared_as_legacy};

/// The number of leading bytes by which a text format is detected.
const HEAD_BYTES: usize = 64 << 10;
const FORMATS: &[Format] = &[csv::CSV, csv::TSV, jsonl::FORMAT, json::FORMAT, excel::FORMAT, parquet::FORMAT];

/// Uses, in order: the `format` setting, a binary signature, the file extension, and the first character.
pub fn detect_format(input: &mut Input) -> Result<&'static Format> {
    let configured = input.settings.format.as_deref().map(find_format_by_name).transpose()?;
    let start = input.content.read_at(0, 8).map_err(|error| input.create_corrupt_error(error))?;
    if let Some(format) = find_format_by_signature(&start) {
        return match configured.filter(|configured| configured.name != format.name) {
            Some(configured) => {
                let message = format!("is in the {} format, not {}", format.name, configured.name);
                Err(input.create_error(message, "change or remove `format` under [input]"))
            }
            None => Ok(format),
        };
    }
    if input.position.is_none() {
        reject_utf8_declared_as_legacy(input)?;
    }
    let head = TextReader::open(input, TextPosition::default())?.peek(HEAD_BYTES)?.to_vec();
    if let delimiter @ Some(_) = csv::detect_output_file_delimiter(&head) {
        // The `[input]` settings describe the job's original input, not an output file that is re-imported.
        let spec::Input { encoding, bad_rows, sent_rows, error_cells, .. } = std::mem::take(&mut input.settings);
        input.settings = spec::Input {
            encoding,
            bad_rows,
            sent_rows,
            error_cells,
            delimiter,
            header_row: Some(1),
            ..spec::Input::default()
        };
        return Ok(&csv::CSV);
    }
    if find_format_by_signature(&head).is_some() {
        return Err(input.create_error("is a compressed workbook or Parquet file", "unpack it first"));
    }
    // JSON with a .csv extension would otherwise parse as a single-column table.
    let is_objects = head.starts_with(b"{\"") || head.starts_with(b"[{");
    let suggested =
        find_format_by_extension(&input.name).filter(|format| !(is_objects && format.name == csv::CSV.name));
    let format = configured.or(suggested).unwrap_or(match head.trim_ascii_start() {
        [b'[' | b'{', rest @ ..] if rest.trim_ascii_start().first().is_none_or(|next| !next.is_ascii_alphabetic()) => {
            &json::FORMAT
        }
        _ => &csv::CSV,
    });
    check_is_tabular_text(input, &head)?;
    if !format.signatures.is_empty() {
        let message = format!("is not in the {} format", format.name);
        return Err(
            input.create_error(message, "export it again or, if it is text, set format = \"csv\" under [input]")
        );
    }
    // Without a header or brackets, an export that failed cannot be told from one without rows.
    let is_empty = head.len() < HEAD_BYTES && head.trim_ascii().is_empty();
    if is_empty && format.name != jsonl::FORMAT.name && input.settings.header_row != Some(0) {
        let help =
            "check the program that writes it; an input without rows needs its header, `[]`, or format = \"jsonl\"";
        return Err(input.create_error("is empty", help));
    }
    Ok(format)
}

fn find_format_by_name(name: &str) -> Result<&'static Format, Problem> {
    let lower = name.to_lowercase();
    let found = FORMATS.iter().find(|format| format.name == lower || format.extensions.contains(&&*lower));
    let names = FORMATS.iter().map(|format| format.name);
    found.ok_or_else(|| Problem::new(format!("there is no input format `{name}`")).help(suggest_name(name, names)))
}

fn find_format_by_signature(start: &[u8]) -> Option<&'static Format> {
    FORMATS.iter().find(|format| format.signatures.iter().any(|signature| start.starts_with(signature)))
}

fn find_format_by_extension(name: &str) -> Option<&'static Format> {
    let name = name.to_lowercase();
    let mut endings = name.split_once('.')?.1.rsplit('.');
    let extension = endings.find(|ending| !["gz", "gzip", "zst", "zstd"].contains(ending))?;
    FORMATS.iter().find(|format| format.extensions.contains(&extension))
}

/// Any text parses as a single-column CSV, so recognisable non-tabular formats are rejected here.
fn check_is_tabular_text(input: &Input, head: &[u8]) -> Result<()> {
    const KINDS: [(&str, &str); 7] = [
        ("<?xml", "XML"),
        ("<!doctype", "a web page"),
        ("<html", "a web page"),
        ("<table", "a web page"),
        ("%pdf-", "a PDF"),
        ("{\\rtf", "rich text"),
        ("```", "Markdown"),
    ];
    let text = head.trim_ascii_start();
    let starts_with = |start: &str| text.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start.as_bytes()));
    let has_html_markup = || {
        let lowercase = String::from_utf8_lossy(text).to_lowercase();
        ["<html", "<head", "<body", "<table", "<tr", "<meta", "<style"].iter().any(|tag| lowercase.contains(tag))
    };
    let is_web_page = (starts_with("<") || starts_with("mime-version:")) && has_html_markup();
    let known_kind = KINDS.iter().find(|(start, _)| starts_with(start)).map(|(_, kind)| *kind);
    if let Some(kind) = known_kind.or(is_web_page.then_some("a web page")) {
        return Err(input.create_error(
            format_args!("is {kind}, not a list of rows"),
            "open it in a spreadsheet program, and save the rows as CSV or .xlsx",
        ));
    }
    // The line end of UTF-16 has a zero byte before or after it.
    let first_line = memchr::memchr2(b'\n', b'\r', text).map_or(text, |end| &text[..text.len().min(end + 2)]);
    if first_line.contains(&0) {
        let help = "unpack it if it is an archive; if it is UTF-16, set encoding = \"utf-16le\" under [input]";
        return Err(input.create_error("is not text: line 1 has zero bytes in it", help));
    }
    Ok(())
}
