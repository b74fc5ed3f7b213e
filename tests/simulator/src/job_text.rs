//! The job file of a scenario.

use crate::api::LOOKUP_STEP;
use crate::scenario::{Scenario, StepShape};

/// Every request carries `version`, which shows which job file a worker used.
pub fn build_job_text(scenario: &Scenario, version: u32) -> String {
    let Scenario {
        outage_timeout, timeout_seconds, lane_count, remember, chunk_setting, failure_setting, rates, ..
    } = scenario;
    let mut job =
        format!("repeat = true\noutage_timeout = \"{outage_timeout}\"\nlanes = {lane_count}\nremember = {remember}\n");
    job += &format!("{chunk_setting}\n{failure_setting}\n");
    job += &scenario.concurrency.map_or_default(|concurrency| format!("concurrency = {concurrency}\n"));
    let burst = scenario.burst.map_or_default(|burst| format!("burst = {burst}"));
    job += if scenario.key_count.is_some() { "key = \"key\"\n" } else { "" };
    let cost = if rates.iter().any(|rate| rate.contains("tokens")) { "cost = \"1 + run.row * 7 % 40\"" } else { "" };
    let format_step = |header: &str, name: &str, body: &str, settings: &str| {
        format!(
            "\n{header}\nname = \"{name}\"\ncall = \"{name}\"\nbody = \"{body}\"\ntype = \"api\"\nversion = {version}\n\
             timeout = \"{timeout_seconds}s\"\nretry = {{ attempts = 3 }}\nrate = {rates:?}\n{cost}\n{burst}\n{settings}\n"
        )
    };
    let format_filter = |keep: &str| format!("\n[[steps]]\ntype = \"keep\"\nkeep = \"{keep}\"\n");
    if scenario.page_size.is_some() {
        job += &format_step("[source]", "page", "", "");
    }
    job += &format_filter(if *remember { "not previous" } else { "true" });
    for (index, step) in scenario.steps.iter().enumerate() {
        job += &step.filter_modulus.map_or_default(|modulus| format_filter(&format!("run.row % {modulus} != 1")));
        let body = index.checked_sub(1).map_or_default(|previous| build_body(previous, &scenario.steps[previous]));
        job += &format_step("[[steps]]", &format!("s{index}"), &body, &format_step_settings(scenario, index, step));
    }
    if scenario.has_hooks {
        let idempotent = format!("idempotent = {}", scenario.steps[0].is_idempotent);
        job += &format_step("[[failed]]", "failed", "{{ error.step }}", &idempotent);
        job += &format_step("[[progress]]", "progress", "{{ summary.chunk }}", &format!("every = 2\n{idempotent}"));
        job += &format_step("[[halted]]", "halted", "{{ summary.state }}", &idempotent);
        job += &format_step("[[done]]", "done", "{{ summary.ok }} {{ summary.pending }}", &idempotent);
    }
    job
}

/// Each step sends the receipts that the previous step received, which shows whether outputs survive.
fn build_body(previous_index: usize, previous: &StepShape) -> String {
    let receipts = match previous.has_for_each {
        true => format!("{{{{ steps.s{previous_index} | map(attribute='receipt') | join(',') }}}}"),
        false => format!("{{{{ steps.s{previous_index}.receipt }}}}"),
    };
    match previous.when_modulus {
        Some(modulus) => format!("{{% if run.row % {modulus} != 0 %}}{receipts}{{% endif %}}"),
        None => receipts,
    }
}

fn format_step_settings(scenario: &Scenario, index: usize, step: &StepShape) -> String {
    let lookup = format!("call = \"{LOOKUP_STEP}\", body = \"s{index}\", version = 2, timeout = \"2s\"");
    let settings = [
        Some(format!("idempotent = {}", step.is_idempotent)),
        step.batch_size.map(|size| format!("batch = {{ size = {size} }}")),
        step.has_for_each.then(|| "for_each = \"range(run.row % 4)\"".into()),
        step.when_modulus.map(|modulus| format!("when = \"run.row % {modulus} != 0\"")),
        scenario.group_count.map(|count| format!("rate_group = \"{{{{ run.row % {count} }}}}\"")),
        step.has_reconcile.then(|| format!("reconcile = {{ {lookup}, applied_if = \"true\", delay = \"3s\" }}")),
        step.on_error.map(|action| format!("on_error = \"{action}\"")),
    ];
    settings.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
