//! The sending side of one task queue: its send intents, its requests in flight and their latency.

use std::collections::VecDeque;

use paceline_job::Section;
use paceline_job::spec::DEFAULT_CONCURRENCY;

use super::lane::Lane;
use super::rate_groups::{Group, GroupId};
use super::request::{QueueId, Request, RequestKind};
use crate::executor::{PermitNeed, StepExecutor};
use crate::model::time::{MILLISECOND, Nanos, SECOND, Timestamp};
use crate::model::{Amount, Cause, ConcurrencyBounds, ConcurrencyController, LatencySample, RateRule};
use crate::step::{Outcome, Reply};

/// Before the first response, a step may have one request in flight for each such part of its timeout.
const TIMEOUT_PER_INITIAL_REQUEST: Nanos = 2 * SECOND;
const MAX_INITIAL_CONCURRENCY: usize = 64;

pub(super) struct Channel<'a> {
    pub queue_id: QueueId,
    pub kind: RequestKind,
    pub group_id: GroupId,
    pub executor: StepExecutor<'a>,
    /// Hooks are neither stopped by a halt nor covered by the circuit breaker.
    pub is_row_step: bool,
    pub is_row_group: bool,
    pub intents: VecDeque<Request>,
    pub in_flight_count: usize,
    /// A moving average.
    pub latency: Option<Nanos>,
    pub last_response_at: Timestamp,
    /// `None` unless its concurrency follows a rate.
    pub controller: Option<ConcurrencyController>,
    may_follow_rate: bool,
    rules: &'a [RateRule],
}

impl<'a> Channel<'a> {
    pub fn new(lane: &Lane<'a>, queue_id: QueueId, group_id: GroupId, is_row_group: bool) -> Self {
        let kind = lane.queues.get_kind(queue_id);
        let executor = lane.get_executor(kind);
        let group = &lane.plan.rate_groups[executor.effect.group.index];
        let may_follow_rate = lane.plan.job.settings.concurrency.is_none() && executor.effect.concurrency.is_none();
        let mut initial_limit = DEFAULT_CONCURRENCY.max(group.burst as usize);
        if group.rules.iter().any(|rule| !rule.is_quota()) {
            let limit = executor.effect.get_timeout(lane.lease.time_budget) / TIMEOUT_PER_INITIAL_REQUEST;
            initial_limit = initial_limit.max((limit as usize).min(MAX_INITIAL_CONCURRENCY));
        }
        let saved = lane.wal.get_concurrency_controller(kind.get_index()).filter(|_| !is_row_group);
        let controller = saved.or((!group.rules.is_empty()).then(|| ConcurrencyController::new(initial_limit)));
        Self {
            queue_id,
            kind,
            group_id,
            executor,
            is_row_step: lane.plan.steps[kind.step_index].section == Section::Steps,
            is_row_group,
            intents: VecDeque::new(),
            in_flight_count: 0,
            latency: None,
            last_response_at: lane.now,
            controller: controller.filter(|_| may_follow_rate),
            may_follow_rate,
            rules: &group.rules,
        }
    }

    /// Whether a request may start now and still be recorded within the lease.
    pub fn may_start_request(&self, lane: &Lane<'_>) -> bool {
        self.executor.does_timeout_fit_in_lease(lane.now)
            && if self.is_row_step { lane.may_start_rows() } else { !lane.chunk.is_interrupted() }
    }

    pub fn get_first_intent_need(&self) -> Option<PermitNeed> {
        let amount = self.intents.front()?.amount;
        Some(PermitNeed { ahead: Amount::ZERO, amount, obeys_breaker: self.is_row_step })
    }

    /// The limit that the controller and the circuit breaker set.
    pub fn get_max_in_flight(&self, group: &Group<'_>) -> usize {
        let breaker_limit = if self.is_row_step { group.limiter.breaker.get_max_in_flight() } else { usize::MAX };
        self.controller.as_ref().map_or(breaker_limit, |controller| controller.get_limit().min(breaker_limit))
    }

    /// `lane_limit` is the most that the controller may choose.
    pub fn record_latency(&mut self, sample: LatencySample, response: &Reply, group: &Group<'_>, lane_limit: usize) {
        let (latency, now) = (sample.latency, sample.sent_at + sample.latency);
        // Each sample is capped, so that a few slow responses do not make the step look slow.
        let mean_latency = self.latency.map_or(latency, |mean| mean + (latency.min(2 * mean + MILLISECOND) - mean) / 8);
        (self.latency, self.last_response_at) = (Some(mean_latency), now);
        if response.remaining.is_some() && self.may_follow_rate && !self.is_row_group {
            self.controller.get_or_insert(ConcurrencyController::new(DEFAULT_CONCURRENCY));
        }
        let Some(controller) = &mut self.controller else { return };
        let timeout = self.executor.effect.get_timeout(self.executor.lease.time_budget);
        // A refusal may not have waited in the server's queue.
        let was_processed = match &response.outcome {
            Outcome::Landed(_) | Outcome::Each(_) => true,
            Outcome::Failed(failure) => failure.cause == Cause::Unknown && latency >= timeout,
            Outcome::Throttled(_) => false,
        };
        if was_processed {
            controller.record_latency(sample, || {
                let max_limit = compute_useful_limit(self.rules, group, mean_latency, now).min(lane_limit);
                ConcurrencyBounds { max_limit, mean_latency, timeout }
            });
        }
    }
}

/// Pacing bounds the requests in flight. A quota does not, so it gets enough to be used up evenly over its window.
fn compute_useful_limit(rules: &[RateRule], group: &Group<'_>, latency: Nanos, now: Timestamp) -> usize {
    if rules.iter().any(|rule| !rule.is_quota()) {
        return usize::MAX;
    }
    let request_rules = rules.iter().filter(|rule| !rule.is_weighted);
    let allowed_counts = request_rules.map(|rule| (2 * latency / rule.compute_refill_time(1).max(1)) as usize);
    allowed_counts.chain(group.limiter.compute_server_allowed_count(2 * latency, now)).min().unwrap_or(0)
}
