use futures::{StreamExt, TryStreamExt, stream};
use paceline_engine::{Result, Summary};
use serde_json::{Value, json};

use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::summary_text::format_state;
use crate::terminal::{self, format_count};

#[derive(clap::Args)]
pub struct Args {
    /// Show this many at most
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

pub async fn list_runs(context: &CommandContext, args: &Args) -> Result<u8> {
    let mut runs = context.engine.list_runs().await?;
    runs.truncate(args.limit.unwrap_or(usize::MAX));
    let summaries: Vec<Summary> =
        stream::iter(&runs).map(|run| context.engine.get_summary_for_run_list(run)).buffered(32).try_collect().await?;
    let entries =
        summaries.iter().zip(runs.iter().map(|run| format_state(run.get_state(), context.is_interrupted(run))));
    if context.prints_json {
        terminal::print_json(&entries.map(|(summary, state)| build_json_entry(summary, &state)).collect::<Vec<_>>());
    } else if runs.is_empty() {
        terminal::print_line("No runs yet.");
    } else {
        let header = format_table_row(["RUN", "STARTED", "STATE", "ROWS", "FAILED", "JOB"]);
        terminal::print_line(
            entries.fold(header, |table, (summary, state)| table + "\n" + &format_entry(summary, &state)),
        );
    }
    Ok(EXIT_SUCCESS)
}

fn build_json_entry(summary: &Summary, state: &str) -> Value {
    let counts = summary.counts;
    json!({
        "run": summary.run, "job": summary.job, "input": summary.input, "state": state, "reason": summary.reason,
        "rows": summary.rows, "ok": counts.ok, "skipped": counts.skipped, "failed": counts.failed,
        "in_doubt": counts.in_doubt, "pending": summary.pending, "started": summary.started, "finished": summary.finished,
    })
}

fn format_entry(summary: &Summary, state: &str) -> String {
    let rows = match summary.pending {
        0 => format_count(summary.rows),
        _ => format!("{}/{}", format_count(summary.counts.get_completed_count()), format_count(summary.rows)),
    };
    let started = terminal::format_local_time(summary.started, "%b %d %H:%M");
    let failed = format_count(summary.counts.failed + summary.counts.in_doubt);
    let reason = summary.reason.as_ref().and_then(|reason| reason.lines().next());
    format_table_row([&summary.run, &started, state, &rows, &failed, &summary.job])
        + &reason.map_or_default(|reason| format!("\n  {}: {}", summary.input, reason.trim_prefix("error: ")))
}

fn format_table_row([run, started, state, rows, failed, job]: [&str; 6]) -> String {
    format!("{run:<12}  {started:<12}  {state:<11} {rows:>15} {failed:>7}  {job}")
}
