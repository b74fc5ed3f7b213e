use paceline_engine::{Result, SearchHit, StepOutcome};
use paceline_job::{Problem, trim_blank};

use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::terminal::{self, format_field, format_list_field};

#[derive(clap::Args)]
pub struct Args {
    /// Part of a row's key or of one of its cells, in any letter case
    text: String,
    /// Only the runs of this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
}

pub async fn search_rows(context: &CommandContext, Args { text, job }: &Args) -> Result<u8> {
    let (text, mut hit_count) = (trim_blank(text), 0_u64);
    (!text.is_empty()).ok_or_else(|| Problem::new("the text to search for is blank"))?;
    for run in context.engine.list_runs().await?.iter().filter(|run| job.iter().all(|name| *name == run.job_name)) {
        let print_hit = |hit: SearchHit| {
            hit_count += 1;
            terminal::print_line(match context.prints_json {
                true => serde_json::to_string(&hit).expect("a hit serializes"),
                false => format_hit(&hit),
            });
        };
        context.engine.search_run(run, text, print_hit).await?;
    }
    if hit_count == 0 {
        terminal::print_notice(format!("No row of a stored run contains `{text}`."));
    }
    Ok(EXIT_SUCCESS)
}

fn format_hit(hit: &SearchHit) -> String {
    let format_step = |StepOutcome { step, outcome, attempts, sent, error }: &StepOutcome| {
        let attempts =
            attempts.map_or_default(|count| format!(", {count} attempt{}", if count == 1 { "" } else { "s" }));
        let sent = sent.map_or_default(|time| format!(", sent at {time:.0}"));
        let error = error.as_ref().map_or_default(|message| format!(": {}", message.replace('\n', " ")));
        format!("{step}: {}{attempts}{sent}{error}", outcome.replace('_', " "))
    };
    let mut lines =
        vec![format!("Run {} of {}, row {}: {}", hit.run, hit.job, hit.row, hit.status.get_name().replace('_', " "))];
    lines.extend(hit.key.as_ref().map(|key| format_field("key", key.replace('\n', " "))));
    lines.push(format_field("input", hit.input.get()));
    lines.extend(format_list_field("steps", hit.steps.iter().map(format_step)));
    lines.join("\n")
}
