//! Invariants across runs: stable outputs, bounded doubt, exclusive chains and rate limits.

use std::collections::BTreeMap;

use paceline_job::Rate;

use super::continued_rows::find_unfinished_predecessor;
use super::{CheckResult, get_number, require};
use crate::api::{Arrival, Call, LOOKUP_STEP};
use crate::scenario::Scenario;
use crate::world::{RunOutcome, WorldState};

pub fn check_outputs_are_unchanged(state: &WorldState, latest: &[&RunOutcome]) -> CheckResult {
    for outcome in latest.iter().filter(|outcome| outcome.summary["state"] == "finished") {
        let (summary, results) = state.read_outputs(outcome.run_id);
        require!(
            summary == outcome.summary && results == outcome.results,
            "the outputs of {} changed afterwards",
            outcome.run_id
        );
    }
    Ok(())
}

pub fn check_doubt_is_bounded_and_reported(
    scenario: &Scenario,
    state: &WorldState,
    latest: &[&RunOutcome],
) -> CheckResult {
    let sum_field = |field| latest.iter().map(|outcome| get_number(&outcome.summary, field)).sum::<u64>();
    let lines = latest.iter().flat_map(|outcome| outcome.results.iter().map(move |line| (outcome, line)));
    let predecessors = lines
        .filter(|(_, line)| line["status"] == "in_doubt")
        .filter_map(|(outcome, line)| find_unfinished_predecessor(scenario, state, outcome, line));
    let inherited_count = predecessors.filter(|(_, earlier)| earlier["status"] == "in_doubt").count();
    let (in_doubt_count, resent_count, failure_count) =
        (sum_field("in_doubt") - inherited_count as u64, sum_field("resent"), state.failed_invocation_count);
    let replay_count = state.api.replay_count;
    require!(
        replay_count <= resent_count,
        "{replay_count} calls arrived twice, and the summaries report {resent_count}"
    );
    // A cancelled run has no watchdog, so the responses of a handoff whose message is lost stay unread.
    let is_cancelled = latest.iter().any(|outcome| outcome.summary["state"] == "cancelled");
    let may_lose_handoff = is_cancelled && scenario.faults.message > 0.0 && scenario.concurrency.is_none();
    let bound = (failure_count + u64::from(may_lose_handoff))
        * 2
        * scenario.get_max_concurrency()
        * scenario.get_max_batch_size()
        + state.api.doubt_count;
    require!(
        in_doubt_count <= bound,
        "{in_doubt_count} rows are in doubt after {failure_count} failed invocations, and the bound is {bound}"
    );
    // A resend that is refused is resent again.
    let has_refusals = scenario.api.has_refusals();
    require!(
        in_doubt_count + resent_count <= bound || bound > 0 && has_refusals,
        "{resent_count} calls were resent after {failure_count} failed invocations"
    );
    Ok(())
}

pub fn check_chains_are_exclusive(scenario: &Scenario, state: &WorldState) -> CheckResult {
    let faults = &scenario.faults;
    require!(state.queued_count == 0, "{} messages are still queued", state.queued_count);
    let chain_count = scenario.run_count as u64 * (scenario.lane_count + 1);
    require!(
        state.max_queued_count <= 10 + 25 * chain_count,
        "{} messages were queued at once",
        state.max_queued_count
    );
    let may_time_out = faults.port_error + faults.port_outage > 0.0 || faults.store_latency_millis > 100;
    require!(state.timeout_count == 0 || may_time_out, "an invocation timed out");
    // Once a later invocation has sent a row, no earlier one may.
    let (mut first_arrivals, mut last_senders) = (BTreeMap::new(), BTreeMap::new());
    for (arrival_index, arrival) in state.api.arrivals.iter().enumerate() {
        let sender_order = *first_arrivals.entry(arrival.invocation_id).or_insert(arrival_index);
        for call in arrival.calls.iter().filter(|call| call.row_number > 0) {
            let scope = (&call.run_id, if scenario.lane_count == 1 { 0 } else { call.row_number });
            require!(
                last_senders.insert(scope, sender_order) <= Some(sender_order),
                "two workers alternated on {call:?}"
            );
        }
    }
    Ok(())
}

pub fn check_rates(scenario: &Scenario, state: &WorldState) -> CheckResult {
    let get_group = |call: &Call| {
        let is_row_step = call.step.starts_with('s') || call.step == LOOKUP_STEP;
        scenario.group_count.filter(|_| is_row_step).map(|count| call.row_number % count)
    };
    let mut groups = BTreeMap::<_, Vec<&Arrival>>::new();
    for arrival in &state.api.arrivals {
        let group = get_group(&arrival.calls[0]);
        require!(arrival.calls.iter().all(|call| get_group(call) == group), "{:?} mixes rate groups", arrival.calls);
        groups.entry(group).or_default().push(arrival);
    }
    groups
        .values()
        .try_for_each(|arrivals| scenario.rates.iter().try_for_each(|rate| check_rate(&rate.parse()?, arrivals)))
}

fn check_rate(rate: &Rate, arrivals: &[&Arrival]) -> CheckResult {
    let get_cost = |arrival: &Arrival| match rate.unit {
        Some(_) if arrival.calls[0].step != LOOKUP_STEP => {
            arrival.calls.iter().map(|call| 1 + call.row_number * 7 % 40).sum()
        }
        _ => 1,
    };
    let (mut oldest_index, mut window_total) = (0, 0);
    for arrival in arrivals {
        window_total += get_cost(arrival);
        while arrival.arrived_at - arrivals[oldest_index].arrived_at >= rate.window {
            (window_total, oldest_index) = (window_total - get_cost(arrivals[oldest_index]), oldest_index + 1);
        }
        require!(
            window_total <= rate.amount,
            "{window_total} arrived in the window of {rate} that ends at {:?}",
            arrival.arrived_at
        );
    }
    Ok(())
}
