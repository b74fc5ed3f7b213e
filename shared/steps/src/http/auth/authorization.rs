//! Values of the `Authorization` header.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::{AUTHORIZATION, HeaderValue};
use paceline_job::Secrets;

use crate::http::headers::parse_header_value;

pub(super) fn create_basic_header(username: &str, password: &str, secrets: &Secrets) -> HeaderValue {
    let encoded = BASE64_STANDARD.encode(format!("{username}:{password}"));
    secrets.add_masked_value(&encoded);
    HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 fits a header")
}

pub(super) fn create_bearer_header(token: &str) -> Result<HeaderValue, String> {
    parse_header_value(&AUTHORIZATION, &format!("Bearer {}", token.trim()))
}
