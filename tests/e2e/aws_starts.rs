//! How runs start on AWS, and what the functions may access.

use paceline_engine::Stage;
use paceline_engine::ports::ObjectStore;
use paceline_tests::emulator::{
    Deployment, block_on, create_aws_client, create_unique_name, get_sdk_config, invoke_function, poll_until,
};
use paceline_tests::{MockApi, TestDirectory, create_numbered_csv};
use serde_json::{Value, json};

use crate::aws::get_sorted_ids;

const JOB: &str = "[[steps]]\ntype = \"http\"\nurl = \"API/rows\"\njson = { id = \"{{ row.id }}\" }";

/// The S3 event for the current version of the inbox object `key`.
fn build_notification(deployment: &Deployment, key: &str) -> String {
    let metadata = block_on(create_aws_client().find_object(&deployment.stack.inbox_bucket, key)).unwrap().unwrap();
    let object = json!({ "key": key, "size": metadata.size, "eTag": metadata.etag, "versionId": metadata.version });
    let entity = json!({ "bucket": { "name": metadata.bucket }, "object": object });
    json!({ "Records": [{ "eventName": "ObjectCreated:Put", "s3": entity }] }).to_string()
}

fn get_run_states(runs: &[Value]) -> Vec<&str> {
    runs.iter().map(|run| run["state"].as_str().unwrap()).collect()
}

/// A bucket that is not part of the stack, with `rows.csv` in it.
fn create_bucket_with_input(directory: &TestDirectory) -> String {
    let name = create_unique_name();
    block_on(aws_sdk_s3::Client::new(get_sdk_config()).create_bucket().bucket(&name).send()).unwrap();
    block_on(create_aws_client().upload_file(&name, "rows.csv", directory.open_file("rows.csv"))).unwrap();
    name
}

#[test]
fn s3_events_start_one_run_per_distinct_valid_upload() {
    let api = MockApi::accept_all();
    let deployment = Deployment::new(TestDirectory::with_job(&api, JOB, &create_numbered_csv(3)), &[]);
    let directory = &deployment.directory;
    deployment.run_cli("push job.toml").assert_exit_code(0);

    // A test event and a directory marker start nothing, and an event that comes three times starts one run.
    directory.write_file("empty", "");
    deployment.send_message(Stage::Intake, r#"{"Service":"Amazon S3","Event":"s3:TestEvent","Bucket":"inbox"}"#);
    deployment.upload_file("empty", "job/");
    deployment.upload_file("rows.csv", "job/rows.csv");
    (0..2).for_each(|_| deployment.send_message(Stage::Intake, &build_notification(&deployment, "job/rows.csv")));
    deployment.wait_until_idle();
    assert_eq!(get_run_states(&deployment.wait_for_runs(1)), ["finished"]);

    // The same rows under another name are not sent again.
    deployment.upload_file("rows.csv", "job/2027/Zoë & co (copy)?#=%2F.csv");
    let duplicate = &deployment.wait_for_runs(2)[0];
    assert_eq!(
        json!([duplicate["state"], duplicate["input"]]),
        json!(["duplicate", "job/2027/Zoë & co (copy)?#=%2F.csv"])
    );
    assert_eq!(get_sorted_ids(&api, "/rows"), [1, 2, 3]);

    // Over 5 MiB, so it is uploaded in parts.
    directory.write_file(
        "large.csv",
        (4..=9).fold("id,text\n".to_owned(), |csv, id| csv + &format!("{id},{}\n", "x".repeat(1 << 20))),
    );
    deployment.upload_file("large.csv", "job/large.csv");
    deployment.fetch_outputs(&deployment.wait_for_runs(3)[0]);
    assert_eq!((get_sorted_ids(&api, "/rows").len(), directory.get_rows_with_status("ok").len()), (9, 6));

    // Refusals are listed with their reasons, and counted for the alarm.
    directory.write_file("broken.csv", "id,name\n10,\"never closed\n");
    for (count, (file, key, reason)) in (4..).zip([
        ("rows.csv", "never-pushed/rows.csv", "no job named `never-pushed`"),
        ("rows.csv", "rows.csv", "JOB/FILE"),
        ("broken.csv", "job/broken.csv", "quote"),
    ]) {
        deployment.upload_file(file, key);
        let refused = &deployment.wait_for_runs(count)[0];
        assert!(refused["state"] == "refused" && refused["reason"].as_str().unwrap().contains(reason), "{refused:#}");
    }
    deployment.run_cli("list").assert_exit_code(0).assert_output_contains("no job named `never-pushed`");
    deployment.wait_until_idle();
    assert_eq!(
        deployment.find_log_entries(Stage::Intake, "refused").iter().filter(|line| line["RunsRefused"] == 1).count(),
        3
    );
    assert_eq!(api.get_request_count(), 9);
}

#[test]
fn overwritten_upload_is_read_at_its_original_version() {
    let api = MockApi::accept_all();
    let deployment = Deployment::new(TestDirectory::with_job(&api, JOB, &create_numbered_csv(3)), &[]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.directory.write_file("later.csv", "id\n4\n5\n");

    let lambda = aws_sdk_lambda::Client::new(get_sdk_config());
    let mappings = lambda.list_event_source_mappings().function_name(deployment.get_function_name(Stage::Intake));
    let mapping = block_on(mappings.send()).unwrap().event_source_mappings.unwrap().remove(0).uuid;
    let enable =
        |on| block_on(lambda.update_event_source_mapping().set_uuid(mapping.clone()).enabled(on).send()).unwrap();
    enable(false);
    deployment.upload_file("rows.csv", "job/rows.csv");
    deployment.upload_file("later.csv", "job/rows.csv");
    enable(true);

    assert_eq!(get_run_states(&deployment.wait_for_runs(2)), ["finished"; 2]);
    assert_eq!(get_sorted_ids(&api, "/rows"), [1, 2, 3, 4, 5]);
}

#[test]
fn a_direct_invocation_starts_a_run_once_and_reads_only_the_buckets_that_the_stack_names() {
    let api = MockApi::accept_all();
    let job = format!("repeat = true\n[vars]\npath = \"rows\"\n{}", JOB.replace("rows", "{{ vars.path }}"));
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(3));
    let (allowed, other) = (create_bucket_with_input(&directory), create_bucket_with_input(&directory));
    let deployment = Deployment::new(directory, &[&format!("ReadBuckets=arn:aws:s3:::first,arn:aws:s3:::{allowed}")]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    let start = |event: Value| invoke_function(&deployment.get_function_name(Stage::Intake), &event);

    let event =
        json!({ "job": "job", "input": format!("s3://{allowed}/rows.csv"), "vars": { "path": "v" }, "id": "1" });
    let started = start(event.clone());
    assert_eq!(deployment.wait_for_runs(1)[0]["run"], started["run"]);
    assert_eq!(start(event), json!({ "run": started["run"], "state": "finished" }));
    assert_eq!(get_sorted_ids(&api, "/v"), [1, 2, 3]);

    for (event, error) in [
        (json!({ "job": "job", "input": format!("s3://{other}/rows.csv") }), "403"),
        (json!({ "job": "job", "input": format!("s3://{allowed}/absent.csv") }), "does not exist"),
        (json!({ "job": "job", "input": "rows.csv" }), "s3://BUCKET/KEY"),
        (json!({ "job": "absent" }), "no job named `absent`"),
        (json!({ "name": "job" }), "unknown field `name`"),
    ] {
        let reply = start(event);
        assert!(reply["errorMessage"].as_str().unwrap_or_default().contains(error), "{reply}");
    }
    assert_eq!(api.get_request_count(), 3);
}

#[test]
fn invalid_message_is_left_for_the_dead_letter_queue() {
    let deployment = Deployment::new(TestDirectory::new(), &[]);
    let record = |id: &str, body: &str| json!({ "messageId": id, "body": body });
    let object = json!({ "key": "job/rows.csv", "size": 1, "eTag": "e" });
    let foreign =
        json!({ "eventName": "ObjectCreated:Put", "s3": { "bucket": { "name": "other" }, "object": object } });
    let records = [
        record("invalid", "hello"),
        record("test", r#"{"Event":"s3:TestEvent"}"#),
        record("foreign", &json!({ "Records": [foreign] }).to_string()),
    ];
    let reply = invoke_function(&deployment.get_function_name(Stage::Intake), &json!({ "Records": records }));
    assert_eq!(
        reply,
        json!({ "batchItemFailures": [{ "itemIdentifier": "invalid" }, { "itemIdentifier": "foreign" }] })
    );
    assert_eq!(deployment.list_runs(), [] as [Value; 0]);
}

#[test]
fn only_abandoned_multipart_uploads_are_aborted() {
    let api = MockApi::accept_all();
    let job = format!("[chunk]\nsize = 1\npause = \"1h\"\n{JOB}");
    let deployment = Deployment::new(TestDirectory::with_job(&api, &job, &create_numbered_csv(2)), &[]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");
    poll_until("the run has begun", || api.get_request_count() == 1);
    deployment.run_cli("pause last").assert_exit_code(0);

    let names = [deployment.list_runs()[0]["run"].as_str().unwrap(), "0123456789ab"]
        .map(|run| format!("runs/{run}/out/results.csv"));
    let blobs = deployment.stack.create_ports(&create_aws_client()).blobs;
    names.iter().for_each(|name| drop(block_on(blobs.create_upload(&name.parse().unwrap())).unwrap()));
    assert_eq!(
        invoke_function(&deployment.get_function_name(Stage::Intake), &json!({ "task": "drop_abandoned_parts" })),
        Value::Null
    );

    let open = aws_sdk_s3::Client::new(get_sdk_config()).list_multipart_uploads().bucket(&deployment.stack.work_bucket);
    let open = block_on(open.send()).unwrap();
    assert_eq!(open.uploads().iter().filter_map(|upload| upload.key()).collect::<Vec<_>>(), [&names[0]]);
}

#[test]
fn missing_stack_error_names_the_region() {
    create_aws_client();
    TestDirectory::new()
        .run_cli("list --stack absent")
        .assert_exit_code(2)
        .assert_output_contains("no Paceline stack named `absent` in us-east-1");
}
