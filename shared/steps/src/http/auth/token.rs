//! An issued credential, and what responses have shown about its validity.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::{HeaderValue, StatusCode};

use super::cookies::CookieJar;

pub enum Proof {
    Bearer(HeaderValue),
    Cookies(CookieJar),
}

impl Proof {
    pub fn get_header(&self) -> Option<&HeaderValue> {
        if let Self::Bearer(header) = self { Some(header) } else { None }
    }
}

pub struct Token {
    pub proof: Proof,
    fetched_at: Instant,
    /// `None` if the server stated no lifetime.
    renew_after: Option<Duration>,
    is_session: bool,
    has_succeeded: AtomicBool,
    is_rejected: AtomicBool,
    /// The previous token was rejected without any successful request.
    previous_token_rejected: bool,
}

impl Token {
    pub(super) fn new(proof: Proof, renew_after: Option<Duration>, is_session: bool, previous: Option<&Token>) -> Self {
        Self {
            proof,
            fetched_at: Instant::now(),
            renew_after,
            is_session,
            has_succeeded: false.into(),
            is_rejected: false.into(),
            previous_token_rejected: previous
                .is_some_and(|token| token.is_rejected.load(Relaxed) && !token.has_succeeded.load(Relaxed)),
        }
    }

    pub(super) fn is_valid_at(&self, time: Instant) -> bool {
        !self.is_rejected.load(Relaxed) && self.renew_after.is_none_or(|age| self.fetched_at + age > time)
    }

    pub fn is_session(&self) -> bool {
        self.is_session
    }

    /// Records `status`, and returns whether a new token may succeed.
    pub fn record_status(&self, status: StatusCode) -> bool {
        // A 403 may be specific to the row, so it invalidates only a token that is older than this.
        const MIN_AGE_FOR_RENEWAL: Duration = Duration::from_secs(1);
        match status {
            StatusCode::UNAUTHORIZED if self.previous_token_rejected && !self.has_succeeded.load(Relaxed) => {
                return false;
            }
            // Repeated logins can lock an account.
            StatusCode::FORBIDDEN if self.is_session => return false,
            StatusCode::FORBIDDEN if self.fetched_at.elapsed() < MIN_AGE_FOR_RENEWAL => {}
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => self.is_rejected.store(true, Relaxed),
            _ => {
                self.has_succeeded.store(true, Relaxed);
                return false;
            }
        }
        true
    }
}
