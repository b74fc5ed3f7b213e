//! Stands in for the event source mappings and the schedule, which `cargo lambda watch` does not have.

use std::time::Duration;

use aws_sdk_lambda::primitives::Blob;
use paceline_engine::Stage;
use paceline_engine::ports::{PortError, PortResult};
use serde_json::{Value, json};

use super::settings::{CONCURRENCY, FUNCTION_TIMEOUT};
use crate::clients::Aws;
use crate::error::ResultExt;
use crate::stack::Stack;

const WATCHDOG_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_secs(3);
const LONG_POLL_SECONDS: i32 = 10;

pub struct Triggers<'a> {
    pub aws: &'a Aws,
    pub stack: &'a Stack,
    /// Where `cargo lambda watch` listens.
    pub watch_url: &'a str,
    /// Called with the result of each delivery.
    pub report_delivery: &'a dyn Fn(Stage, PortResult<()>),
}

impl Triggers<'_> {
    /// Runs until it is dropped.
    pub async fn run_pollers(&self) {
        let pollers = Stage::ALL.into_iter().flat_map(|stage| (0..CONCURRENCY).map(move |_| self.poll_queue(stage)));
        futures::join!(futures::future::join_all(pollers), self.run_watchdog_timer());
    }

    async fn run_watchdog_timer(&self) {
        loop {
            tokio::time::sleep(WATCHDOG_INTERVAL).await;
            if let Err(error) = self.invoke_function(Stage::Intake, json!({ "task": "sweep" })).await {
                (self.report_delivery)(Stage::Intake, Err(error));
            }
        }
    }

    async fn poll_queue(&self, stage: Stage) {
        loop {
            let Some(result) = self.deliver_message(stage).await.transpose() else { continue };
            let pause = if result.is_ok() { Duration::ZERO } else { RETRY_DELAY };
            (self.report_delivery)(stage, result);
            tokio::time::sleep(pause).await;
        }
    }

    /// `None` if no message came.
    async fn deliver_message(&self, stage: Stage) -> PortResult<Option<()>> {
        let (sqs, queue) = (self.aws.get_sqs().await?, self.stack.get_queue_url(stage));
        let received = sqs.receive_message().queue_url(queue).wait_time_seconds(LONG_POLL_SECONDS).send().await;
        let Some(message) = received.add_context("receive a message")?.messages.and_then(|mut one| one.pop()) else {
            return Ok(None);
        };
        let record = json!({ "eventSource": "aws:sqs", "messageId": message.message_id, "body": message.body });
        let error = match self.invoke_function(stage, json!({ "Records": [record] })).await {
            Ok(reply) if reply["batchItemFailures"].get(0).is_none() => {
                let request = sqs.delete_message().queue_url(queue).set_receipt_handle(message.receipt_handle);
                return request.send().await.add_context("delete a message").map(|_| Some(()));
            }
            Ok(_) => PortError("the handler failed; `cargo lambda watch` shows why".into()),
            Err(error) => error,
        };
        // A developer who has just fixed a handler should not have to wait for the visibility timeout.
        let request = sqs.change_message_visibility().queue_url(queue).set_receipt_handle(message.receipt_handle);
        request.visibility_timeout(RETRY_DELAY.as_secs() as i32).send().await.add_context("put a message back")?;
        Err(error)
    }

    async fn invoke_function(&self, stage: Stage, event: Value) -> PortResult<Value> {
        let request =
            self.aws.get_lambda().await?.invoke().function_name(stage.get_name()).payload(Blob::new(event.to_string()));
        let call = request.customize().config_override(aws_sdk_lambda::Config::builder().endpoint_url(self.watch_url));
        // An invocation whose function crashes, or is restarted by an edit, is never answered.
        let unanswered =
            |_| PortError("no answer; the function is still compiling, or has crashed and needs a restart".into());
        let result = tokio::time::timeout(FUNCTION_TIMEOUT + RETRY_DELAY, call.send()).await.map_err(unanswered)?;
        let reply = result.add_context(format_args!("invoke it through `cargo lambda watch` at {}", self.watch_url))?;
        let payload = String::from_utf8_lossy(reply.payload().map_or(&[], Blob::as_ref));
        let parsed = serde_json::from_str(&payload).ok().filter(|_| reply.function_error.is_none());
        parsed.ok_or_else(|| PortError(format!("the function failed: {payload}")))
    }
}
