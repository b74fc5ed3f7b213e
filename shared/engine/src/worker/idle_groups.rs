//! Keeps a rate group that is waiting or unused from holding up other groups and other runs.

use futures::FutureExt;

use super::admission::can_admit_more_rows;
use super::channel::Channel;
use super::completion::Completion;
use super::lane::Lane;
use super::rate_groups::RateGroups;
use crate::chain::MAX_SLEEP;
use crate::model::Amount;
use crate::model::time::SECOND;

/// No more rows are admitted while this many of a step's row groups are sending, since each renews its own permit.
const MAX_SENDING_GROUPS: usize = 256;

/// Gives up the permits that the lane has no use for, and drops the row groups that are idle.
pub(super) fn release_unused_groups<'a>(
    lane: &mut Lane<'a>,
    channels: &mut Vec<Channel<'a>>,
    groups: &mut RateGroups<'a>,
) {
    let is_crowded = channels.len() > MAX_SENDING_GROUPS;
    let is_contended = |channel: &Channel<'_>| groups[channel.group_id].limiter.has_contended_permit();
    let has_nothing_to_send =
        |channel: &Channel<'_>| channel.intents.is_empty() && !lane.queues[channel.queue_id].has_sendable_tasks();
    let is_draining =
        channels.iter().any(is_contended) && channels.iter().all(has_nothing_to_send) && !can_admit_more_rows(lane);
    channels.retain(|channel| {
        let is_unused = channel.is_row_group
            && (is_crowded || lane.now > channel.last_response_at + SECOND)
            && lane.queues[channel.queue_id].is_empty();
        let (group_id, group) = (channel.group_id, &mut groups[channel.group_id]);
        if !is_unused && !is_draining || group.limiter.is_renewing() {
            return true;
        }
        let is_last_use = is_unused && group.channel_count == 1 && group.limiter.needs_release();
        if is_last_use || is_draining && group.limiter.has_contended_permit() {
            let release = group.limiter.start_release(None);
            lane.start_operation(release.map(move |renewal| Completion::PermitRenewal { group_id, renewal }));
            return true;
        }
        if is_unused {
            lane.queues.get_step_mut(channel.kind.step_index).backlog_count = 0;
            lane.queues.remove_queue(channel.queue_id, &group.name);
            groups.leave_group(group_id);
        }
        !is_unused
    });
}

/// Tasks that wait for their own group are no backlog, so that rows of other groups are admitted past them.
pub(super) fn update_row_group_backlogs(
    lane: &mut Lane<'_>,
    channels: &[Channel<'_>],
    groups: &RateGroups<'_>,
    is_sending: bool,
) {
    let same_step = |first: &Channel<'_>, second: &Channel<'_>| first.kind.step_index == second.kind.step_index;
    for channels in channels.chunk_by(same_step).filter(|channels| channels.iter().any(|channel| channel.is_row_group))
    {
        let (mut backlog_count, mut sending_count) = (0, 0);
        for channel in channels.iter().filter(|channel| channel.is_row_group) {
            let (queue, group) = (&lane.queues[channel.queue_id], &groups[channel.group_id]);
            let batch_rows = channel.executor.effect.max_batch_rows;
            let is_blocked = queue.get_blocked_request().is_some();
            let slot = group.get_next_need(Amount::for_request(0), true).find_slot(&group.limiter, lane.now);
            sending_count += usize::from(queue.is_sending() && slot.get_time() <= lane.now + MAX_SLEEP);
            if is_blocked && !group.limiter.has_permit() {
                backlog_count += batch_rows + queue.get_ready_count();
            } else if !is_blocked && channel.in_flight_count < channel.get_max_in_flight(group) {
                backlog_count += queue.get_ready_count() / batch_rows * batch_rows;
            }
        }
        let is_full = sending_count >= MAX_SENDING_GROUPS && is_sending;
        lane.queues.get_step_mut(channels[0].kind.step_index).backlog_count =
            if is_full { u32::MAX as usize } else { backlog_count };
    }
}
