//! A row for each object under a prefix.

use std::sync::Arc;

use async_trait::async_trait;
use paceline_engine::ports::{ObjectMetadata, ObjectStore};
use paceline_engine::step::{Action, Attempt, Cause, Failure, Outcome, Profile, Reply, Step};
use paceline_job::{Compiler, Problem, Scope, StepEntry, Text};
use paceline_steps::Services;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

/// A row for each object under a prefix, with its `bucket`, `key`, `name`, `url`, `size`, `etag` and `modified`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The bucket and prefix, such as "s3://invoices/2027/".
    url: Text,
    /// Only keys that end in this, such as ".pdf", in any letter case.
    suffix: Option<Text>,
}

struct S3Source {
    objects: Arc<dyn ObjectStore>,
    bucket: String,
    prefix: String,
    suffix: String,
}

pub fn build(
    settings: Settings,
    entry: &StepEntry,
    compiler: &mut Compiler<'_>,
    services: &Services,
) -> Result<Action, Problem> {
    compiler.job.check_no_retry_statuses(entry)?;
    let url = compiler.constant(&settings.url)?;
    let location = url.strip_prefix("s3://").map(|rest| rest.split_once('/').unwrap_or((rest, "")));
    let Some((bucket, prefix)) = location.filter(|(bucket, _)| !bucket.is_empty()) else {
        return Err(compiler.create_problem(&settings.url, "invalid S3 URL").help("write it like s3://BUCKET/PREFIX/"));
    };
    let suffix = settings.suffix.as_ref().map(|suffix| compiler.constant(suffix)).transpose()?;
    let (objects, suffix) = (services.objects.clone(), suffix.unwrap_or_default().to_lowercase());
    Ok(Action::send(S3Source { objects, bucket: bucket.into(), prefix: prefix.into(), suffix }))
}

impl S3Source {
    fn convert_to_row(&self, (key, listed): &(String, ObjectMetadata)) -> Option<Value> {
        // The S3 console represents a directory as an empty object.
        let is_directory = key.ends_with('/') && listed.size == 0;
        (!is_directory && key.to_lowercase().ends_with(&self.suffix)).then(|| {
            json!({
                "bucket": self.bucket,
                "key": key,
                "name": key.rsplit('/').next(),
                "url": format!("s3://{}/{key}", self.bucket),
                "size": listed.size,
                "etag": listed.etag.trim_matches('"'),
                "modified": listed.modified,
            })
        })
    }
}

#[async_trait]
impl Step for S3Source {
    /// Where the last page ended.
    type Request = Option<String>;

    fn profile(&self) -> Profile {
        Profile { idempotent: true, ..Profile::new(format!("s3://{}", self.bucket)) }
    }

    fn prepare(&self, scope: &Scope) -> Result<Self::Request, String> {
        Ok(scope.get("position").and_then(|position| position.as_str().map(str::to_owned)))
    }

    async fn send(&self, requests: &[&Self::Request], _: &Attempt) -> Reply {
        match self.objects.list_objects(&self.bucket, &self.prefix, requests[0].as_deref()).await {
            Ok(page) => {
                let rows: Vec<Value> = page.entries.iter().filter_map(|entry| self.convert_to_row(entry)).collect();
                Outcome::Landed(json!({ "rows": rows, "next": page.next }).to_string().into()).into()
            }
            Err(error) => Failure::new(Cause::Unavailable, "S3", error.0).into(),
        }
    }

    fn describe(&self, _: &Self::Request) -> String {
        format!("LIST s3://{}/{}", self.bucket, self.prefix)
    }
}
