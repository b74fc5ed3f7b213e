//! What the template would create, without the functions, roles and alarms.

use aws_sdk_dynamodb::types::{AttributeDefinition, BillingMode, KeySchemaElement, KeyType, ScalarAttributeType};
use aws_sdk_s3::types::{
    BucketVersioningStatus, CreateBucketConfiguration, Event, NotificationConfiguration, QueueConfiguration,
    VersioningConfiguration,
};
use aws_sdk_sqs::types::QueueAttributeName;
use paceline_engine::ports::PortResult;
use paceline_engine::{Error, Result, Stage};
use paceline_job::Problem;
use serde_json::json;

use super::settings::FUNCTION_TIMEOUT;
use crate::clients::Aws;
use crate::error::{CallError, ResultExt, ServiceError};
use crate::stack::Stack;
use crate::stack::{build_stack_parameter_path, validate_stack_name};
use crate::table::{PARTITION, SORT};

const ALL_FIELDS_SET: &str = "every required field is set";

/// Creates the stack `name` on the emulator, or finds the one that an earlier call created.
pub async fn create_dev_stack(aws: &Aws, name: &str) -> Result<Stack> {
    validate_stack_name(name)?;
    check_is_emulator(aws).await?;
    let table = format!("paceline-{}", name.to_lowercase());
    match Stack::find(aws, name).await {
        Ok(stack) if stack.table == table => return Ok(stack),
        Ok(_) => {
            let problem = Problem::new(format!("the stack `{name}` is deployed with functions of its own"));
            return Err(problem.help("choose another name with --stack").into());
        }
        Err(Error::Validation(_)) => {}
        Err(error) => return Err(error),
    }
    let queue = |stage: Stage| create_queue(aws, format!("{table}-{}", stage.get_name()));
    let queues = futures::try_join!(queue(Stage::Intake), queue(Stage::Worker), queue(Stage::Aggregator))?.into();
    let (inbox_bucket, work_bucket) = (format!("{table}-inbox"), format!("{table}-work"));
    let stack = Stack { name: name.to_owned(), inbox_bucket, work_bucket, table, queues };
    create_table(aws, &stack.table).await?;
    create_bucket(aws, &stack.work_bucket).await?;
    create_bucket(aws, &stack.inbox_bucket).await?;
    subscribe_queue_to_inbox_uploads(aws, &stack).await?;
    aws.put_parameter(&build_stack_parameter_path(name), &serde_json::to_string(&stack).expect("a stack serializes"))
        .await?;
    Ok(stack)
}

/// These resources are neither protected nor tracked, so they must never appear in a real account.
async fn check_is_emulator(aws: &Aws) -> Result<()> {
    if aws.get_config().await?.endpoint_url().is_some_and(is_loopback_url) {
        return Ok(());
    }
    let problem = Problem::new("AWS_ENDPOINT_URL does not point to an emulator on this machine");
    Err(problem.help("run `source infra/emulator.sh`, and start `ministack`").into())
}

fn is_loopback_url(endpoint: &str) -> bool {
    url::Url::parse(endpoint).is_ok_and(|endpoint| match endpoint.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(url::Host::Domain("localhost")),
    })
}

/// An earlier, interrupted attempt may have created the resource.
fn ignore_already_exists<T, E: ServiceError>(result: Result<T, CallError<E>>, what: &str) -> PortResult<()> {
    use aws_sdk_s3::error::ProvideErrorMetadata;
    match result {
        Err(error) if matches!(error.code(), Some("ResourceInUseException" | "BucketAlreadyOwnedByYou")) => Ok(()),
        result => result.add_context(format_args!("create {what}")).map(drop),
    }
}

async fn create_table(aws: &Aws, name: &str) -> PortResult<()> {
    let mut request =
        aws.get_dynamodb().await?.create_table().table_name(name).billing_mode(BillingMode::PayPerRequest);
    for (attribute, role) in [(PARTITION, KeyType::Hash), (SORT, KeyType::Range)] {
        let definition =
            AttributeDefinition::builder().attribute_name(attribute).attribute_type(ScalarAttributeType::S);
        let key = KeySchemaElement::builder().attribute_name(attribute).key_type(role);
        request = request.attribute_definitions(definition.build().expect(ALL_FIELDS_SET));
        request = request.key_schema(key.build().expect(ALL_FIELDS_SET));
    }
    ignore_already_exists(request.send().await, name)
}

async fn create_queue(aws: &Aws, name: String) -> PortResult<String> {
    let request = aws.get_sqs().await?.create_queue().queue_name(&name);
    let request = request.attributes(QueueAttributeName::VisibilityTimeout, FUNCTION_TIMEOUT.as_secs().to_string());
    Ok(request.send().await.add_context(format_args!("create {name}"))?.queue_url.unwrap_or_default())
}

async fn create_bucket(aws: &Aws, name: &str) -> PortResult<()> {
    let region = aws.get_config().await?.region().map(AsRef::<str>::as_ref).filter(|region| *region != "us-east-1");
    let location = region.map(|region| CreateBucketConfiguration::builder().location_constraint(region.into()).build());
    ignore_already_exists(
        aws.get_s3().await?.create_bucket().bucket(name).set_create_bucket_configuration(location).send().await,
        name,
    )
}

async fn subscribe_queue_to_inbox_uploads(aws: &Aws, stack: &Stack) -> PortResult<()> {
    let (s3, inbox) = (aws.get_s3().await?, &stack.inbox_bucket);
    let versioning = VersioningConfiguration::builder().status(BucketVersioningStatus::Enabled).build();
    let request = s3.put_bucket_versioning().bucket(inbox).versioning_configuration(versioning);
    request.send().await.add_context("keep the inbox's versions")?;

    let (sqs, intake) = (aws.get_sqs().await?, stack.get_queue_url(Stage::Intake));
    let request = sqs.get_queue_attributes().queue_url(intake);
    let found =
        request.attribute_names(QueueAttributeName::QueueArn).send().await.add_context("look up the intake queue")?;
    let arn = found.attributes.and_then(|mut found| found.remove(&QueueAttributeName::QueueArn)).unwrap_or_default();
    let principal = json!({ "Service": "s3.amazonaws.com" });
    let statement = json!({ "Effect": "Allow", "Principal": principal, "Action": "sqs:SendMessage", "Resource": arn });
    let policy = json!({ "Version": "2012-10-17", "Statement": [statement] }).to_string();
    let request = sqs.set_queue_attributes().queue_url(intake).attributes(QueueAttributeName::Policy, policy);
    request.send().await.add_context("let S3 send to the intake queue")?;

    let queue =
        QueueConfiguration::builder().queue_arn(arn).events(Event::S3ObjectCreated).build().expect(ALL_FIELDS_SET);
    let notifications = NotificationConfiguration::builder().queue_configurations(queue).build();
    let request = s3.put_bucket_notification_configuration().bucket(inbox).notification_configuration(notifications);
    request.send().await.add_context("connect the inbox to the intake queue").map(drop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_this_machine_counts_as_an_emulator() {
        assert!(
            ["http://127.0.0.1:4566", "http://localhost:4566/", "http://[::1]"].into_iter().all(super::is_loopback_url)
        );
        assert!(
            !["https://localhost.invalid", "http://127.0.0.1@aws.invalid", ""].into_iter().any(super::is_loopback_url)
        );
    }
}
