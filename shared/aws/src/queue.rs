//! The queues on SQS, one for each stage.

use std::time::Duration;

use async_trait::async_trait;
use paceline_engine::Stage;
use paceline_engine::ports::{MAX_DELAY, PortError, PortResult, Queue};

use crate::clients::Aws;
use crate::error::ResultExt;

pub(crate) struct Queues {
    pub aws: Aws,
    /// In the order of [`Stage::ALL`].
    pub urls: [String; 3],
}

#[async_trait]
impl Queue for Queues {
    async fn send_message(&self, stage: Stage, message: String, delay: Duration) -> PortResult<()> {
        // SQS refuses these, but an emulator may not.
        if delay > MAX_DELAY || delay.subsec_nanos() != 0 {
            return Err(PortError(format!("SQS cannot delay a message by {delay:?}")));
        }
        let request = self.aws.get_sqs().await?.send_message().queue_url(&self.urls[stage as usize]);
        let result = request.message_body(message).delay_seconds(delay.as_secs() as i32).send().await;
        result.add_context(format_args!("send to the {} queue", stage.get_name())).map(drop)
    }

    fn get_delay_resolution(&self) -> Duration {
        Duration::from_secs(1)
    }
}
