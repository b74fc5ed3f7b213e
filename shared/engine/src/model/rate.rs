//! Rate limit rules, and the amounts that they count.

use std::fmt;
use std::ops::{Add, Sub};

use paceline_job::Rate;
use serde::{Deserialize, Serialize};

use super::time::{MILLISECOND, MINUTE, Nanos, SECOND, to_duration, to_nanos};

/// Even pacing sends a shorter burst sooner than its permits could be renewed.
const MIN_BURST_DURATION: Nanos = 100 * MILLISECOND;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct RateRule {
    pub limit: i64,
    pub window: Nanos,
    /// Whether `limit` counts cost instead of requests.
    pub is_weighted: bool,
    /// How much of `limit` may be used at once, or 0 for even pacing.
    #[serde(default)]
    pub burst: i64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Amount {
    pub requests: i64,
    pub cost: i64,
}

impl RateRule {
    /// `burst` is the step's setting, or 0.
    pub fn new(rate: &Rate, is_weighted: bool, burst: u32) -> Self {
        let (limit, window) = (rate.amount.min(1 << 50) as i64, to_nanos(rate.window));
        let mut rule = Self { limit, window, is_weighted: is_weighted || rate.unit.is_some(), burst: 0 };
        let burst = if rule.is_weighted && burst > 1 { limit } else { limit.min(burst.into()) };
        if burst > 1 && !rule.is_quota() && rule.compute_refill_time(burst) >= MIN_BURST_DURATION {
            rule.burst = burst;
        }
        rule
    }

    /// How long the rate takes to allow `count` more.
    pub fn compute_refill_time(&self, count: i64) -> Nanos {
        (count as f64 * self.get_padded_window() as f64 / self.limit as f64) as Nanos
    }

    /// Added to the window to absorb late timers, network jitter and clock skew.
    pub fn get_margin(&self) -> Nanos {
        (self.window / 50).clamp(5 * MILLISECOND, SECOND)
    }

    pub fn get_padded_window(&self) -> Nanos {
        self.window + self.get_margin()
    }

    /// A quota may be used at once.
    pub fn is_quota(&self) -> bool {
        self.window > MINUTE
    }

    pub fn is_evenly_paced(&self) -> bool {
        !self.is_quota() && self.burst == 0
    }

    /// Even spacing alone cannot enforce a quota, a burst, or a window whose requests differ in cost.
    pub fn needs_usage_log(&self) -> bool {
        self.is_weighted || !self.is_evenly_paced()
    }

    /// The shortest time in which `amount` can be sent.
    pub fn compute_min_duration(&self, amount: Amount) -> Nanos {
        let earlier_count = (amount.get_component_for_rule(self) - 1).max(0);
        let at_once = if self.is_quota() { self.limit } else { self.burst.max(1) };
        self.compute_refill_time(earlier_count - (earlier_count % self.limit).min(at_once - 1))
    }
}

impl fmt::Display for RateRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = self.is_weighted.then(|| "cost".into());
        Rate { amount: self.limit as u64, unit, window: to_duration(self.window) }.fmt(formatter)
    }
}

impl Amount {
    pub const ZERO: Amount = Amount { requests: 0, cost: 0 };
    pub const UNLIMITED: Amount = Amount { requests: 1 << 60, cost: 1 << 60 };

    pub fn for_request(cost: u64) -> Self {
        Self { requests: 1, cost: cost as i64 }
    }

    pub fn is_at_least(self, other: Self) -> bool {
        self.requests >= other.requests && self.cost >= other.cost
    }

    /// The component that `rule` counts.
    pub fn get_component_for_rule(self, rule: &RateRule) -> i64 {
        if rule.is_weighted { self.cost } else { self.requests }
    }

    pub fn get_component_for_rule_mut(&mut self, rule: &RateRule) -> &mut i64 {
        if rule.is_weighted { &mut self.cost } else { &mut self.requests }
    }

    /// The amount with 0 in place of each unlimited component.
    pub fn zero_unlimited_components(self) -> Self {
        let limit = |count: i64| if count > Self::UNLIMITED.requests / 2 { 0 } else { count.max(0) };
        Self { requests: limit(self.requests), cost: limit(self.cost) }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { requests: self.requests + other.requests, cost: self.cost + other.cost }
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { requests: self.requests - other.requests, cost: self.cost - other.cost }
    }
}
