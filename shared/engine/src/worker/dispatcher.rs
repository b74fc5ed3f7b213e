//! Records a send intent shortly before a request is due, and sends the request once that intent is durable.
//!
//! A kill leaves every intent without a recorded response in doubt, so intents are few and created late.

use std::cmp::Reverse;

use super::capacity::{Capacity, INTENT_LEAD_TIME, measure_response};
use super::channel::Channel;
use super::deadlines::{Blocker, Deadlines, renew_permits_and_get_deadlines};
use super::idle_groups::{release_unused_groups, update_row_group_backlogs};
use super::intents::{record_intent, revoke_intent, start_attempt};
use super::lane::Lane;
use super::rate_groups::{Group, GroupId, RateGroups, ResponseSource};
use super::request::{QueueId, Request};
use super::request_builder::build_next_request;
use super::responses::{AssessedResponse, apply_response, fail_throttled_request};
use super::wal_writer::IntentSupply;
use crate::executor::AttemptResult;
use crate::model::time::{FOREVER, MILLISECOND, Nanos, Timestamp};
use crate::model::{LatencySample, Result};
use crate::rate_limit::{Renewal, Slot};
use crate::step::Reply;
use crate::storage::handoff::ForwardedResponse;

/// Faster responses are waited for, because a handoff takes longer.
const MIN_HANDOFF_LATENCY: Nanos = 100 * MILLISECOND;

pub(super) struct Dispatcher<'a> {
    /// One for each queue. The last step is first, so that open rows finish before more start.
    channels: Vec<Channel<'a>>,
    groups: RateGroups<'a>,
    capacity: Capacity,
    /// Whether a limit on requests in flight held back a row step at the last sample.
    was_at_capacity: bool,
}

impl<'a> Dispatcher<'a> {
    pub fn new(lane: &Lane<'a>) -> Self {
        Self {
            channels: Vec::new(),
            groups: RateGroups::default(),
            capacity: Capacity::new(lane),
            was_at_capacity: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.capacity.get_outstanding_count() == 0 && !self.groups.is_any_renewing()
    }

    /// Whether only slow requests are outstanding, and the next chunk could send more beside them.
    pub fn can_hand_off(&self) -> bool {
        let is_eligible = |channel: &Channel<'_>| {
            let is_slow = channel.latency.is_none_or(|latency| latency >= MIN_HANDOFF_LATENCY);
            channel.intents.is_empty()
                && (channel.in_flight_count == 0 || channel.is_row_step && channel.controller.is_some() && is_slow)
        };
        self.capacity.get_outstanding_count() > 0
            && !self.was_at_capacity
            && self.channels.iter().all(is_eligible)
            && !self.groups.is_any_renewing()
    }

    /// What holds the row steps under their rate at present.
    pub fn sample_bottleneck(&mut self, lane: &Lane<'a>) -> Option<String> {
        let is_waiting = |channel: &&Channel<'_>| {
            channel.is_row_step && (!channel.intents.is_empty() || lane.queues[channel.queue_id].has_sendable_tasks())
        };
        let mut channels = self.channels.iter().filter(is_waiting);
        self.was_at_capacity =
            channels.clone().any(|channel| !self.capacity.can_send_request(channel, &self.groups[channel.group_id]));
        channels.find_map(|channel| self.capacity.describe_bottleneck(lane, channel, &self.groups[channel.group_id]))
    }

    /// Returns whether any intent was created.
    pub fn create_intents(&mut self, lane: &mut Lane<'a>) -> bool {
        self.create_channels(lane);
        let previous_count = self.capacity.get_outstanding_count();
        for channel in &mut self.channels {
            let group = &mut self.groups[channel.group_id];
            while self.capacity.can_add_intent(channel, group)
                && !(lane.chunk.is_serial_mode() && self.capacity.get_outstanding_count() > 0)
                && !lane.wal.has_backpressure()
                && channel.may_start_request(lane)
                && let Some(mut request) = build_next_request(lane, channel.queue_id)
            {
                let slot = group.get_next_need(request.amount, channel.is_row_step).find_slot(&group.limiter, lane.now);
                if !matches!(slot, Slot::At(slot_time) if slot_time <= lane.now + INTENT_LEAD_TIME) {
                    lane.queues[channel.queue_id].set_blocked_request(request);
                    break;
                }
                record_intent(lane, channel, &mut request);
                if channel.controller.is_some() {
                    self.capacity.fit_limit_to_memory(request.byte_count as usize);
                }
                group.intended_amount = group.intended_amount + request.amount;
                self.capacity.count_intent(channel.kind, 1);
                channel.intents.push_back(request);
            }
        }
        update_row_group_backlogs(lane, &self.channels, &self.groups, self.capacity.get_outstanding_count() > 0);
        // Rendering may have failed a task in doubt, whose lookup then needs a channel.
        self.create_channels(lane) || self.capacity.get_outstanding_count() > previous_count
    }

    /// Starts the requests that are due, and revokes the intents that cannot be used soon.
    pub fn send_due_requests(&mut self, lane: &mut Lane<'a>) {
        for channel in &mut self.channels {
            let group = &mut self.groups[channel.group_id];
            while let Some(need) = channel.get_first_intent_need() {
                let slot = need.find_slot(&group.limiter, lane.now);
                if slot.get_time() > lane.now + 2 * INTENT_LEAD_TIME || !channel.may_start_request(lane) {
                    while let Some(request) = channel.intents.pop_back() {
                        group.intended_amount = group.intended_amount - request.amount;
                        self.capacity.count_intent(channel.kind, -1);
                        revoke_intent(lane, channel.kind, request);
                    }
                } else if let Slot::At(slot_time) = slot
                    && slot_time <= lane.now
                    && self.capacity.can_send_request(channel, group)
                    && let Some(mut request) =
                        channel.intents.pop_front_if(|request| lane.wal.is_durable(request.wal_sequence))
                {
                    group.intended_amount = group.intended_amount - request.amount;
                    let slot_deadline = group.limiter.consume_slot(slot_time, request.amount, lane.now);
                    if channel.is_row_step {
                        group.limiter.breaker.record_request();
                    }
                    self.capacity.count_in_flight(channel.kind, 1);
                    channel.in_flight_count += 1;
                    request.in_flight_count = channel.in_flight_count as u32;
                    start_attempt(lane, channel, request, slot_deadline);
                } else {
                    break;
                }
            }
        }
    }

    pub fn complete_attempt(
        &mut self,
        lane: &mut Lane<'a>,
        request: Request,
        result: AttemptResult,
        blob_id: Option<u64>,
    ) {
        let AttemptResult { response, sent_at } = result;
        let channel = find_channel(&mut self.channels, request.queue_id);
        let group = &mut self.groups[channel.group_id];
        self.capacity.count_in_flight(channel.kind, -1);
        channel.in_flight_count -= 1;
        let Some(response) = response else {
            group.record_response(lane, describe_source(channel, &request, sent_at), None);
            group.intended_amount = group.intended_amount + request.amount;
            return channel.intents.push_front(request);
        };
        let sample =
            LatencySample { sent_at, latency: lane.now - sent_at, in_flight_count: request.in_flight_count as usize };
        channel.record_latency(sample, &response, group, self.capacity.get_lane_limit());
        if channel.controller.is_some() {
            self.capacity.fit_limit_to_memory(request.byte_count as usize + measure_response(&response));
        }
        self.capacity.count_intent(channel.kind, -1);
        lane.queues[request.queue_id].decrement_outstanding();
        lane.wal.record_response(sent_at, lane.now);
        assess_and_apply_response(lane, channel, group, request, response, sent_at, blob_id);
    }

    /// Applies the response to a request that an earlier invocation handed off.
    pub fn complete_forwarded_attempt(&mut self, lane: &mut Lane<'a>, forwarded: ForwardedResponse) {
        let ForwardedResponse { task_ids, response, sent_at, received_at, blob_id } = forwarded;
        let queue_id = lane.get_or_create_task_queue(task_ids[0]);
        let request = Request { task_ids: task_ids.into(), ..Request::new(queue_id) };
        self.create_channels(lane);
        let channel = find_channel(&mut self.channels, queue_id);
        let Some(response) = response else {
            lane.queues[queue_id].increment_outstanding();
            return revoke_intent(lane, channel.kind, request);
        };
        let group = &mut self.groups[channel.group_id];
        group.limiter.adopt_request();
        lane.wal.record_response(sent_at, received_at);
        assess_and_apply_response(lane, channel, group, request, response, sent_at, blob_id);
    }

    /// If the group is persistently throttled, halts the run or, for a hook, fails its unsent tasks.
    pub fn complete_renewal(&mut self, lane: &mut Lane<'a>, group_id: GroupId, renewal: Result<Renewal>) -> Result<()> {
        let limiter = &mut self.groups[group_id].limiter;
        limiter.complete_renewal(renewal, lane.now)?;
        if !limiter.is_persistently_throttled() {
            return Ok(());
        }
        let message = "every request has been throttled for minutes, however long the backoff";
        for channel in self.channels.iter().rev().filter(|channel| channel.group_id == group_id) {
            if channel.is_row_step {
                lane.halt_run(format!("{}: {message}", lane.plan.schema.get_step_name(channel.kind.step_index)));
                continue;
            }
            while let Some(request) = build_next_request(lane, channel.queue_id) {
                fail_throttled_request(lane, channel.kind, request.task_ids, message);
            }
        }
        Ok(())
    }

    /// Covers only the channels that also have intents which are not durable yet.
    pub fn measure_unsent_durable_intents(&self, lane: &Lane<'a>) -> IntentSupply {
        let mut supply = IntentSupply { count: 0, duration: FOREVER };
        for channel in &self.channels {
            let durable_count = channel.intents.partition_point(|request| lane.wal.is_durable(request.wal_sequence));
            if durable_count < channel.intents.len() {
                let group = &self.groups[channel.group_id];
                let limit = self.capacity.get_channel_limit(channel, group);
                let completion_interval =
                    if channel.in_flight_count >= limit { channel.latency.unwrap_or(0) / limit as i64 } else { 0 };
                let interval = group.limiter.get_request_interval().max(completion_interval);
                supply.count += durable_count;
                supply.duration = supply.duration.min(durable_count as i64 * interval);
            }
        }
        supply
    }

    /// Releases and renews permits, and returns what to wait for.
    pub fn update_permits(&mut self, lane: &mut Lane<'a>) -> Deadlines {
        release_unused_groups(lane, &mut self.channels, &mut self.groups);
        renew_permits_and_get_deadlines(lane, &self.channels, &mut self.groups)
    }

    pub fn get_groups(&self) -> &RateGroups<'a> {
        &self.groups
    }

    /// Lets the next chunk start with the concurrency that this one has found.
    pub fn save_controllers(&self, lane: &mut Lane<'a>) {
        for channel in self.channels.iter().filter(|channel| !channel.is_row_group) {
            if let Some(controller) = channel.controller {
                lane.wal.set_concurrency_controller(channel.kind.get_index(), controller);
            }
        }
    }

    /// The group that blocks the next request keeps its share until that request is due.
    pub async fn release_permits(&mut self, deadlines: &Deadlines, is_interrupted: bool) -> Result<()> {
        let returning = match deadlines.blocker {
            Some(Blocker::Group { group_id, .. }) if !is_interrupted => Some((group_id, deadlines.due_at)),
            _ => None,
        };
        self.groups.release_permits(returning).await
    }

    /// Returns whether any queue lacked one.
    fn create_channels(&mut self, lane: &mut Lane<'a>) -> bool {
        let previous_count = self.channels.len();
        while let Some((queue_id, row_group)) = lane.queues.pop_created_queue() {
            let kind = lane.queues.get_kind(queue_id);
            let group_id = self.groups.join_group(lane, kind.get_effect(lane.plan), row_group.as_deref());
            let index =
                self.channels.partition_point(|other| Reverse(other.kind.get_index()) <= Reverse(kind.get_index()));
            self.channels.insert(index, Channel::new(lane, queue_id, group_id, row_group.is_some()));
        }
        self.channels.len() > previous_count
    }
}

fn find_channel<'c, 'a>(channels: &'c mut [Channel<'a>], queue_id: QueueId) -> &'c mut Channel<'a> {
    channels.iter_mut().find(|channel| channel.queue_id == queue_id).expect("every queue has a channel")
}

fn describe_source<'r>(channel: &Channel<'_>, request: &'r Request, sent_at: Timestamp) -> ResponseSource<'r> {
    let is_idempotent = channel.executor.effect.retry_policy.is_idempotent();
    ResponseSource { request, sent_at, obeys_breaker: channel.is_row_step, is_idempotent }
}

fn assess_and_apply_response(
    lane: &mut Lane<'_>,
    channel: &Channel<'_>,
    group: &mut Group<'_>,
    request: Request,
    response: Reply,
    sent_at: Timestamp,
    blob_id: Option<u64>,
) {
    let assessment = group.record_response(lane, describe_source(channel, &request, sent_at), Some(&response));
    apply_response(
        lane,
        request.queue_id,
        request.task_ids,
        AssessedResponse { response, assessment, sent_at, blob_id },
    );
}
