//! Progress on stderr: a bar on a terminal, and plain lines elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use paceline_engine::{RunId, RunState, RunStatus};
use paceline_job::format_duration;

use crate::context::{Backend, CommandContext};
use crate::terminal::{self, format_count};

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub async fn show_progress_during<T>(context: &CommandContext, run_id: RunId, work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        output = work => output,
        never = show_progress(context, run_id) => never,
    }
}

async fn show_progress(context: &CommandContext, run_id: RunId) -> ! {
    let style = ProgressStyle::with_template("{bar:16} {wide_msg}").expect("the template is valid");
    let bar = std::io::stderr()
        .is_terminal()
        .then(|| ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear));
    let poll_interval =
        Duration::from_millis(if bar.is_some() && matches!(context.backend, Backend::Local(_)) { 200 } else { 1000 });
    let (mut next_line_at, mut was_waiting) = (Instant::now(), false);
    loop {
        tokio::time::sleep(poll_interval).await;
        // The run itself reports a failing store.
        let Ok(status) = async { context.engine.get_status(&context.engine.get_run(run_id).await?).await }.await else {
            continue;
        };
        let is_waiting = status.waiting_for.is_some();
        match &bar {
            Some(bar) => {
                bar.set_length(status.summary.rows.max(1));
                bar.set_position(status.summary.counts.get_completed_count());
                bar.set_message(crate::terminal::replace_control_characters(&format_progress(&status)));
            }
            None if is_waiting && !was_waiting || !is_waiting && Instant::now() >= next_line_at => {
                terminal::print_notice(format_progress(&status));
                next_line_at = Instant::now() + LINE_INTERVAL;
            }
            None => {}
        }
        was_waiting = is_waiting;
    }
}

fn format_progress(status: &RunStatus) -> String {
    let (summary, counts) = (&status.summary, status.summary.counts);
    let parts = match summary.state {
        RunState::Finishing | RunState::Finished => return "writing the results".into(),
        RunState::Reading => {
            vec![Some(format!("reading {}: {} rows", summary.input, format_count(summary.rows))), format_wait(status)]
        }
        _ => vec![
            Some(format!("{}/{} rows", format_count(counts.get_completed_count()), format_count(summary.rows))),
            status.waiting_for.is_none().then(|| terminal::format_throughput(status.rows_per_second)),
            (counts.failed > 0).then(|| format!("{} failed", format_count(counts.failed))),
            (counts.in_doubt > 0).then(|| format!("{} in doubt", format_count(counts.in_doubt))),
            format_wait(status).or_else(|| format_remaining_time(status)),
            format_bottleneck(status),
        ],
    };
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub fn format_wait(status: &RunStatus) -> Option<String> {
    Some(format!(
        "waiting until {} for {}",
        terminal::format_future_time(status.waiting_until?),
        status.waiting_for.as_ref()?
    ))
}

pub fn format_bottleneck(status: &RunStatus) -> Option<String> {
    Some(format!("limited by {}", status.limited_by.as_ref()?))
}

pub fn format_remaining_time(status: &RunStatus) -> Option<String> {
    Some(format!("{} left", format_duration(Duration::try_from_secs_f64(status.seconds_left?.ceil().max(1.0)).ok()?)))
}
