//! Runs the real intake and templates in temporary state, for `check` and `run --dry-run`.

use std::time::Duration;

use paceline_cost::{LATENCY_SECONDS, Usage, Workload};
use paceline_engine::{MatchCounts, Preview, Result, RunState, StartOptions, StartRequest};
use paceline_job::format_duration;
use paceline_job::spec::DEFAULT_CONCURRENCY;
use serde_json::json;

use crate::args::JobArgs;
use crate::context::{Backend, CommandContext};
use crate::exit_code::{EXIT_HALTED, EXIT_REFUSED, EXIT_SUCCESS};
use crate::summary_text::{format_omissions, format_totals};
use crate::terminal::{self, format_count, format_field};
use crate::{input, signals};

/// Prints the requests of the first `shown_row_count` rows, and a preview of the whole run.
pub async fn print_preview(
    context: &CommandContext,
    args: &JobArgs,
    options: StartOptions,
    shown_row_count: u64,
) -> Result<u8> {
    let Backend::Local(state) = &context.backend else { unreachable!("temporary state is local") };
    let (request, _spool_file) = input::build_start_request(context, args, options).await?;
    let run = context.engine.create_dry_run(&request).await?;
    // The temporary directory holds the user's rows, so it must be deleted even after a signal.
    let mut signal_receiver = signals::cancel_on_signal(context.stop_token.clone());
    context.engine.enqueue_chains(&run).await?;
    let run = state.queue.process_messages(&context.engine, run.id, &context.stop_token).await?;
    if !run.has_started_rows() {
        terminal::print_notice(context.engine.get_summary(&run).await?.reason.unwrap_or_default());
        return Ok(signal_receiver.try_recv().unwrap_or(if run.get_state() == RunState::Refused {
            EXIT_REFUSED
        } else {
            EXIT_HALTED
        }));
    }
    let mut rendered = Vec::new();
    let show_request = |row_number: u64, step_name: &str, text: &str| match context.prints_json {
        true => rendered.push(json!({ "row": row_number, "step": step_name, "request": text })),
        false => terminal::print_line(format!("# row {row_number}, {step_name}\n{}\n", text.trim_end())),
    };
    let preview = context.engine.preview_run(&run, shown_row_count, show_request).await?;
    let dollars = Usage::estimate_from_workload(&build_workload(&request, &preview)).compute_dollars();
    if context.prints_json {
        let mut value = json!(preview);
        (value["job"], value["seconds"]) = (json!(run.job_name), json!(preview.duration.as_secs_f64()));
        (value["aws_dollars"], value["rendered"]) = (json!(dollars), json!(rendered));
        value["max_reply_seconds"] = json!(preview.max_latency.map(|latency| latency.as_secs_f64()));
        terminal::print_json(&value);
    } else {
        terminal::print_line(format_preview(&request, &preview, dollars));
    }
    Ok(EXIT_SUCCESS)
}

fn build_workload(request: &StartRequest, preview: &Preview) -> Workload {
    let settings = &request.job.settings;
    // With a rate it follows that, and the log is committed a few times a second whatever the rate is.
    let per_second =
        if preview.duration.is_zero() { 0.0 } else { preview.requests as f64 / preview.duration.as_secs_f64() };
    let default_concurrency = (2.0 * per_second * LATENCY_SECONDS).max(DEFAULT_CONCURRENCY as f64);
    Workload {
        rows: preview.rows as f64,
        requests: preview.requests as f64,
        seconds: preview.duration.as_secs_f64(),
        concurrency: settings.concurrency.map_or(default_concurrency, |stated| stated.get().into()),
        lanes: settings.lanes.get().into(),
        chunk_rows: settings.chunk.size.map_or(f64::INFINITY, |size| size.get() as f64),
        chunk_seconds: settings.chunk.time.0.as_secs_f64().max(0.1),
    }
}

fn format_match_counts(MatchCounts { new, reused, changed, unfinished, in_doubt, repeated }: MatchCounts) -> String {
    let counts =
        [(new, "new"), (reused, "reused"), (changed, "changed"), (unfinished, "unfinished"), (in_doubt, "in doubt")];
    let counts = counts.map(|(count, label)| format!("{} {label}", format_count(count))).join(", ");
    let repeats =
        (repeated > 0).then(|| format!("\n{} would repeat a request without --incremental", format_count(repeated)));
    format_field("history", counts + &repeats.unwrap_or_default())
}

fn format_preview(request: &StartRequest, preview: &Preview, dollars: f64) -> String {
    let (job, caveat) = (&request.job, if preview.failing > 0 { ", but some rows would fail" } else { "" });
    let repeats = preview.earlier_runs.is_some_and(|counts| counts.repeated > 0);
    let caveat = if repeats { " only with --incremental or --again" } else { caveat };
    let mut lines = vec![format!("{} can run on {}{caveat}. Nothing was sent.", job.file, request.input.get_name())];
    let skipped =
        if preview.skipped > 0 { format!(", {} to be skipped", format_count(preview.skipped)) } else { String::new() };
    lines.push(format_field("rows", format_count(preview.rows) + &skipped));
    lines.extend(format_omissions(&preview.omitted));
    lines.push(format_field("columns", preview.columns.join(", ").replace(char::is_control, " ")));
    if job.settings.key.is_some() {
        lines.push(format_field("keys", format!("{} repeated", format_count(preview.repeated_keys))));
    }
    lines.extend(preview.earlier_runs.filter(|counts| counts.new < preview.rows).map(format_match_counts));
    if preview.failing > 0 {
        let examples = preview.failures.join("\n");
        lines.push(format_field(
            "failing",
            format!("{} would fail, such as\n{examples}", format_count(preview.failing)),
        ));
    }
    if job.settings.remember {
        lines.push(format_field("memory", "not read: these figures take every key as new"));
    }
    lines.extend(format_totals(&preview.totals));
    lines.push(format_field("requests", format_count(preview.requests)));
    lines.push(match preview.duration {
        Duration::ZERO => format_field("time", "as fast as the other side answers"),
        duration => {
            let latency = preview.max_latency.map_or("the other side keeps up".into(), |latency| {
                let latency = format_duration(latency.max(Duration::from_millis(1)));
                format!("replies take at most {latency}; slower ones need a higher `concurrency`")
            });
            format_field(
                "time",
                format!("about {}, if nothing is throttled or retried, and {latency}", format_duration(duration)),
            )
        }
    });
    lines.push(format_field(
        "on AWS",
        if dollars < 0.01 { "under $0.01".into() } else { format!("about ${dollars:.2}") },
    ));
    lines.join("\n")
}
