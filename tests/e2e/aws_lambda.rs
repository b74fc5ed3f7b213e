//! The `lambda` step: against a function on the emulator, and against a mock for responses that the emulator cannot produce.

use std::process::Command;

use base64::Engine;
use paceline_tests::emulator::{Deployment, create_aws_client, create_unique_name, get_tool_path};
use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv, get_workspace_root};
use serde_json::{Value, json};

const ROWS: &str = "id,name\n18446744073709551617,Zoë\n2,\n3,Ada\n";

/// Creates `tests/tools/lambda_step.py` as a function, and returns its ARN.
fn create_function() -> String {
    create_aws_client();
    let mut create = Command::new(get_tool_path("sam", "python"));
    create.current_dir(get_workspace_root().join("tests/tools")).args([
        "create_function.py",
        "lambda_step.py",
        &create_unique_name(),
    ]);
    Process::spawn(&mut create).wait().assert_exit_code(0).stdout.trim().to_owned()
}

fn build_lambda_job(function: &str, settings: &str) -> String {
    format!("[[steps]]\nname = \"greet\"\ntype = \"lambda\"\nfunction = \"{function}\"\n{settings}")
}

#[track_caller]
fn assert_greeted(directory: &TestDirectory) {
    let results = directory.read_results();
    assert_eq!(directory.get_rows_with_status("ok"), [1, 3]);
    assert!(directory.read_file("out/results.jsonl").contains("18446744073709551617}"));
    assert_eq!(results[2]["steps"]["greet"], json!({ "greeting": "Hello, Ada", "id": 3 }));
    assert_eq!(json!([results[1]["status"], results[1]["error"]["message"]]), json!(["failed", "a name is required"]));
}

#[test]
fn a_function_error_fails_only_its_row_whether_alone_or_in_a_batch() {
    let function = create_function();
    for (batch, requests) in [("", 3), ("batch = { size = 10 }", 1)] {
        let directory = TestDirectory::new();
        directory.write_file("job.toml", build_lambda_job(&function, batch));
        directory.write_file("rows.csv", ROWS);
        assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["requests"], requests);
        assert_greeted(&directory);
    }
}

#[test]
fn a_stack_invokes_only_the_functions_that_it_names() {
    let directory = TestDirectory::new();
    let (allowed, other) = (create_function(), create_function());
    directory.write_file("allowed.toml", build_lambda_job(&allowed, ""));
    directory.write_file("other.toml", build_lambda_job(&other, ""));
    directory.write_file("rows.csv", ROWS);
    let deployment = Deployment::new(directory, &[&format!("Functions={allowed}")]);
    let submit = |job: &str| {
        deployment.run_cli(&format!("push {job}.toml")).assert_exit_code(0);
        deployment.run_cli(&format!("submit {job} rows.csv --wait --json"))
    };
    deployment.fetch_outputs(&submit("allowed").assert_exit_code(3).parse_json());
    assert_greeted(&deployment.directory);
    assert_eq!(submit("other").assert_exit_code(1).assert_output_contains("AccessDenied").parse_json()["pending"], 3);
}

/// A directory with a job whose invocations go to `api`.
fn create_lambda_job_directory(api: &MockApi, settings: &str, row_count: usize) -> TestDirectory {
    let step = build_lambda_job("greet", &format!("retry = {{ backoff = \"1ms\" }}\n{settings}"));
    TestDirectory::with_job(api, &format!("concurrency = 1\n{step}"), &create_numbered_csv(row_count))
        .with_env("AWS_ENDPOINT_URL", &api.url)
}

fn build_service_error(status: u16, error_type: &str) -> Response {
    Response::from_json(status, json!({ "message": "no" })).with_header("x-amzn-errortype", error_type)
}

fn build_function_error(error_type: &str) -> Response {
    Response::from_json(200, json!({ "errorType": error_type, "errorMessage": "no" }))
        .with_header("x-amz-function-error", "Unhandled")
}

#[test]
fn an_invocation_that_may_have_run_is_repeated_only_if_the_job_allows_it() {
    for (settings, request_count, code) in [("", 5, 3), ("idempotent = true", 9, 0)] {
        let mut seen = std::collections::HashSet::new();
        let api = MockApi::new(move |request| match (seen.insert(request.get_id()), request.get_id()) {
            (true, 1) => build_service_error(500, "ServiceException"),
            (true, 2) => Response::close_connection(),
            (true, 3) => build_function_error("Sandbox.Timedout"),
            (true, 4) => build_function_error("Runtime.ExitError"),
            _ => Response::from_status(200),
        });
        let directory = create_lambda_job_directory(&api, settings, 5);
        directory.run_job().assert_exit_code(code);
        assert_eq!(
            (api.get_request_count(), directory.get_rows_with_status("in_doubt").len()),
            (request_count, 9 - request_count)
        );

        let get_key = |request: &paceline_tests::Request| {
            let context = base64::prelude::BASE64_STANDARD.decode(request.get_header("x-amz-client-context")).unwrap();
            serde_json::from_slice::<Value>(&context).unwrap()["custom"]["idempotency_key"].to_string()
        };
        assert_eq!(api.get_requests().iter().map(get_key).collect::<std::collections::HashSet<_>>().len(), 5);
    }
}

#[test]
fn throttle_consumes_no_attempt_and_start_failure_is_retried() {
    let api = MockApi::new(|request| match request.number {
        1 => build_service_error(429, "TooManyRequestsException").with_header("retry-after", 1),
        2 => build_service_error(502, "ENILimitReachedException"),
        _ => Response::from_status(200),
    });
    let directory = create_lambda_job_directory(&api, "", 1);
    directory.write_file("job.toml", directory.read_file("job.toml").replace("backoff", "attempts = 2, backoff"));
    let summary = directory.run_job().assert_exit_code(0).parse_json();
    assert_eq!(json!([summary["ok"], summary["throttled"]]), json!([1, 1]));
    let requests = api.get_requests();
    assert!((requests[1].received_at - requests[0].received_at).as_secs() >= 1);
}

#[test]
fn a_missing_function_or_an_unreachable_service_halts_with_every_row_pending() {
    let api = MockApi::new(|_| build_service_error(404, "ResourceNotFoundException"));
    let directory = create_lambda_job_directory(&api, "", 3);
    assert_eq!(
        directory.run_job().assert_exit_code(1).assert_output_contains("ResourceNotFoundException").parse_json()["pending"],
        3
    );
    let directory = create_lambda_job_directory(&api, "", 3);
    drop(api);
    assert_eq!(directory.run_job().assert_exit_code(1).assert_output_contains("refused").parse_json()["pending"], 3);
}

#[test]
fn a_batch_with_no_outcome_for_each_row_is_in_doubt_and_not_sent_again() {
    let api = MockApi::new(|request| match request.number {
        1 => build_function_error("ValueError"),
        2 => Response::from_json(200, json!(["one of two"])),
        _ => Response::from_json(200, json!([1, null])),
    });
    let directory = create_lambda_job_directory(&api, "batch = { size = 2 }", 6);
    directory.run_job().assert_exit_code(3);
    assert_eq!((api.get_request_count(), directory.get_rows_with_status("in_doubt")), (3, vec![1, 2, 3, 4]));
}

#[test]
fn batch_that_raises_is_bisected_only_if_it_is_atomic() {
    for (settings, request_count, status) in [
        ("batch = { size = 2 }\nidempotent = true", 1, "in_doubt"),
        ("batch = { size = 2, atomic = true }", 3, "failed"),
    ] {
        let api = MockApi::new(|_| build_function_error("ValueError"));
        let directory = create_lambda_job_directory(&api, settings, 2);
        directory.run_job().assert_exit_code(3);
        assert_eq!((api.get_request_count(), directory.get_rows_with_status(status)), (request_count, vec![1, 2]));
    }
}

#[test]
fn invalid_step_is_rejected_before_any_request() {
    let api = MockApi::accept_all();
    let directory = create_lambda_job_directory(&api, "", 1);
    for (job, problem) in [
        (build_lambda_job("{{ row.name }}", ""), "`row`"),
        (build_lambda_job("greet", "retry = { on = [500] }"), "`retry.on`"),
        (build_lambda_job("../other", ""), "not a function's name or ARN"),
        (build_lambda_job("greet", "batch = { size = 2, results = \"reply\" }"), "only `size`, `bytes` and `atomic`"),
        (build_lambda_job("greet", "[[done]]\ntype = \"lambda\"\nfunction = \"f\""), "no row to send"),
    ] {
        directory.write_file("job.toml", job);
        directory.run_job().assert_exit_code(2).assert_output_contains(problem);
    }
    assert_eq!(api.get_request_count(), 0);
}
