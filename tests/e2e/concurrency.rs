//! The requests in flight, counted at the server. The simulator checks the shares of a rate that they reach.

use std::time::Duration;

use paceline_engine::Stage;
use paceline_tests::emulator::Deployment;
use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv, wait_until};

use crate::run::POST;

const LATENCY: Duration = Duration::from_millis(600);

fn create_slow_api() -> MockApi {
    MockApi::new(|_| Response::from_status(200).with_delay_millis(LATENCY.as_millis() as u64))
}

/// The most requests that arrived within one latency, and so were in flight together.
fn count_max_in_flight(api: &MockApi) -> usize {
    let times: Vec<_> = api.get_requests().iter().map(|request| request.received_at).collect();
    let count_from = |index: usize| times[index..].partition_point(|time| *time < times[index] + LATENCY);
    (0..times.len()).map(count_from).max().unwrap()
}

#[test]
fn concurrency_follows_the_rate_unless_it_is_stated_or_there_is_none() {
    for (job_settings, step_settings, expected) in [
        ("", "rate = \"200/s\"", 25..=130),
        ("", "", 16..=16),
        ("concurrency = 20", "rate = \"200/s\"", 1..=20),
        ("", "rate = \"200/s\"\nconcurrency = 24", 17..=24),
    ] {
        let api = create_slow_api();
        let job = format!("{job_settings}\n{POST}{step_settings}");
        TestDirectory::with_job(&api, &job, &create_numbered_csv(120)).run_job().assert_exit_code(0);
        assert!(expected.contains(&count_max_in_flight(&api)), "{job}: {}", count_max_in_flight(&api));
    }
}

#[test]
fn concurrency_follows_a_rate_in_the_response_headers() {
    let api = MockApi::new(|_| {
        Response::from_status(200)
            .with_header("ratelimit", "\"default\";r=5000;t=10")
            .with_delay_millis(LATENCY.as_millis() as u64)
    });
    TestDirectory::with_job(&api, POST, &create_numbered_csv(200)).run_job().assert_exit_code(0);
    assert!(count_max_in_flight(&api) > 16);
}

#[test]
fn bottleneck_is_named_in_check_progress_status_and_the_report() {
    let (api, bottleneck) = (create_slow_api(), "limited by the job's `concurrency = 2`");
    let directory =
        TestDirectory::with_job(&api, &format!("concurrency = 2\n{POST}rate = \"100/s\""), &create_numbered_csv(30));
    directory.run_cli("check job.toml rows.csv").assert_output_contains("replies take at most 19ms");
    let process = directory.spawn_job();
    wait_until("status names it", || directory.run_cli("status last").stdout.contains(bottleneck));
    process.wait().assert_exit_code(0).assert_output_contains(bottleneck);
    directory.run_cli("results last --out report").assert_exit_code(0);
    assert!(directory.read_file("report/report.html").contains("the pace was limited by"));
}

#[test]
fn requests_in_flight_at_the_end_of_a_chunk_are_handed_off_and_an_interrupt_leaves_no_doubt() {
    // The first response takes longer than all the chunks together.
    let api = MockApi::new(|request| {
        Response::from_status(200).with_delay_millis(if request.number == 1 { 8000 } else { 300 })
    });
    let job = format!("chunk = {{ time = \"500ms\" }}\n{POST}rate = \"20/s\"");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(80));
    let process = directory.spawn_job();
    api.wait_for_requests(50);
    assert!(api.get_requests()[49].received_at < api.get_requests()[0].received_at + Duration::from_secs(8));
    assert!(process.interrupt().assert_exit_code(130).parse_json()["chunks"].as_u64().unwrap() > 1);
    assert_eq!(
        (&directory.run_job().assert_exit_code(0).parse_json()["ok"], api.get_request_count()),
        (&80.into(), 80)
    );
}

#[test]
fn handoffs_between_functions_lose_and_repeat_nothing() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(1500));
    let job = format!("chunk = {{ time = \"2s\" }}\n{POST}rate = \"10/s\"");
    let deployment = Deployment::new(TestDirectory::with_job(&api, &job, &create_numbered_csv(80)), &[]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");
    assert_eq!((&deployment.wait_for_runs(1)[0]["ok"], api.get_request_count()), (&80.into(), 80));
    assert!(!deployment.find_log_entries(Stage::Worker, "handing off").is_empty());
}
