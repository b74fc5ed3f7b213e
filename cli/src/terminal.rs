//! Printing and formatting. Write errors are ignored, because a closed pipe is no reason to stop a run.

use std::fmt::Display;
use std::io::Write;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

/// Text from rows and responses must not reach a terminal as an escape sequence.
pub fn replace_control_characters(text: &str) -> String {
    text.replace("\r\n", "\n").replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}")
}

/// To stdout.
pub fn print_line(text: impl Display) {
    let _ = writeln!(std::io::stdout(), "{}", replace_control_characters(&text.to_string()));
}

/// To stderr.
pub fn print_notice(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", replace_control_characters(&text.to_string()));
}

pub fn print_json(value: &impl Serialize) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(value).expect("printed values serialize"));
}

/// With thousands separators.
pub fn format_count(count: impl TryInto<u64>) -> String {
    indicatif::HumanCount(count.try_into().unwrap_or(0)).to_string()
}

pub fn format_throughput(per_second: f64) -> String {
    match per_second {
        10.0.. => format!("{}/s", format_count(per_second.round() as u64)),
        1.0.. => format!("{per_second:.1}/s"),
        _ => format!("{:.1}/min", per_second * 60.0),
    }
}

pub fn format_local_time(time: Timestamp, format: &str) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime(format).to_string()
}

/// Includes the date if `time` is 12 hours or more away.
pub fn format_future_time(time: Timestamp) -> String {
    format_local_time(
        time,
        if time.duration_since(Timestamp::now()).as_hours() < 12 { "%H:%M:%S" } else { "%b %-d %H:%M" },
    )
}

/// A labelled line of a summary. Further lines of `value` are indented.
pub fn format_field(label: &str, value: impl Display) -> String {
    format!("  {label:<9}{}", value.to_string().replace('\n', "\n           "))
}

/// `None` if there are no values.
pub fn format_list_field(label: &str, values: impl IntoIterator<Item = String>) -> Option<String> {
    let values: Vec<String> = values.into_iter().collect();
    (!values.is_empty()).then(|| format_field(label, values.join("\n")))
}
