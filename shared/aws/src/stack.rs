//! A deployment's resources, as the template records them.

use std::sync::Arc;

use paceline_engine::{Engine, Error, Ports, Result, Stage};
use paceline_job::Problem;
use serde::{Deserialize, Serialize};

use crate::blob_store::Bucket;
use crate::clients::Aws;
use crate::queue::Queues;
use crate::secret_store::Parameters;
use crate::table::Table;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stack {
    pub name: String,
    pub inbox_bucket: String,
    pub work_bucket: String,
    pub table: String,
    /// In the order of [`Stage::ALL`].
    pub(crate) queues: [String; 3],
}

impl Stack {
    /// The variable in which the template gives the functions their stack.
    pub const VARIABLE: &str = "PACELINE_RESOURCES";

    /// The stack that was deployed under `name` in the current account and region.
    pub async fn find(aws: &Aws, name: &str) -> Result<Stack> {
        validate_stack_name(name)?;
        let path = build_stack_parameter_path(name);
        let Some(record) = aws.get_parameter(&path).await? else {
            let region = aws.get_config().await?.region().map(ToString::to_string).unwrap_or_default();
            let help = format!("check AWS_PROFILE and AWS_REGION, or deploy it with `sam deploy --stack-name {name}`");
            return Err(Problem::new(format!("there is no Paceline stack named `{name}` in {region}"))
                .help(help)
                .into());
        };
        serde_json::from_str(&record).map_err(|_| Error::Corrupt(format!("the parameter {path}")))
    }

    /// The stack that this function belongs to.
    pub fn from_env() -> Result<Stack> {
        let record = std::env::var(Self::VARIABLE).unwrap_or_default();
        serde_json::from_str(&record).map_err(|_| Error::Corrupt(format!("the variable {}", Self::VARIABLE)))
    }

    pub fn create_ports(&self, aws: &Aws) -> Ports {
        let table = Arc::new(Table { aws: aws.clone(), name: self.table.clone() });
        Ports {
            store: table.clone(),
            queue: Arc::new(Queues { aws: aws.clone(), urls: self.queues.clone() }),
            blobs: Arc::new(Bucket { aws: aws.clone(), name: self.work_bucket.clone() }),
            secret_store: Arc::new(Parameters { aws: aws.clone(), prefix: build_prefix(&self.name), table }),
        }
    }

    pub fn get_queue_url(&self, stage: Stage) -> &str {
        &self.queues[stage as usize]
    }

    /// Aborts the output uploads that no run will complete, which S3 would store and bill indefinitely.
    ///
    /// A lifecycle rule cannot do this, because a paused run needs its parts however old they are.
    pub async fn abort_abandoned_uploads(&self, aws: &Aws, engine: &Engine) -> Result<()> {
        for (key, upload) in aws.locate_object(&self.work_bucket, "runs/").await?.list_uploads().await? {
            let Some(run_id) = key.split('/').nth(1).and_then(|id| id.parse().ok()) else { continue };
            if engine.find_run(run_id).await?.is_none_or(|run| run.is_terminal()) {
                aws.locate_object(&self.work_bucket, &key).await?.abort_upload(&upload).await?;
            }
        }
        Ok(())
    }
}

fn build_prefix(name: &str) -> String {
    format!("/paceline/{name}")
}

pub(crate) fn build_stack_parameter_path(name: &str) -> String {
    format!("{}/stack", build_prefix(name))
}

pub(crate) fn validate_stack_name(name: &str) -> Result<(), Problem> {
    match !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        true => Ok(()),
        false => Err(Problem::new(format!("`{name}` is not a stack's name")).help("use letters, digits and hyphens")),
    }
}
