use paceline_engine::{RerunKind, Result, RunRecord};
use paceline_job::Problem;

use crate::args::{RunSelector, WaitArgs};
use crate::context::CommandContext;
use crate::{execution, input};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunSelector,
    /// Row numbers [default: all rows in doubt]
    #[arg(value_delimiter = ',')]
    rows: Vec<u64>,
    /// The step's output, for later steps that need it, such as '{"body": {"id": 7}}'
    #[arg(long, value_name = "JSON", requires = "rows", value_parser = parse_json_line)]
    output: Option<String>,
    /// An edited in_doubt.csv, with a resolution and an output for each row
    #[arg(long, value_name = "FILE", conflicts_with = "rows")]
    from: Option<String>,
    #[command(flatten)]
    wait_args: WaitArgs,
}

fn parse_json_line(text: &str) -> Result<String, String> {
    Ok(String::from_utf8_lossy(&paceline_job::json::validate(text.as_bytes())?).into_owned())
}

pub async fn settle_rows_in_doubt(context: &CommandContext, args: &Args) -> Result<u8> {
    let run = context.find_run(&args.run.name).await?;
    if let Some(name) = &args.from {
        let file = input::resolve_input(&context.aws, name).await?;
        let help = "write `applied` or `not_applied` in its column `paceline_resolution`";
        let kind = context.engine.store_resolutions(&run, &file.input).await?;
        let kind = kind.ok_or_else(|| Problem::new(format!("{name} resolves no row")).help(help))?;
        return execution::rerun_rows(context, &run, kind, true, None, &args.wait_args).await;
    }
    if !args.rows.is_empty() {
        check_rows_are_in_doubt(context, &run, &args.rows).await?;
    }
    let has_selected_rows = context.engine.get_summary(&run).await?.has_doubts();
    let kind = RerunKind::Settle { rows: args.rows.clone(), output: args.output.clone() };
    execution::rerun_rows(context, &run, kind, has_selected_rows, None, &args.wait_args).await
}

async fn check_rows_are_in_doubt(context: &CommandContext, run: &RunRecord, row_numbers: &[u64]) -> Result<()> {
    let in_doubt = context.engine.list_rows_in_doubt(run).await?;
    let Some(row_number) = row_numbers.iter().find(|number| in_doubt.binary_search(number).is_err()) else {
        return Ok(());
    };
    let help = format!("`{} --status in_doubt` shows those that are", context.format_command("results", &run.id));
    Err(Problem::new(format!("row {row_number} is not in doubt")).help(help).into())
}
