//! Lossless conversion between JSON and template values.

pub use crate::json_reader::{UNREADABLE_BODY_KEY, read_value};
pub(crate) use crate::json_reader::{get_raw_scalar, parse_number};
pub use crate::json_text::{
    MAX_DEPTH, compact, describe_syntax_error, find_error_offset, for_each_field, validate, write_comma, write_key,
    write_str,
};
pub use crate::json_writer::{to_bytes, write_value};
pub use crate::value::Placeholder;

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    #[test]
    fn numbers_keep_every_digit() {
        for text in [
            "18446744073709551617",
            "123456789012345678901234567890123456789012345",
            "0.1234567890123456789012",
            "-1.5",
            "1e999",
        ] {
            assert_eq!(to_bytes(&read_value(&Bytes::from(text))).unwrap(), text);
        }
    }

    #[test]
    fn validation_flattens_lines_and_limits_depth() {
        assert_eq!(&*validate(b" {\n \"a b\": [1,\r\n \"\\\" ]\"]}\n").unwrap(), br#"{"a b":[1,"\" ]"]}"#);
        assert!(validate(format!("{}{}", "[".repeat(101), "]".repeat(101)).as_bytes()).is_err());
        assert!(validate(b"{\"a\":").is_err());
    }
}
