//! Detects cells whose value a spreadsheet has replaced with an error code or a rounded number.

use paceline_job::Cell;

use super::Record;

const ERROR_CODES: [&str; 10] =
    ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"];
/// Part of the error for a rounded identifier, by which it is recognised in a re-imported failed.csv.
pub const LOST_DIGITS: &str = "has lost its last digits";
const KEEP_HINT: &str =
    "or set error_cells = \"keep\" under [input] and start a new run, since `retry` does not read the input again";
/// The digits that a workbook keeps of a number.
const SIGNIFICANT_DIGITS: usize = 15;

/// Why a row that reads `cell` must fail. `is_identifier` is called only for a number that looks rounded.
pub fn find_cell_error(cell: Cell<'_>, is_identifier: impl FnOnce() -> bool) -> Option<String> {
    let (text, is_rounded) = match cell {
        Cell::Text(text) if text.starts_with('#') && ERROR_CODES.contains(&text) => {
            return Some(format!("the cell holds the spreadsheet error {text}; correct it, {KEEP_HINT}"));
        }
        Cell::Text(text) => (text, is_rounded_integer(text)),
        // A workbook stores zeros in place of the digits that it cannot hold.
        Cell::Json(number) => {
            let has_zero_tail =
                number.len() > SIGNIFICANT_DIGITS && number.bytes().skip(SIGNIFICANT_DIGITS).all(|byte| byte == b'0');
            (number, has_zero_tail && number.bytes().all(|byte| byte.is_ascii_digit()))
        }
    };
    (is_rounded && is_identifier()).then(|| {
        format!("`{text}` {LOST_DIGITS} in a spreadsheet; format the column as text and export it again from the original data, {KEEP_HINT}")
    })
}

/// Whether `text` is how Excel shows an integer of 12 or more digits, such as `4.47701E+11`.
fn is_rounded_integer(text: &str) -> bool {
    let [mantissa @ .., b'E', b'+', tens @ b'1'..=b'3', units @ b'0'..=b'9'] = text.as_bytes() else { return false };
    let is_mantissa = match mantissa {
        [b'1'..=b'9'] => true,
        [b'1'..=b'9', b'.' | b',', fraction @ ..] => fraction.iter().all(u8::is_ascii_digit),
        _ => false,
    };
    // A mantissa with every digit has lost none.
    is_mantissa && mantissa.len() < usize::from((tens - b'0') * 10 + (units - b'0')) + 2
}

/// Whether `text` has an exponent and at most two significant digits, as the quantity `2.5E+12` does.
pub fn has_short_mantissa(text: &str) -> bool {
    text.split_once("E+").is_some_and(|(mantissa, _)| mantissa.len() <= 3)
}

pub fn is_identifier_name(name: &str) -> bool {
    const NAME_WORDS: [&str; 9] = ["id", "phone", "telephone", "mobile", "ean", "upc", "gtin", "barcode", "imei"];
    name.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| NAME_WORDS.contains(&word))
}

/// Whether the integer `text` ends in more zeros than chance and a workbook's precision explain.
fn is_round_quantity(text: &str) -> bool {
    let zero_count = text.len() - text.trim_end_matches('0').len();
    zero_count >= 2 + text.len().saturating_sub(SIGNIFICANT_DIGITS).max(1)
}

/// Whether the column at `index` holds long integers that are not round quantities, judging by `sample` or, if all its
/// values are rounded, by `name`.
pub fn is_identifier_column(name: &str, index: usize, sample: &[Record]) -> bool {
    const MIN_DIGITS: usize = 7;
    // A workbook that holds a 16th digit was written by a program that keeps them.
    let has_sixteenth_digit = |record: &Record| {
        matches!(record.get_cell(index), Cell::Json(number) if number.len() == SIGNIFICANT_DIGITS + 1
            && number.bytes().all(|byte| byte.is_ascii_digit()) && !number.ends_with('0'))
    };
    if sample.iter().any(has_sixteenth_digit) {
        return false;
    }
    let is_long_integer = |text: &&str| {
        let digits = text.trim_prefix('+').bytes().filter(|byte| !b" -()".contains(byte));
        digits.clone().all(|byte| byte.is_ascii_digit()) && digits.count() >= MIN_DIGITS && !is_round_quantity(text)
    };
    let values = sample
        .iter()
        .map(|record| record.get_text(index).trim())
        .filter(|text| !text.is_empty() && !is_rounded_integer(text));
    match values.clone().count() {
        0 => is_identifier_name(name),
        count => values.filter(is_long_integer).count() * 2 >= count,
    }
}
