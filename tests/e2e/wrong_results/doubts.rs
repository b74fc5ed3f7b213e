//! No doubt is erased, hidden or caused needlessly, and no row is sent under a wrong key or out of order.

use std::time::Duration;

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv, get_executable_path};
use rustix::process::Signal;
use serde_json::json;

use crate::run::POST;

/// Never responds to the first request, and rejects a reused key whose body has changed.
fn create_keyed_api() -> MockApi {
    let mut bodies = std::collections::HashMap::new();
    MockApi::new(move |request| {
        let first_body = bodies.entry(request.get_header("idempotency-key").to_owned()).or_insert(request.body.clone());
        let status = if *first_body == request.body { 200 } else { 422 };
        Response::from_status(status).with_delay_millis(if request.number == 1 { 600_000 } else { 0 })
    })
}

#[test]
fn changed_request_stays_in_doubt() {
    for (settings, request_count) in
        [("idempotent = true", 1), ("idempotent = true\nbatch = { size = 5 }", 1), ("method = \"PUT\"", 2)]
    {
        let api = create_keyed_api();
        let directory = TestDirectory::with_job(&api, &format!("{POST}{settings}\njson = {{ amount = 1 }}"), "id\n1\n");
        let process = directory.spawn_job();
        api.wait_for_requests(1);
        process.kill();
        directory.write_file("job.toml", directory.read_file("job.toml").replace("amount = 1", "amount = 2"));
        for command in ["resume last --job job.toml", "retry last"] {
            assert_eq!(directory.run_cli(&format!("{command} --json")).assert_exit_code(3).parse_json()["in_doubt"], 1);
        }
        assert_eq!(api.get_request_count(), request_count, "{settings}");
        assert_eq!(directory.run_cli("retry last --in-doubt --json").assert_exit_code(3).parse_json()["in_doubt"], 1);
    }
}

#[test]
fn cancelled_run_has_the_same_counts_everywhere() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(600_000));
    let directory = TestDirectory::with_job(&api, &format!("concurrency = 4\n{POST}"), &create_numbered_csv(50));
    let process = directory.spawn_job();
    api.wait_for_requests(4);
    process.kill();
    let cancelled = directory.run_cli("cancel last --json").parse_json();
    let (status, list) =
        (directory.run_cli("status last --json").parse_json(), directory.run_cli("list --json").parse_json());
    let exported = directory.run_cli("results last --out out --json").parse_json();
    for summary in [&cancelled, &status, &list[0], &exported] {
        assert_eq!([&summary["in_doubt"], &summary["pending"]], [4, 46]);
    }
    assert_eq!(directory.get_rows_with_status("in_doubt"), [1, 2, 3, 4]);
}

#[test]
fn hangup_and_duplicate_signals_stop_gracefully() {
    for (signals, exit_code) in [(&[Signal::HUP, Signal::HUP], 129), (&[Signal::TERM, Signal::TERM], 143)] {
        let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(1500));
        let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(500));
        let process = directory.spawn_job();
        api.wait_for_requests(16);
        for signal in signals {
            process.send_signal(*signal);
            std::thread::sleep(Duration::from_millis(1));
        }
        let summary = process.wait().assert_exit_code(exit_code).parse_json();
        assert_eq!([&summary["ok"], &summary["in_doubt"]], [api.get_request_count(), 0]);
    }
}

#[test]
fn hangup_is_ignored_under_nohup() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(200));
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(100));
    let mut nohup = directory.create_command("nohup");
    let process = Process::spawn(nohup.arg(get_executable_path("paceline")).args(["run", "job.toml", "rows.csv"]));
    api.wait_for_requests(1);
    process.send_signal(Signal::HUP);
    process.wait().assert_exit_code(0);
}

#[test]
fn responses_that_arrive_during_a_suspension_are_not_timeouts() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(1000));
    let directory = TestDirectory::with_job(&api, &format!("{POST}timeout = \"3s\""), &create_numbered_csv(16));
    let process = directory.spawn_job();
    api.wait_for_requests(16);
    process.send_signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(4));
    process.send_signal(Signal::CONT);
    assert_eq!(process.wait().assert_exit_code(0).parse_json()["ok"], 16);
}

#[test]
fn concurrency_is_capped_by_the_descriptor_limit() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(300));
    let directory = TestDirectory::with_job(&api, &format!("concurrency = 2000\n{POST}"), &create_numbered_csv(600));
    let mut shell = directory.create_command("sh");
    shell.args(["-c", "ulimit -n 256; exec \"$0\" run job.toml rows.csv"]).arg(get_executable_path("paceline"));
    Process::spawn(&mut shell).wait().assert_exit_code(0).assert_output_contains("caps `concurrency` at 64");
    assert_eq!(api.get_request_count(), 600);
}

#[test]
fn retry_does_not_overwrite_a_later_row_with_the_same_key() {
    let api = MockApi::new(|request| {
        Response::from_status(if request.number <= 4 && request.get_id() != 2 { 422 } else { 200 })
    });
    let csv = "id,account\n1,a\n2,a\n3,a\n4,b\n5,b\n";
    let directory = TestDirectory::with_job(
        &api,
        &format!("key = \"account\"\nconcurrency = 1\n{POST}when = \"row.id != '5'\""),
        csv,
    );
    directory.run_job().assert_exit_code(3);
    for _ in 0..2 {
        let summary = directory.run_cli("retry last --out out --json").assert_exit_code(3).parse_json();
        assert_eq!([&summary["errors"], &summary["next"]], [&json!({ "send: superseded": 1 }), &json!({})]);
        assert_eq!((directory.get_rows_with_status("ok"), api.get_request_count()), (vec![2, 3, 4, 5], 6));
    }
    assert!(directory.read_file("out/failed.csv").contains("row 2 has the same key"));
}

#[test]
fn row_whose_key_cannot_be_made_fails_unsent() {
    let filter = "[[steps]]\ntype = \"filter\"\nkeep = \"row.id != '4'\"\n";
    for (settings, failed_rows) in [("", vec![2]), ("remember = true", vec![2, 3])] {
        let api = MockApi::accept_all();
        let job = format!("key = \"{{{{ row.account | int }}}}\"\n{settings}\n{filter}{POST}on_error = \"continue\"");
        let directory = TestDirectory::with_job(&api, &job, "id,account\n1,17\n2,A-17\n3,\n4,\n");
        assert_eq!(directory.run_cli("check job.toml rows.csv --json").parse_json()["failing"], failed_rows.len());
        directory.run_job().assert_exit_code(3);
        assert_eq!(
            (api.get_request_count(), directory.get_rows_with_status("failed")),
            (3 - failed_rows.len(), failed_rows)
        );
    }
}

#[test]
fn identical_concurrent_starts_send_each_row_once() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(20));
    let processes: Vec<Process> = (0..20).map(|_| directory.spawn_cli("run job.toml rows.csv")).collect();
    for output in processes.into_iter().map(Process::wait) {
        assert!(output.code == Some(0) || output.stderr.contains("another process is working"), "{output:?}");
    }
    assert_eq!(api.get_request_count(), 20);
}

#[test]
fn batch_in_doubt_is_not_resent_in_part_or_in_another_envelope() {
    for (old_text, new_text) in [("row.id }}", "row.id if row.id != '2' else 'x' }}"), ("list = 1", "list = 2")] {
        let api = create_keyed_api();
        let settings = "idempotent = true\njson = \"{{ row.id }}\"\nbatch = { size = 3, json = { list = 1, rows = \"{{ batch }}\" } }";
        let directory = TestDirectory::with_job(&api, &format!("{POST}{settings}"), &create_numbered_csv(3));
        let process = directory.spawn_job();
        api.wait_for_requests(1);
        process.kill();
        directory.write_file("job.toml", directory.read_file("job.toml").replace(old_text, new_text));
        let summary = directory.run_cli("resume last --job job.toml --json").assert_exit_code(3).parse_json();
        assert_eq!((&summary["in_doubt"], api.get_request_count()), (&json!(3), 1), "{new_text}");
    }
}

#[test]
fn rejected_batch_is_bisected_by_a_retry_once_it_is_declared_atomic() {
    let api =
        MockApi::new(|request| Response::from_status(if request.get_text().contains("name 2") { 422 } else { 200 }));
    let directory = TestDirectory::with_job(&api, &format!("{POST}batch = {{ size = 3 }}"), &create_numbered_csv(3));
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["in_doubt"], 3);
    directory.write_file("job.toml", directory.read_file("job.toml").replace("size = 3", "size = 3, atomic = true"));
    directory.run_cli("retry last --in-doubt --job job.toml --out out").assert_exit_code(3);
    assert_eq!((directory.get_rows_with_status("ok"), directory.get_rows_with_status("failed")), (vec![1, 3], vec![2]));
}
