//! Dates and times, passed between filters as ISO 8601 text.

use jiff::Span;
use jiff::civil::Time;
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::{Offset, TimeZone};
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, Value};

use super::coercion::{convert_text_unless_blank, create_filter_error};
use super::date_parser::ParsedDateTime;

pub(super) fn register_filters(jinja: &mut Environment<'static>) {
    jinja.add_filter("date", |value: &Value, format: Option<&str>, options: Kwargs| {
        let format = format.or(options.get("format")?);
        options.assert_all_used()?;
        convert_text_unless_blank(value, |text| {
            Ok(ParsedDateTime::parse(text, format, Some("date"))?.civil.date().to_string().into())
        })
    });
    jinja.add_filter("datetime", convert_to_datetime);
    jinja.add_filter("strftime", |value: &Value, format: &str| {
        convert_text_unless_blank(value, |text| {
            let parsed = ParsedDateTime::parse(text, None, None)?;
            let mut fields = BrokenDownTime::from(parsed.civil);
            fields.set_offset(parsed.offset);
            Ok(fields.to_string(format).map_err(convert_date_error)?.into())
        })
    });
    jinja.add_filter("add_time", add_time_span);
    jinja.add_filter("unix_time", |value: &Value| {
        convert_text_unless_blank(value, |text| {
            let parsed = ParsedDateTime::parse(text, None, None)?;
            let offset = parsed.offset.or((!parsed.has_time).then_some(Offset::UTC));
            let offset = offset.ok_or_else(|| {
                create_filter_error(format!("`{text}` has no time zone; add one with datetime(zone='UTC')"))
            })?;
            Ok(offset.to_timestamp(parsed.civil).map_err(convert_date_error)?.as_second().into())
        })
    });
}

fn convert_date_error(error: jiff::Error) -> Error {
    create_filter_error(error.to_string())
}

fn convert_to_datetime(value: &Value, format: Option<&str>, options: Kwargs) -> Result<Value, Error> {
    let format = format.or(options.get("format")?);
    let zone = get_zone_option(&options)?;
    options.assert_all_used()?;
    convert_text_unless_blank(value, |text| {
        let parsed = ParsedDateTime { has_time: true, ..ParsedDateTime::parse(text, format, Some("datetime"))? };
        let Some(zone) = zone else { return Ok(parsed.to_value()) };
        Ok(ParsedDateTime::from(parsed.to_zoned(zone).map_err(convert_date_error)?).to_value())
    })
}

/// With a `zone`, days and longer units keep the wall-clock time across a DST change.
fn add_time_span(value: &Value, span: &str, options: Kwargs) -> Result<Value, Error> {
    let zone = get_zone_option(&options)?;
    options.assert_all_used()?;
    convert_text_unless_blank(value, |text| {
        let (parsed, span) =
            (ParsedDateTime::parse(text, None, None)?, span.parse::<Span>().map_err(convert_date_error)?);
        let sum = match zone {
            Some(zone) => parsed.to_zoned(zone).and_then(|zoned| zoned.checked_add(span)).map(ParsedDateTime::from),
            None => parsed.civil.checked_add(span).map(|civil| ParsedDateTime {
                civil,
                has_time: parsed.has_time || civil.time() != Time::midnight(),
                ..parsed
            }),
        };
        Ok(sum.map_err(convert_date_error)?.to_value())
    })
}

fn get_zone_option(options: &Kwargs) -> Result<Option<TimeZone>, Error> {
    options.get::<Option<&str>>("zone")?.map(TimeZone::get).transpose().map_err(convert_date_error)
}
