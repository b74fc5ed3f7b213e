//! Parquet's values as JSON. Numbers keep every digit, and times become ISO text.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::SignedDuration;
use jiff::civil::{DateTime, Time, date};
use paceline_job::json;
use parquet::basic::{ConvertedType, LogicalType, Type as Physical};
use parquet::record::Field;
use parquet::schema::types::Type;

const EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);

/// `schema_type` is the field's schema node, which has the logical type that `Field` omits.
pub fn write_field(out: &mut Vec<u8>, field: &Field, schema_type: &Type) -> Result<(), String> {
    match field {
        Field::Group(group) => {
            out.push(b'{');
            for (index, (name, value)) in group.get_column_iter().enumerate() {
                json::write_key(out, name);
                write_field(out, value, get_child_type(schema_type, index))?;
            }
            out.push(b'}');
        }
        Field::ListInternal(list) => {
            out.push(b'[');
            for element in list.elements() {
                json::write_comma(out);
                write_field(out, element, get_element_type(schema_type))?;
            }
            out.push(b']');
        }
        Field::MapInternal(map) => {
            out.push(b'{');
            for (key, value) in map.entries() {
                let name = format_as_string(key, get_child_type(get_child_type(schema_type, 0), 0))
                    .map_err(|error| error.to_string())?;
                json::write_key(out, &name.unwrap_or_else(|| format_literal(key)));
                write_field(out, value, get_child_type(get_child_type(schema_type, 0), 1))?;
            }
            out.push(b'}');
        }
        _ => match format_as_string(field, schema_type).map_err(|error| error.to_string())? {
            Some(text) => json::write_str(out, &text),
            None => out.extend_from_slice(format_literal(field).as_bytes()),
        },
    }
    Ok(())
}

fn get_child_type(schema_type: &Type, index: usize) -> &Type {
    if schema_type.is_group() {
        schema_type.get_fields().get(index).map_or(schema_type, |child| child)
    } else {
        schema_type
    }
}

/// Follows the format's rules for lists, of which older writers have several.
fn get_element_type(list: &Type) -> &Type {
    if list.get_basic_info().converted_type() == ConvertedType::NONE {
        return list;
    }
    let repeated = get_child_type(list, 0);
    let is_element = repeated.name() == "array" || repeated.name().ends_with("_tuple");
    if repeated.is_group() && repeated.get_fields().len() == 1 && !is_element {
        get_child_type(repeated, 0)
    } else {
        repeated
    }
}

/// A null, a boolean or a number.
fn format_literal(field: &Field) -> String {
    match field {
        Field::Float(number) => format!("{number:?}"),
        Field::Double(number) => format!("{number:?}"),
        Field::Decimal(_) => field.to_string().trim_end_matches('.').to_owned(),
        _ => field.to_string(),
    }
}

/// The value, if JSON holds it as a string.
fn format_as_string(field: &Field, schema_type: &Type) -> Result<Option<String>, jiff::Error> {
    let logical = schema_type.get_basic_info().logical_type_ref();
    let timestamp = |since_epoch: SignedDuration| {
        let is_local = matches!(logical, Some(LogicalType::Timestamp(stamp)) if !stamp.is_adjusted_to_u_t_c);
        EPOCH.checked_add(since_epoch).map(|time| format!("{time}{}", if is_local { "" } else { "Z" }))
    };
    let time = |since_midnight: SignedDuration| Time::MIN.checked_add(since_midnight).map(|time| time.to_string());
    Ok(Some(match (field, logical) {
        (Field::Str(text), _) => text.clone(),
        (Field::Date(days), _) => {
            EPOCH.checked_add(SignedDuration::from_hours(i64::from(*days) * 24))?.date().to_string()
        }
        (Field::TimeMillis(millis), _) => time(SignedDuration::from_millis((*millis).into()))?,
        (Field::TimeMicros(micros), _) => time(SignedDuration::from_micros(*micros))?,
        (Field::Long(nanos), Some(LogicalType::Time(_))) => time(SignedDuration::from_nanos(*nanos))?,
        (Field::TimestampMillis(millis), _) => timestamp(SignedDuration::from_millis(*millis))?,
        (Field::TimestampMicros(micros), _) => timestamp(SignedDuration::from_micros(*micros))?,
        (Field::Long(nanos), Some(LogicalType::Timestamp(_))) => timestamp(SignedDuration::from_nanos(*nanos))?,
        (Field::Bytes(bytes), _) => match (logical, bytes.data().try_into(), bytes.data().try_into()) {
            (Some(LogicalType::Uuid), Ok(uuid), _) => format_uuid(u128::from_be_bytes(uuid)),
            (_, _, Ok(int96)) if schema_type.is_primitive() && schema_type.get_physical_type() == Physical::INT96 => {
                timestamp(decode_int96(int96))?
            }
            _ => BASE64_STANDARD.encode(bytes.data()),
        },
        (Field::Float16(number), _) if !number.is_finite() => number.to_string(),
        (Field::Float(number), _) if !number.is_finite() => number.to_string(),
        (Field::Double(number), _) if !number.is_finite() => number.to_string(),
        _ => return Ok(None),
    }))
}

/// An INT96 is the nanoseconds into a day, and then that day's Julian number.
fn decode_int96([nanos @ .., a, b, c, d]: [u8; 12]) -> SignedDuration {
    const JULIAN_EPOCH: i64 = 2_440_588;
    let days = i64::from(i32::from_le_bytes([a, b, c, d])) - JULIAN_EPOCH;
    SignedDuration::from_hours(days * 24) + SignedDuration::from_nanos(i64::from_le_bytes(nanos))
}

fn format_uuid(uuid: u128) -> String {
    let hex = format!("{uuid:032x}");
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
