//! `paceline run`: rows in, results out, and what the same command does the second time.

use std::collections::BTreeSet;

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv, get_executable_path};
use serde_json::json;

pub const POST: &str = "[[steps]]\nname = \"send\"\ntype = \"http\"\nurl = \"API/rows\"\n";
pub const DONE: &str = "[[done]]\ntype = \"http\"\nurl = \"API/done\"\njson = \"{{ summary }}\"\n";
pub const TWO_STEPS: &str = r#"
[[steps]]
name = "create"
type = "http"
url = "API/create"

[[steps]]
name = "tag"
type = "http"
url = "API/tag/{{ steps.create.body.made }}"
"#;

/// Responds to `/create` with an id derived from the row's.
pub fn respond_to_two_steps(request: &paceline_tests::Request) -> Response {
    if request.path == "/create" {
        Response::from_json(201, json!({ "made": request.get_id() * 7 }))
    } else {
        Response::from_status(200)
    }
}

#[test]
fn a_hundred_thousand_rows_go_through_two_steps_once_across_a_ctrl_c() {
    const ROWS: usize = 100_000;
    let api = MockApi::new(respond_to_two_steps);
    let directory =
        TestDirectory::with_job(&api, &format!("concurrency = 64\n{TWO_STEPS}{DONE}"), &create_numbered_csv(ROWS));
    let first = directory.spawn_job();
    api.wait_for_requests(20_000);
    let stopped = first.interrupt().assert_exit_code(130).parse_json();
    assert_eq!((&stopped["in_doubt"], stopped["pending"].as_u64() > Some(0)), (&json!(0), true));

    let summary = directory.run_job().assert_exit_code(0).assert_output_contains("Resuming").parse_json();
    assert_eq!((&summary["ok"], &summary["resent"]), (&json!(ROWS), &json!(0)));
    let requests = api.get_requests();
    let (done, rows) = requests.split_last().unwrap();
    assert_eq!((done.path.as_str(), &done.parse_json()["ok"], rows.len()), ("/done", &json!(ROWS), 2 * ROWS));
    let expected: BTreeSet<_> =
        (1..=ROWS).flat_map(|id| [("/create".to_owned(), id), (format!("/tag/{}", id * 7), id)]).collect();
    assert!(rows.iter().map(|request| (request.path.clone(), request.get_id())).collect::<BTreeSet<_>>() == expected);
    for (line, id) in directory.read_file("out/results.jsonl").lines().zip(1..) {
        let start = format!(
            r#"{{"row":{id},"status":"ok","input":{{"id":"{id}","name":"name {id}"}},"steps":{{"create":{{"status":201,"body":{{"made":{}}}}}"#,
            id * 7
        );
        assert!(line.starts_with(&start), "{line}");
    }
}

#[test]
fn rejected_row_fails_alone_and_keeps_the_response() {
    let api = MockApi::new(|request| {
        if request.get_id() == 2 {
            Response::from_json(422, json!({ "why": "no" }))
        } else {
            Response::from_status(200)
        }
    });
    let directory = TestDirectory::with_job(&api, &format!("key = \"name\"\n{POST}"), &create_numbered_csv(3));
    let summary = directory.run_job().assert_exit_code(3).parse_json();
    assert_eq!(
        (api.get_request_count(), directory.get_rows_with_status("ok"), &summary["errors"]),
        (3, vec![1, 3], &json!({ "send: HTTP 422": 1 }))
    );
    let line = &directory.read_results()[1];
    assert_eq!((&line["key"], &line["error"]["step"]), (&json!("name 2"), &json!("send")));
    assert_eq!(line["steps"]["send"], json!({ "status": 422, "body": { "why": "no" } }));
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&directory.read_file("out/summary.json")).unwrap()["failed"],
        1
    );
}

#[test]
fn done_fires_once_after_the_last_row_and_for_no_rows() {
    let job = format!(
        "chunk = {{ size = 3 }}\n[[steps]]\ntype = \"filter\"\nkeep = \"row.id | int not in [4, 5, 6]\"\n{POST}{DONE}"
    );
    let api = MockApi::new(|request| {
        Response::from_status(if request.parse_json()["id"] == "2" { 400 } else { 200 }).with_delay_millis(30)
    });
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(12));
    let first = directory.spawn_job();
    api.wait_for_requests(4);
    first.kill();
    let summary = directory.run_job().assert_exit_code(3).parse_json();
    directory.run_job().assert_exit_code(3).assert_output_contains("already finished");
    assert_eq!((&summary["skipped"], &summary["failed"], &summary["pending"]), (&json!(3), &json!(1), &json!(0)));
    assert_eq!(
        api.get_requests_to("/done").iter().map(|request| request.number).collect::<Vec<_>>(),
        [api.get_request_count()]
    );

    let api = MockApi::accept_all();
    assert_eq!(TestDirectory::with_job(&api, &job, "id,name\n").run_job().assert_exit_code(0).parse_json()["rows"], 0);
    assert_eq!(api.get_requests().iter().map(|request| &request.path[..]).collect::<Vec<_>>(), ["/done"]);
}

#[test]
fn a_failed_done_step_is_exit_3_and_retry_sends_only_it() {
    let mut is_first = true;
    let api = MockApi::new(move |request| {
        Response::from_status(if request.path == "/done" && std::mem::take(&mut is_first) { 400 } else { 200 })
    });
    let directory = TestDirectory::with_job(&api, &format!("{POST}{DONE}"), &create_numbered_csv(2));
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["done"]["status"], "failed");
    assert_eq!(directory.run_cli("retry last --json").assert_exit_code(0).parse_json()["done"]["status"], "ok");
    assert_eq!((api.get_requests_to("/rows").len(), api.get_requests_to("/done").len()), (2, 2));
}

#[test]
fn rerun_of_a_finished_run_sends_nothing_without_again() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(3));
    let first = directory.run_job().assert_exit_code(0).parse_json();
    std::fs::remove_dir_all(directory.get_path("out")).unwrap();
    assert_eq!(
        directory.run_job().assert_exit_code(0).assert_output_contains("Nothing was sent").parse_json()["run"],
        first["run"]
    );
    directory.write_file("copy.csv", create_numbered_csv(3));
    directory.run_cli("run job.toml copy.csv").assert_exit_code(0).assert_output_contains("already finished");
    assert_eq!((api.get_request_count(), directory.read_results().len()), (3, 3));

    directory.write_file("rows.csv", create_numbered_csv(4));
    directory
        .run_job()
        .assert_exit_code(2)
        .assert_output_contains("3 of the 4 rows of rows.csv would repeat")
        .assert_output_contains("--again");
    directory.run_cli("run job.toml rows.csv --again").assert_exit_code(0);
    directory.write_file("job.toml", format!("repeat = true\n{}", directory.read_file("job.toml")));
    directory.run_job().assert_exit_code(0);
    assert_eq!(
        api.get_requests()
            .iter()
            .map(|request| request.get_header("idempotency-key").to_owned())
            .collect::<BTreeSet<_>>()
            .len(),
        11
    );
}

#[test]
fn unfinished_run_accepts_rate_changes_but_not_step_or_input_changes() {
    let api = MockApi::accept_all();
    let directory =
        TestDirectory::with_job(&api, &format!("vars = {{ tag = \"a\" }}\n{POST}"), &create_numbered_csv(6));
    let job = directory.read_file("job.toml");
    assert_eq!(
        directory.run_cli("run job.toml rows.csv --limit 2 --out out --json").assert_exit_code(0).parse_json()["state"],
        "paused"
    );
    assert_eq!(directory.get_rows_with_status("pending"), [3, 4, 5, 6]);
    directory
        .run_cli("run job.toml rows.csv --var tag=b")
        .assert_exit_code(2)
        .assert_output_contains("the vars have changed");
    directory.write_file("job.toml", job.replace("/rows", "/other"));
    directory
        .run_cli("run job.toml rows.csv --again")
        .assert_exit_code(2)
        .assert_output_contains("steps of job.toml have changed")
        .assert_output_contains("paceline resume");
    directory.write_file("job.toml", format!("concurrency = 1\nchunk = {{ size = 2 }}\n{job}rate = \"50/s\"\n"));
    directory.write_file("rows.csv", create_numbered_csv(7));
    directory.run_job().assert_exit_code(2).assert_output_contains("rows.csv has changed under the unfinished run");
    assert_eq!(api.get_request_count(), 2);

    directory.write_file("rows.csv", create_numbered_csv(6));
    assert_eq!(directory.run_job().assert_exit_code(0).parse_json()["chunks"], 3);
    assert_eq!(api.get_requests()[2..].iter().map(|request| request.get_id()).collect::<Vec<_>>(), [3, 4, 5, 6]);
}

#[test]
fn a_second_process_on_a_live_run_is_refused() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, &format!("{POST}rate = \"1/day\""), &create_numbered_csv(5));
    let first = directory.spawn_job();
    api.wait_for_requests(1);
    directory.run_job().assert_exit_code(2).assert_output_contains("another process");
    first.send_signal(rustix::process::Signal::TERM);
    first.wait().assert_exit_code(143);
    assert_eq!(api.get_request_count(), 1);
}

#[test]
fn stopping_after_each_row_matches_an_uninterrupted_run() {
    let csv = create_numbered_csv(10).replace("name 4", "\"three\nline\ncell\"");
    let api = MockApi::new(respond_to_two_steps);
    let (whole, stepwise) =
        (TestDirectory::with_job(&api, TWO_STEPS, &csv), TestDirectory::with_job(&api, TWO_STEPS, &csv));
    whole.run_job().assert_exit_code(0);
    for limit in 1..=10 {
        stepwise.run_cli(&format!("run job.toml rows.csv --out out --limit {limit}")).assert_exit_code(0);
        assert_eq!(api.get_request_count(), 20 + 2 * limit);
    }
    for file in ["out/results.jsonl", "out/results.csv", "out/failed.csv"] {
        assert_eq!(stepwise.read_file(file), whole.read_file(file));
    }
}

#[test]
fn invalid_job_or_input_is_rejected_with_its_location() {
    let api = MockApi::accept_all();
    let mut messages = String::new();
    for job in [
        format!("concurency = 4\n{POST}"),
        format!("{POST}rates = \"5/s\""),
        format!("{POST}rate = \"0/s\""),
        format!("{POST}timeout = 20"),
        format!("{POST}json = {{ a = \"{{{{ row.nmae }}}}\" }}"),
        format!("key = \"Email\"\n{POST}"),
        format!("{POST}when = \"steps.sned.status == 200\""),
        format!("{POST}json = {{ a = \"{{{{ row.name | lowr }}}}\" }}"),
        format!("{POST}json = {{ a = \"{{{{ row.name \" }}"),
        format!("{POST}headers = {{ A = \"{{{{ secret('NOT_SET') }}}}\" }}"),
        format!("{POST}{POST}"),
        POST.replace("\"http\"", "\"htpp\""),
        POST.replace("[[steps]]", "[steps]"),
        "[[steps]\n".into(),
        String::new(),
    ] {
        let output = TestDirectory::with_job(&api, &job, &create_numbered_csv(2)).run_job().assert_exit_code(2);
        messages += &format!(
            "{}\n",
            output
                .stderr
                .lines()
                .filter(|line| !line.starts_with("Starting"))
                .map(|line| format!("{line}\n"))
                .collect::<String>()
        );
    }
    let directory = TestDirectory::with_job(&api, POST, "");
    for arguments in [
        "run job.toml",
        "run job.toml missing.csv",
        "run missing.toml rows.csv",
        "run job.toml rows.csv --var tpyo=1",
        "status last",
    ] {
        messages += &format!("{}\n", directory.run_cli(arguments).assert_exit_code(2).stderr);
    }
    insta::assert_snapshot!(messages.replace(&api.url, "http://HOST"));
    assert_eq!(api.get_request_count(), 0);
}

#[test]
fn values_arrive_unchanged_and_secrets_reach_no_file() {
    const SECRET: &str = "tok/en-9f8e7d6c";
    let job = r#"
        [[steps]]
        name = "first"
        type = "http"
        url = "API/first/{{ row.text }}"
        headers = { Authorization = "Bearer {{ secret('TOKEN') }}" }

        [[steps]]
        type = "http"
        url = "API/second"
        json = { ours = "{{ row.big }}", theirs = "{{ steps.first.body.big }}" }
    "#;
    let api = MockApi::new(|request| {
        let echo = format!(
            r#"{{"big":28446744073709551617,"saw":"{}"}}"#,
            request.get_header("authorization").replace('/', "\\/")
        );
        Response::new(if request.path.ends_with("bad") { 400 } else { 200 }, echo)
    });
    let directory = TestDirectory::with_job(&api, job, "").with_env("TOKEN", SECRET);
    directory.write_file(
        "rows.jsonl",
        "{\"text\":\"00731 +4/?\",\"big\":18446744073709551617}\n{\"text\":\"bad\",\"big\":1}\n",
    );
    let output = directory.run_cli("run job.toml rows.jsonl --out out").assert_exit_code(3);
    assert_eq!(
        api.get_requests_to("/first/00731%20%2B4%2F%3F")[0].get_header("authorization"),
        format!("Bearer {SECRET}")
    );
    assert_eq!(
        api.get_requests_to("/second")[0].get_text(),
        r#"{"ours":18446744073709551617,"theirs":28446744073709551617}"#
    );
    assert!(directory.read_file("out/results.jsonl").contains("\"saw\":\"Bearer [secret]\""));
    let run_id = crate::across_runs::get_run_id(directory.run_cli("status last --json"));
    let failed_line = format!("{{\"text\":\"bad\",\"big\":1,\"paceline_row_id\":\"{run_id}-2\"}}\n");
    assert_eq!(directory.read_file("out/failed.jsonl"), failed_line);
    assert!(!format!("{output:?}").contains("9f8e7d6c"));
    Process::spawn(directory.create_command("grep").args(["-r", "9f8e7d6c", "."])).wait().assert_exit_code(1);
}

#[test]
fn standard_input_is_an_input() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(3));
    for _ in 0..2 {
        let rows = std::fs::File::open(directory.get_path("rows.csv")).unwrap();
        Process::spawn(
            directory.create_command(get_executable_path("paceline")).args(["run", "job.toml", "-"]).stdin(rows),
        )
        .wait()
        .assert_exit_code(0);
    }
    assert_eq!(api.get_request_count(), 3);
}

#[test]
fn demo_runs_and_suggests_next_commands() {
    let directory = TestDirectory::new();
    let summary = directory
        .run_cli("demo --json --out out")
        .assert_exit_code(0)
        .assert_output_contains("Things to try")
        .parse_json();
    assert_eq!([&summary["ok"], &summary["skipped"], &summary["failed"]], [192, 4, 4]);
    assert_eq!(directory.get_rows_with_status("failed"), [17, 67, 117, 167]);
}
