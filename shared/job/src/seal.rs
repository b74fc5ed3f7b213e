//! The seal that replaces a secret in stored JSON: the mask, an escape sequence, a type and the secret's fingerprint.

use std::io::Write;
use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;

pub(crate) const MASK: &str = "[secret]";
/// No JSON encoder writes an escape in mixed case, so data does not contain this by chance.
const PREFIX: &str = r"[secret]\uFdD0";
const FINGERPRINT_DIGITS: usize = 16;

static PREFIX_FINDER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(PREFIX));

pub(crate) struct Seal {
    pub fingerprint: u64,
    /// Whether the string that holds the seal was a number.
    pub is_in_number: bool,
}

impl Seal {
    pub fn write_to(&self, out: &mut Vec<u8>) {
        let json_type = if self.is_in_number { 'n' } else { 's' };
        write!(out, "{PREFIX}{json_type}{:016x}", self.fingerprint).expect("writing to a Vec cannot fail");
    }
}

pub(crate) fn compute_fingerprint(text: &str) -> u64 {
    u64::from_le_bytes(*blake3::derive_key("paceline seal", text.as_bytes()).first_chunk().expect("a key has 32 bytes"))
}

pub(crate) fn contains_seal(json: &[u8]) -> bool {
    json.len() > PREFIX.len() + FINGERPRINT_DIGITS && PREFIX_FINDER.find(json).is_some()
}

/// Appends `json` to `out`, calling `replace` in the place of each seal.
pub(crate) fn replace_seals(mut json: &[u8], out: &mut Vec<u8>, mut replace: impl FnMut(Seal, &mut Vec<u8>)) {
    while let Some(start) = PREFIX_FINDER.find(json) {
        let rest = &json[start + PREFIX.len()..];
        let digits = rest.get(1..=FINGERPRINT_DIGITS).filter(|_| matches!(rest[0], b'n' | b's'));
        let fingerprint = digits.and_then(|digits| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok());
        let Some(fingerprint) = fingerprint else {
            out.extend_from_slice(&json[..start + PREFIX.len()]);
            json = rest;
            continue;
        };
        out.extend_from_slice(&json[..start]);
        replace(Seal { fingerprint, is_in_number: rest[0] == b'n' }, out);
        json = &rest[1 + FINGERPRINT_DIGITS..];
    }
    out.extend_from_slice(json);
}

/// Stored JSON as it is shown, with the plain mask for each seal.
pub fn strip_seals(json: Bytes) -> Bytes {
    if !contains_seal(&json) {
        return json;
    }
    let mut out = Vec::with_capacity(json.len());
    write_stripped_json(&json, &mut out);
    out.into()
}

/// Like [`strip_seals`], and appends the result to `out`.
pub fn write_stripped_json(json: &[u8], out: &mut Vec<u8>) {
    replace_seals(json, out, |_, out| out.extend_from_slice(MASK.as_bytes()));
}
