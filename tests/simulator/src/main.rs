//! A deterministic simulator: the real engine, on ports that enforce AWS's limits, in virtual time.
//!
//! A seed selects a `scenario`. The `world` runs it with its faults while the `operator` acts on its runs. The
//! `invariants` then compare the outputs with what the `api` received.

mod api;
mod figures;
mod histories;
mod invariants;
mod job_text;
mod operator;
#[cfg(test)]
mod pacing_tests;
mod platform;
mod ports;
mod process;
mod scenario;
mod simulation;
mod steps;
#[cfg(test)]
mod tests;
mod world;

use std::process::ExitCode;

use scenario::Scenario;

const USAGE: &str = "usage: paceline-simulator [histories] SEED | [histories] FIRST..END | figures";

fn main() -> ExitCode {
    let is_history = std::env::args().nth(1).is_some_and(|argument| argument == "histories");
    let argument = std::env::args().nth(1 + usize::from(is_history)).unwrap_or_default();
    let range = argument.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    let has_passed = match (argument.parse::<u64>(), range) {
        (Ok(seed), _) if is_history => {
            histories::check_history(seed, true).inspect_err(|violation| println!("seed {seed}: {violation}")).is_ok()
        }
        (_, Some(seeds)) if is_history => {
            simulation::count_failures(seeds, |seed| histories::check_history(seed, false)) == 0
        }
        (Ok(seed), _) => {
            let scenario = Scenario { is_traced: true, ..Scenario::from_seed_with_pacing(seed) };
            println!("{scenario:#?}\n{}", job_text::build_job_text(&scenario, 1));
            let result = invariants::check_invariants(&scenario, &simulation::run_scenario(&scenario));
            result.inspect_err(|violation| println!("seed {seed}: {violation}")).is_ok()
        }
        (_, Some(seeds)) => simulation::count_failing_seeds(seeds) == 0,
        _ if argument == "figures" => {
            figures::print_figures();
            true
        }
        _ => {
            eprintln!("{USAGE}");
            false
        }
    };
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
