//! The Lambda functions. They turn events into calls to the engine, and decide nothing themselves.

mod event;
mod handler;
mod logs;

pub use lambda_runtime::Error;
use lambda_runtime::{LambdaEvent, service_fn};
use paceline_aws::{Aws, Stack};
use paceline_builtin::CommandLine;
pub use paceline_engine::{Kinds, Stage};

use crate::handler::Handler;

/// Serves invocations as the function of `stage`. `register_kinds` may register custom step types.
///
/// Each of the three functions compiles jobs, so each needs the same types.
pub fn serve(stage: Stage, register_kinds: impl FnOnce(Kinds) -> Kinds) -> Result<(), Error> {
    // A function has one core or less until it has 1,769 MB.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let aws = Aws::for_lambda();
        // Under `cargo lambda watch`, no template has described the stack.
        let stack = match std::env::var("PACELINE_STACK") {
            Ok(name) if std::env::var_os(Stack::VARIABLE).is_none() => Stack::find(&aws, &name).await?,
            _ => Stack::from_env()?,
        };
        logs::install_subscriber(&stack.name)?;
        let engine = paceline_builtin::create_engine(
            stack.create_ports(&aws),
            &aws,
            CommandLine::for_stack(&stack.name),
            register_kinds,
        )
        .with_descriptor_limit(paceline_builtin::get_descriptor_limit(false));
        let handler = &Handler { stage, aws, stack, engine };
        lambda_runtime::run(service_fn(|LambdaEvent { payload, context }| handler.handle_event(payload, context))).await
    })
}
