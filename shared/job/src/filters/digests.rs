//! Hashes, signatures and base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use md5::Md5;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, Value};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::coercion::{coerce_to_text, create_filter_error};

pub(super) fn register_filters(jinja: &mut Environment<'static>) {
    jinja.add_filter("md5", compute_digest::<Md5>);
    jinja.add_filter("sha1", compute_digest::<Sha1>);
    jinja.add_filter("sha256", compute_digest::<Sha256>);
    jinja.add_filter("hmac", |value: &Value, key: &str, options: Kwargs| {
        let signer =
            Hmac::<Sha256>::new_from_slice(key.as_bytes()).map_err(|error| create_filter_error(error.to_string()))?;
        encode_digest(&signer.chain_update(coerce_to_text(value)?.as_bytes()).finalize().into_bytes(), &options)
    });
    jinja.add_filter("base64", |value: &Value| {
        Ok::<_, Error>(BASE64_STANDARD.encode(coerce_to_text(value)?.as_bytes()))
    });
    jinja.add_filter("base64_decode", |value: &str| {
        let decoded = BASE64_STANDARD.decode(value.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        decoded.ok_or_else(|| create_filter_error("the value is not base64-encoded UTF-8"))
    });
}

fn compute_digest<D: Digest>(value: &Value, options: Kwargs) -> Result<String, Error> {
    encode_digest(&D::digest(coerce_to_text(value)?.as_bytes()), &options)
}

fn encode_digest(bytes: &[u8], options: &Kwargs) -> Result<String, Error> {
    let encoding: Option<&str> = options.get("encoding")?;
    options.assert_all_used()?;
    match encoding {
        None | Some("hex") => Ok(bytes
            .iter()
            .flat_map(|byte| [byte >> 4, byte & 15])
            .filter_map(|half| char::from_digit(half.into(), 16))
            .collect()),
        Some("base64") => Ok(BASE64_STANDARD.encode(bytes)),
        Some(_) => Err(create_filter_error("`encoding` is 'hex' or 'base64'")),
    }
}
