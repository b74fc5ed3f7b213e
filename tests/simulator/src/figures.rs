//! What a run costs on AWS and how fast a lane can go, counted at the ports in virtual time.

use paceline_cost::{LATENCY_SECONDS, REPLY_BYTES, Usage, Workload};
use paceline_job::Rate;

use crate::scenario::{ApiBehavior, Scenario};
use crate::simulation::run_scenario;
use crate::world::WorldState;

/// A default job against an API with 50 ms latency and 200-byte replies that do not compress.
pub fn create_typical_scenario(rows: u64, rate: &'static str, concurrency: u64) -> Scenario {
    let api = ApiBehavior {
        latency_millis: (LATENCY_SECONDS * 1000.0) as u64,
        response_bytes: REPLY_BYTES as usize - 24,
        ..ApiBehavior::default()
    };
    Scenario { rates: vec![rate], concurrency: Some(concurrency), api, ..Scenario::from_row_count(rows) }
}

/// The estimate that `paceline check` would print.
pub fn estimate_usage(scenario: &Scenario) -> Usage {
    let (rate, rows): (Rate, _) = (scenario.rates[0].parse().expect("a valid rate"), scenario.row_count as f64);
    let seconds = rows * 1.02 * rate.window.as_secs_f64() / rate.amount as f64;
    let concurrency = scenario.get_max_concurrency() as f64;
    Usage::estimate_from_workload(&Workload {
        rows,
        requests: rows,
        seconds,
        concurrency,
        lanes: 1.0,
        chunk_rows: f64::INFINITY,
        chunk_seconds: 45.0,
    })
}

/// Requests a second that were not throttled, from the first to the last.
pub fn measure_throughput(state: &WorldState) -> f64 {
    let arrivals = &state.api.arrivals;
    (arrivals.iter().filter(|arrival| !arrival.is_throttled).count() - 1) as f64
        / (arrivals[arrivals.len() - 1].arrived_at - arrivals[0].arrived_at).as_secs_f64()
}

pub fn print_figures() {
    for scenario in [
        create_typical_scenario(1_000_000, "100/s", 16),
        create_typical_scenario(100_000, "5/s", 16),
        create_typical_scenario(1_000_000, "2000/s", 128),
        create_typical_scenario(500, "5/min", 16),
    ] {
        let (state, scale) = (run_scenario(&scenario), 1e6 / scenario.row_count as f64);
        let (counted, estimated) =
            (state.usage.compute_dollars() * scale, estimate_usage(&scenario).compute_dollars() * scale);
        println!(
            "{} rows at {}: ${counted:.3} a million (estimated ${estimated:.3}), {:.3} requests/s",
            scenario.row_count,
            scenario.rates[0],
            measure_throughput(&state)
        );
        println!(
            "  {:.1}% of the run inside invocations; {:.0?}",
            100.0 * state.usage.seconds / state.api.arrivals.last().map_or(1.0, |last| last.arrived_at.as_secs_f64()),
            state.usage
        );
    }
    for concurrency in [16, 64, 512] {
        let api = ApiBehavior { latency_millis: 1, ..ApiBehavior::default() };
        let state =
            run_scenario(&Scenario { concurrency: Some(concurrency), api, ..Scenario::from_row_count(100_000) });
        println!(
            "one lane, 10 ms store, 3 ms API, concurrency {concurrency}: {:.0} rows/s",
            measure_throughput(&state)
        );
    }
}
