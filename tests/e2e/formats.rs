//! State that a release stored opens and resumes whole, and state from a later release is refused.
//!
//! `tests/fixtures/generate` records a release's state, with the requests and results of that release's own resumption.

use std::path::{Path, PathBuf};

use aws_sdk_dynamodb::types::AttributeValue;
use base64::Engine;
use paceline_engine::Stage;
use paceline_engine::ports::ObjectStore;
use paceline_tests::emulator::{self, Deployment, block_on};
use paceline_tests::{MockApi, Process, Response, TestDirectory, find_files, get_workspace_root};
use serde_json::{Value, json};

/// A run that was killed in its second chunk: rows 1 to 4 are in pages, row 3 failed, row 5 is only in the log, row 6
/// is in doubt at its second step, which may be resent, and row 7 at its first, which may not.
fn get_early_fixture_path() -> PathBuf {
    get_workspace_root().join("tests/fixtures/format-1/early")
}

fn create_early_api() -> MockApi {
    MockApi::new(|request| Response::from_json(200, json!({ "ref": format!("new{}", request.get_id()) })))
}

fn copy_early_state(directory: TestDirectory) -> TestDirectory {
    copy_directory(&directory, &get_early_fixture_path().join("state"), ".paceline");
    directory
}

#[track_caller]
fn assert_early_run_resumed(api: &MockApi, directory: &TestDirectory) {
    let paths: Vec<String> = api.get_requests().iter().map(|request| request.path.clone()).collect();
    assert_eq!(paths, ["/tag/old6", "/create", "/tag/new8"]);
    assert_eq!(
        (directory.get_rows_with_status("ok"), directory.get_rows_with_status("failed")),
        (vec![1, 2, 4, 5, 6, 8], vec![3])
    );
    assert_eq!(directory.get_rows_with_status("in_doubt"), [7]);
    let results = directory.read_results();
    assert_eq!(
        (&results[4]["steps"]["create"]["body"]["ref"], &results[0]["input"]["name"]),
        (&json!("old5"), &json!("Zoë 1"))
    );
    assert_eq!(results[1]["steps"]["tag"]["body"]["padding"].as_str().unwrap().len(), 2000);
}

#[test]
fn local_state_in_format_1_resumes() {
    let api = create_early_api();
    let directory = copy_early_state(TestDirectory::new().with_env("API", &api.url));
    assert_eq!(directory.run_cli("resume last --out out --json").assert_exit_code(3).parse_json()["resent"], 1);
    assert_early_run_resumed(&api, &directory);
}

#[test]
fn what_a_format_1_run_sent_is_not_sent_again() {
    let api = create_early_api();
    let directory = copy_early_state(TestDirectory::new().with_env("API", &api.url));
    let job = r#"key = "id"
        remember = true
        [[steps]]
        name = "create"
        type = "http"
        url = "{{ secret('API') }}/create"
        [[steps]]
        name = "tag"
        type = "http"
        method = "PUT"
        url = "{{ secret('API') }}/tag/{{ steps.create.body.ref }}""#;
    directory.write_file("sync.toml", job);
    directory.write_file("more.csv", paceline_tests::create_numbered_csv(9).replace("name ", "Zoë "));
    directory.run_cli("run sync.toml more.csv").assert_exit_code(2).assert_output_contains("run bb6d71b91407");
    directory.run_cli("run sync.toml more.csv --incremental --out out").assert_exit_code(3);
    assert_eq!(crate::aws::get_sorted_ids(&api, "/create"), [3, 8, 9]);
    assert_eq!(directory.read_results()[4]["steps"]["create"]["body"]["ref"], "old5");
    assert!(directory.get_rows_with_status("in_doubt").contains(&7));
}

#[test]
fn items_blobs_and_a_message_in_format_1_resume_on_a_stack() {
    let (api, deployment) = (create_early_api(), Deployment::new(copy_early_state(TestDirectory::new()), &[]));
    let directory = &deployment.directory;
    deployment.set_secret("API", &api.url);
    upload_blobs(&deployment, &directory.get_path(".paceline"), "runs");
    let database = rusqlite::Connection::open(directory.get_path(".paceline/state.db")).unwrap();
    let mut query = database.prepare("SELECT part, sort, version, body FROM items").unwrap();
    let items =
        query.query_map([], |row| Ok((row.get(0)?, row.get(1)?, row.get::<_, i64>(2)?.to_string(), row.get(3)?)));
    put_items(&deployment, items.unwrap().map(Result::unwrap).collect());
    deployment
        .send_message(Stage::Worker, &std::fs::read_to_string(get_early_fixture_path().join("message.json")).unwrap());
    deployment.run_cli("status last --watch").assert_exit_code(0);
    deployment.run_cli("results last --out out").assert_exit_code(0);
    assert_early_run_resumed(&api, directory);
}

#[test]
fn state_from_a_newer_version_is_refused() {
    for change in ["PRAGMA user_version = 3", "UPDATE items SET body = x'0300' WHERE part = 'runs'"] {
        let directory = copy_early_state(TestDirectory::new());
        rusqlite::Connection::open(directory.get_path(".paceline/state.db")).unwrap().execute_batch(change).unwrap();
        directory.run_cli("resume last").assert_exit_code(2).assert_output_contains("newer version of Paceline");
    }
    assert!(paceline_engine::Message::parse(r#"{"paceline":3}"#).unwrap_err().to_string().contains("newer version"));
}

fn copy_directory(directory: &TestDirectory, source: &Path, target: &str) {
    Process::spawn(directory.create_command("cp").arg("-rT").arg(source).arg(target)).wait().assert_exit_code(0);
}

/// Uploads the files under `root/prefix` to the work bucket, with their paths from `root` as keys.
fn upload_blobs(deployment: &Deployment, root: &Path, prefix: &str) {
    let client = emulator::create_aws_client();
    for path in find_files(&root.join(prefix)) {
        let (key, file) = (path.strip_prefix(root).unwrap().to_str().unwrap(), std::fs::File::open(&path).unwrap());
        block_on(client.upload_file(&deployment.stack.work_bucket, key, file)).unwrap();
    }
}

/// Each item is a partition key, a sort key, a version and a body.
fn put_items(deployment: &Deployment, mut items: Vec<(String, String, String, Vec<u8>)>) {
    // Run records go in last, so that the sweep finds a run whole or not at all.
    items.sort_by_key(|item| item.0 == "runs");
    let client = aws_sdk_dynamodb::Client::new(emulator::get_sdk_config());
    for (partition, sort, version, body) in items {
        let request = client.put_item().table_name(&deployment.stack.table);
        let request = request.item("pk", AttributeValue::S(partition)).item("sk", AttributeValue::S(sort));
        block_on(request.item("v", AttributeValue::N(version)).item("b", AttributeValue::B(body.into())).send())
            .unwrap();
    }
}

fn read_json(path: &Path) -> Value {
    serde_json::from_str(&std::fs::read_to_string(path).unwrap().replace("PADDING", &"x".repeat(40_000))).unwrap()
}

/// The generator's API after it has recovered.
fn create_echo_api() -> MockApi {
    MockApi::new(|request| match request.path.split_once("/source?page=") {
        Some((_, page)) => {
            let page: u32 = page.parse().unwrap();
            // Rows are sent on as they came, so they have the generator's spacing.
            let rows: Vec<_> = (0..3).filter(|_| page < 3).map(|index| format!(r#"{{"id": {page}{index}}}"#)).collect();
            Response::new(200, format!(r#"{{"rows": [{}]}}"#, rows.join(",")))
        }
        None => Response::from_json(200, json!({ "echo": request.parse_json() })),
    })
}

/// Replays the fixture's commands. The requests, with their idempotency keys, and the results must match the release's.
fn assert_resumes_like_the_release(fixture: &Path, api: &MockApi, run_cli: impl Fn(&str) -> paceline_tests::Output) {
    let expected = read_json(&fixture.join("expected.json"));
    for command in expected["commands"].as_array().unwrap() {
        run_cli(command[0].as_str().unwrap()).assert_exit_code(command[1].as_i64().unwrap() as i32);
    }
    let describe_request = |request: &paceline_tests::Request| {
        let key = if request.get_text().contains("new") { "" } else { request.get_header("idempotency-key") };
        [&request.path, request.get_text(), key].map(str::to_owned)
    };
    let mut requests: Vec<_> = api.get_requests().iter().map(describe_request).collect();
    requests.sort();
    assert_eq!(json!(requests), expected["requests"]);

    // The wording of an error may change between releases.
    let parse_result = |line: &str| {
        let mut result: Value = serde_json::from_str(line).unwrap();
        result.pointer_mut("/error/message").map(Value::take);
        result
    };
    for (run_id, lines) in expected["results"].as_object().unwrap() {
        let actual: Vec<_> = run_cli(&format!("results {run_id}")).stdout.lines().map(parse_result).collect();
        let lines = lines.as_array().unwrap().iter().map(|line| parse_result(line.as_str().unwrap()));
        assert_eq!(actual, lines.collect::<Vec<_>>(), "{run_id}");
    }
}

fn create_job_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    copy_directory(&directory, &get_workspace_root().join("tests/fixtures/jobs"), ".");
    directory
}

#[test]
fn local_runs_in_every_state_resume_like_in_format_1() {
    let (fixture, api) = (get_workspace_root().join("tests/fixtures/format-1/local"), create_echo_api());
    let directory = create_job_directory().with_env("API", &api.url);
    copy_directory(&directory, &fixture.join("state"), ".paceline");
    assert_resumes_like_the_release(&fixture, &api, |arguments| directory.run_cli(arguments));
}

#[test]
fn stack_runs_in_every_state_resume_like_in_format_1() {
    let (fixture, api) = (get_workspace_root().join("tests/fixtures/format-1/stack"), create_echo_api());
    let deployment = Deployment::new(create_job_directory(), &[]);
    deployment.set_secret("API", &api.url);
    upload_blobs(&deployment, &fixture.join("bucket"), "");
    let parse_item = |line: &str| {
        let item: Value = serde_json::from_str(line).unwrap();
        let get_field = |pointer: &str| item.pointer(pointer).unwrap().as_str().unwrap().to_owned();
        let body = base64::prelude::BASE64_STANDARD.decode(get_field("/b/B")).unwrap();
        (get_field("/pk/S"), get_field("/sk/S"), get_field("/v/N"), body)
    };
    put_items(
        &deployment,
        std::fs::read_to_string(fixture.join("items.jsonl")).unwrap().lines().map(parse_item).collect(),
    );
    let messages = read_json(&fixture.join("messages.json"));
    for stage in Stage::ALL {
        for body in messages[stage.get_name()].as_array().unwrap() {
            deployment.send_message(stage, body.as_str().unwrap());
        }
    }
    assert_resumes_like_the_release(&fixture, &api, |arguments| deployment.run_cli(arguments));
}
