//! The stored state of a destination's limits, and the rules by which it grants permits.

use serde::{Deserialize, Serialize};

use super::adaptive_rate::{AdaptiveRate, MAX_CONSECUTIVE_BACKOFFS};
use super::permit::{Demand, PERMIT_HORIZON, Permit, PermitRequest};
use super::shared_health::SharedHealth;
use super::timeline::{SlotAllocator, Spacing, Span, compute_fair_share, merge_spans};
use super::usage_log::UsageLog;
use crate::model::time::{MILLISECOND, Nanos, SECOND, Timestamp};
use crate::model::{Amount, RateRule};
use crate::storage::v1::{self, Stored};

/// How late a client may renew before it loses its share.
const GRACE_PERIOD: Nanos = 2 * SECOND;
/// A report that is further in the future was made under a clock that has since been set back.
const MAX_CLOCK_SKEW: Nanos = 5 * SECOND;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct SharedLimiterState {
    pub clients: Vec<LimiterClient>,
    pub usage: UsageLog,
    pub adaptive_rate: AdaptiveRate,
    /// The request interval that the configured rates last required.
    pub configured_interval: Nanos,
    #[serde(default)]
    pub health: SharedHealth,
}

/// A chain that sends to the destination.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct LimiterClient {
    pub id: String,
    pub last_report_id: (u64, u64),
    /// Until then it has a share of the timeline, and its rules other than quotas apply to every client.
    pub active_until: Timestamp,
    pub rules: Vec<RateRule>,
    pub desired_share: f64,
    pub next_slot_at: Timestamp,
    /// The end of the span of its last request.
    pub busy_until: Timestamp,
    pub spans: Vec<Span>,
    /// An allowance that it may have used without reporting it yet.
    pub allowance: Amount,
    pub allowance_expires_at: Timestamp,
    /// Until then, usage is logged as precisely as its rules require.
    #[serde(default)]
    pub returns_at: Timestamp,
}

impl Stored for SharedLimiterState {
    type V1 = v1::SharedLimiterState;
}

impl SharedLimiterState {
    pub fn grant_permit(&mut self, request: &PermitRequest, now: Timestamp) -> Permit {
        if self.adaptive_rate.last_report_at > now + MAX_CLOCK_SKEW {
            self.rewind_clock(now);
        }
        let client_index = self.clients.iter().position(|client| client.id == request.client_id);
        if client_index.is_some_and(|index| self.clients[index].last_report_id > request.report_id) {
            return Permit { next_slot_at: now + PERMIT_HORIZON, ..Permit::default() };
        }
        let mut client = client_index.map_or_default(|index| self.clients.remove(index));
        let active_clients = self.clients.iter().filter(|other| other.active_until > now);
        let imposed_rules = active_clients.flat_map(|other| &other.rules).filter(|rule| !rule.is_quota());
        let rules: Vec<RateRule> = imposed_rules.chain(&request.rules).copied().collect();
        self.usage.update_windows(self.clients.iter().flat_map(|other| &other.rules).chain(&request.rules), now);
        self.expire_clients(now);
        let is_new = client.last_report_id != request.report_id;
        let health = Some(self.health.apply_report(&request.client_id, &request.health, is_new, now));
        self.apply_report(&mut client, request, rules.iter().any(|rule| !rule.is_quota() && !rule.is_weighted), now);

        let mut permit = Permit { spacing: Spacing::from_rules(&rules), health, ..Permit::default() };
        if self.adaptive_rate.consecutive_backoffs >= MAX_CONSECUTIVE_BACKOFFS && request.throttled.is_some() {
            permit.is_persistently_throttled = true;
            (self.adaptive_rate.consecutive_backoffs, self.adaptive_rate.backoff_until) = (0, now);
        }
        client.returns_at = request.returns_at + GRACE_PERIOD;
        client.active_until = if request.keeps_share { client.returns_at } else { Timestamp::EPOCH };
        if let Some(demand) = &request.demand {
            self.back_off_after_rate_decrease(&rules, permit.spacing.per_request, now);
            let adaptive_interval = self.adaptive_rate.compute_interval(now);
            permit.is_slowed_by_throttling = adaptive_interval > permit.spacing.per_request;
            if permit.is_slowed_by_throttling {
                permit.spacing.tolerance = permit.spacing.tolerance.min(50 * MILLISECOND);
            }
            permit.spacing.per_request = permit.spacing.per_request.max(adaptive_interval);
            permit.expires_at = now + PERMIT_HORIZON;
            self.allocate_spans(&mut client, demand, &mut permit, now);
            self.allocate_allowance(&mut client, demand, &rules, &mut permit, now);
            client.active_until = permit.expires_at.max(permit.next_slot_at) + GRACE_PERIOD;
        }
        client.allowance_expires_at = permit.expires_at;
        permit.backoff_until = self.adaptive_rate.backoff_until;
        self.clients.push(client);
        permit
    }

    /// Keeps the usage, and what remained of a backoff. The clients that are still running register again.
    fn rewind_clock(&mut self, now: Timestamp) {
        self.usage.clamp_times(now);
        self.clients.drain(..).for_each(|client| self.usage.record_usage(now, client.allowance));
        let backoff_until = now + (self.adaptive_rate.backoff_until - self.adaptive_rate.last_report_at);
        self.adaptive_rate = AdaptiveRate { backoff_until, ..AdaptiveRate::default() };
        self.health = SharedHealth::default();
    }

    /// Counts the whole allowance of a client that stopped reporting as used.
    fn expire_clients(&mut self, now: Timestamp) {
        for client in &mut self.clients {
            client.spans.retain(|span| span.end > now);
            if client.allowance_expires_at + GRACE_PERIOD < now {
                self.usage.record_usage(client.allowance_expires_at, std::mem::take(&mut client.allowance));
            }
        }
        self.clients.retain(|client| {
            let relevant_until =
                client.active_until.max(client.busy_until).max(client.allowance_expires_at + GRACE_PERIOD);
            relevant_until.max(client.returns_at) >= now || !client.spans.is_empty()
        });
    }

    fn apply_report(&mut self, client: &mut LimiterClient, request: &PermitRequest, has_rate: bool, now: Timestamp) {
        if client.last_report_id.0 != request.report_id.0 {
            // The chain's previous lease has ended. Its holder may have used its permit up to now, but no further.
            self.usage.record_usage(client.allowance_expires_at.min(now), client.allowance);
            let interval = Spacing::from_rules(&client.rules).per_request.max(self.configured_interval);
            let last_request_end = now + interval + 20 * MILLISECOND;
            client.busy_until =
                client.busy_until.max(client.spans.last().map_or_default(|span| span.end.min(last_request_end)));
            client.next_slot_at = if client.spans.is_empty() { client.next_slot_at } else { client.busy_until };
        }
        if client.last_report_id != request.report_id {
            self.usage.record_usage(request.used_at, request.used_amount);
            self.adaptive_rate.record_accepted(request.accepted_count, now);
            if let Some(response) = request.throttled {
                self.adaptive_rate.record_throttle(response, has_rate);
            }
        }
        self.adaptive_rate.backoff_until = self.adaptive_rate.backoff_until.max(request.backoff_until);
        (client.id, client.last_report_id) = (request.client_id.clone(), request.report_id);
        (client.rules, client.spans) = (request.rules.clone(), request.retained_spans.clone());
        client.allowance = request.retained_allowance;
        client.busy_until = client.busy_until.max(request.busy_until);
    }

    /// When a rate is lowered, waits as if the recent requests had been sent at the new `interval`.
    fn back_off_after_rate_decrease(&mut self, rules: &[RateRule], interval: Nanos, now: Timestamp) {
        if interval <= std::mem::replace(&mut self.configured_interval, interval) {
            return;
        }
        for rule in rules.iter().filter(|rule| !rule.needs_usage_log()) {
            let unexpired = self.usage.list_unexpired_usage(rule, now);
            let (last_expiry, used) =
                unexpired.fold((Timestamp::EPOCH, 0), |(_, sum), (expiry, count)| (expiry, sum + count));
            let unreported_until = self.clients.iter().map(|client| client.allowance_expires_at).max();
            let resume_at = match unreported_until.filter(|until| *until > now) {
                Some(until) => until + rule.get_padded_window(),
                None => last_expiry - (rule.get_padded_window() - used.saturating_mul(interval)).max(0),
            };
            self.adaptive_rate.backoff_until = self.adaptive_rate.backoff_until.max(resume_at);
        }
    }

    fn allocate_spans(&self, client: &mut LimiterClient, demand: &Demand, permit: &mut Permit, now: Timestamp) {
        let request_length = permit.spacing.compute_length(demand.next_request);
        let earliest = now.max(self.adaptive_rate.backoff_until).max(client.busy_until);
        let mut occupied = Vec::new();
        for other in &self.clients {
            occupied
                .extend(other.spans.iter().copied().chain([Span { start: Timestamp::EPOCH, end: other.busy_until }]));
        }
        let other_demands: Vec<f64> =
            self.clients.iter().filter(|other| other.active_until > now).map(|other| other.desired_share).collect();
        client.desired_share = demand.desired_share;
        permit.is_shared = !other_demands.is_empty() && request_length > 0;
        if other_demands.is_empty() || request_length == 0 {
            let occupied_ends = occupied.iter().filter(|_| request_length > 0).map(|span| span.end);
            permit.next_slot_at = occupied_ends.fold(earliest, Timestamp::max);
            if permit.next_slot_at <= permit.expires_at {
                let required_cost = Amount { requests: 0, ..demand.required_amount };
                let max_length = request_length.max(permit.spacing.compute_length(required_cost));
                permit.spans = vec![Span { start: permit.next_slot_at, end: permit.expires_at + max_length }];
                client.next_slot_at = permit.next_slot_at + 2 * request_length;
            }
        } else {
            occupied.extend(&client.spans);
            merge_spans(&mut occupied);
            let mut allocator = SlotAllocator {
                next_start: client.next_slot_at,
                share: compute_fair_share(demand.desired_share, other_demands.into_iter()),
                request_length,
                is_aligned: request_length == permit.spacing.per_request,
            };
            (permit.spans, permit.next_slot_at) =
                allocator.allocate_spans(&occupied, earliest.max(now + demand.lead_time), permit.expires_at);
            client.next_slot_at = allocator.next_start;
        }
        client.spans.extend(permit.spans.iter().filter(|_| request_length > 0));
        merge_spans(&mut client.spans);
    }

    fn allocate_allowance(
        &self,
        client: &mut LimiterClient,
        demand: &Demand,
        rules: &[RateRule],
        permit: &mut Permit,
        now: Timestamp,
    ) {
        permit.allowance = Amount::UNLIMITED;
        for rule in rules.iter().filter(|rule| rule.needs_usage_log()) {
            let (retained, required) =
                (client.allowance.get_component_for_rule(rule), demand.required_amount.get_component_for_rule(rule));
            let held_by_others: i64 =
                self.clients.iter().map(|other| other.allowance.get_component_for_rule(rule)).sum();
            let unused = rule.limit - self.usage.list_unexpired_usage(rule, now).map(|(_, count)| count).sum::<i64>();
            let refilled_at = (rule.burst > 0).then(|| self.usage.compute_burst_refill_time(rule, now));
            let compute_tokens = |time: Timestamp| {
                rule.burst - ((time - now) as f64 / rule.compute_refill_time(1).max(1) as f64).ceil() as i64
            };
            let tokens = refilled_at.filter(|_| rule.burst < rule.limit).map_or(i64::MAX, compute_tokens);
            let free = unused.min(tokens) - held_by_others;
            let sender_count = 1 + self.clients.iter().filter(|other| other.active_until > now).count() as i64;
            // Small allowances keep the log precise, and leave capacity for other clients.
            let desired = demand.desired_amount.get_component_for_rule(rule).min(rule.limit / 16).max(required);
            let desired = desired.max(rule.burst / sender_count);
            let allowance = permit.allowance.get_component_for_rule_mut(rule);
            *allowance = (desired.min(free) - retained).clamp(0, *allowance);
            if free.max(retained) < required {
                let available_at = match refilled_at.filter(|_| tokens < unused) {
                    Some(refilled_at) => estimate_burst_availability(rule, refilled_at, required + held_by_others, now),
                    None => self.estimate_availability(rule, unused, required, now),
                };
                let later = permit.allowance_available_at.filter(|(other_at, _)| *other_at > available_at);
                permit.allowance_available_at = later.or(Some((available_at, *rule)));
            }
        }
        client.allowance = client.allowance + permit.allowance.zero_unlimited_components();
    }

    /// When `required` may become available under `rule`, of whose limit `unused` is not in the log.
    fn estimate_availability(&self, rule: &RateRule, mut unused: i64, required: i64, now: Timestamp) -> Timestamp {
        if unused >= required {
            return now + (PERMIT_HORIZON / 4).min(rule.window / 16);
        }
        let sufficient = self.usage.list_unexpired_usage(rule, now).find(|(_, count)| {
            unused += count;
            unused >= required.min(rule.limit)
        });
        sufficient.map_or(now + PERMIT_HORIZON, |(expires_at, _)| expires_at)
    }
}

/// When a burst that is full at `refilled_at` has room for `required`, and for enough more to be worth a renewal.
fn estimate_burst_availability(rule: &RateRule, refilled_at: Timestamp, required: i64, now: Timestamp) -> Timestamp {
    let worthwhile_wait = (rule.compute_refill_time(rule.burst) / 3).min(PERMIT_HORIZON / 3);
    (refilled_at - rule.compute_refill_time((rule.burst - required).max(0))).max(now + worthwhile_wait)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::DAY;

    /// Reports `used_count` requests of a new client, and asks for one more.
    fn request_permit(state: &mut SharedLimiterState, rate: &str, used_count: i64, now: Timestamp) -> Permit {
        let one = Amount::for_request(0);
        let demand =
            Demand { next_request: one, required_amount: one, desired_amount: one, desired_share: 1.0, lead_time: 0 };
        let request = PermitRequest {
            client_id: format!("{rate} {now:?}"),
            report_id: (1, 1),
            rules: vec![RateRule::new(&rate.parse().unwrap(), false, 0)],
            used_amount: Amount { requests: used_count, cost: 0 },
            used_at: now,
            busy_until: now,
            demand: Some(demand),
            ..PermitRequest::default()
        };
        state.grant_permit(&request, now)
    }

    #[test]
    fn run_under_a_clock_that_was_ahead_delays_no_later_run_and_its_usage_still_counts() {
        let (mut state, now) = (SharedLimiterState::default(), Timestamp::EPOCH + 100 * DAY);
        request_permit(&mut state, "10/s", 7, now + 2 * DAY);
        assert!(request_permit(&mut state, "10/s", 0, now).spans[0].start < now + SECOND);
        let (available_at, _) = request_permit(&mut state, "7/day", 0, now).allowance_available_at.unwrap();
        assert_eq!(available_at, now + DAY + SECOND);
    }
}
