//! A job's secrets, and the masking that keeps them out of everything stored or shown.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::RwLock;

use aho_corasick::{AhoCorasick, MatchKind};
use bytes::Bytes;

use crate::seal::{MASK, Seal, compute_fingerprint, contains_seal, replace_seals, strip_seals};
use crate::secret_encodings::list_encodings;

/// Shorter values occur by chance in ordinary responses.
const MIN_MASKED_LENGTH: usize = 4;

#[derive(Default)]
pub struct Secrets {
    values: BTreeMap<String, String>,
    masked: RwLock<MaskPatterns>,
}

#[derive(Default)]
struct MaskPatterns {
    patterns: Vec<String>,
    /// One for each pattern.
    fingerprints: Vec<u64>,
    matcher: Option<AhoCorasick>,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.values.keys()).finish()
    }
}

impl Secrets {
    pub fn new(values: BTreeMap<String, String>) -> Self {
        let secrets = Self { values, masked: RwLock::default() };
        secrets.values.values().for_each(|value| secrets.add_masked_value(value));
        secrets
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// Masks a credential that was derived or fetched, such as an access token.
    pub fn add_masked_value(&self, value: &str) {
        let mut masked = self.masked.write().expect("the lock is not poisoned");
        let known = masked.patterns.len();
        for part in list_sensitive_parts(value.trim()).filter(|part| part.len() >= MIN_MASKED_LENGTH) {
            masked.patterns.extend(list_encodings(part));
        }
        masked.patterns.sort();
        masked.patterns.dedup();
        if masked.patterns.len() == known {
            return;
        }
        masked.fingerprints = masked.patterns.iter().map(|pattern| compute_fingerprint(pattern)).collect();
        let matcher = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&masked.patterns);
        masked.matcher = Some(matcher.expect("a few short patterns always build"));
    }

    pub fn mask<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let masked = self.masked.read().expect("the lock is not poisoned");
        let Some(matcher) = masked.matcher.as_ref().filter(|matcher| matcher.is_match(text)) else {
            return text.into();
        };
        let mut out = String::new();
        matcher.replace_all_with(text, &mut out, |_, _, out| {
            out.push_str(MASK);
            true
        });
        out.into()
    }

    /// Masks inside valid JSON, however its strings are escaped, and keeps it valid.
    pub fn mask_json(&self, json: Bytes) -> Bytes {
        strip_seals(self.seal_json(json))
    }

    /// Like [`Self::mask_json`], with a seal for each secret, by which [`Self::restore_json`] finds it again.
    pub fn seal_json(&self, json: Bytes) -> Bytes {
        let masked = self.masked.read().expect("the lock is not poisoned");
        let may_contain_secret =
            |matcher: &&AhoCorasick| memchr::memchr(b'\\', &json).is_some() || matcher.is_match(&json[..]);
        let Some(matcher) = masked.matcher.as_ref().filter(may_contain_secret) else { return json };
        replace_scalars(&json, |token, out| {
            let is_in_number = token[0] != b'"';
            let decoded = serde_json::from_slice::<String>(token).ok();
            // A number, or a string with a lone surrogate, is searched and copied as it is written.
            let write_text = if decoded.is_some() {
                write_escaped
            } else {
                |out: &mut Vec<u8>, text: &str| out.extend(text.bytes())
            };
            let quote_length = usize::from(!is_in_number);
            let text = decoded
                .unwrap_or_else(|| String::from_utf8_lossy(&token[quote_length..token.len() - quote_length]).into());
            if contains_seal(token) || !matcher.is_match(&text) {
                return out.extend_from_slice(token);
            }
            let mut written_end = 0;
            out.push(b'"');
            for found in matcher.find_iter(&text) {
                write_text(out, &text[written_end..found.start()]);
                Seal { fingerprint: compute_fingerprint(&text[found.range()]), is_in_number }.write_to(out);
                written_end = found.end();
            }
            write_text(out, &text[written_end..]);
            out.push(b'"');
        })
    }

    /// Reverses [`Self::seal_json`]. A value whose secret has changed stays sealed, and fails a template that reads it.
    pub fn restore_json(&self, json: Bytes) -> Bytes {
        if !contains_seal(&json) {
            return json;
        }
        let masked = self.masked.read().expect("the lock is not poisoned");
        replace_scalars(&json, |token, out| {
            let (mut restored, mut is_number) = (Vec::new(), false);
            replace_seals(token, &mut restored, |seal, restored| {
                is_number = seal.is_in_number;
                match masked.fingerprints.iter().position(|fingerprint| *fingerprint == seal.fingerprint) {
                    Some(index) => write_escaped(restored, &masked.patterns[index]),
                    None => seal.write_to(restored),
                }
            });
            let quote_length = usize::from(is_number && !contains_seal(&restored));
            out.extend_from_slice(&restored[quote_length..restored.len() - quote_length]);
        })
    }
}

/// Copies valid JSON, calling `replace` in the place of each string and number.
fn replace_scalars(json: &[u8], mut replace: impl FnMut(&[u8], &mut Vec<u8>)) -> Bytes {
    let (mut out, mut rest) = (Vec::with_capacity(json.len()), json);
    while !rest.is_empty() {
        let token;
        (token, rest) = rest.split_at(get_json_token_length(rest));
        match token[0] {
            b'"' | b'-' | b'0'..=b'9' => replace(token, &mut out),
            _ => out.extend_from_slice(token),
        }
    }
    out.into()
}

/// Writes `text` as the inside of a JSON string.
fn write_escaped(out: &mut Vec<u8>, text: &str) {
    let quoted = serde_json::to_vec(text).expect("a string serializes");
    out.extend_from_slice(&quoted[1..quoted.len() - 1]);
}

/// `value` and, for a URL, the password and path, which a server may echo separately.
fn list_sensitive_parts(value: &str) -> impl Iterator<Item = &str> {
    const MIN_SECRET_PATH_LENGTH: usize = 12;
    let after_scheme = value.split_once("://").map_or("", |(_, rest)| rest);
    let (authority, path) = after_scheme.split_once('/').unwrap_or((after_scheme, ""));
    let password = authority.rsplit_once('@').and_then(|(login, _)| Some(login.split_once(':')?.1));
    let is_webhook = value.starts_with("http") && path.len() >= MIN_SECRET_PATH_LENGTH;
    [Some(value), password, is_webhook.then_some(path)].into_iter().flatten()
}

fn get_json_token_length(json: &[u8]) -> usize {
    match json[0] {
        b'"' => {
            let mut end = 1;
            while json[end] != b'"' {
                end += if json[end] == b'\\' { 2 } else { 1 };
            }
            end + 1
        }
        b'-' | b'0'..=b'9' => json.iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count(),
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_in_every_encoding() {
        let secrets = Secrets::new([("A".into(), "s3/cr et".into()), ("B".into(), "987654".into())].into());
        let echo = r#"{"a":"x s3\/cr\u0020et","b":"?k=s3%2Fcr%20et","c":987654,"d":"czMvY3IgZXQ=","e":"\n","f":1.50}"#;
        let expected = r#"{"a":"x [secret]","b":"?k=[secret]","c":"[secret]","d":"[secret]=","e":"\n","f":1.50}"#;
        assert_eq!(secrets.mask_json(echo.into()), expected);
    }

    #[test]
    fn sealed_json_is_restored_only_with_the_same_secret() {
        let create_secrets = |pin: &str| Secrets::new([("A".into(), "a\"bcd".into()), ("B".into(), pin.into())].into());
        let json = r#"{"id":5512340,"a\"bcd":"x a\"bcd\n1234","other":"[secret]"}"#;
        let sealed = create_secrets("1234").seal_json(json.into());
        assert_eq!(create_secrets("1234").seal_json(sealed.clone()), sealed);
        assert_eq!(create_secrets("1234").restore_json(sealed.clone()), json);
        let partly_restored = strip_seals(create_secrets("9876").restore_json(sealed));
        assert_eq!(partly_restored, r#"{"id":"55[secret]0","a\"bcd":"x a\"bcd\n[secret]","other":"[secret]"}"#);
    }

    #[test]
    fn secrets_are_masked_in_html_and_at_every_base64_offset() {
        use base64::Engine;
        let secrets = Secrets::new([("A".into(), "p<a>&s'/s+word".into())].into());
        for echo in ["p&lt;a&gt;&amp;s&#39;/s&#43;word", "p&lt;a&gt;&amp;s&#x27;&#x2f;s+word"] {
            assert_eq!(secrets.mask(echo), MASK);
        }
        for prefix in ["", "a", "ab", "api:"] {
            let encoded = base64::prelude::BASE64_STANDARD.encode(format!("{prefix}p<a>&s'/s+word:x"));
            let masked = secrets.mask(&encoded);
            assert!(masked.contains(MASK) && masked.len() <= MASK.len() + 12, "{masked}");
        }
    }
}
