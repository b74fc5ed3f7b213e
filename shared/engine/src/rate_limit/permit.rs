//! What a limiter reports to the shared state, and the permit that it receives.

use super::adaptive_rate::ThrottledResponse;
use super::shared_health::{HealthGrant, HealthReport};
use super::timeline::{Spacing, Span};
use crate::model::time::{MILLISECOND, Nanos, Timestamp};
use crate::model::{Amount, RateRule};

/// How far ahead a permit reaches. It bounds the capacity that a crash wastes, and how long a new client waits.
pub(super) const PERMIT_HORIZON: Nanos = 1_500 * MILLISECOND;

#[derive(Debug, Clone, Default)]
pub(super) struct PermitRequest {
    pub client_id: String,
    /// The lease epoch, and the number of the report within that lease.
    pub report_id: (u64, u64),
    pub rules: Vec<RateRule>,
    pub used_amount: Amount,
    pub used_at: Timestamp,
    pub accepted_count: u64,
    pub throttled: Option<ThrottledResponse>,
    pub backoff_until: Timestamp,
    pub busy_until: Timestamp,
    /// The parts of the current permit that the client keeps using during the renewal.
    pub retained_spans: Vec<Span>,
    pub retained_allowance: Amount,
    /// `None` if the client is releasing its permit.
    pub demand: Option<Demand>,
    /// When a client that is releasing its permit to wait for this limit will return.
    pub returns_at: Timestamp,
    /// Whether it then waits for the timeline, and so keeps its share of it.
    pub keeps_share: bool,
    pub health: HealthReport,
    /// Whether the group is one of many that rows select.
    pub is_row_group: bool,
}

impl PermitRequest {
    /// Whether a group that has no item yet can do without one. A list of links may have a million such groups.
    pub fn is_worth_storing(&self) -> bool {
        !self.is_row_group
            || !self.rules.is_empty()
            || self.throttled.is_some()
            || self.backoff_until > Timestamp::EPOCH
            || !self.health.samples.is_empty()
            || self.accepted_count >= 10
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Demand {
    pub next_request: Amount,
    /// The allowance for the next request and those ahead of it.
    pub required_amount: Amount,
    pub desired_amount: Amount,
    /// The fraction of the timeline that the client could use.
    pub desired_share: f64,
    /// How soon the client can use the permit.
    pub lead_time: Nanos,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Permit {
    pub spacing: Spacing,
    pub spans: Vec<Span>,
    /// In addition to the retained allowance. A component that no rule counts is unlimited.
    pub allowance: Amount,
    pub expires_at: Timestamp,
    pub backoff_until: Timestamp,
    /// When the timeline next has a free slot after `spans`.
    pub next_slot_at: Timestamp,
    /// When the required allowance becomes available, and the rule that withholds it.
    pub allowance_available_at: Option<(Timestamp, RateRule)>,
    pub is_persistently_throttled: bool,
    /// Whether throttled responses have lowered the rate below the configured one.
    pub is_slowed_by_throttling: bool,
    /// Whether other clients have a share of the timeline.
    pub is_shared: bool,
    /// `None` if the report was from an earlier lease.
    pub health: Option<HealthGrant>,
}
