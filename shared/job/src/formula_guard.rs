//! The apostrophe that keeps a spreadsheet from evaluating a CSV cell as a formula.

/// Whether a CSV output cell is written with a leading apostrophe.
pub fn needs_formula_guard(text: &str) -> bool {
    if text.as_bytes().first().is_none_or(u8::is_ascii_alphanumeric) {
        return false;
    }
    let is_negative_number = text
        .strip_prefix('-')
        .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit() || b".,".contains(&byte)));
    // Text that looks guarded is guarded again, so that removing one apostrophe always restores it.
    let unguarded = text.trim_start_matches('\'');
    // LibreOffice drops leading control characters before it looks for a formula.
    let starts_formula = unguarded.trim_start_matches(char::is_control).starts_with(['=', '+', '-', '@']);
    !is_negative_number && (starts_formula || unguarded.starts_with(['\t', '\r']))
}

/// The original text of a cell in a CSV file that Paceline wrote.
pub fn strip_formula_guard(text: &str) -> &str {
    text.strip_prefix('\'').filter(|rest| needs_formula_guard(rest)).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_guarded_and_restored() {
        for text in ["=1+1", "+1", "-x", "@a", "\ta", "\0=1+1", "\u{1b}\n=1", "'=1", "'-5"] {
            assert!(needs_formula_guard(text), "{text:?}");
            assert_eq!(strip_formula_guard(&format!("'{text}")), text);
        }
        for text in ["", "-5", "-1,234.5", "a=1", "'tis", "\0a"] {
            assert!(!needs_formula_guard(text), "{text:?}");
            assert_eq!(strip_formula_guard(text), text);
        }
    }
}
