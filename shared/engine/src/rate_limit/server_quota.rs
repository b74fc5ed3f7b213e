//! The limit that a server reports in its response headers.

use crate::model::time::{DAY, Nanos, SECOND, Timestamp, to_nanos};
use crate::step::RemainingQuota;

#[derive(Clone, Copy)]
pub(super) struct ServerQuota {
    /// Less the requests that were sent since.
    pub remaining_count: i64,
    pub resets_at: Timestamp,
    pub request_sent_at: Timestamp,
}

impl ServerQuota {
    /// `in_flight_count` requests may not be counted in `remaining` yet.
    pub fn new(remaining: RemainingQuota, in_flight_count: i64, request_sent_at: Timestamp, now: Timestamp) -> Self {
        let remaining_count = remaining.request_count.min(1 << 40) as i64 - in_flight_count;
        Self { remaining_count, resets_at: now + to_nanos(remaining.resets_in).min(DAY), request_sent_at }
    }

    /// The requests that the quota allows in `duration`, if it is used evenly until it resets.
    pub fn compute_allowed_count(&self, duration: Nanos, now: Timestamp) -> usize {
        let share = duration as f64 / (self.resets_at - now).max(SECOND) as f64;
        (self.remaining_count as f64 * share.min(1.0)) as usize
    }
}
