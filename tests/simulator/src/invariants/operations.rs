//! Invariants of `--limit`, `resume --job`, `cancel`, and the settings that halt a run.

use std::time::Duration;

use super::{CheckResult, get_number, require};
use crate::scenario::Scenario;
use crate::world::{OperatorEvent, RunOutcome, WorldState};

/// The run record's poll interval, a sleep before the first poll, and slow store calls.
const MAX_CANCEL_DELAY: Duration = Duration::from_secs(10);

pub fn check_operator_events(scenario: &Scenario, state: &WorldState, outcome: &RunOutcome) -> CheckResult {
    let (run_id, faults) = (outcome.run_id, &scenario.faults);
    let list_arrivals = || state.api.arrivals.iter().filter(|arrival| arrival.calls[0].run_id == *run_id);
    let mut limit_lifted_at = Duration::MAX;
    for &(_, time, event) in state.events.iter().filter(|(id, ..)| *id == run_id) {
        match event {
            OperatorEvent::LimitReached { completed_count } => {
                require!(
                    Some(completed_count) == scenario.actions.row_limit,
                    "the trial completed {completed_count} rows"
                );
                limit_lifted_at = time;
            }
            OperatorEvent::JobChanged => {
                let is_current =
                    list_arrivals().all(|arrival| arrival.invocation_started_at <= time || arrival.job_version == 2);
                require!(is_current, "an invocation used the old job after it was replaced at {time:?}");
            }
            OperatorEvent::Cancelled => {
                let is_reliable = faults.freeze + faults.port_error + faults.port_outage == 0.0;
                for arrival in list_arrivals() {
                    let is_late = arrival.invocation_started_at > time
                        || is_reliable && arrival.arrived_at > time + MAX_CANCEL_DELAY;
                    require!(
                        !is_late,
                        "{:?} was sent at {:?}, after a cancel at {time:?}",
                        arrival.calls[0],
                        arrival.arrived_at
                    );
                }
            }
            OperatorEvent::GaveUp => {}
        }
    }
    let row_limit = scenario.actions.row_limit.unwrap_or(u64::MAX);
    let mut trial_calls =
        list_arrivals().filter(|arrival| arrival.arrived_at < limit_lifted_at).flat_map(|arrival| &arrival.calls);
    require!(
        trial_calls.all(|call| call.row_number <= row_limit),
        "the trial sent a row beyond its limit of {row_limit}"
    );
    Ok(())
}

/// `on_error = "stop"` and `max_failures` halt neither too late nor too often.
pub fn check_failure_limits(scenario: &Scenario, state: &WorldState) -> CheckResult {
    let last_step = &scenario.steps[scenario.steps.len() - 1];
    let stops_on_error = scenario.failure_setting.contains("stop") || last_step.on_error == Some("stop");
    let count_halts =
        |setting: &str| state.halt_reasons.iter().filter(|reason| reason.contains(setting)).count() as u64;
    let count_failures =
        |outcome: &RunOutcome| get_number(&outcome.summary, "failed") + get_number(&outcome.summary, "in_doubt");
    let failure_count: u64 = state.outcomes.iter().map(count_failures).sum();
    let (error_halts, limit_halts) = (count_halts("`on_error`"), count_halts("`max_failures`"));
    require!(
        error_halts + 3 * limit_halts <= failure_count,
        "{failure_count} failures halted a run {error_halts} + {limit_halts} times"
    );
    // A `for_each` row fails only when its last element completes, so the number of failing rows in flight is unbounded.
    if !stops_on_error && !scenario.failure_setting.contains("max_failures") || last_step.has_for_each {
        return Ok(());
    }
    let allowed_count = if stops_on_error { 0 } else { 2 };
    let max_between_halts =
        scenario.lane_count * (allowed_count + 1 + scenario.get_max_concurrency() * scenario.get_max_batch_size());
    for outcome in state.outcomes.iter().filter(|outcome| !outcome.is_rerun) {
        let rejected_count = outcome.results.iter().filter(|line| line["error"]["kind"] == "Rejected").count() as u64;
        let halt_count = state.halt_reasons.len() as u64;
        require!(
            rejected_count <= (halt_count + 1) * max_between_halts,
            "{rejected_count} rows were rejected with {halt_count} halts"
        );
    }
    Ok(())
}
