//! Derives from throttled responses how long to back off and what rate the server accepts.

use serde::{Deserialize, Serialize};

use crate::model::time::{DAY, MINUTE, Nanos, SECOND, Timestamp};

/// Consecutive backoffs with no accepted request before the run halts. They add up to at least two minutes.
pub(super) const MAX_CONSECUTIVE_BACKOFFS: u32 = 9;
const MEASUREMENT_WINDOW: Nanos = 20 * SECOND;

#[derive(Debug, Clone, Copy)]
pub(super) struct ThrottledResponse {
    pub sent_at: Timestamp,
    pub received_at: Timestamp,
    pub retry_after: Option<Nanos>,
    /// Whether several consecutive responses were throttled.
    pub is_repeated: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct AdaptiveRate {
    pub backoff_until: Timestamp,
    pub consecutive_backoffs: u32,
    pub last_throttled_at: Timestamp,
    /// Throttles that followed each other closely.
    pub throttle_count: u32,
    /// Requests accepted since `measurement_start`.
    pub accepted_count: f64,
    pub measurement_start: Timestamp,
    pub last_report_at: Timestamp,
    pub ceiling: Option<RateCeiling>,
    /// How many more isolated throttles are taken for spurious before the ceiling applies.
    #[serde(default)]
    pub tolerated_count: u32,
    /// How often in succession a request under the ceiling was throttled, which shows that slowing down does not help.
    #[serde(default)]
    pub futile_slowdown_count: u32,
    /// The most requests a second that were accepted between tolerated throttles. No real limit is lower.
    #[serde(default)]
    pub proven_rate: f64,
}

/// The rate at which throttling last began.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct RateCeiling {
    pub accepted_count: f64,
    pub period: Nanos,
    pub effective_from: Timestamp,
    /// How long the rate takes to return to the ceiling.
    pub recovery_time: Nanos,
}

impl RateCeiling {
    /// Requests a second.
    fn get_rate(&self) -> f64 {
        self.accepted_count * SECOND as f64 / self.period as f64
    }
}

impl AdaptiveRate {
    pub fn record_accepted(&mut self, count: u64, now: Timestamp) {
        if now > self.last_report_at.max(self.backoff_until) + 2 * MINUTE {
            (self.accepted_count, self.measurement_start) = (0.0, now);
            (self.throttle_count, self.consecutive_backoffs) = (0, 0);
        }
        self.last_report_at = now;
        if count == 0 {
            return;
        }
        self.consecutive_backoffs = 0;
        match &mut self.ceiling {
            // These requests were in flight when the backoff began.
            Some(ceiling) if now < ceiling.effective_from => ceiling.accepted_count += count as f64,
            _ => self.accepted_count += count as f64,
        }
        let elapsed = now - self.measurement_start;
        if elapsed > MEASUREMENT_WINDOW && self.accepted_count >= 20.0 {
            (self.accepted_count, self.measurement_start) = (self.accepted_count / 2.0, now - elapsed / 2);
        }
    }

    pub fn record_throttle(&mut self, response: ThrottledResponse, has_configured_rate: bool) {
        let (received_at, retry_after) = (response.received_at, response.retry_after);
        let retry_after = retry_after.map(|delay| delay.min(DAY + 60 * MINUTE));
        if response.sent_at <= self.last_throttled_at {
            self.backoff_until = self.backoff_until.max(received_at + retry_after.unwrap_or(0));
            self.tolerated_count = if response.is_repeated { 0 } else { self.tolerated_count };
            return;
        }
        let exponential = ((SECOND / 2) << self.consecutive_backoffs.min(7)).clamp(SECOND, MINUTE);
        let backoff = match retry_after {
            Some(delay) if self.consecutive_backoffs < 3 => delay,
            _ => exponential.max(retry_after.unwrap_or(0)),
        };
        let quiet_period = 2 * MINUTE + self.ceiling.map_or(0, |ceiling| 2 * ceiling.recovery_time);
        self.throttle_count = if received_at > self.backoff_until + quiet_period { 1 } else { self.throttle_count + 1 };
        self.update_tolerance(response, has_configured_rate);
        self.consecutive_backoffs += 1;
        self.last_throttled_at = received_at;
        self.backoff_until = self.backoff_until.max(received_at + backoff);

        // One throttle may be spurious, so the first recovery is fast. Each probe costs a backoff, so later ones are slow.
        let unit = backoff.clamp(SECOND, MINUTE);
        let recovery_time = [SECOND, 4 * unit, 10 * unit][self.throttle_count.min(3) as usize - 1];
        let (accepted_count, period) = match self.ceiling {
            Some(previous) if self.accepted_count == 0.0 => (previous.accepted_count, previous.period),
            _ => (self.accepted_count, unit.max(received_at - self.measurement_start)),
        };
        self.ceiling = Some(RateCeiling { accepted_count, period, effective_from: self.backoff_until, recovery_time });
        (self.accepted_count, self.measurement_start) = (0.0, self.backoff_until);
    }

    /// Decides whether the ceiling that a new throttle sets is to apply.
    fn update_tolerance(&mut self, response: ThrottledResponse, has_configured_rate: bool) {
        let is_isolated = self.consecutive_backoffs == 0 && !response.is_repeated;
        let was_under_ceiling =
            self.ceiling.is_some_and(|ceiling| response.sent_at < ceiling.effective_from + ceiling.recovery_time);
        let previous_rate =
            std::mem::take(&mut self.proven_rate).max(self.ceiling.map_or(0.0, |ceiling| ceiling.get_rate()));
        if self.throttle_count == 1 {
            (self.tolerated_count, self.futile_slowdown_count) = (if has_configured_rate { 2 } else { 0 }, 0);
        } else if is_isolated && self.tolerated_count > 0 {
            (self.tolerated_count, self.proven_rate) = (self.tolerated_count - 1, previous_rate);
        } else if is_isolated && was_under_ceiling {
            self.futile_slowdown_count = (self.futile_slowdown_count + 1).min(4);
            self.tolerated_count = 4_u32.pow(self.futile_slowdown_count);
        } else if self.tolerated_count > 0 && !response.is_repeated && self.consecutive_backoffs == 1 {
            // Two spurious throttles are sometimes consecutive.
            self.proven_rate = previous_rate;
        } else {
            (self.tolerated_count, self.futile_slowdown_count) = (0, 0);
        }
    }

    /// The interval between requests that throttling requires. The rate follows a cubic curve: it starts just under
    /// the ceiling, flattens there, and then grows until it is throttled again or no longer limits anything.
    pub fn compute_interval(&self, now: Timestamp) -> Nanos {
        let applies = |ceiling: &RateCeiling| ceiling.accepted_count > 0.0 && self.tolerated_count == 0;
        let Some(ceiling) = self.ceiling.filter(applies) else { return 0 };
        let progress = (now - ceiling.effective_from).max(0) as f64 / ceiling.recovery_time as f64;
        let rate = ceiling.get_rate().max(self.proven_rate) * (1.0 + 0.05 * (progress - 1.0).powi(3));
        if progress > 60.0 { 0 } else { ((SECOND as f64 / rate) as Nanos).min(MINUTE) }
    }
}
