//! Instants and durations as integers, so that they can be stored, compared between machines and simulated.

use std::ops::{Add, AddAssign, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A signed duration in nanoseconds.
pub type Nanos = i64;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000 * MILLISECOND;
pub const MINUTE: Nanos = 60 * SECOND;
pub const DAY: Nanos = 24 * 60 * MINUTE;
/// Half the range, so that adding it to a timestamp cannot overflow.
pub const FOREVER: Nanos = Nanos::MAX / 2;

/// An instant, in nanoseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timestamp(i64);

impl Timestamp {
    /// Earlier than every real instant, so it also means "immediately".
    pub const EPOCH: Self = Self(0);
    pub const NEVER: Self = Self(FOREVER);

    pub const fn from_unix_nanos(nanos: i64) -> Self {
        Self(nanos)
    }

    pub fn to_unix_nanos(self) -> i64 {
        self.0
    }

    /// Truncated to milliseconds.
    pub fn to_jiff(self) -> jiff::Timestamp {
        jiff::Timestamp::from_millisecond(self.0 / MILLISECOND).unwrap_or_default()
    }

    /// The latest multiple of `interval` that is not after this instant.
    pub fn round_down(self, interval: Nanos) -> Self {
        Self(self.0 - self.0.rem_euclid(interval))
    }

    /// The earliest multiple of `interval` that is not before this instant.
    pub fn round_up(self, interval: Nanos) -> Self {
        Self(self.0 + (-self.0).rem_euclid(interval))
    }
}

impl Add<Nanos> for Timestamp {
    type Output = Self;

    fn add(self, duration: Nanos) -> Self {
        Self(self.0 + duration)
    }
}

impl AddAssign<Nanos> for Timestamp {
    fn add_assign(&mut self, duration: Nanos) {
        self.0 += duration;
    }
}

impl Sub<Nanos> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Nanos) -> Self {
        Self(self.0 - duration)
    }
}

impl Sub for Timestamp {
    type Output = Nanos;

    fn sub(self, earlier: Self) -> Nanos {
        self.0 - earlier.0
    }
}

pub fn to_nanos(duration: Duration) -> Nanos {
    duration.as_nanos().min(FOREVER as u128) as Nanos
}

/// A negative duration becomes zero.
pub fn to_duration(nanos: Nanos) -> Duration {
    Duration::from_nanos(nanos.max(0) as u64)
}
