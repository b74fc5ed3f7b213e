//! The share of a rate that a job reaches with default settings, and what it does in an outage. All in virtual time.

use std::time::Duration;

use paceline_engine::step::Cause;

use crate::figures::measure_throughput;
use crate::scenario::{ApiBehavior, Faults, LatencyShape, Scenario, StepShape};
use crate::tests::run_scenario_and_check_invariants as simulate;
use crate::world::WorldState;

/// A job that states nothing but `rate`.
fn create_scenario(row_count: u64, rate: &'static str, latency_millis: u64) -> Scenario {
    let api = ApiBehavior { latency_millis, ..ApiBehavior::default() };
    Scenario { rates: vec![rate], concurrency: None, timeout_seconds: 30, api, ..Scenario::from_row_count(row_count) }
}

fn measure_sending_seconds(state: &WorldState) -> f64 {
    let arrivals = &state.api.arrivals;
    (arrivals[arrivals.len() - 1].arrived_at - arrivals[0].arrived_at).as_secs_f64()
}

fn get_count(state: &WorldState, field: &str) -> u64 {
    state.outcomes[0].summary[field].as_u64().unwrap()
}

#[test]
fn rate_is_reached_with_slow_responses_across_chunks() {
    for (rate, per_second, latency_millis, seconds) in
        [("100/s", 100, 400, 60), ("20/s", 20, 3000, 150), ("1000/s", 1000, 200, 15)]
    {
        for shape in [LatencyShape::Narrow, LatencyShape::LongTail] {
            let mut scenario = create_scenario(per_second * seconds, rate, latency_millis);
            scenario.api.latency_shape = shape;
            let state = simulate(&scenario);
            let share = measure_throughput(&state) / per_second as f64;
            assert!(share > 0.95, "{rate}, {shape:?}: {share}");
            assert!(!state.items.keys().any(|key| key.sort.starts_with("handoff")));
        }
    }
}

#[test]
fn llm_jobs_finish_close_to_the_least_possible_time() {
    for (row_count, rate, burst, max_seconds) in
        [(1500, "600/min", None, 155.0), (1500, "600/min", Some(600), 126.0), (400, "1200/min", Some(1200), 0.3)]
    {
        let mut scenario = Scenario { burst, timeout_seconds: 60, ..create_scenario(row_count, rate, 4000) };
        scenario.api.latency_shape = LatencyShape::Wide;
        let seconds = measure_sending_seconds(&simulate(&scenario));
        assert!(seconds < max_seconds, "{rate}, {burst:?}: {seconds}");
    }
}

#[test]
fn burst_is_bounded_and_keeps_the_rate() {
    for (rate, per_second, lane_count, min_share) in
        [("100/10s", 10.0, 1, 0.96), ("100/10s", 10.0, 4, 0.94), ("100/s", 100.0, 1, 0.9)]
    {
        let state = simulate(&Scenario { burst: Some(20), lane_count, ..create_scenario(1000, rate, 50) });
        let times: Vec<Duration> = state.api.arrivals.iter().map(|arrival| arrival.arrived_at).collect();
        let share = measure_throughput(&state) / per_second;
        assert!(
            share > min_share && (lane_count > 1 || times[19] - times[0] < Duration::from_millis(50)),
            "{rate}: {share}"
        );
        let min_seconds =
            times.windows(30).map(|window| (window[29] - window[0]).as_secs_f64()).fold(f64::MAX, f64::min);
        assert!(min_seconds > 8.0 / per_second, "{rate}: 30 requests in {min_seconds} s");
    }
}

#[test]
fn server_with_four_workers_is_kept_busy_without_timeouts() {
    for (latency_millis, row_count) in [(100, 4000), (500, 1500), (3000, 400)] {
        let mut scenario = create_scenario(row_count, "1000/s", latency_millis);
        scenario.api.worker_count = Some(4);
        let state = simulate(&scenario);
        let utilization = measure_throughput(&state) * latency_millis as f64 / 4000.0;
        assert!(utilization > 0.93 && get_count(&state, "ok") == row_count, "{latency_millis} ms: {utilization}");
        assert!(state.api.max_latency < Duration::from_millis(20 * latency_millis), "{:?}", state.api.max_latency);
    }
}

#[test]
fn spurious_throttles_cost_little_more_than_their_delays() {
    for (seed, (delay_seconds, allowed_per_second)) in (0..6).zip([(0, 99.0), (1, 50.0)].into_iter().cycle()) {
        let mut scenario = Scenario { seed, ..create_scenario(5000, "100/s", 20) };
        scenario.api.spurious_throttles = Some((0.01, delay_seconds));
        let throughput = measure_throughput(&simulate(&scenario));
        assert!(throughput > 0.8 * allowed_per_second, "seed {seed}: {throughput}");
    }
}

#[test]
fn rate_above_the_real_limit_is_lowered() {
    let mut scenario = create_scenario(4000, "100/s", 20);
    scenario.api.hidden_limit = Some(60);
    let state = simulate(&scenario);
    assert!(measure_throughput(&state) > 48.0 && get_count(&state, "throttled") < 40, "{}", measure_throughput(&state));
}

#[test]
fn row_that_is_always_throttled_fails_alone() {
    for (rate, concurrency) in [("100/s", None), ("100/s", Some(1)), ("5/s", None)] {
        let mut scenario = Scenario { concurrency, ..create_scenario(250, rate, 5) };
        scenario.api.throttled_row_modulus = Some(140);
        let state = simulate(&scenario);
        let last_effect = state.api.effects.last().unwrap().applied_at.as_secs_f64();
        assert_eq!((get_count(&state, "ok"), get_count(&state, "failed"), state.halt_reasons.len()), (249, 1, 0));
        assert!(last_effect < if rate == "5/s" { 60.0 } else { 8.0 }, "{rate}: {last_effect}");
    }
}

#[test]
fn two_runs_on_one_limit_use_all_of_it() {
    let share = measure_throughput(&simulate(&Scenario { run_count: 2, ..create_scenario(250, "50/s", 50) })) / 50.0;
    assert!(share > 0.93, "{share}");
}

#[test]
fn each_rate_group_has_the_whole_rate() {
    for (group_count, row_count) in [(4, 400), (200, 4000)] {
        let state = simulate(&Scenario { group_count: Some(group_count), ..create_scenario(row_count, "2/s", 100) });
        let least_seconds = (row_count / group_count - 1) as f64 / 2.0;
        assert!(measure_sending_seconds(&state) < 1.05 * least_seconds + 4.0, "{}", measure_sending_seconds(&state));
    }
}

#[test]
fn outage_is_waited_out_and_leaves_few_rows_in_doubt() {
    for cause in [Cause::Unreachable, Cause::Unavailable, Cause::Unknown] {
        for (lane_count, batch_size, on_error, is_outage_partial) in [
            (1, None, None, false),
            (4, None, Some("continue"), false),
            (1, Some(10), None, false),
            (1, None, None, true),
        ] {
            let steps = vec![StepShape { batch_size, on_error, ..StepShape::default() }];
            let mut scenario = Scenario { lane_count, steps, ..create_scenario(2000, "20/s", 100) };
            (scenario.api.outage, scenario.api.outage_cause) = (Some(3..123), Some(cause));
            scenario.api.is_outage_partial = is_outage_partial;
            let state = simulate(&scenario);
            let (in_doubt, case) = (get_count(&state, "in_doubt"), (cause, lane_count, batch_size, is_outage_partial));
            let max_requests = if cause == Cause::Unknown { 20 + 6 * lane_count } else { 0 };
            assert!(in_doubt <= max_requests * batch_size.unwrap_or(1), "{case:?}: {in_doubt}");
            assert_eq!((state.api.effects.len() as u64, state.halt_reasons.len()), (2000 - in_doubt, 0), "{case:?}");
            assert!(state.usage.seconds < lane_count as f64 * 135.0, "{case:?}: {:?}", state.usage);
        }
    }
}

#[test]
fn outage_that_meets_too_few_rows_to_open_the_breaker_fails_none() {
    let mut scenario = create_scenario(20, "5/min", 100);
    (scenario.api.outage, scenario.api.outage_cause) = (Some(20..200), Some(Cause::Unavailable));
    assert_eq!(get_count(&simulate(&scenario), "ok"), 20);
}

#[test]
fn rows_that_always_get_a_service_error_are_no_outage() {
    for row_count in [100, 105] {
        let mut scenario = create_scenario(row_count, "100/s", 20);
        scenario.api.failing_row_modulus = Some(20);
        let state = simulate(&scenario);
        assert_eq!((get_count(&state, "failed"), state.halt_reasons.len()), (5, 0));
        assert!(measure_sending_seconds(&state) < 10.0);
    }
}

#[test]
fn reconcile_leaves_no_doubt_after_errors_crashes_and_an_outage() {
    for (seed, batch_size) in (0..4).zip([None, Some(5)].into_iter().cycle()) {
        let steps = vec![StepShape { has_reconcile: true, batch_size, ..StepShape::default() }];
        let faults = Faults { crash: 0.0005, store_latency_millis: 10, ..Faults::default() };
        let mut scenario = Scenario { seed, steps, faults, timeout_seconds: 2, ..create_scenario(1500, "100/s", 50) };
        (scenario.api.doubt_probability, scenario.api.outage, scenario.api.outage_cause) =
            (0.01, Some(2..60), Some(Cause::Unknown));
        let state = simulate(&scenario);
        assert_eq!((get_count(&state, "ok"), state.api.effects.len()), (1500, 1500), "seed {seed}");
        assert!(get_count(&state, "resent") > 0);
    }
}

#[test]
fn crash_leaves_in_doubt_only_what_was_in_flight_or_about_due() {
    for seed in 0..4 {
        let faults = Faults { crash: 0.0005, store_latency_millis: 10, ..Faults::default() };
        let state = simulate(&Scenario { seed, faults, ..create_scenario(3000, "100/s", 400) });
        // 100 a second for a latency of up to 0.5 s, and 0.7 s more.
        assert!(get_count(&state, "in_doubt") <= 120 * state.failed_invocation_count, "seed {seed}");
    }
}
