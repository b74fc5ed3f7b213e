//! Limits and throttling, measured at the server: promise 5.
//!
//! A busy machine delays arrivals by more than the margin, so windows are checked with a tolerance here,
//! and exactly in the simulator.

use std::time::Duration;

use paceline_tests::{MockApi, Request, Response, TestDirectory, create_numbered_csv, wait_until};
use serde_json::json;

use crate::run::POST;

const TOLERANCE: Duration = Duration::from_millis(250);

#[track_caller]
fn assert_rate_limit(requests: &[Request], max_count: usize, seconds: u64) {
    for window in requests.windows(max_count + 1) {
        assert!(
            window[max_count].received_at - window[0].received_at + TOLERANCE >= Duration::from_secs(seconds),
            "over {max_count} in {seconds} s at request {}",
            window[max_count].number
        );
    }
}

#[test]
fn multi_window_rate_is_enforced_across_a_kill() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(
        &api,
        &format!("{POST}idempotent = true\nrate = [\"3/s\", \"10/5s\"]"),
        &create_numbered_csv(25),
    );
    let first = directory.spawn_job();
    api.wait_for_requests(10);
    first.kill();
    directory.run_job().assert_exit_code(0);
    assert_rate_limit(&api.get_requests(), 3, 1);
    assert_rate_limit(&api.get_requests(), 10, 5);
}

#[test]
fn steps_and_processes_on_one_host_share_its_limit() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(
        &api,
        &format!("{POST}rate = \"10/s\"\n[[steps]]\ntype = \"http\"\nurl = \"API/second\""),
        &create_numbered_csv(20),
    );
    directory.write_file("other.toml", directory.read_file("job.toml").replace("/rows", "/other"));
    for process in [directory.spawn_job(), directory.spawn_cli("run other.toml rows.csv")] {
        process.wait().assert_exit_code(0);
    }
    assert_eq!(api.get_request_count(), 80);
    assert_rate_limit(&api.get_requests(), 10, 1);
    assert_rate_limit(&api.get_requests(), 40, 4);
    let starts = ["/rows", "/other"].map(|path| api.get_requests_to(path)[0].number);
    assert!(starts.iter().all(|start| *start < 40), "one run starved the other: {starts:?}");
}

#[test]
fn quota_persists_across_processes_and_status_shows_the_resume_time() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, &format!("{POST}rate = \"7/day\""), &create_numbered_csv(20));
    for rate in ["7/day", "5/day"] {
        directory.write_file("job.toml", directory.read_file("job.toml").replace("7/day", rate));
        let process = directory.spawn_job();
        wait_until("it waits", || {
            directory.run_cli("status last --json").stdout.contains(&format!("the limit of {rate}"))
        });
        directory.run_cli("status last").assert_output_contains("waiting until");
        process.interrupt().assert_exit_code(130);
        assert_eq!(api.get_request_count(), 7);
    }
    let process = directory.spawn_job();
    directory.run_cli("tune last --rate 12/day").assert_exit_code(0);
    api.wait_for_requests(12);
    wait_until("it waits", || directory.run_cli("status last --json").stdout.contains("the limit of 12/day"));
    assert_eq!((&process.interrupt().parse_json()["ok"], api.get_request_count()), (&json!(12), 12));
}

#[test]
fn weighted_limit_uses_cost_and_fails_a_row_that_exceeds_it() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(
        &api,
        &format!("{POST}rate = \"100 tokens/s\"\ncost = \"row.cost\""),
        "id,cost\n1,60\n2,60\n3,10\n4,500\n",
    );
    directory.run_job().assert_exit_code(3);
    assert_eq!(directory.get_rows_with_status("ok"), [1, 2, 3]);
    assert!(directory.read_results()[3]["error"]["message"].as_str().unwrap().contains("can never fit"));
    assert_rate_limit(&api.get_requests()[..2], 1, 1);
}

#[test]
fn throttle_pauses_all_requests_and_consumes_no_attempt() {
    let in_three_seconds =
        || (jiff::Timestamp::now() + Duration::from_secs(3)).strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
    type Hint = fn(String) -> Option<String>;
    let hints: [(Hint, u64); 3] = [(|_| Some("2".into()), 2), (Some, 2), (|_| None, 1)];
    for (hint, seconds) in hints {
        let api = MockApi::new(move |request| match request.number {
            5 => hint(in_three_seconds())
                .into_iter()
                .fold(Response::from_status(429), |response, wait| response.with_header("retry-after", wait)),
            _ => Response::from_status(200),
        });
        let summary = TestDirectory::with_job(
            &api,
            &format!("concurrency = 1\n{POST}retry = {{ attempts = 1 }}"),
            &create_numbered_csv(7),
        )
        .run_job()
        .assert_exit_code(0)
        .parse_json();
        assert_eq!((&summary["throttled"], api.get_request_count()), (&json!(1), 8));
        assert_rate_limit(&api.get_requests()[4..6], 1, seconds);
    }
}

#[test]
fn exhausted_rate_limit_header_delays_the_next_request() {
    let api = MockApi::new(|request| {
        Response::from_status(200).with_header(
            "ratelimit",
            format!("\"default\";r={};t=2", 3 - request.number.min(3) % 4 + request.number / 4 * 50),
        )
    });
    TestDirectory::with_job(&api, &format!("concurrency = 1\n{POST}"), &create_numbered_csv(5))
        .run_job()
        .assert_exit_code(0);
    assert_rate_limit(&api.get_requests()[2..4], 1, 2);
}

#[test]
fn row_in_backoff_does_not_block_other_rows() {
    let api = MockApi::new(|request| {
        if request.number == 1 {
            Response::from_status(503).with_header("retry-after", 3600)
        } else {
            Response::from_status(200)
        }
    });
    let directory = TestDirectory::with_job(
        &api,
        &format!("concurrency = 1\nchunk = {{ size = 4 }}\n{POST}"),
        &create_numbered_csv(30),
    );
    let process = directory.spawn_job();
    api.wait_for_requests(30);
    process.interrupt().assert_exit_code(130);
    assert_eq!(directory.get_rows_with_status("pending"), [1]);
}

#[test]
fn burst_is_sent_at_once_and_no_window_is_exceeded() {
    // No response comes before the whole burst has arrived, so the burst cannot depend on one.
    let api = MockApi::new(|request| {
        Response::from_status(200).with_delay_millis(if request.number <= 40 { 2000 } else { 0 })
    });
    let job = format!("{POST}rate = \"40/4s\"\nburst = 40");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(70));
    assert_eq!(directory.run_cli("check job.toml rows.csv --json").parse_json()["seconds"], 4.08);
    directory.run_job().assert_exit_code(0);
    let requests = api.get_requests();
    assert!(requests[39].received_at < requests[0].received_at + Duration::from_secs(2));
    assert_rate_limit(&requests, 40, 4);
    directory.write_file("job.toml", directory.read_file("job.toml").replace("40/4s", "40/day"));
    directory.run_cli("check job.toml --job-only").assert_exit_code(2).assert_output_contains("`burst` needs a `rate`");
}

#[test]
fn each_value_of_a_rate_group_template_has_its_own_limit() {
    let api = MockApi::accept_all();
    let rows: String = (1..=90).map(|id| format!("{id},{}\n", ["a", "b", "c"][(id - 1) / 30])).collect();
    let job = format!("{POST}rate = \"2/day\"\nrate_group = \"{{{{ row.account }}}}\"");
    let directory = TestDirectory::with_job(&api, &job, &format!("id,account\n{rows}"));
    assert_eq!(directory.run_cli("check job.toml rows.csv --json").parse_json()["seconds"], 14.0 * 86_401.0);
    let process = directory.spawn_job();
    wait_until("it waits", || directory.run_cli("status last").stdout.contains("the limit of 2/day"));
    process.interrupt().assert_exit_code(130);
    assert_eq!(directory.get_rows_with_status("ok"), [1, 2, 31, 32, 61, 62]);
}

#[test]
fn host_that_throttles_delays_only_its_own_rows() {
    let throttling = MockApi::new(|_| Response::from_status(429).with_header("retry-after", 3600));
    let others = [(); 3].map(|()| MockApi::accept_all());
    let urls: Vec<&str> = std::iter::once(&throttling).chain(&others).map(|api| api.url.as_str()).collect();
    let rows: String = (0..400).map(|index| format!("{}/{index}\n", urls[index % 4])).collect();
    let job = "[[steps]]\ntype = \"http\"\nurl = \"{{ row.link }}\"\nallow_hosts = [\"127.0.0.1\"]";
    let directory = TestDirectory::with_job(&throttling, job, &format!("link\n{rows}"));
    let process = directory.spawn_job();
    others.iter().for_each(|api| api.wait_for_requests(100));
    let summary = process.interrupt().parse_json();
    assert_eq!([&summary["ok"], &summary["pending"]], [300, 100]);
    assert!(throttling.get_request_count() <= 16);
}

#[test]
fn row_that_is_always_throttled_fails_alone() {
    let api = MockApi::new(|request| match request.get_id() {
        5 => Response::from_status(429).with_header("retry-after", 0),
        _ => Response::from_status(200),
    });
    let directory = TestDirectory::with_job(&api, &format!("{POST}rate = \"100/s\""), &create_numbered_csv(200));
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["ok"], 199);
    assert_eq!(directory.read_results()[4]["error"]["kind"], "throttled");
}

#[test]
fn corrected_condition_excludes_a_row_that_is_waiting() {
    let api = MockApi::new(|request| match request.get_id() {
        2 => Response::from_status(503).with_header("retry-after", 3600),
        _ => Response::from_status(200),
    });
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(3));
    let process = directory.spawn_job();
    api.wait_for_requests(3);
    process.interrupt().assert_exit_code(130);
    directory.write_file("fixed.toml", directory.read_file("job.toml") + "when = \"row.id != '2'\"");
    directory.run_cli("resume last --job fixed.toml").assert_exit_code(0);
    assert_eq!(api.get_request_count(), 3);
}

#[test]
fn spent_quota_does_not_bind_a_job_that_does_not_state_it() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(5));
    directory.write_file("quota.toml", directory.read_file("job.toml") + "rate = \"2/day\"");
    let waiting = directory.spawn_cli("run quota.toml rows.csv");
    wait_until("it waits", || directory.run_cli("status last").stdout.contains("the limit of 2/day"));
    directory.run_job().assert_exit_code(0);
    waiting.interrupt();
    assert_eq!(api.get_request_count(), 7);
}

#[test]
fn secondary_rate_limit_with_no_delay_waits_a_minute() {
    let api =
        MockApi::new(|_| Response::from_json(403, json!({ "message": "You have exceeded a secondary rate limit." })));
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(1));
    let started_at = jiff::Timestamp::now();
    let process = directory.spawn_job();
    wait_until("it waits", || directory.run_cli("status last").stdout.contains("waiting until"));
    let status = directory.run_cli("status last --json").parse_json();
    let waiting_until: jiff::Timestamp = status["waiting_until"].as_str().unwrap().parse().unwrap();
    assert!(waiting_until >= started_at + Duration::from_mins(1) && api.get_request_count() == 1);
    process.interrupt();
}

#[test]
fn long_failure_streak_can_be_completed() {
    let api =
        MockApi::new(|request| Response::from_status(if (11..=110).contains(&request.get_id()) { 400 } else { 200 }));
    let directory = TestDirectory::with_job(&api, &format!("concurrency = 1\n{POST}"), &create_numbered_csv(120));
    assert_eq!(
        directory.run_job().assert_exit_code(1).assert_output_contains("max_streak = 0").parse_json()["failed"],
        20
    );
    assert_eq!(directory.run_job().assert_exit_code(1).parse_json()["failed"], 40);
    directory.write_file("job.toml", format!("max_streak = 0\n{}", directory.read_file("job.toml")));
    assert_eq!(
        (&directory.run_job().assert_exit_code(3).parse_json()["failed"], api.get_request_count()),
        (&json!(100), 120)
    );
}

#[test]
fn too_many_failures_halt() {
    for (setting, failed) in [("on_error = \"stop\"", 1), ("max_failures = 2", 3), ("max_failures = \"10%\"", 5)] {
        let api = MockApi::new(|request| Response::from_status(if request.get_id() % 3 == 0 { 400 } else { 200 }));
        let summary =
            TestDirectory::with_job(&api, &format!("concurrency = 1\n{setting}\n{POST}"), &create_numbered_csv(40))
                .run_job()
                .assert_exit_code(1)
                .parse_json();
        assert_eq!((&summary["failed"], api.get_request_count()), (&json!(failed), 3 * failed), "{setting}");
    }
}
