//! A row's request, rendered.

use std::sync::Arc;

use http::Method;
use paceline_job::Scope;
use url::Url;

use super::body::Body;
use super::headers::Header;
use crate::files::SaveTarget;

pub struct Request {
    pub url: Arc<Url>,
    pub body: Body,
    pub scope: Scope,
    pub(super) headers: Vec<Header>,
    pub(super) save: Option<Box<SaveTarget>>,
}

/// Whether the method has a body and an Idempotency-Key by default.
pub(super) fn has_default_body(method: &Method) -> bool {
    [Method::POST, Method::PUT, Method::PATCH].contains(method)
}
