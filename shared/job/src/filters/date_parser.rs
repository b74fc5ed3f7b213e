//! Parses dates and times, and suggests a format for those that are ambiguous.

use jiff::civil::{Date, DateTime, Time, date};
use jiff::fmt::rfc2822;
use jiff::fmt::strtime::BrokenDownTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use minijinja::{Error, Value};

use super::coercion::create_filter_error;

/// Formats that cannot confuse the day with the month.
const UNAMBIGUOUS_FORMATS: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %B %Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%B %d, %Y",
    "%b %d, %Y",
    "%B %d %Y",
    "%b %d %Y",
];

/// The time formats that may follow a date.
const TIME_FORMATS: [&str; 5] = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"];
/// The format name for a spreadsheet's serial day number.
const EXCEL_FORMAT: &str = "excel";

pub struct ParsedDateTime {
    pub civil: DateTime,
    pub offset: Option<Offset>,
    pub has_time: bool,
}

impl ParsedDateTime {
    /// `filter_name` is the calling filter, if it takes a format. An error suggests the format for it.
    pub fn parse(text: &str, format: Option<&str>, filter_name: Option<&str>) -> Result<Self, Error> {
        let Some(format) = format else {
            return Self::parse_unambiguous(text).ok_or_else(|| create_filter_error(suggest_format(text, filter_name)));
        };
        // Workbook dates arrive as ISO text, regardless of `format`.
        let parse_iso = || Self::parse_iso(text).filter(|_| !format.starts_with("%Y-"));
        Self::parse_with_format(text, format).or_else(parse_iso).ok_or_else(|| {
            create_filter_error(format!(
                "`{text}` is not a date in the format {format} (%Y is a year of four digits, %y of two)"
            ))
        })
    }

    fn parse_unambiguous(text: &str) -> Option<Self> {
        let parse_rfc2822 = || rfc2822::DateTimeParser::new().relaxed_weekday(true).parse_zoned_datetime(text).ok();
        Self::parse_iso(text).or_else(|| parse_rfc2822().map(Self::from)).or_else(|| {
            let mut formats =
                TIME_FORMATS.iter().flat_map(|time| UNAMBIGUOUS_FORMATS.map(|date| format!("{date}{time}")));
            formats.find_map(|format| Self::parse_with_format(text, &format))
        })
    }

    /// Also accepts a space before the offset, and `UTC` or `GMT` in place of `Z`.
    fn parse_iso(text: &str) -> Option<Self> {
        let parse = |text: &str| {
            Pieces::parse(text).ok().map(|pieces| Self::new(pieces.date(), pieces.time(), pieces.to_numeric_offset()))
        };
        if text.as_bytes().get(4) != Some(&b'-') {
            return None;
        }
        parse(text).or_else(|| match text.rsplit_once(' ')? {
            (datetime, "UTC" | "GMT" | "Z") => parse(&format!("{datetime}Z")),
            (datetime, offset) => offset.starts_with(['+', '-']).then(|| parse(&format!("{datetime}{offset}")))?,
        })
    }

    fn parse_with_format(text: &str, format: &str) -> Option<Self> {
        match format {
            EXCEL_FORMAT => return Self::parse_excel_serial(text),
            "%s" => {
                return Some(Timestamp::from_second(text.parse().ok()?).ok()?.to_zoned_datetime(TimeZone::UTC).into());
            }
            _ => {}
        }
        let fields = BrokenDownTime::parse(format, text).ok()?;
        let date = fields.to_date().ok().filter(|date| date.year() >= 1000)?;
        let time = fields.hour().and_then(|_| fields.to_time().ok());
        Some(Self::new(date, time, fields.offset()))
    }

    fn parse_excel_serial(text: &str) -> Option<Self> {
        // Excel counts a 29 February 1900 that did not exist, so the epoch is only right from serial 61 on.
        let days = text.parse::<f64>().ok().filter(|days| (61.0..2_958_466.0).contains(days))?;
        let since_epoch = SignedDuration::from_secs((days * 86_400.0).round() as i64);
        let civil = DateTime::from(date(1899, 12, 30)).checked_add(since_epoch).ok()?;
        Some(Self { civil, offset: None, has_time: civil.time() != Time::midnight() })
    }

    fn new(date: Date, time: Option<Time>, offset: Option<Offset>) -> Self {
        Self { civil: date.to_datetime(time.unwrap_or_default()), offset, has_time: time.is_some() }
    }

    /// The same instant in `zone` or, without an offset, the same wall-clock time.
    pub fn to_zoned(&self, zone: TimeZone) -> Result<ZonedDateTime, jiff::Error> {
        match self.offset {
            Some(offset) => Ok(offset.to_timestamp(self.civil)?.to_zoned_datetime(zone)),
            None => zone.to_ambiguous_zoned_datetime(self.civil).unambiguous(),
        }
    }

    pub fn to_value(&self) -> Value {
        match (self.has_time, self.offset) {
            (false, _) => self.civil.date().to_string(),
            (true, None) => self.civil.to_string(),
            (true, Some(Offset::UTC)) => format!("{}Z", self.civil),
            (true, Some(offset)) => Pieces::from(self.civil).with_offset(offset).to_string(),
        }
        .into()
    }
}

impl From<ZonedDateTime> for ParsedDateTime {
    fn from(zoned: ZonedDateTime) -> Self {
        Self { civil: zoned.datetime(), offset: Some(zoned.offset()), has_time: true }
    }
}

/// The error for `text`, naming each common format that it fits.
fn suggest_format(text: &str, filter_name: Option<&str>) -> String {
    let mut formats = Vec::new();
    for (separator, time) in
        ["/", ".", "-"].into_iter().flat_map(|separator| TIME_FORMATS.map(|time| (separator, time)))
    {
        for fields in [["%d", "%m", "%Y"], ["%m", "%d", "%Y"], ["%d", "%m", "%y"], ["%m", "%d", "%y"]] {
            formats.push(fields.join(separator) + time);
        }
    }
    formats.extend(match text.split('.').next().map_or(0, str::len) {
        5 => Some(EXCEL_FORMAT.to_owned()),
        8 => Some("%Y%m%d".to_owned()),
        9 | 10 => Some("%s".to_owned()),
        _ => None,
    });
    let format_call = |format: &String| {
        let has_time = ParsedDateTime::parse_with_format(text, format)?.has_time;
        Some(format!("{}('{format}')", filter_name.unwrap_or(if has_time { "datetime" } else { "date" })))
    };
    let calls: Vec<String> = formats.iter().filter_map(format_call).collect();
    match calls.is_empty() {
        true => format!("`{text}` is not a date in a known format; if it is valid, specify its strftime format"),
        false => format!("`{text}` needs its date format; use {}", calls.join(" or ")),
    }
}
