//! Finds how many requests must be in flight to reach a rate, without building a queue at the server.
//!
//! The limit quadruples whenever most of it is in use. If latency rises in proportion, the limit returns to its earlier
//! value; if latency then falls again, the server was queueing, and the limit is held for a while.

use serde::{Deserialize, Serialize};

use super::time::{Nanos, SECOND, Timestamp};

const GROWTH_FACTOR: usize = 4;
const SAMPLES_PER_ROUND: u32 = 4;
const MIN_LIMIT: usize = 2;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ConcurrencyController {
    limit: usize,
    round_started_at: Timestamp,
    sample_count: u32,
    fastest: Option<Measurement>,
    previous: Option<Measurement>,
    /// Until then the limit does not grow.
    saturated_until: Timestamp,
}

/// The fastest response of a round. A queue delays every response, whereas a long tail delays only some.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Measurement {
    limit: usize,
    in_flight_count: usize,
    latency: Nanos,
}

pub(crate) struct LatencySample {
    pub sent_at: Timestamp,
    pub latency: Nanos,
    /// When the request was sent, itself included.
    pub in_flight_count: usize,
}

pub(crate) struct ConcurrencyBounds {
    pub max_limit: usize,
    pub mean_latency: Nanos,
    pub timeout: Nanos,
}

impl ConcurrencyController {
    pub fn new(limit: usize) -> Self {
        let epoch = Timestamp::EPOCH;
        Self { limit, round_started_at: epoch, sample_count: 0, fastest: None, previous: None, saturated_until: epoch }
    }

    pub fn get_limit(&self) -> usize {
        self.limit
    }

    /// Whether more requests in flight would only wait at the server, or risk a timeout.
    pub fn is_saturated(&self, now: Timestamp) -> bool {
        now < self.saturated_until
    }

    pub fn record_latency(&mut self, sample: LatencySample, get_bounds: impl FnOnce() -> ConcurrencyBounds) {
        let LatencySample { sent_at, latency, in_flight_count } = sample;
        if sent_at < self.round_started_at || 4 * in_flight_count <= 3 * self.limit {
            return;
        }
        let measurement = Measurement { limit: self.limit, in_flight_count, latency };
        let fastest = self.fastest.filter(|fastest| fastest.latency <= latency).unwrap_or(measurement);
        (self.fastest, self.sample_count) = (Some(fastest), self.sample_count + 1);
        if self.sample_count >= SAMPLES_PER_ROUND {
            let now = sent_at + latency;
            (self.fastest, self.sample_count, self.round_started_at) = (None, 0, now);
            self.adjust_limit(fastest, get_bounds(), now);
        }
    }

    fn adjust_limit(&mut self, current: Measurement, bounds: ConcurrencyBounds, now: Timestamp) {
        let latency = current.latency.max(bounds.mean_latency).max(1);
        // The most in flight that stay within three quarters of the timeout even if all of the latency is queueing.
        let safe_limit = (0.75 * current.in_flight_count as f64 * bounds.timeout as f64 / latency as f64) as usize;
        let hold_until = now + (20 * latency).max(10 * SECOND);
        match self.previous.replace(current).filter(|previous| shows_queueing(previous, &current, latency)) {
            _ if current.latency > bounds.timeout / 10 * 9 => self.limit = (self.limit / 2).max(MIN_LIMIT),
            Some(previous) if previous.limit < self.limit => self.limit = previous.limit,
            Some(_) => self.saturated_until = hold_until,
            None if self.is_saturated(now) => {}
            None if safe_limit <= self.limit => self.saturated_until = now + 3 * latency,
            None => self.limit = (GROWTH_FACTOR * self.limit).min(safe_limit).min(bounds.max_limit).max(self.limit),
        }
    }
}

/// Whether latency differs between two limits by at least half of what a queue would cause.
fn shows_queueing(first: &Measurement, second: &Measurement, typical_latency: Nanos) -> bool {
    let (low, high) = if first.limit < second.limit { (first, second) } else { (second, first) };
    let added_share = 1.0 - low.in_flight_count as f64 / high.in_flight_count as f64;
    low.limit < high.limit
        && added_share > 0.0
        && (high.latency - low.latency) as f64 > 0.5 * added_share * typical_latency.max(high.latency) as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::MILLISECOND;

    /// The limit after each round, against a server whose latency depends on the round and on the requests in flight.
    fn list_limits(round_count: usize, get_latency_millis: impl Fn(usize, usize) -> usize) -> Vec<usize> {
        let (mut controller, mut now) = (ConcurrencyController::new(16), Timestamp::EPOCH);
        let play_round = |round_index| {
            let in_flight_count = controller.get_limit();
            let latency = get_latency_millis(round_index, in_flight_count) as Nanos * MILLISECOND;
            for _ in 0..SAMPLES_PER_ROUND {
                let bounds = || ConcurrencyBounds { max_limit: 500, mean_latency: latency, timeout: 30 * SECOND };
                controller.record_latency(LatencySample { sent_at: now, latency, in_flight_count }, bounds);
            }
            now += latency;
            controller.get_limit()
        };
        (0..round_count).map(play_round).collect()
    }

    #[test]
    fn limit_grows_while_latency_is_constant() {
        assert_eq!(list_limits(5, |_, _| 400), [64, 256, 500, 500, 500]);
    }

    #[test]
    fn limit_is_held_if_the_server_queues() {
        assert_eq!(list_limits(5, |_, in_flight_count| in_flight_count * 100), [64, 16, 16, 16, 16]);
    }

    #[test]
    fn growth_continues_after_a_rise_in_latency_that_it_did_not_cause() {
        assert_eq!(list_limits(4, |round_index, _| if round_index == 0 { 100 } else { 900 }), [64, 16, 64, 256]);
    }

    #[test]
    fn limit_falls_until_requests_no_longer_time_out() {
        let limits = list_limits(6, |_, in_flight_count| (in_flight_count * 4000).min(30_000));
        assert!(limits[..2] == [8, 4] && limits[2..].iter().all(|limit| *limit < 7), "{limits:?}");
    }
}
