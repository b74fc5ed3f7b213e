//! The keys of an `http` source.

use std::num::NonZeroU64;

use indexmap::IndexMap;
use paceline_job::{SpannedValue, Text};
use paceline_steps::http::{self, AuthSettings};
use schemars::JsonSchema;
use serde::Deserialize;

/// Rows from a paginated HTTP API. Without a pagination setting, `Link` headers are followed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The first page. Here and in the other parts of the request, `cursor` is the cursor, page number or offset.
    url: Text,
    /// Defaults to GET.
    method: Option<Text>,
    /// Added to the URL.
    #[serde(default)]
    query: IndexMap<String, SpannedValue>,
    /// A template for each header.
    #[serde(default)]
    headers: IndexMap<String, Text>,
    /// A JSON body.
    json: Option<SpannedValue>,
    /// A URL-encoded form as the body.
    form: Option<IndexMap<String, SpannedValue>>,
    auth: Option<AuthSettings>,
    /// A proxy's URL, or "" for none.
    proxy: Option<Text>,
    /// A certificate authority to trust beside the system's.
    ca: Option<Text>,
    /// A client certificate: PEM text, or a file of it.
    client_cert: Option<Text>,
    /// The certificate's private key, unless `client_cert` holds it: PEM text, or a file of it.
    client_key: Option<Text>,
    /// An expression on `reply`. A success for which it is false refuses the run.
    ok_if: Option<Text>,
    /// An expression on `reply`, for APIs that throttle with another status than 429.
    throttled_if: Option<Text>,
    /// An expression for the list of rows in `page`. Defaults to the whole body.
    pub rows: Option<Text>,
    pub cursor: Option<Cursor>,
    /// Increments a page number until a page is empty.
    pub page_number: Option<Counter>,
    /// Advances an offset until a page is empty.
    pub offset: Option<Counter>,
    /// An expression for the next page's URL, which must be on the same host.
    pub next_url: Option<Text>,
    /// An expression for whether another page follows.
    pub more: Option<Text>,
    /// Statuses that mean the end of the list on any page but the first, such as [404].
    #[serde(default)]
    pub end_on: Vec<u16>,
    /// An expression for the length of the whole list, or "none". Defaults to a field such as `total` or `total_count`.
    pub total: Option<Text>,
    /// Accept a row that the previous page also had.
    #[serde(default)]
    pub allow_repeats: bool,
    /// The run is refused if there are more pages than this.
    #[serde(default = "default_max_pages")]
    pub max_pages: NonZeroU64,
}

/// Sends back a value from each page to get the next.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cursor {
    /// The query parameter that carries it. Leave it out to place `cursor` in the request yourself.
    pub param: Option<String>,
    /// An expression for the next cursor in `page`. The last page has none.
    pub next: Text,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Counter {
    /// The query parameter that carries it. Leave it out to place `cursor` in the request yourself.
    pub param: Option<String>,
    /// Where to start. Defaults to page 1, or to offset 0.
    pub first: Option<u32>,
}

fn default_max_pages() -> NonZeroU64 {
    NonZeroU64::new(100_000).expect("it is not 0")
}

impl Settings {
    /// The keys that a source shares with a step.
    pub fn to_step_settings(&self) -> http::Settings {
        http::Settings {
            method: self.method.clone(),
            query: self.query.clone(),
            headers: self.headers.clone(),
            json: self.json.clone(),
            form: self.form.clone(),
            auth: self.auth.clone(),
            proxy: self.proxy.clone(),
            ca: self.ca.clone(),
            client_cert: self.client_cert.clone(),
            client_key: self.client_key.clone(),
            ok_if: self.ok_if.clone(),
            throttled_if: self.throttled_if.clone(),
            ..http::Settings::new(self.url.clone())
        }
    }
}
