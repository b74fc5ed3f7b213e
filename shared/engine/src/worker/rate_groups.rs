//! The rate groups that a lane is using, and what each concludes from a response.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use futures::{StreamExt, TryStreamExt, stream};
use slab::Slab;

use super::lane::Lane;
use super::request::Request;
use crate::executor::PermitNeed;
use crate::model::time::{Timestamp, to_nanos};
use crate::model::{Amount, Cause, Health, Result, ServiceState, StepTask, TaskState};
use crate::plan::EffectStep;
use crate::rate_limit::{BreakerClient, RateLimiter};
use crate::step::{Failure, Outcome, Reply};
use crate::storage::MAX_PARALLEL_CALLS;

/// The most throttled responses among a group's last 32 with which one request's throttle can be its own fault.
const MAX_RECENT_THROTTLES: u32 = 5;

pub(super) type GroupId = usize;

#[derive(Default)]
pub(super) struct RateGroups<'a> {
    groups: Slab<Group<'a>>,
    ids_by_name: HashMap<String, GroupId>,
}

pub(super) struct Group<'a> {
    pub name: String,
    pub limiter: RateLimiter<'a>,
    /// The sum over the group's unsent intents.
    pub intended_amount: Amount,
    pub channel_count: usize,
    is_row_group: bool,
    /// One bit for each recent response, set for a throttle that made the group wait. The lowest is the latest.
    throttle_history: u32,
    has_success: bool,
}

/// What a response says about the service, as opposed to the request.
#[derive(Clone, Copy)]
pub(super) struct Assessment {
    pub service: ServiceState,
    /// Whether the breaker is open or half-open.
    pub has_outage: bool,
    pub has_outage_timed_out: bool,
    /// The request is throttled again while the others are accepted, so the group does not wait.
    pub is_isolated_throttle: bool,
}

pub(super) struct ResponseSource<'r> {
    pub request: &'r Request,
    pub sent_at: Timestamp,
    pub obeys_breaker: bool,
    pub is_idempotent: bool,
}

impl<'a> RateGroups<'a> {
    /// Adds a channel to the group of `effect`, or to the `row_group` that its rows selected.
    pub fn join_group(&mut self, lane: &Lane<'a>, effect: &EffectStep, row_group: Option<&str>) -> GroupId {
        let (lease, planned) = (lane.lease, &lane.plan.rate_groups[effect.group.index]);
        let name = row_group.unwrap_or(&planned.name);
        let group_id = *self.ids_by_name.entry(name.to_owned()).or_insert_with(|| {
            let mut limiter = RateLimiter::new(lease.storage, lease.environment, lease.token, name, &[]);
            let outage_timeout = to_nanos(lane.plan.job.settings.outage_timeout.0);
            limiter.breaker = BreakerClient::new(&lease.run, outage_timeout, effect.get_timeout(lease.time_budget));
            if row_group.is_some() {
                limiter.mark_row_group();
            }
            self.groups.insert(Group {
                name: name.to_owned(),
                limiter,
                intended_amount: Amount::ZERO,
                channel_count: 0,
                is_row_group: row_group.is_some(),
                throttle_history: 0,
                has_success: false,
            })
        });
        let group = &mut self.groups[group_id];
        group.limiter.add_rules(&planned.rules);
        group.channel_count += 1;
        group_id
    }

    /// Drops the group with its last channel.
    pub fn leave_group(&mut self, group_id: GroupId) {
        self.groups[group_id].channel_count -= 1;
        if self.groups[group_id].channel_count == 0 {
            self.ids_by_name.remove(&self.groups.remove(group_id).name);
        }
    }

    pub fn is_any_renewing(&self) -> bool {
        self.groups.iter().any(|(_, group)| group.limiter.is_renewing())
    }

    /// `returning` is the group that blocks the next request, and when that is due.
    pub async fn release_permits(&mut self, returning: Option<(GroupId, Timestamp)>) -> Result<()> {
        let mut releases = Vec::new();
        for (group_id, group) in self.groups.iter_mut().filter(|(_, group)| group.limiter.needs_release()) {
            let returns_at = returning.filter(|(id, _)| *id == group_id).map(|(_, due_at)| due_at);
            releases.push(group.limiter.start_release(returns_at));
        }
        stream::iter(releases).buffer_unordered(MAX_PARALLEL_CALLS).map_ok(drop).try_collect().await
    }
}

impl Group<'_> {
    /// For a request of `amount` that has no send intent yet.
    pub fn get_next_need(&self, amount: Amount, obeys_breaker: bool) -> PermitNeed {
        PermitNeed { ahead: self.intended_amount, amount, obeys_breaker }
    }

    /// Passes a response to the limiter and the circuit breaker. `response` is `None` if the request was not sent.
    pub fn record_response(
        &mut self,
        lane: &Lane<'_>,
        source: ResponseSource<'_>,
        response: Option<&Reply>,
    ) -> Assessment {
        let (outcome, get_task) =
            (response.map(|response| &response.outcome), || lane.get_task(source.request.task_ids[0]));
        let is_throttled = matches!(outcome, Some(Outcome::Throttled(_)));
        let is_isolated_throttle = is_throttled && self.is_throttle_isolated(get_task());
        match is_isolated_throttle {
            true => self.limiter.ignore_response(),
            false => self.limiter.record_response(response, source.request.amount, source.sent_at, lane.now),
        }
        if outcome.is_some() && !is_isolated_throttle {
            self.throttle_history = self.throttle_history << 1 | u32::from(is_throttled);
        }
        self.has_success |= matches!(outcome, Some(Outcome::Landed(_) | Outcome::Each(_)));
        let mut assessment = Assessment {
            service: ServiceState::Unmonitored,
            has_outage: false,
            has_outage_timed_out: false,
            is_isolated_throttle,
        };
        let health = match outcome {
            Some(Outcome::Failed(failure)) if failure.may_indicate_outage() => {
                self.assess_service_error(failure, get_task(), source.is_idempotent, lane.now)
            }
            Some(_) => {
                self.limiter.breaker.record_answer(lane.now);
                // A lookup that works does not show that the step's own requests do.
                (!lane.queues.get_kind(source.request.queue_id).is_lookup).then_some(Health::Healthy)
            }
            None => None,
        };
        if source.obeys_breaker {
            let breaker = &mut self.limiter.breaker;
            breaker.record_attempt(health, source.sent_at, lane.now);
            assessment.has_outage = breaker.get_outage_duration().is_some();
            if let Some(Health::ServiceError { .. }) = health {
                assessment.service = if breaker.is_open() { ServiceState::Down } else { ServiceState::Failing };
                let timeout = to_nanos(lane.plan.job.settings.outage_timeout.0);
                assessment.has_outage_timed_out =
                    breaker.get_outage_duration().is_some_and(|duration| duration >= timeout);
            }
        }
        assessment
    }

    fn is_throttle_isolated(&self, task: &StepTask) -> bool {
        task.throttle_count > 0
            && self.throttle_history & 1 == 0
            && self.throttle_history.count_ones() <= MAX_RECENT_THROTTLES
            && (self.has_success || task.isolated_throttle_count > 0)
    }

    /// `None` for a service that has never answered, which is more likely a wrong address than an outage.
    fn assess_service_error(
        &mut self,
        failure: &Failure,
        task: &StepTask,
        is_idempotent: bool,
        now: Timestamp,
    ) -> Option<Health> {
        // A step reports a host that a row selected as unavailable, so that it cannot halt the run.
        let is_unanswered = failure.cause == Cause::Unreachable || self.is_row_group && failure.detail.output.is_none();
        if !is_unanswered {
            self.limiter.breaker.record_answer(now);
        }
        let has_failed_before = match &task.state {
            TaskState::Reconciling(lookup) => lookup.failed_attempt_count > 0,
            _ => task.has_service_error,
        };
        self.limiter.breaker.has_service_answered().then_some(Health::ServiceError {
            is_repeat: has_failed_before && failure.cause != Cause::Unreachable,
            leaves_doubt: failure.cause == Cause::Unknown && !is_idempotent,
        })
    }
}

impl<'a> Index<GroupId> for RateGroups<'a> {
    type Output = Group<'a>;

    fn index(&self, group_id: GroupId) -> &Group<'a> {
        &self.groups[group_id]
    }
}

impl IndexMut<GroupId> for RateGroups<'_> {
    fn index_mut(&mut self, group_id: GroupId) -> &mut Self::Output {
        &mut self.groups[group_id]
    }
}
