//! The cookies of a session.

use std::sync::RwLock;

use cookie_store::CookieStore;
use http::header::{COOKIE, HeaderMap, HeaderValue, SET_COOKIE};
use paceline_job::Secrets;
use url::Url;

/// A shorter value is a preference such as `en-US`, and masking it would damage results.
const MIN_SECRET_LENGTH: usize = 6;

#[derive(Default)]
pub struct CookieJar(RwLock<CookieStore>);

impl CookieJar {
    pub fn is_empty(&self) -> bool {
        self.0.read().expect("the lock is not poisoned").iter_unexpired().next().is_none()
    }

    /// Adds the cookies for `url` to those that the job sets.
    pub fn add_header(&self, headers: &mut HeaderMap, url: &Url) {
        let store = self.0.read().expect("the lock is not poisoned");
        let configured = headers.get(COOKIE).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
        let stored = store.get_request_values(url).map(|(name, value)| format!("{name}={value}"));
        let text = configured.into_iter().chain(stored).collect::<Vec<_>>().join("; ");
        if let Some(header) = HeaderValue::try_from(text).ok().filter(|header| !header.is_empty()) {
            headers.insert(COOKIE, header);
        }
    }

    pub fn store_cookies(&self, response_headers: &HeaderMap, url: &Url) {
        for header in response_headers.get_all(SET_COOKIE) {
            let mut store = self.0.write().expect("the lock is not poisoned");
            // Browsers also ignore a cookie that is malformed or belongs to another domain.
            let _ignored = store.parse(&String::from_utf8_lossy(header.as_bytes()), url);
        }
    }

    /// Masks the value of each cookie that `is_exposed` selects.
    pub fn mask_values(&self, secrets: &Secrets, is_exposed: impl Fn(&str) -> bool) {
        for cookie in self.0.read().expect("the lock is not poisoned").iter_any() {
            let value = cookie.value().trim_matches('"');
            if value.len() >= MIN_SECRET_LENGTH && is_exposed(value) {
                secrets.add_masked_value(value);
            }
        }
    }
}
