//! One invocation.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lambda_runtime::{Context, Error};
use paceline_aws::{Aws, Stack, Upload};
use paceline_engine::ports::{Object, ObjectStore};
use paceline_engine::{Engine, InputRef, Message, Phase, Stage};
use serde_json::{Value, json};

use crate::event::{Event, Record, ScheduledTask, StartEvent};

pub struct Handler {
    pub stage: Stage,
    pub aws: Aws,
    pub stack: Stack,
    pub engine: Engine,
}

impl Handler {
    pub async fn handle_event(&self, payload: Value, context: Context) -> Result<Value, Error> {
        match Event::parse(payload)? {
            Event::Messages(records) => {
                return Ok(self.handle_records(&records, compute_time_budget(context.deadline())).await);
            }
            _ if self.stage != Stage::Intake => return Err("this function only reads its queue; invoke intake".into()),
            Event::Start(start) => return self.start_run(&start, &context.request_id).await,
            Event::Task(ScheduledTask::RunWatchdog) => self.engine.run_watchdog().await?,
            Event::Task(ScheduledTask::AbortAbandonedUploads) => {
                self.stack.abort_abandoned_uploads(&self.aws, &self.engine).await?
            }
        }
        Ok(Value::Null)
    }

    /// Returns the messages to redeliver. Failing the invocation instead would make Lambda poll less.
    async fn handle_records(&self, records: &[Record], time_budget: Duration) -> Value {
        let failure = async |record: &Record| {
            let error = self.handle_record(record, time_budget).await.err()?;
            tracing::error!(%error, message_id = record.message_id, "the message will be delivered again");
            Some(json!({ "itemIdentifier": record.message_id }))
        };
        // The template asks for one message at a time. If there are more, they run concurrently to share the deadline.
        let failures = futures::future::join_all(records.iter().map(failure)).await;
        json!({ "batchItemFailures": failures.into_iter().flatten().collect::<Vec<_>>() })
    }

    async fn handle_record(&self, record: &Record, time_budget: Duration) -> Result<(), Error> {
        if let Some(message) = Message::parse(&record.body)? {
            tracing::info!(
                run = &*message.run_id,
                stage = self.stage.get_name(),
                delivery = record.get_receive_count(),
                "message received"
            );
            return Ok(self.engine.handle_message(&message, Some(time_budget)).await?);
        }
        let uploads = Upload::parse(&record.body).filter(|_| self.stage == Stage::Intake);
        for Upload { identity, object } in uploads.ok_or("the message is neither Paceline's nor an upload's")? {
            if object.bucket != self.stack.inbox_bucket {
                return Err(format!("the bucket {} is not this stack's inbox", object.bucket).into());
            }
            let job = extract_job_name(&object.key);
            let run = self.engine.start_run_for_event(&identity, &job, create_input_ref(object), &[]).await?;
            tracing::info!(run = &*run.id, job, input = run.input.get_name(), "upload received");
        }
        Ok(())
    }

    async fn start_run(&self, start: &StartEvent, request_id: &str) -> Result<Value, Error> {
        let input = match &start.input {
            None => InputRef::Source,
            Some(input) => {
                let location = input.strip_prefix("s3://").and_then(|location| location.split_once('/'));
                let (bucket, key) = location.ok_or("`input` must look like s3://BUCKET/KEY")?;
                create_input_ref(
                    self.aws.find_object(bucket, key).await?.ok_or_else(|| format!("{input} does not exist"))?,
                )
            }
        };
        // Lambda's own retries of an asynchronous invocation keep its request id.
        let identity = format!("invocation/{}/{}", start.job, start.id.as_deref().unwrap_or(request_id));
        let run = self.engine.start_run_for_event(&identity, &start.job, input, &start.format_vars()).await?;
        match &run.phase {
            Phase::Refused { reason } => Err(format!("run {} was refused: {reason}", run.id).into()),
            _ => Ok(json!({ "run": run.id, "state": run.get_state() })),
        }
    }
}

fn create_input_ref(object: Object) -> InputRef {
    InputRef::Object { name: object.key.clone(), object }
}

/// The key's first segment, truncated to keep the record of a refused run small.
fn extract_job_name(key: &str) -> String {
    key.chars().take_while(|c| *c != '/').take(200).collect()
}

fn compute_time_budget(deadline: SystemTime) -> Duration {
    // `cargo lambda watch` sends a duration as the deadline, which parses as an instant in 1970.
    if deadline < UNIX_EPOCH + Duration::from_hours(24) {
        return paceline_aws::dev::FUNCTION_TIMEOUT;
    }
    deadline.duration_since(SystemTime::now()).unwrap_or_default()
}
