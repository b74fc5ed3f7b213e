use paceline_engine::Result;

use crate::args::RunSelector;
use crate::context::CommandContext;
use crate::summary_text::print_confirmation;

pub async fn pause_run(context: &CommandContext, run: &RunSelector) -> Result<u8> {
    let run = context.engine.pause_run(context.find_run(&run.name).await?.id).await?;
    let resume = context.format_command("resume", &run.id);
    print_confirmation(context, &run, &format!("paused. Requests in flight still finish.\nGo on with: {resume}")).await
}
