//! Outages and the other causes of a halt: promise 6.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use paceline_tests::emulator::{Deployment, poll_until};
use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv, wait_until};
use serde_json::json;

use crate::run::POST;

const QUICK_RETRIES: &str = "retry = { attempts = 3, backoff = \"10ms\" }\n";
const HALTED_STEP: &str = "[[halted]]\ntype = \"http\"\nurl = \"API/halted\"\njson = \"{{ summary.reason }}\"\n";

/// An API that responds with `status` after `success_count` requests, and a function that makes it recover.
fn create_failing_api(success_count: usize, status: u16) -> (MockApi, impl Fn()) {
    let is_recovered = Arc::new(AtomicBool::new(false));
    let flag = is_recovered.clone();
    let api = MockApi::new(move |request| {
        let is_up = request.number <= success_count || flag.load(Ordering::SeqCst) || request.path == "/halted";
        Response::from_status(if is_up { 200 } else { status })
    });
    (api, move || is_recovered.store(true, Ordering::SeqCst))
}

#[test]
fn outage_is_waited_out_whatever_the_job_says_about_errors() {
    for (status, settings, max_in_doubt) in [(503, "", 0), (503, "on_error = \"continue\"\n", 0), (502, "", 45)] {
        let (api, recover) = create_failing_api(10, status);
        let job = format!("{POST}{QUICK_RETRIES}{settings}{HALTED_STEP}");
        let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(500));
        let process = directory.spawn_job();
        wait_until("it waits", || {
            directory.run_cli("status last").stdout.contains("for the next probe of an outage at")
        });
        recover();
        let summary = process.wait().assert_output_contains("outage").parse_json();
        let in_doubt = summary["in_doubt"].as_u64().unwrap();
        assert!(in_doubt <= max_in_doubt && summary["ok"] == 500 - in_doubt, "{status}: {summary}");
        let has_error =
            |line: &serde_json::Value| line["status"] == "ok" && line["steps"].to_string().contains("error");
        assert!(!directory.read_results().iter().any(has_error) && api.get_requests_to("/halted").is_empty());
    }
}

#[test]
fn outage_is_waited_out_in_the_queue_on_a_stack() {
    let (api, recover) = create_failing_api(10, 503);
    let job = format!("lanes = 2\n{POST}{QUICK_RETRIES}");
    let deployment = Deployment::new(TestDirectory::with_job(&api, &job, &create_numbered_csv(200)), &[]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");
    poll_until("it waits", || deployment.run_cli("status last").stdout.contains("the next probe of an outage"));
    recover();
    assert_eq!(deployment.wait_for_runs(1)[0]["ok"], 200);
    assert!(api.get_request_count() < 300);
}

#[test]
fn refused_connections_are_an_outage_once_the_service_has_answered() {
    let api = MockApi::accept_all();
    let job = format!("outage_timeout = \"2s\"\n{POST}rate = \"20/s\"\nidempotent = true\n{QUICK_RETRIES}");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(500));
    let process = directory.spawn_job();
    api.wait_for_requests(10);
    drop(api);
    let summary =
        process.wait().assert_exit_code(1).assert_output_contains("`outage_timeout` of 2s has expired").parse_json();
    assert_eq!([&summary["failed"], &summary["in_doubt"]], [0, 0]);
}

#[test]
fn source_waits_out_an_outage() {
    let api = MockApi::new(|request| match request.number {
        ..=4 => Response::from_status(503),
        _ => Response::from_json(200, json!([{ "id": 1 }])),
    });
    let job = format!("[source]\ntype = \"http\"\nurl = \"API/list\"\n{QUICK_RETRIES}{POST}");
    let directory = TestDirectory::with_job(&api, &job, "");
    assert_eq!(directory.run_cli("run job.toml --json").assert_exit_code(0).parse_json()["ok"], 1);
}

#[test]
fn rows_that_always_get_a_server_error_fail_alone() {
    let api = MockApi::new(|request| Response::from_status(if request.get_id() > 96 { 503 } else { 200 }));
    let directory =
        TestDirectory::with_job(&api, &format!("{POST}retry = {{ backoff = \"10ms\" }}"), &create_numbered_csv(100));
    directory.run_job().assert_exit_code(3);
    assert_eq!((directory.get_rows_with_status("failed"), api.get_request_count()), (vec![97, 98, 99, 100], 116));
}

#[test]
fn halt_fails_no_rows() {
    for (status, reason) in [(401, "401"), (503, "`outage_timeout`"), (403, "keeps failing")] {
        let (api, recover) = create_failing_api(10, status);
        let job = format!("outage_timeout = \"1s\"\n{POST}{QUICK_RETRIES}{HALTED_STEP}");
        let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(500));
        for _ in 0..2 {
            let summary = directory
                .run_job()
                .assert_exit_code(1)
                .assert_output_contains(reason)
                .assert_output_contains("paceline resume")
                .parse_json();
            assert_eq!([&summary["ok"], &summary["failed"], &summary["pending"]], [10, 0, 490], "{status}");
        }
        assert!(
            api.get_requests_to("/halted")[0].get_text().contains(reason) && api.get_requests_to("/rows").len() < 500
        );
        recover();
        assert_eq!(directory.run_cli("resume last --json").assert_exit_code(0).parse_json()["ok"], 500);
    }
}

#[test]
fn host_that_has_never_answered_halts() {
    for row_count in [3, 300] {
        let api = MockApi::accept_all();
        let directory =
            TestDirectory::with_job(&api, &format!("{POST}{QUICK_RETRIES}"), &create_numbered_csv(row_count));
        drop(api);
        assert_eq!(directory.run_job().assert_exit_code(1).parse_json()["pending"], row_count);
    }
}
