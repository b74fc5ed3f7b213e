//! All three Lambda functions, with the `note` step. The `STAGE` environment variable selects the function.

use paceline_functions::{Error, Stage, serve};

fn main() -> Result<(), Error> {
    let stage = match std::env::var("STAGE").as_deref() {
        Ok("intake") => Stage::Intake,
        Ok("worker") => Stage::Worker,
        Ok("aggregator") => Stage::Aggregator,
        _ => return Err("set STAGE to intake, worker or aggregator".into()),
    };
    serve(stage, paceline_custom_step::register)
}
