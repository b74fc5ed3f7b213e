use paceline_engine::Result;

use crate::args::RunSelector;
use crate::context::CommandContext;
use crate::summary_text::print_confirmation;

pub async fn cancel_run(context: &CommandContext, run: &RunSelector) -> Result<u8> {
    let run = context.engine.cancel_run(context.find_run(&run.name).await?.id).await?;
    let results = context.format_command("results", &run.id);
    print_confirmation(
        context,
        &run,
        &format!("cancelled. Requests in flight still finish.\nSee what was done with: {results}"),
    )
    .await
}
