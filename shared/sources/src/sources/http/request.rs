//! The request for one page.

use std::sync::Arc;

use paceline_steps::http::{self, Url};

use super::progress::Progress;

pub struct Request {
    pub http: http::Request,
    /// The URL before pagination is applied.
    pub base: Arc<Url>,
    /// The zero-based page index.
    pub page_index: u64,
    pub progress: Progress,
}
