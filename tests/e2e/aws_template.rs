//! What the template must get right, and neither the emulator nor a linter would notice.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::LazyLock;

use paceline_tests::emulator::get_tool_path;
use paceline_tests::{Process, get_workspace_root};
use serde_json::{Value, json};

/// As CloudFormation sees it, after the SAM transform.
static TEMPLATE: LazyLock<Value> = LazyLock::new(|| {
    let mut expand = Command::new(get_tool_path("sam", "python"));
    expand.current_dir(get_workspace_root()).args(["tests/tools/expand_template.py", "infra/template.yaml"]);
    Process::spawn(expand.env("AWS_DEFAULT_REGION", "us-east-1")).wait().assert_exit_code(0).parse_json()
});

/// The resources of a type, of which there must be `count`.
#[track_caller]
fn get_resources(resource_type: &str, count: usize) -> Vec<&'static Value> {
    let all = TEMPLATE["Resources"].as_object().unwrap().values();
    let found: Vec<_> = all.filter(|resource| resource["Type"] == resource_type).collect();
    assert_eq!(found.len(), count, "{resource_type}");
    found
}

fn get_properties(name: &str) -> &'static Value {
    &TEMPLATE["Resources"][name]["Properties"]
}

/// The properties of the resource that a `Ref` or `GetAtt` names.
fn resolve_reference(reference: &Value) -> &'static Value {
    get_properties(reference["Ref"].as_str().or(reference["Fn::GetAtt"][0].as_str()).unwrap())
}

#[test]
fn functions_allow_recursion_and_have_no_reserved_concurrency() {
    for function in get_resources("AWS::Lambda::Function", 3) {
        assert_eq!(function["Properties"]["RecursiveLoop"], "Allow");
        assert_eq!(function["Properties"].get("ReservedConcurrentExecutions"), None);
    }
}

#[test]
fn each_message_gets_one_invocation_and_is_redelivered_on_failure() {
    for mapping in get_resources("AWS::Lambda::EventSourceMapping", 3) {
        let mapping = &mapping["Properties"];
        assert_eq!(mapping["BatchSize"], 1);
        assert_eq!(mapping.get("MaximumBatchingWindowInSeconds"), None);
        assert_eq!(mapping["FunctionResponseTypes"], json!(["ReportBatchItemFailures"]));

        let (queue, function) =
            (resolve_reference(&mapping["EventSourceArn"]), resolve_reference(&mapping["FunctionName"]));
        assert_eq!(queue["VisibilityTimeout"], function["Timeout"]);
        assert_eq!(queue.get("FifoQueue"), None);
        // The engine halts a chain, with a reason, on its eighth delivery.
        assert!(queue["RedrivePolicy"]["maxReceiveCount"].as_u64() > Some(8));
        assert_eq!(
            resolve_reference(&queue["RedrivePolicy"]["deadLetterTargetArn"])["MessageRetentionPeriod"],
            14 * 86_400
        );
    }
}

#[test]
fn default_lease_expires_and_is_swept_within_three_minutes() {
    assert_eq!(get_properties("WorkerFunction")["Timeout"], json!({ "Ref": "FunctionTimeout" }));
    assert!(TEMPLATE["Parameters"]["FunctionTimeout"]["Default"].as_u64().unwrap() + 60 <= 180);
    assert_eq!(get_properties("IntakeFunctionSweep")["ScheduleExpression"], "rate(1 minute)");
}

#[test]
fn every_kind_of_upload_starts_a_run_and_no_output_does() {
    let notifications = &get_properties("InboxBucket")["NotificationConfiguration"]["QueueConfigurations"];
    let intake = json!({ "Fn::GetAtt": ["IntakeQueue", "Arn"] });
    assert_eq!(*notifications, json!([{ "Event": "s3:ObjectCreated:*", "Queue": intake }]));
    assert_eq!(TEMPLATE["Resources"]["InboxBucket"]["DependsOn"], "IntakeQueuePolicy");
    assert_eq!(get_properties("WorkBucket").get("NotificationConfiguration"), None);
}

#[test]
fn data_is_private_and_retained_after_stack_deletion() {
    let buckets = get_resources("AWS::S3::Bucket", 2);
    for store in buckets.iter().chain(&get_resources("AWS::DynamoDB::Table", 1)) {
        assert_eq!([&store["DeletionPolicy"], &store["UpdateReplacePolicy"]], ["Retain"; 2]);
    }
    for bucket in buckets.iter().map(|bucket| &bucket["Properties"]) {
        let blocks = bucket["PublicAccessBlockConfiguration"].as_object().unwrap();
        assert_eq!(blocks.values().filter(|block| **block == true).count(), 4);
        assert!(bucket["BucketEncryption"].is_object());
        assert!(!bucket["LifecycleConfiguration"].to_string().contains("Expiration"));
    }
    // A paused aggregator's parts are under runs/.
    for rule in get_properties("WorkBucket")["LifecycleConfiguration"]["Rules"].as_array().unwrap() {
        assert_eq!(rule["Prefix"], "inputs/");
    }
    for policy in get_resources("AWS::S3::BucketPolicy", 2) {
        let statement = &policy["Properties"]["PolicyDocument"]["Statement"][0];
        assert_eq!(statement["Effect"], "Deny");
        assert_eq!(statement["Condition"], json!({ "Bool": { "aws:SecureTransport": "false" } }));
    }
}

/// The names that a part of the template refers to.
fn find_references(value: &Value) -> Vec<String> {
    let find_in_field = |(key, value): (&String, &Value)| -> Vec<String> {
        match (key.as_str(), value) {
            ("Ref" | "DependsOn", Value::String(name)) => vec![name.clone()],
            ("Fn::GetAtt", _) => vec![value[0].as_str().unwrap().to_owned()],
            ("Fn::Sub", Value::String(text)) => {
                text.split("${").skip(1).map(|rest| rest.split(['.', '}']).next().unwrap().to_owned()).collect()
            }
            _ => find_references(value),
        }
    };
    match value {
        Value::Object(fields) => fields.iter().flat_map(find_in_field).collect(),
        Value::Array(elements) => elements.iter().flat_map(find_references).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn no_resource_depends_on_itself() {
    let resources = TEMPLATE["Resources"].as_object().unwrap();
    assert!(find_references(&resources["IntakeRole"]).contains(&"InboxBucket".to_owned()));
    let mut unresolved: BTreeSet<&String> = resources.keys().collect();
    while !unresolved.is_empty() {
        let is_ready =
            |name: &&String| find_references(&resources[*name]).iter().all(|other| !unresolved.contains(other));
        let ready = unresolved.iter().copied().find(is_ready).unwrap_or_else(|| panic!("a cycle among {unresolved:?}"));
        unresolved.remove(ready);
    }
}
