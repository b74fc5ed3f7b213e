//! One chain's side of a rate limit. It consumes its permit request by request, with no store access.

use super::adaptive_rate::ThrottledResponse;
use super::breaker_client::BreakerClient;
use super::permit::{Demand, PERMIT_HORIZON, Permit, PermitRequest};
use super::renewal::{Renewal, compute_lead_time, update_shared_state};
use super::server_quota::ServerQuota;
use super::timeline::{Span, merge_spans};
use crate::model::time::{MILLISECOND, Nanos, SECOND, Timestamp, to_nanos};
use crate::model::{Amount, FencingToken, RateRule, Result};
use crate::ports::{Environment, Item, Key};
use crate::step::{Outcome, RemainingQuota, Reply};
use crate::storage::{Storage, keys};

/// When a request can be sent.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Slot {
    At(Timestamp),
    /// Not under the current permit, and under no permit before this time.
    NotBefore(Timestamp),
}

impl Slot {
    pub fn get_time(self) -> Timestamp {
        let (Slot::At(time) | Slot::NotBefore(time)) = self;
        time
    }
}

pub(crate) struct RateLimiter<'a> {
    storage: &'a Storage,
    environment: &'a Environment,
    key: Key,
    next_report: PermitRequest,
    permit: Permit,
    /// The shared state as last seen, so that a renewal needs one write and no read.
    cached_item: Option<Item>,
    is_renewing: bool,
    renewed_at: Timestamp,
    store_latency: Nanos,
    /// What was sent since `period_start`. It sizes the next permit request.
    recent_amount: Amount,
    period_start: Timestamp,
    sent_count: i64,
    in_flight_count: i64,
    /// Cost that was charged but not used, if positive. It is subtracted from the next requests.
    cost_credit: i64,
    server_quota: Option<ServerQuota>,
    consecutive_throttle_count: u32,
    /// Whether the shared state counts on this client.
    is_registered: bool,
    pub breaker: BreakerClient,
}

impl<'a> RateLimiter<'a> {
    pub fn new(
        storage: &'a Storage,
        environment: &'a Environment,
        token: FencingToken,
        group_name: &str,
        rules: &[RateRule],
    ) -> Self {
        let (client_id, report_id) = (format!("{}/{}", token.run_id, token.chain), (token.epoch, 0));
        Self {
            storage,
            environment,
            key: keys::build_limiter_key(group_name),
            next_report: PermitRequest { client_id, report_id, rules: rules.to_vec(), ..PermitRequest::default() },
            permit: Permit::default(),
            cached_item: None,
            is_renewing: false,
            renewed_at: Timestamp::EPOCH,
            store_latency: 0,
            recent_amount: Amount::ZERO,
            period_start: Timestamp::EPOCH,
            sent_count: 0,
            in_flight_count: 0,
            cost_credit: 0,
            server_quota: None,
            consecutive_throttle_count: 0,
            is_registered: false,
            breaker: BreakerClient::default(),
        }
    }

    /// Marks the group as one of many that rows select.
    pub fn mark_row_group(&mut self) {
        self.next_report.is_row_group = true;
    }

    /// They apply from the next permit, so the current one is dropped.
    pub fn add_rules(&mut self, rules: &[RateRule]) {
        for rule in rules {
            if !self.next_report.rules.contains(rule) {
                self.next_report.rules.push(*rule);
                self.permit.expires_at = Timestamp::EPOCH;
            }
        }
    }

    /// Whether it has heard from the shared state yet.
    pub fn has_permit(&self) -> bool {
        self.renewed_at > Timestamp::EPOCH
    }

    pub fn is_slowed_by_throttling(&self) -> bool {
        self.permit.is_slowed_by_throttling
    }

    /// Whether other clients could use what remains of the permit.
    pub fn has_contended_permit(&self) -> bool {
        self.permit.is_shared && !self.permit.spans.is_empty()
    }

    /// The requests that the server's reported limit allows in `duration`, if it reports one.
    pub fn compute_server_allowed_count(&self, duration: Nanos, now: Timestamp) -> Option<usize> {
        self.server_quota.map(|quota| quota.compute_allowed_count(duration, now))
    }

    pub fn is_renewing(&self) -> bool {
        self.is_renewing
    }

    /// Whether the server has throttled every request through the maximum number of backoffs.
    pub fn is_persistently_throttled(&self) -> bool {
        self.permit.is_persistently_throttled
    }

    pub fn get_request_interval(&self) -> Nanos {
        self.permit.spacing.per_request
    }

    /// The slot for a request of `amount`, after the requests `ahead` of it.
    pub fn find_slot(&self, ahead: Amount, amount: Amount, now: Timestamp) -> Slot {
        let (permit, spacing) = (&self.permit, &self.permit.spacing);
        let (mut offset, length) =
            (spacing.compute_length(ahead), spacing.compute_length(self.apply_cost_refund(amount)));
        // A quarter of the tolerance is left for the time between this decision and the socket write.
        let earliest =
            self.get_backoff_end(ahead).max(self.next_report.busy_until).max(now - spacing.tolerance * 3 / 4);
        let has_allowance = permit.allowance.is_at_least(ahead + amount);
        let not_before =
            (earliest + offset).max(permit.next_slot_at).max(self.find_allowance_available_time(has_allowance));
        for span in permit.spans.iter().filter(|_| has_allowance) {
            let start = span.start.max(earliest);
            if (start + offset).max(now) > permit.expires_at {
                break;
            }
            if start + offset + length <= span.end {
                return Slot::At(start + offset);
            }
            offset -= (span.end - start).clamp(0, offset);
        }
        Slot::NotBefore(not_before)
    }

    /// Consumes the slot of a request that starts now. Returns the latest time at which it may be sent.
    pub fn consume_slot(&mut self, slot_time: Timestamp, amount: Amount, now: Timestamp) -> Timestamp {
        let charged = self.apply_cost_refund(amount);
        let (length, report) = (self.permit.spacing.compute_length(charged), &mut self.next_report);
        self.cost_credit -= amount.cost - charged.cost;
        report.busy_until = if length > 0 { slot_time + length } else { report.busy_until };
        let consumed_count = self.permit.spans.iter().take_while(|span| span.end <= slot_time + length).count();
        self.permit.spans.drain(..consumed_count);
        self.permit.allowance = self.permit.allowance - amount;
        (report.used_amount, report.used_at) = (report.used_amount + amount, now);
        self.recent_amount = self.recent_amount + amount;
        (self.sent_count, self.in_flight_count) = (self.sent_count + 1, self.in_flight_count + 1);
        if let Some(quota) = &mut self.server_quota {
            quota.remaining_count -= 1;
        }
        (if length > 0 { slot_time } else { now }) + self.permit.spacing.tolerance
    }

    /// Counts a request that an earlier invocation sent, before its response is recorded.
    pub fn adopt_request(&mut self) {
        self.in_flight_count += 1;
    }

    /// For a response that says nothing about the limit.
    pub fn ignore_response(&mut self) {
        self.in_flight_count -= 1;
    }

    /// `response` is `None` if the request missed its slot and was not sent.
    pub fn record_response(
        &mut self,
        response: Option<&Reply>,
        charged_amount: Amount,
        sent_at: Timestamp,
        now: Timestamp,
    ) {
        self.in_flight_count -= 1;
        let report = &mut self.next_report;
        let Some(response) = response else {
            // Usage that has already been reported is not refunded.
            if report.used_amount.is_at_least(charged_amount) {
                report.used_amount = report.used_amount - charged_amount;
            }
            return;
        };
        if let Outcome::Throttled(retry_after) = response.outcome {
            self.consecutive_throttle_count += 1;
            let earlier = report.throttled;
            let earlier_delay = earlier.and_then(|earlier| Some(earlier.received_at + earlier.retry_after? - now));
            report.throttled = Some(ThrottledResponse {
                sent_at: earlier.map_or(sent_at, |earlier| earlier.sent_at.max(sent_at)),
                received_at: now,
                retry_after: earlier_delay.max(retry_after.map(to_nanos)),
                is_repeated: self.consecutive_throttle_count >= 3 || earlier.is_some_and(|earlier| earlier.is_repeated),
            });
            self.permit.spans.clear();
        } else {
            (report.accepted_count, self.consecutive_throttle_count) = (report.accepted_count + 1, 0);
        }
        if let Some(tokens) = response.tokens.filter(|_| charged_amount.cost > 0) {
            let unused = Amount { requests: 0, cost: charged_amount.cost - tokens.get_total().min(1 << 40) as i64 };
            (report.used_amount, self.permit.allowance) = (report.used_amount - unused, self.permit.allowance + unused);
            self.cost_credit += unused.cost;
        }
        if let Some(remaining) = response.remaining {
            self.record_server_quota(remaining, sent_at, now);
        }
    }

    fn record_server_quota(&mut self, remaining: RemainingQuota, sent_at: Timestamp, now: Timestamp) {
        let quota = ServerQuota::new(remaining, self.in_flight_count, sent_at, now);
        // A window that our own pacing keeps full reports nothing remaining, and yet has room for the next request.
        let is_own_window = |rule: &RateRule| {
            !rule.is_quota()
                && !rule.is_weighted
                && self.sent_count >= rule.limit
                && quota.resets_at <= now + rule.window + SECOND
        };
        let is_stale = self.server_quota.is_some_and(|quota| quota.request_sent_at > sent_at);
        if is_stale || self.next_report.rules.iter().any(is_own_window) {
            return;
        }
        self.server_quota = Some(quota);
        if remaining.request_count == 0 {
            self.next_report.backoff_until = self.next_report.backoff_until.max(quota.resets_at);
        }
    }

    /// When to renew the permit, for a request that has `slot` and needs an allowance of `required`.
    pub fn get_renewal_time(&self, slot: Slot, required: Amount) -> Timestamp {
        match slot {
            _ if self.is_renewing => Timestamp::NEVER,
            _ if self.has_urgent_report() => Timestamp::EPOCH,
            // Frequent renewals take over soon what a client that has finished gives up.
            Slot::At(_) if self.permit.is_shared && !self.storage.is_billed_by_size() => {
                self.renewed_at + PERMIT_HORIZON / 12
            }
            Slot::At(_) => self.permit.expires_at - (PERMIT_HORIZON / 3 + self.store_latency.min(PERMIT_HORIZON / 6)),
            Slot::NotBefore(not_before) => {
                let has_allowance = self.permit.allowance.is_at_least(required);
                let allowance_at = self.find_allowance_available_time(has_allowance);
                let min_interval =
                    if !has_allowance && allowance_at == Timestamp::EPOCH { 0 } else { 50 * MILLISECOND };
                (not_before - PERMIT_HORIZON * 2 / 3).max(allowance_at).max(self.renewed_at + min_interval)
            }
        }
    }

    /// Like [`Self::get_renewal_time`], for a request that the circuit breaker blocks until `blocked_until`.
    pub fn get_probe_request_time(&self, blocked_until: Timestamp) -> Timestamp {
        match self.is_renewing {
            true => Timestamp::NEVER,
            false if self.has_urgent_report() => Timestamp::EPOCH,
            false => blocked_until.max(self.renewed_at + 50 * MILLISECOND),
        }
    }

    /// Whether other clients must learn of a new backoff or outage at once.
    fn has_urgent_report(&self) -> bool {
        self.next_report.throttled.is_some()
            || self.next_report.backoff_until > self.permit.backoff_until
            || self.breaker.has_changed()
    }

    /// Completes "waiting for ...".
    pub fn describe_wait_reason(&self, now: Timestamp) -> String {
        let paced_rules = self.next_report.rules.iter().filter(|rule| rule.is_evenly_paced());
        let tightest = paced_rules.max_by_key(|rule| rule.window / rule.limit);
        match (self.permit.allowance_available_at.filter(|(available_at, _)| *available_at > now), tightest) {
            _ if self.get_backoff_end(Amount::ZERO) > now.max(self.next_report.busy_until) => {
                "the server's rate limit to reset".into()
            }
            (Some((_, rule)), _) => format!("the limit of {rule}"),
            (None, Some(rule)) => format!("the rate of {rule}"),
            (None, None) => "the rate that the server accepts".into(),
        }
    }

    /// Requests a permit for `amount` after the requests `ahead`. Pass the result to [`Self::complete_renewal`].
    pub fn start_renewal(
        &mut self,
        ahead: Amount,
        amount: Amount,
        needs_probe: bool,
    ) -> impl Future<Output = Result<Renewal>> + use<'a> {
        let (now, spacing, recent) = (self.environment.get_time(), self.permit.spacing, self.recent_amount);
        let elapsed = (now - self.period_start).max(1);
        let extrapolate = |count: i64| (2.0 * count as f64 * (PERMIT_HORIZON as f64 / elapsed as f64).min(2.0)) as i64;
        let used_share = spacing.compute_length(recent) as f64 / elapsed as f64;
        let is_representative = recent.requests > 0 && (PERMIT_HORIZON / 3..2 * PERMIT_HORIZON).contains(&elapsed);
        let is_too_recent = elapsed < PERMIT_HORIZON / 3 && self.permit.is_shared;
        let previous_share =
            self.next_report.demand.filter(|_| is_too_recent).map_or(1.0, |demand| demand.desired_share);
        self.next_report.demand = Some(Demand {
            next_request: self.apply_cost_refund(amount),
            required_amount: ahead + amount,
            desired_amount: Amount {
                requests: extrapolate(recent.requests).max(4),
                cost: extrapolate(recent.cost).max(4 * amount.cost),
            },
            desired_share: if is_representative { (2.0 * used_share).clamp(0.02, 1.0) } else { previous_share },
            lead_time: compute_lead_time(self.store_latency),
        });
        let earliest = self.next_report.busy_until.max(now - spacing.tolerance);
        self.permit.spans.retain(|span| span.end >= span.start.max(earliest) + spacing.per_request);
        if now > self.permit.expires_at {
            (self.permit.spans, self.permit.allowance) = Default::default();
        }
        let is_paced = spacing.per_request > 0 || spacing.per_cost > 0.0;
        let retained = self.permit.spans.iter().filter(|_| is_paced);
        self.next_report.retained_spans =
            retained.map(|span| Span { start: span.start.max(earliest), ..*span }).collect();
        self.next_report.retained_allowance = self.permit.allowance.zero_unlimited_components();
        if !is_too_recent {
            (self.recent_amount, self.period_start) = (Amount::ZERO, now);
        }
        self.is_registered = true;
        self.send_report(needs_probe)
    }

    pub fn complete_renewal(&mut self, renewal: Result<Renewal>, now: Timestamp) -> Result<()> {
        self.is_renewing = false;
        // The report's usage may be lost, so the permit must not be released. Its allowance then counts as used.
        let Renewal { mut permit, item, requested_at } =
            renewal.inspect_err(|_| (self.cached_item, self.is_registered) = (None, false))?;
        permit.health.into_iter().for_each(|grant| self.breaker.apply_grant(grant));
        if self.permit.spacing.compute_length(Amount::for_request(1)) > 0 {
            permit.spans.append(&mut self.permit.spans);
            merge_spans(&mut permit.spans);
        }
        if self.next_report.throttled.is_some() {
            permit.spans.clear();
        }
        permit.allowance = permit.allowance + self.permit.allowance.zero_unlimited_components();
        (self.permit, self.cached_item) = (permit, item);
        (self.renewed_at, self.store_latency) = (now, now - requested_at);
        Ok(())
    }

    /// Whether the shared state lacks usage, or holds a permit for this client.
    pub fn needs_release(&self) -> bool {
        self.is_registered || self.cached_item.is_some() && self.has_urgent_report()
    }

    /// Reports the usage and gives up the permit. Pass the result to [`Self::complete_renewal`] to go on afterwards.
    ///
    /// A chain that will return for its next slot at `returns_at` keeps its share until then.
    pub fn start_release(&mut self, returns_at: Option<Timestamp>) -> impl Future<Output = Result<Renewal>> + use<'a> {
        let report = &mut self.next_report;
        (report.retained_spans, report.retained_allowance) = (Vec::new(), Amount::ZERO);
        (report.demand, report.returns_at) = (None, returns_at.unwrap_or_default());
        let waits_for_allowance = self.permit.allowance_available_at.is_some_and(|(_, rule)| rule.is_quota());
        report.keeps_share = !waits_for_allowance && !self.breaker.is_open();
        (self.permit.spans, self.permit.allowance, self.is_registered) = Default::default();
        self.breaker.drop_probe();
        self.send_report(false)
    }

    /// Releases the permit at the end of an invocation.
    pub async fn release_permit(&mut self, returns_at: Option<Timestamp>) -> Result<()> {
        if self.needs_release() {
            self.start_release(returns_at).await?;
        }
        Ok(())
    }

    fn send_report(&mut self, needs_probe: bool) -> impl Future<Output = Result<Renewal>> + use<'a> {
        self.is_renewing = true;
        self.next_report.report_id.1 += 1;
        let request = PermitRequest { health: self.breaker.take_report(needs_probe), ..self.next_report.clone() };
        (self.next_report.used_amount, self.next_report.accepted_count, self.next_report.throttled) =
            (Amount::ZERO, 0, None);
        update_shared_state(self.storage, self.environment, self.key.clone(), self.cached_item.clone(), request)
    }

    /// When the missing allowance becomes available, if that is known.
    fn find_allowance_available_time(&self, has_allowance: bool) -> Timestamp {
        self.permit.allowance_available_at.filter(|_| !has_allowance).map_or_default(|(available_at, _)| available_at)
    }

    fn get_backoff_end(&self, ahead: Amount) -> Timestamp {
        let exhausted_quota = self.server_quota.filter(|quota| quota.remaining_count <= ahead.requests);
        let resets_at = exhausted_quota.map_or_default(|quota| quota.resets_at);
        resets_at.max(self.permit.backoff_until).max(self.next_report.backoff_until)
    }

    fn apply_cost_refund(&self, amount: Amount) -> Amount {
        Amount { cost: (amount.cost - self.cost_credit).clamp(0, 2 * amount.cost), ..amount }
    }
}
