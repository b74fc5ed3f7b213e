//! How many requests a lane, each of its steps and each channel may have in flight, and which limit is the bottleneck.

use paceline_job::spec::DEFAULT_CONCURRENCY;

use super::channel::Channel;
use super::lane::Lane;
use super::rate_groups::Group;
use super::request::RequestKind;
use crate::model::Amount;
use crate::model::time::{MILLISECOND, Nanos};
use crate::plan::CompiledStep;
use crate::step::{Outcome, Reply};

/// How long before its slot a request gets its send intent.
pub(super) const INTENT_LEAD_TIME: Nanos = 400 * MILLISECOND;
/// The part of a process's memory that requests in flight may take, if no `concurrency` is stated.
const MEMORY_BUDGET: usize = 17 << 20;
/// A connection's buffers and TLS state, and its row.
const REQUEST_OVERHEAD_BYTES: usize = 40 << 10;

#[derive(Clone, Copy, Default)]
struct Load {
    in_flight_count: usize,
    /// Requests that have a send intent or are in flight.
    outstanding_count: usize,
}

pub(super) struct Capacity {
    lane_load: Load,
    /// By [`RequestKind::get_index`].
    step_loads: Vec<Load>,
    is_stated: bool,
    /// The lane's limit unless a step follows a rate.
    fixed_limit: usize,
    max_open_requests: usize,
    memory_budget: usize,
    /// A moving average of a request's and its response's size.
    exchange_bytes: usize,
    lane_limit: usize,
}

impl Capacity {
    pub fn new(lane: &Lane<'_>) -> Self {
        let (plan, is_stated) = (lane.plan, lane.plan.job.settings.concurrency.is_some());
        let step_limits =
            plan.steps.iter().filter_map(CompiledStep::get_effect).filter_map(|effect| effect.concurrency);
        let fixed_limit = step_limits.filter(|_| !is_stated).fold(lane.get_base_concurrency(), usize::max);
        Self {
            lane_load: Load::default(),
            step_loads: vec![Load::default(); 2 * plan.steps.len()],
            is_stated,
            fixed_limit,
            max_open_requests: plan.resources.max_open_requests,
            memory_budget: MEMORY_BUDGET / plan.resources.lanes_per_process,
            exchange_bytes: 0,
            lane_limit: fixed_limit.min(plan.resources.max_open_requests),
        }
    }

    pub fn get_lane_limit(&self) -> usize {
        self.lane_limit
    }

    pub fn get_outstanding_count(&self) -> usize {
        self.lane_load.outstanding_count
    }

    /// For a lane that has a step whose concurrency follows a rate. `exchange_bytes` is the size of one of its requests.
    pub fn fit_limit_to_memory(&mut self, exchange_bytes: usize) {
        self.exchange_bytes = exchange_bytes.max(self.exchange_bytes - self.exchange_bytes / 16 + exchange_bytes / 16);
        let memory_limit = self.memory_budget / (REQUEST_OVERHEAD_BYTES + 2 * self.exchange_bytes);
        self.lane_limit = memory_limit.max(self.fixed_limit).min(self.max_open_requests);
    }

    pub fn count_intent(&mut self, kind: RequestKind, delta: isize) {
        for load in [&mut self.lane_load, &mut self.step_loads[kind.get_index()]] {
            load.outstanding_count = load.outstanding_count.strict_add_signed(delta);
        }
    }

    pub fn count_in_flight(&mut self, kind: RequestKind, delta: isize) {
        for load in [&mut self.lane_load, &mut self.step_loads[kind.get_index()]] {
            load.in_flight_count = load.in_flight_count.strict_add_signed(delta);
        }
    }

    /// The most that the channel could have in flight if it were alone.
    pub fn get_channel_limit(&self, channel: &Channel<'_>, group: &Group<'_>) -> usize {
        channel.get_max_in_flight(group).min(self.get_step_limit(channel))
    }

    pub fn can_send_request(&self, channel: &Channel<'_>, group: &Group<'_>) -> bool {
        self.lane_load.in_flight_count < self.lane_limit
            && self.step_loads[channel.kind.get_index()].in_flight_count < self.get_step_limit(channel)
            && channel.in_flight_count < channel.get_max_in_flight(group)
    }

    /// Beyond a limit, only as many intents as requests will complete within the lead time.
    pub fn can_add_intent(&self, channel: &Channel<'_>, group: &Group<'_>) -> bool {
        let is_under = |count: usize, limit: usize| {
            let compute_extra =
                |latency: Nanos| (limit as i64 * INTENT_LEAD_TIME / latency.max(INTENT_LEAD_TIME)) as usize;
            count < limit || count < limit + channel.latency.map_or(0, compute_extra)
        };
        self.lane_load.outstanding_count < 2 * self.lane_limit
            && is_under(self.step_loads[channel.kind.get_index()].outstanding_count, self.get_step_limit(channel))
            && is_under(channel.in_flight_count + channel.intents.len(), self.get_channel_limit(channel, group))
    }

    /// What holds back a channel that has requests to send, unless that is its rate. Completes "limited by ...".
    pub fn describe_bottleneck(&self, lane: &Lane<'_>, channel: &Channel<'_>, group: &Group<'_>) -> Option<String> {
        let (step_name, limiter) = (lane.plan.schema.get_step_name(channel.kind.step_index), &group.limiter);
        let (lane_limit, step_limit) = (self.lane_limit, self.get_step_limit(channel));
        let is_slot_free = limiter.find_slot(Amount::ZERO, Amount::for_request(0), lane.now).get_time() <= lane.now;
        let has_any_rate =
            channel.controller.is_some() || lane.plan.rate_groups.iter().any(|group| !group.rules.is_empty());
        let is_lane_full = self.lane_load.in_flight_count >= lane_limit;
        let is_step_full = self.step_loads[channel.kind.get_index()].in_flight_count >= step_limit;
        Some(match channel.controller {
            _ if limiter.breaker.get_outage_duration().is_some() => format!("an outage at {step_name}"),
            _ if limiter.is_slowed_by_throttling() => format!("the server's throttling at {step_name}"),
            _ if !has_any_rate || !is_slot_free || self.can_send_request(channel, group) => return None,
            _ if is_lane_full && lane_limit == self.max_open_requests => {
                format!("the limit on open files, which allows {lane_limit} requests in flight")
            }
            _ if is_lane_full && self.is_stated => format!("the job's `concurrency = {lane_limit}`"),
            Some(_) if is_lane_full => "the memory for requests in flight; a higher `concurrency` overrides it".into(),
            None if is_step_full || is_lane_full => format!("a `concurrency` of {step_limit} at {step_name}"),
            Some(controller) if controller.is_saturated(lane.now) => {
                format!("the server at {step_name}, whose replies would only get slower with more requests in flight")
            }
            _ => return None,
        })
    }

    fn get_step_limit(&self, channel: &Channel<'_>) -> usize {
        let default_limit =
            if self.is_stated || channel.controller.is_some() { usize::MAX } else { DEFAULT_CONCURRENCY };
        channel.executor.effect.concurrency.unwrap_or(default_limit).min(self.lane_limit)
    }
}

/// The size of the outputs that a response has.
pub(super) fn measure_response(response: &Reply) -> usize {
    match &response.outcome {
        Outcome::Landed(output) => output.len(),
        Outcome::Each(results) => results.iter().flatten().map(|output| output.len()).sum(),
        Outcome::Throttled(_) | Outcome::Failed(_) => 0,
    }
}
