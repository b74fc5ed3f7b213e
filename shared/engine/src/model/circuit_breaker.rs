//! Detects an outage from a rate group's recent responses, and schedules the probes that find its end.

use serde::{Deserialize, Serialize};

use super::time::{MINUTE, Nanos, SECOND, Timestamp};

/// The breaker opens when half of this many responses are service errors, and closes after as many that are mostly not.
const WINDOW_SIZE: u32 = 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CircuitBreaker {
    /// One bit for each recent response, set for a service error. The lowest is the latest.
    error_history: u32,
    pub outage: Option<Outage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outage {
    pub started_at: Timestamp,
    /// When the breaker last opened. Responses to earlier requests say nothing new.
    pub opened_at: Timestamp,
    pub probe_at: Timestamp,
    /// The responses since `opened_at`. The breaker is half-open once one is healthy.
    pub healthy_count: u32,
    error_count: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Health {
    Healthy,
    ServiceError {
        /// The request's rows have had a service error before, so they may be its cause.
        is_repeat: bool,
        /// A probe that fails in this way leaves its rows in doubt.
        leaves_doubt: bool,
    },
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct HealthSample {
    pub health: Health,
    pub sent_at: Timestamp,
    pub received_at: Timestamp,
}

/// The wait for the next probe of an outage that has lasted `elapsed`. Probes that leave rows in doubt are fewer.
pub(crate) fn compute_probe_interval(elapsed: Nanos, leaves_doubt: bool) -> Nanos {
    let interval = match leaves_doubt {
        true => elapsed.clamp(4 * SECOND, 5 * MINUTE),
        false => (elapsed / 2).clamp(SECOND, 15 * SECOND),
    };
    interval.max(elapsed / 20).min(15 * MINUTE)
}

impl CircuitBreaker {
    /// The outage, if only probes may be sent.
    pub fn get_open_outage(&self) -> Option<&Outage> {
        self.outage.as_ref().filter(|outage| outage.healthy_count == 0)
    }

    /// Whether no response has been healthy since a request last had its first service error.
    pub fn is_failing(&self) -> bool {
        self.outage.is_none() && self.error_history & 1 == 1
    }

    /// Whether `sample` would change nothing.
    pub fn ignores_sample(&self, sample: &HealthSample) -> bool {
        match (&self.outage, sample.health) {
            (Some(outage), _) if sample.sent_at <= outage.opened_at => true,
            (_, Health::ServiceError { is_repeat: true, .. }) => self.get_open_outage().is_none(),
            (_, health) => health == Health::Healthy && *self == Self::default(),
        }
    }

    pub fn record_sample(&mut self, sample: &HealthSample, outage_timeout: Nanos) {
        if self.ignores_sample(sample) {
            return;
        }
        let (now, is_error) = (sample.received_at, sample.health != Health::Healthy);
        let started_at = match &mut self.outage {
            None => {
                self.error_history = (self.error_history << 1 | u32::from(is_error)) & ((1 << WINDOW_SIZE) - 1);
                (2 * self.error_history.count_ones() >= WINDOW_SIZE).then_some(now)
            }
            Some(outage) => {
                *if is_error { &mut outage.error_count } else { &mut outage.healthy_count } += 1;
                // An outage that nobody probed for long, because the run was stopped, is not known to be continuous.
                let started_at = if now > outage.probe_at + 20 * MINUTE { now } else { outage.started_at };
                (2 * outage.error_count >= outage.healthy_count).then_some(started_at)
            }
        };
        match (started_at, sample.health) {
            (Some(started_at), Health::ServiceError { leaves_doubt, .. }) => {
                let probe_at =
                    (now + compute_probe_interval(now - started_at, leaves_doubt)).min(started_at + outage_timeout);
                self.outage = Some(Outage { started_at, opened_at: now, probe_at, healthy_count: 0, error_count: 0 });
            }
            _ if self.outage.is_some_and(|outage| outage.healthy_count >= WINDOW_SIZE) => *self = Self::default(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays one response a second: `.` is healthy, `x` a service error, and `r` a repeated one.
    fn play_responses(responses: &str) -> CircuitBreaker {
        let mut breaker = CircuitBreaker::default();
        for (response, second) in responses.chars().zip(1..) {
            let error = Health::ServiceError { is_repeat: response == 'r', leaves_doubt: false };
            let (health, time) =
                (if response == '.' { Health::Healthy } else { error }, Timestamp::EPOCH + second * SECOND);
            breaker.record_sample(&HealthSample { health, sent_at: time, received_at: time }, 60 * MINUTE);
        }
        breaker
    }

    #[test]
    fn state_follows_the_recent_responses() {
        let open = "x".repeat(10);
        // responses, has an outage, is open
        for (responses, has_outage, is_open) in [
            ("x".repeat(9), false, false),
            (".x".repeat(10), true, true),
            ("..x".repeat(50), false, false),
            ("xrrrr".repeat(9), false, false),
            (format!("{open}."), true, false),
            (format!("{open}.rrrr"), true, false),
            (format!("{open}..x"), true, true),
            (format!("{open}{}", ".x".repeat(50)), true, true),
            (format!("{open}.....x{}", ".".repeat(15)), false, false),
        ] {
            let breaker = play_responses(&responses);
            assert_eq!(
                (breaker.outage.is_some(), breaker.get_open_outage().is_some()),
                (has_outage, is_open),
                "{responses}"
            );
        }
    }

    #[test]
    fn an_outage_is_continuous_until_the_breaker_closes() {
        let outage = play_responses(&".x".repeat(50)).outage.unwrap();
        assert_eq!(
            (outage.opened_at - outage.started_at, outage.probe_at - outage.opened_at),
            (80 * SECOND, 15 * SECOND)
        );
    }
}
