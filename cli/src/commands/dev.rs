//! A stack on an emulator, whose functions run under `cargo lambda watch`.

use std::cell::RefCell;
use std::net::SocketAddr;

use paceline_aws::Aws;
use paceline_aws::dev::{CONCURRENCY, Triggers, create_dev_stack};
use paceline_engine::ports::PortResult;
use paceline_engine::{Result, Stage};

use crate::args::CommonArgs;
use crate::exit_code::EXIT_SUCCESS;
use crate::signals::SignalListener;
use crate::terminal::print_notice;

#[derive(clap::Args)]
pub struct Args {
    /// Where `cargo lambda watch` listens
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:9000")]
    watch: SocketAddr,
}

/// Runs until the process is stopped, which is safe at any time.
pub async fn run_dev_stack(common: &CommonArgs, Args { watch }: &Args) -> Result<u8> {
    let (aws, name) = (Aws::new(), common.stack.as_deref().unwrap_or("dev"));
    let stack = create_dev_stack(&aws, name).await?;
    let (address, port, inbox) = (watch.ip(), watch.port(), &stack.inbox_bucket);
    print_notice(format!(
        "The stack `{name}` is ready. In another terminal, after `source infra/emulator.sh`:\n\n  \
         PACELINE_STACK={name} cargo lambda watch -p paceline-functions \\\n    \
         -A {address} -P {port} --concurrency {CONCURRENCY}\n\n\
         Then push a job, and start it by an upload to s3://{inbox}/JOB/ or with submit:\n\n  \
         paceline push JOB.toml --stack {name}\n  \
         paceline submit JOB INPUT --stack {name} --wait\n"
    ));
    let last_error = RefCell::new(String::new());
    let report_delivery = |stage: Stage, result: PortResult<()>| {
        let error = result.err().map_or_default(|error| error.0);
        // Every poller gets the same error every few seconds, so a repeated one is not printed.
        match last_error.replace(error.clone()) {
            _ if error.is_empty() => print_notice(format!("{}: handled a message", stage.get_name())),
            previous if previous != error => print_notice(format!("{}: {error}", stage.get_name())),
            _ => {}
        }
    };
    let triggers =
        Triggers { aws: &aws, stack: &stack, watch_url: &format!("http://{watch}"), report_delivery: &report_delivery };
    let mut listener = SignalListener::install_handlers();
    Ok(
        tokio::select! { () = triggers.run_pollers() => EXIT_SUCCESS, exit_code = listener.wait_for_signal() => exit_code },
    )
}
