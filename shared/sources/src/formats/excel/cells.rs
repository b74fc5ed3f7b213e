//! A workbook's values as cells: numbers and booleans keep their type, and dates become ISO text.

use calamine::{Data, ExcelDateTime};
use jiff::SignedDuration;
use paceline_job::Cell;

use crate::table::Record;

pub fn push_value(record: &mut Record, value: &Data) {
    match value {
        Data::Empty => record.push_cell(Cell::Text("")),
        Data::String(text) => record.push_cell(Cell::Text(text)),
        Data::Bool(truth) => record.push_cell(Cell::Json(if *truth { "true" } else { "false" })),
        Data::Int(number) => record.push_cell(Cell::Json(&number.to_string())),
        Data::Float(number) => push_number(record, *number),
        Data::DateTime(time) => match format_iso_datetime(time) {
            Some(text) => record.push_cell(Cell::Text(&text)),
            None => push_number(record, time.as_f64()),
        },
        Data::DateTimeIso(text) => record.push_cell(Cell::Text(text.strip_suffix("T00:00:00").unwrap_or(text))),
        // OpenDocument stores a time of day as a duration.
        Data::DurationIso(text) => match text.parse::<SignedDuration>() {
            Ok(duration) => record.push_cell(Cell::Text(&format_clock_time(duration.as_millis() as i64))),
            Err(_) => record.push_cell(Cell::Text(text)),
        },
        Data::Error(error) => record.push_cell(Cell::Text(&error.to_string())),
    }
}

fn push_number(record: &mut Record, number: f64) {
    // A spreadsheet shows 15 significant digits, which hides the binary error of a result such as 1.1 + 2.2.
    let shown = if number.fract() == 0.0 { number } else { format!("{number:.14e}").parse().unwrap_or(number) };
    let text = shown.to_string();
    record.push_cell(if number.is_finite() { Cell::Json(&text) } else { Cell::Text(&text) });
}

/// The pattern of a number format that pads an identifier with zeros, such as `00000` or `000-00-0000`.
pub fn parse_digit_pattern(format_code: &str) -> Option<String> {
    let pattern = format_code.split(';').next()?.replace(['\\', '"'], "");
    let is_digit_pattern =
        pattern.starts_with("00") && pattern.ends_with('0') && pattern.chars().all(|c| matches!(c, '0' | '-' | ' '));
    is_digit_pattern.then_some(pattern)
}

/// `None` unless `value` is a non-negative integer.
pub fn apply_digit_pattern(pattern: &str, value: &Data) -> Option<String> {
    let digits = match value {
        Data::Float(number) if *number >= 0.0 && number.fract() == 0.0 => number.to_string(),
        Data::Int(number @ 0..) => number.to_string(),
        _ => return None,
    };
    let mut digits = digits.chars().rev();
    let mut shown: Vec<char> =
        pattern.chars().rev().map(|c| if c == '0' { digits.next().unwrap_or('0') } else { c }).collect();
    shown.extend(digits);
    Some(shown.into_iter().rev().collect())
}

/// `None` outside Excel's calendar.
fn format_iso_datetime(time: &ExcelDateTime) -> Option<String> {
    const LAST_DAY: f64 = 2_958_466.0;
    let days = time.as_f64();
    if time.is_duration() || (0.0..1.0).contains(&days) {
        return Some(format_clock_time((days * 86_400_000.0).round() as i64));
    }
    let (year, month, day, hour, minute, second, milli) =
        (1.0..LAST_DAY).contains(&days).then(|| time.to_ymd_hms_milli())?;
    let date = format!("{year:04}-{month:02}-{day:02}");
    Some(match ((i64::from(hour) * 60 + i64::from(minute)) * 60 + i64::from(second)) * 1000 + i64::from(milli) {
        0 => date,
        millis => format!("{date}T{}", format_clock_time(millis)),
    })
}

/// Such as `09:30:00` or `26:00:00.250`.
fn format_clock_time(millis: i64) -> String {
    let (sign, millis) = (if millis < 0 { "-" } else { "" }, millis.unsigned_abs());
    let fraction = if millis % 1000 == 0 { String::new() } else { format!(".{:03}", millis % 1000) };
    format!("{sign}{:02}:{:02}:{:02}{fraction}", millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60)
}
