//! The envelope around everything stored: a format version, a compression flag, a CRC-32, then the body.
//!
//! A body is MessagePack, with structs as arrays and enum variants by name. A stored type may therefore gain a variant,
//! or a last field with `#[serde(default)]`, with no migration. Any other change needs a new format version.

use std::fmt::Display;

use bytes::Bytes;
use serde::Serialize;

use super::v1::{self, Stored};
use crate::model::{Error, Result};

pub(crate) const FORMAT_VERSION: u8 = 2;
/// Neither flag is valid in format 1, so a damaged version cannot bypass the checksum.
const UNCOMPRESSED: u8 = 0xA0;
const LZ4: u8 = 0xA1;
pub(super) const HEADER_BYTES: usize = 6;
/// DynamoDB bills each started kilobyte.
const COMPRESSION_THRESHOLD: usize = 900;

enum Body {
    V1(Bytes),
    Current(Bytes),
}

pub(crate) fn encode_value<T: Serialize + ?Sized>(value: &T) -> Bytes {
    let envelope = serialize_after_header(value);
    match envelope.len() <= COMPRESSION_THRESHOLD {
        true => write_header(UNCOMPRESSED, envelope),
        false => compress_body(&envelope[HEADER_BYTES..]),
    }
}

/// For a value that mostly consists of compressed data.
pub(crate) fn encode_uncompressed<T: Serialize + ?Sized>(value: &T) -> Bytes {
    write_header(UNCOMPRESSED, serialize_after_header(value))
}

/// `location` names the file or key in errors.
pub(crate) fn decode_value<T: Stored>(bytes: &Bytes, location: impl Display) -> Result<T> {
    match open_envelope(bytes, &location)? {
        Body::V1(body) => v1::migrate_next_value(&mut &body[..]).ok_or_else(|| Error::Corrupt(location.to_string())),
        Body::Current(body) => rmp_serde::from_slice(&body).map_err(|_| create_decode_error(location)),
    }
}

/// Adds `value` to the body of a sequence, for [`wrap_and_compress_if_large`].
pub(crate) fn append_value<T: Serialize + ?Sized>(value: &T, body: &mut Vec<u8>) {
    rmp_serde::encode::write(body, value).expect("stored types serialize");
}

pub(super) fn wrap_and_compress_if_large(body: &[u8]) -> Bytes {
    if body.len() <= COMPRESSION_THRESHOLD { wrap_bytes(body) } else { compress_body(body) }
}

pub(super) fn decode_sequence<T: Stored>(bytes: &Bytes, location: impl Display) -> Result<Vec<T>> {
    let body = match open_envelope(bytes, &location)? {
        Body::V1(body) => return v1::migrate_sequence(&body).ok_or_else(|| Error::Corrupt(location.to_string())),
        Body::Current(body) => body,
    };
    let mut remaining = &body[..];
    let values = std::iter::from_fn(|| (!remaining.is_empty()).then(|| rmp_serde::from_read(&mut remaining)));
    values.collect::<Result<_, _>>().map_err(|_| create_decode_error(location))
}

/// Adds the envelope to bytes that have their own encoding, which is the same in every format.
pub(crate) fn wrap_bytes(body: &[u8]) -> Bytes {
    write_header(UNCOMPRESSED, [&[0; HEADER_BYTES], body].concat())
}

pub(crate) fn unwrap_bytes(bytes: &Bytes, location: impl Display) -> Result<Bytes> {
    open_envelope(bytes, location).map(|(Body::V1(body) | Body::Current(body))| body)
}

/// For a value that is stored as text, and so has no envelope.
pub(crate) fn compute_checksum(value: &impl Serialize) -> u32 {
    crc32fast::hash(&serialize_after_header(value))
}

fn serialize_after_header<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut envelope = vec![0; HEADER_BYTES];
    append_value(value, &mut envelope);
    envelope
}

fn compress_body(body: &[u8]) -> Bytes {
    write_header(LZ4, [&[0; HEADER_BYTES], &lz4_flex::block::compress_prepend_size(body)[..]].concat())
}

fn write_header(flag: u8, mut envelope: Vec<u8>) -> Bytes {
    let checksum = compute_body_checksum(flag, &envelope[HEADER_BYTES..]);
    envelope[..2].copy_from_slice(&[FORMAT_VERSION, flag]);
    envelope[2..HEADER_BYTES].copy_from_slice(&checksum);
    envelope.into()
}

fn compute_body_checksum(flag: u8, body: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&[FORMAT_VERSION, flag]);
    hasher.update(body);
    hasher.finalize().to_le_bytes()
}

fn open_envelope(bytes: &Bytes, location: impl Display) -> Result<Body> {
    let decompress = |body: &[u8]| lz4_flex::block::decompress_size_prepended(body).ok().map(Bytes::from);
    let body = match &bytes[..] {
        [version, flag, a, b, c, d, body @ ..] if compute_body_checksum(*flag, body) == [*a, *b, *c, *d] => {
            let body = if *flag == LZ4 { decompress(body) } else { Some(bytes.slice_ref(body)) };
            body.filter(|_| *version == FORMAT_VERSION).map(Body::Current)
        }
        [v1::VERSION, v1::UNCOMPRESSED, body @ ..] => Some(Body::V1(bytes.slice_ref(body))),
        [v1::VERSION, v1::LZ4, body @ ..] => decompress(body).map(Body::V1),
        [version, ..] if *version > FORMAT_VERSION => return Err(Error::NewerFormat(location.to_string())),
        _ => None,
    };
    body.ok_or_else(|| Error::Corrupt(location.to_string()))
}

/// The checksum has matched, so a body that does not decode has a field or variant of a later release.
fn create_decode_error(location: impl Display) -> Error {
    Error::NewerFormat(location.to_string())
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Extended {
        count: u32,
        #[serde(default)]
        label: Option<String>,
    }

    impl Stored for Extended {
        type V1 = v1::Absent;
    }

    #[test]
    fn field_can_be_appended_without_a_migration() {
        assert_eq!(decode_value::<Extended>(&encode_value(&(7,)), "").unwrap(), Extended { count: 7, label: None });
        assert_matches!(decode_value::<Extended>(&encode_value(&(7, "a", 8)), ""), Err(Error::NewerFormat(_)));
    }

    #[test]
    fn every_bit_flip_and_truncation_is_reported_as_damage() {
        for length in [3, 2 * COMPRESSION_THRESHOLD] {
            let encoded = encode_value(&Extended { count: 7, label: Some("x".repeat(length)) });
            for bit_index in 0..8 * encoded.len() {
                let mut damaged = encoded.to_vec();
                damaged[bit_index / 8] ^= 1 << (bit_index % 8);
                for damaged in [damaged.into(), encoded.slice(..bit_index / 8)] {
                    assert_matches!(decode_value::<Extended>(&damaged, ""), Err(Error::Corrupt(_)), "{bit_index}");
                }
            }
        }
    }
}
