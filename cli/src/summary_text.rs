//! A run's summary as text for the terminal.

use std::path::Path;
use std::time::Duration;

use paceline_engine::{Omission, Result, RunRecord, RunState, Summary};
use paceline_job::format_duration;
use serde_json::value::RawValue;

use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::terminal::{self, format_count, format_field, format_list_field};

const MAX_ERROR_KINDS: usize = 5;

pub fn format_state(state: RunState, is_interrupted: bool) -> String {
    if is_interrupted { "interrupted".into() } else { state.to_string() }
}

/// With --json, the JSON goes to stdout and the text to stderr.
pub fn print_summary(context: &CommandContext, summary: &Summary, is_interrupted: bool) {
    let text = format_summary(context, summary, is_interrupted, Vec::new());
    if context.prints_json {
        terminal::print_notice(text);
        terminal::print_json(summary);
    } else {
        terminal::print_line(text);
    }
}

/// Confirms a change to `run`. `description` completes "Run ID is ...".
pub async fn print_confirmation(context: &CommandContext, run: &RunRecord, description: &str) -> Result<u8> {
    match context.prints_json {
        true => terminal::print_json(&context.engine.get_summary(run).await?),
        false => terminal::print_line(format!("Run {} is {description}", run.id)),
    }
    Ok(EXIT_SUCCESS)
}

/// `status_fields` are further lines, about what the run is doing at present.
pub fn format_summary(
    context: &CommandContext,
    summary: &Summary,
    is_interrupted: bool,
    status_fields: Vec<String>,
) -> String {
    let (state, duration) = (format_state(summary.state, is_interrupted), Duration::from_secs_f64(summary.seconds));
    let mut lines =
        vec![format!("Run {} of {}: {state} after {}", summary.run, summary.job, format_duration(duration))];
    lines.extend(summary.reason.as_ref().map(|reason| format_field("reason", reason)));
    let counts = summary.counts;
    let row_counts = format_nonzero_counts([
        (counts.ok, "ok"),
        (counts.skipped, "skipped"),
        (counts.failed, "failed"),
        (counts.in_doubt, "in doubt"),
        (summary.pending as i64, "pending"),
    ]);
    lines.push(format_field("rows", [format_count(summary.rows), row_counts].join(": ").trim_end_matches(": ")));
    lines.extend(format_omissions(&summary.omitted));
    if summary.reused > 0 {
        lines.push(format_field("reused", format!("{} with outputs from earlier runs", format_count(summary.reused))));
    }
    if summary.changed_not_sent > 0 {
        let count = format_count(summary.changed_not_sent);
        lines.push(format_field("changed", format!("{count} not sent again; results.csv marks them changed_not_sent")));
    }
    if summary.requests > 0 {
        let request_counts = format_nonzero_counts([
            (summary.throttled as i64, "throttled"),
            (summary.resent as i64, "resent"),
            (summary.usage.total_tokens as i64, "tokens"),
            (summary.hook_failures as i64, "failed in hooks"),
        ]);
        lines.push(format_field(
            "requests",
            [format_count(summary.requests), request_counts].join(", ").trim_end_matches(", "),
        ));
    }
    lines.extend(status_fields);
    let errors = summary.errors.iter().take(MAX_ERROR_KINDS);
    let unlisted_count = summary.errors.len().saturating_sub(MAX_ERROR_KINDS);
    let remainder = (unlisted_count > 0).then(|| format!("and {unlisted_count} more, in summary.json"));
    lines.extend(format_list_field(
        "errors",
        errors.map(|(kind, row_count)| format!("{} × {kind}", format_count(*row_count))).chain(remainder),
    ));
    lines.extend(format_totals(&summary.totals));
    let done_error = summary.done.as_ref().and_then(|done| Some((done.status, done.error.as_ref()?)));
    lines.extend(
        done_error
            .map(|(status, error)| format_field("done", format!("{}: {error}", status.get_name().replace('_', " ")))),
    );
    if summary.hook_failures > u64::from(done_error.is_some()) {
        let failed_step_hint = "a [[failed]] step's error is in its row's `steps`, in results.jsonl";
        lines.push(format_field("hooks", summary.hook_error.as_deref().unwrap_or(failed_step_hint)));
    }
    if Path::new(&summary.results).is_dir() || summary.state == RunState::Finished {
        lines.push(format_field("results", &summary.results));
    }
    let resume = is_interrupted.then(|| format!("{}  # go on", context.format_command("resume", &summary.run)));
    let suggestions = summary.next.iter().map(|(command, purpose)| format!("{command}  # {purpose}"));
    lines.extend(format_list_field("next", resume.into_iter().chain(suggestions)));
    lines.join("\n")
}

pub fn format_omissions(omissions: &[Omission]) -> Option<String> {
    let format_range =
        |(first, last): &(u64, u64)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    let format_omission = |Omission { reason, rows, lines }: &Omission| {
        let is_truncated = lines.iter().map(|(first, last)| last - first + 1).sum::<u64>() < *rows;
        let ranges: Vec<String> = lines.iter().map(format_range).chain(is_truncated.then(|| "...".into())).collect();
        format!(
            "{} × {reason}, at {} {}",
            format_count(*rows),
            if *rows == 1 { "line" } else { "lines" },
            ranges.join(", ")
        )
    };
    format_list_field("omitted", omissions.iter().map(format_omission))
}

pub fn format_totals<'a>(totals: impl IntoIterator<Item = (&'a String, &'a Box<RawValue>)>) -> Option<String> {
    let truncate = |total: &RawValue| total.get().chars().take(200).collect::<String>();
    format_list_field("totals", totals.into_iter().map(|(name, total)| format!("{name}: {}", truncate(total))))
}

fn format_nonzero_counts<const N: usize>(counts: [(i64, &str); N]) -> String {
    let nonzero = counts.into_iter().filter(|(count, _)| *count > 0);
    nonzero.map(|(count, label)| format!("{} {label}", format_count(count))).collect::<Vec<_>>().join(", ")
}
