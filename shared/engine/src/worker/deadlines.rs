//! When a lane's next request is due, what it waits for, and when its permits must be renewed.

use futures::FutureExt;

use super::capacity::INTENT_LEAD_TIME;
use super::channel::Channel;
use super::completion::Completion;
use super::lane::Lane;
use super::rate_groups::{GroupId, RateGroups};
use crate::model::Amount;
use crate::model::time::Timestamp;

/// When the lane next has something to do.
pub(super) struct Deadlines {
    pub wake_at: Timestamp,
    /// The next request that this chunk may send.
    pub sendable_at: Timestamp,
    /// The next request of all.
    pub due_at: Timestamp,
    /// What that request waits for.
    pub blocker: Option<Blocker>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Blocker {
    Retry,
    ReconcileDelay,
    Group { group_id: GroupId, step_index: usize },
}

/// Completes "waiting for ...".
pub(super) fn describe_blocker(lane: &Lane<'_>, groups: &RateGroups<'_>, blocker: Blocker) -> String {
    match blocker {
        Blocker::Retry => "a retry".into(),
        Blocker::ReconcileDelay => "the `reconcile` lookup of a request in doubt".into(),
        Blocker::Group { group_id, step_index } if groups[group_id].limiter.breaker.is_open() => {
            format!("the next probe of an outage at {}", lane.plan.schema.get_step_name(step_index))
        }
        Blocker::Group { group_id, .. } => groups[group_id].limiter.describe_wait_reason(lane.now),
    }
}

/// Starts the permit renewals that are due, and returns what to wait for.
pub(super) fn renew_permits_and_get_deadlines<'a>(
    lane: &Lane<'a>,
    channels: &[Channel<'a>],
    groups: &mut RateGroups<'a>,
) -> Deadlines {
    let (now, never) = (lane.now, Timestamp::NEVER);
    let mut deadlines = Deadlines { wake_at: never, sendable_at: never, due_at: never, blocker: None };
    for channel in channels.iter().rev() {
        let (queue, group_id, obeys_breaker) = (&lane.queues[channel.queue_id], channel.group_id, channel.is_row_step);
        let (group, may_start) = (&mut groups[group_id], channel.may_start_request(lane));
        let get_if_future = |time: Timestamp| if time > now { time } else { never };
        let group_blocker = Blocker::Group { group_id, step_index: channel.kind.step_index };
        let retry_at = queue.get_next_retry_time();
        let mut wake_at = get_if_future(retry_at).min(get_if_future(queue.get_linger_deadline()));
        let blocked = queue.get_blocked_request().map(|request| group.get_next_need(request.amount, obeys_breaker));
        let needs = [(channel.get_first_intent_need(), 0), (blocked, INTENT_LEAD_TIME)];
        let mut due = (never, Blocker::Retry);
        for (need, lead_time) in needs.into_iter().filter_map(|(need, lead_time)| Some((need?, lead_time))) {
            let wait = need.compute_wait(&group.limiter, now);
            due = due.min((wait.slot.get_time(), group_blocker));
            wake_at = wake_at.min(get_if_future(wait.get_ready_time(lead_time))).min(get_if_future(wait.renew_at));
            if may_start && wait.renew_at <= now {
                let renewal = group.limiter.start_renewal(need.ahead, need.amount, obeys_breaker);
                lane.start_operation(renewal.map(move |renewal| Completion::PermitRenewal { group_id, renewal }));
            }
        }
        let has_tasks =
            !channel.intents.is_empty() || queue.has_sendable_tasks() || queue.is_collecting_batch_members();
        if blocked.is_none() && has_tasks {
            // These tasks are not rendered yet, so their cost is unknown.
            let need = group.get_next_need(Amount::for_request(0), obeys_breaker);
            due = due.min((need.find_slot(&group.limiter, now).get_time(), group_blocker));
        } else if !has_tasks {
            due = (retry_at, if channel.kind.is_lookup { Blocker::ReconcileDelay } else { Blocker::Retry });
        }
        if due.0 < deadlines.due_at {
            (deadlines.due_at, deadlines.blocker) = (due.0, Some(due.1));
        }
        if may_start {
            deadlines.sendable_at = deadlines.sendable_at.min(due.0);
            deadlines.wake_at = deadlines.wake_at.min(wake_at);
        }
    }
    deadlines
}
