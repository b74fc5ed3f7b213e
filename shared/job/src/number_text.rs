//! Numbers as text, with decimal and thousands separators.

pub enum NumberError {
    /// The text has separators, and no decimal separator is specified.
    Ambiguous,
    Invalid,
}

/// Whether `text` is also a valid integer with `.` as the thousands separator.
pub fn could_have_thousands_separator(text: &str) -> bool {
    text.contains('.') && !text.contains(',') && normalize_number(text, Some(',')).is_ok()
}

/// Converts `text` to JSON number syntax. Thousands separators are accepted only if `decimal` is set.
pub fn normalize_number(text: &str, decimal: Option<char>) -> Result<String, NumberError> {
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let is_separator = |c: char| ".,' \u{a0}\u{202f}’".contains(c);
    let create_error = || match decimal {
        None if text.contains(is_separator) && is_digits(&text.replace(is_separator, "").replace('-', "")) => {
            NumberError::Ambiguous
        }
        _ => NumberError::Invalid,
    };
    let (sign, unsigned) = match text.strip_prefix(['-', '−']) {
        Some(rest) => ("-", rest),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let (mantissa, exponent) = match unsigned.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, format!("e{}", exponent.parse::<i16>().map_err(|_| create_error())?)),
        None => (unsigned, String::new()),
    };
    let (whole, fraction) = mantissa.split_once(decimal.unwrap_or('.')).unwrap_or((mantissa, ""));
    let well_grouped = match whole.split(is_separator).collect::<Vec<_>>().as_slice() {
        // Groups of two are Indian: 1,23,456.
        [first, middle @ .., last] => {
            decimal.is_some()
                && (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && middle.iter().all(|group| (2..=3).contains(&group.len()))
                && last.len() == 3
        }
        _ => true,
    };
    let whole = whole.replace(is_separator, "");
    if !well_grouped || !is_digits(&whole) || !is_digits(fraction) || whole.len() + fraction.len() == 0 {
        return Err(create_error());
    }
    let whole = Some(whole.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0");
    let point = if fraction.is_empty() { "" } else { "." };
    Ok([sign, whole, point, fraction, &exponent].concat())
}
