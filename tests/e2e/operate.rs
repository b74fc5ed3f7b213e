//! The commands that inspect, preview, control and retry a run.

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv, wait_until};
use serde_json::{Value, json};

use crate::run::{DONE, POST, TWO_STEPS, respond_to_two_steps};

#[test]
fn retry_sends_exactly_the_requests_that_failed() {
    let api = MockApi::new(|request| {
        if request.path.starts_with("/tag") && request.get_id() % 50 == 0 {
            Response::from_status(422)
        } else {
            respond_to_two_steps(request)
        }
    });
    let rerun = "[[done]]\ntype = \"http\"\nurl = \"API/rerun\"\nrerun = true\njson = \"{{ summary.ok }}\"";
    let directory = TestDirectory::with_job(&api, &format!("{TWO_STEPS}{DONE}{rerun}"), &create_numbered_csv(300));
    assert_eq!(directory.run_job().assert_exit_code(3).parse_json()["failed"], 6);
    directory
        .write_file("incompatible.toml", directory.read_file("job.toml").replace("name = \"tag\"", "name = \"other\""));
    directory.run_cli("retry last --job incompatible.toml").assert_exit_code(2).assert_output_contains("does not fit");
    directory.write_file("fixed.toml", directory.read_file("job.toml").replace("/tag/", "/fixed/"));
    let summary = directory.run_cli("retry last --job fixed.toml --out out --json").assert_exit_code(0).parse_json();
    let mut retried_paths: Vec<String> = api.get_requests()[602..].iter().map(|request| request.path.clone()).collect();
    retried_paths.sort();
    assert_eq!(
        retried_paths,
        ["/fixed/1050", "/fixed/1400", "/fixed/1750", "/fixed/2100", "/fixed/350", "/fixed/700", "/rerun"]
    );
    assert_eq!(
        (&summary["ok"], &summary["errors"], directory.get_rows_with_status("ok").len()),
        (&json!(300), &json!({}), 300)
    );
    assert_eq!(
        (directory.read_file("out/failed.csv").lines().count(), api.get_requests_to("/rerun")[1].get_text()),
        (1, "300")
    );
    let get_keys = |path| {
        api.get_requests_to(path)
            .iter()
            .map(|request| request.get_header("idempotency-key").to_owned())
            .collect::<Vec<_>>()
    };
    assert!(
        get_keys("/fixed").iter().all(|key| !get_keys("/tag").contains(key))
            && get_keys("/rerun")[0] != get_keys("/rerun")[1]
    );
}

#[test]
fn rows_in_doubt_are_settled_or_resent_only_on_request() {
    let api = MockApi::new(|request| {
        Response::from_status(if request.path == "/rows" && request.number <= 2 { 502 } else { 200 })
    });
    let directory = TestDirectory::with_job(
        &api,
        &format!("concurrency = 1\n{POST}[[steps]]\ntype = \"http\"\nurl = \"API/later\""),
        &create_numbered_csv(3),
    );
    directory.run_job().assert_exit_code(3);
    directory.run_cli("retry last").assert_exit_code(3).assert_output_contains("nothing for this command");
    directory.run_cli("settle last 3").assert_exit_code(2).assert_output_contains("row 3 is not in doubt");
    directory.run_cli("settle last 1 --out out").assert_exit_code(3);
    assert_eq!(
        (
            directory.get_rows_with_status("in_doubt"),
            api.get_requests_to("/rows").len(),
            api.get_requests_to("/later").len()
        ),
        (vec![2], 3, 2)
    );
    assert_eq!(directory.run_cli("retry last --in-doubt --json").assert_exit_code(0).parse_json()["resent"], 1);
    let sent = api.get_requests_to("/rows");
    assert_eq!((sent.len(), sent[3].get_header("idempotency-key")), (4, sent[1].get_header("idempotency-key")));
}

#[test]
fn another_terminal_can_pause_tune_and_cancel() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, &format!("{POST}rate = \"5/s\""), &create_numbered_csv(100_000));
    let first = directory.spawn_job();
    api.wait_for_requests(2);
    directory.run_cli("delete last").assert_exit_code(2).assert_output_contains("has not ended");
    directory.run_cli("pause last").assert_exit_code(0);
    let paused = first.wait().assert_exit_code(1).parse_json();
    assert_eq!((&paused["state"], &paused["ok"]), (&json!("paused"), &json!(api.get_request_count())));

    let second = directory.spawn_cli(&format!("resume {} --json", &paused["run"].as_str().unwrap()[..5]));
    api.wait_for_requests(api.get_request_count() + 1);
    let watcher = directory.spawn_cli("status last --watch --json");
    directory.run_cli("tune last --rate 500/s --concurrency 4 --chunk-size 200").assert_exit_code(0);
    api.wait_for_requests(1000);
    directory.run_cli("cancel last").assert_exit_code(0);
    let cancelled = second.wait().assert_exit_code(1).parse_json();
    assert_eq!((&cancelled["ok"], cancelled["chunks"].as_u64() > Some(5)), (&json!(api.get_request_count()), true));
    assert_eq!(watcher.wait().assert_exit_code(0).parse_json()["state"], "cancelled");
    assert_eq!(
        directory.run_cli("results last --status ok").assert_exit_code(0).stdout.lines().count(),
        api.get_request_count()
    );
    assert_eq!(
        api.get_requests().iter().map(|request| request.get_id()).collect::<std::collections::BTreeSet<_>>().len(),
        api.get_request_count()
    );
    directory.run_cli("resume last").assert_exit_code(2).assert_output_contains("cancelled");
}

#[test]
fn delete_removes_all_row_data() {
    let api = MockApi::new(|request| Response::from_json(200, request.parse_json()));
    let directory = TestDirectory::with_job(&api, POST, "id,name\n1,very-private\n");
    directory.run_cli("run job.toml rows.csv").assert_exit_code(0);
    directory.run_cli("delete --older-than 1h").assert_exit_code(0).assert_output_contains("No run");
    directory.run_cli("delete --older-than 0s").assert_exit_code(0).assert_output_contains("Deleted");
    assert_eq!(directory.run_cli("list --json").parse_json(), json!([]));
    Process::spawn(directory.create_command("grep").args(["-r", "very-private", ".paceline"]))
        .wait()
        .assert_exit_code(1);
}

#[test]
fn failed_csv_guards_formulas_and_round_trips_as_input() {
    let cells = ["=cmd|' /C calc'!A0", "+4400", "-1.5", "@x", "'=quoted", "00731", "Zoë, \"Q\"\nline", "-2+3", "\tx"];
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(["id", "=name"]).unwrap();
    cells.iter().zip(1..).for_each(|(cell, id)| csv.write_record([&id.to_string(), *cell]).unwrap());
    let api = MockApi::new(move |request| {
        Response::from_json(if request.number <= cells.len() { 400 } else { 200 }, json!("=evil()"))
    });
    let job = format!("concurrency = 1\ncolumns = {{ answer = \"steps.send.body\" }}\n{POST}");
    let directory = TestDirectory::with_job(&api, &job, &String::from_utf8(csv.into_inner().unwrap()).unwrap());
    directory.run_job().assert_exit_code(3);
    directory.run_cli("run job.toml out/failed.csv --out again").assert_exit_code(0);
    for file in ["out/failed.csv", "out/results.csv", "again/results.csv"] {
        let text = directory.read_file(file);
        let records = csv::ReaderBuilder::new()
            .has_headers(false)
            .from_reader(text.strip_prefix('\u{feff}').unwrap().as_bytes())
            .into_records();
        assert!(
            records.flatten().all(|record| record
                .iter()
                .all(|cell| cell == "-1.5" || !cell.starts_with(['=', '+', '-', '@', '\t']))),
            "{text}"
        );
    }
    assert!(directory.read_file("again/results.csv").contains("00731,'=evil(),ok,"));
    let bodies: Vec<Value> = api.get_requests().iter().map(|request| request.parse_json()).collect();
    assert_eq!(bodies[..cells.len()], bodies[cells.len()..]);
}

#[test]
fn the_report_escapes_data_and_does_not_grow_with_the_rows() {
    let api =
        MockApi::new(|request| Response::new(400 + request.get_id() as u16 % 2 * 22, "<script>alert(1)</script>"));
    let csv = create_numbered_csv(3000).replace("name ", "<img src=x onerror=alert(1)>");
    let directory = TestDirectory::with_job(&api, &format!("key = \"name\"\nmax_streak = 0\n{POST}"), &csv);
    directory.run_job().assert_exit_code(3);
    let report = directory.read_file("out/report.html");
    assert!(
        report.contains("&lt;script&gt;") && report.contains("&lt;img") && report.contains("send: HTTP 422 (1500)")
    );
    assert!(!report.contains("<script") && !report.contains("<img") && report.len() < 30_000);
}

#[test]
fn terminal_output_matches_the_snapshot() {
    let api = MockApi::new(|request| {
        if request.get_id() == 3 {
            Response::from_json(422, json!({ "error": "taken" }))
        } else {
            respond_to_two_steps(request)
        }
    });
    let steps = TWO_STEPS.replace("url = \"API/create\"", "url = \"API/create\"\nrate = \"100/s\"\nheaders = { X-Key = \"{{ secret('KEY') }}\" }\njson = { id = \"{{ row.id | int }}\" }");
    let job = format!("key = \"name\"\ntotals = {{ ids = {{ sum = \"row.id\" }} }}\n{steps}{DONE}")
        .replace("[[done]]\n", "[[done]]\nwhen = \"false\"\n");
    let directory = TestDirectory::with_job(&api, &job, &(create_numbered_csv(4) + "five,name 4\n"))
        .with_env("KEY", "hush-hush")
        .with_env("TZ", "UTC");
    let mut transcript = String::new();
    let commands = [
        "--help",
        "init rows.csv --job new.toml",
        "check new.toml rows.csv",
        "check job.toml rows.csv",
        "run job.toml rows.csv --dry-run --limit 1",
        "list",
        "run job.toml rows.csv --limit 2 --out out",
        "list",
        "run job.toml rows.csv --out out",
        "status last",
        "results last --status failed",
        "results last --csv",
    ];
    for command in commands {
        let output = directory.run_cli(command);
        transcript +=
            &format!("$ paceline {command}\n{}{}[exit {}]\n\n", output.stderr, output.stdout, output.code.unwrap());
        assert!(api.get_request_count() == 0 || transcript.contains("--limit 2"), "`{command}` had an effect");
    }
    let filters = [
        (r"\b[0-9a-f]{12}\b", "0123456789ab"),
        (r"127\.0\.0\.1:\d+", "HOST"),
        (r"after [\d.]+m?s", "after 1s"),
        (r"[A-Z][a-z]{2} \d\d \d\d:\d\d", "Jan 01 00:00"),
        (r"(?m)^(\d+/\d+ rows|reading|writing the).*\n", ""),
        (r"[\r\u{feff}]", ""),
    ];
    insta::with_settings!({ filters => filters.to_vec() }, { insta::assert_snapshot!(transcript) });
}

#[test]
fn every_command_has_help_with_an_example() {
    let directory = TestDirectory::new();
    let help = directory.run_cli("--help").stdout;
    let commands = help.split("Commands:\n").nth(1).unwrap().lines().map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        directory
            .run_cli(&format!("{command} --help"))
            .assert_exit_code(0)
            .assert_output_contains(&format!("paceline {command}"))
            .assert_output_contains("Example")
            .assert_output_contains("--json");
    }
    directory.run_cli("completions bash").assert_exit_code(0).assert_output_contains("--in-doubt");
}

#[test]
fn killed_run_exports_partial_results() {
    let api = MockApi::new(|request| {
        Response::from_status(200).with_delay_millis(if request.get_id() == 4 { 60_000 } else { 0 })
    });
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(5));
    let process = directory.spawn_job();
    wait_until("four rows are recorded", || {
        api.get_request_count() == 5 && directory.run_cli("status last --json").parse_json()["ok"] == 4
    });
    process.kill();
    directory.run_cli("results last --out out").assert_exit_code(0).assert_output_contains("interrupted");
    assert_eq!(
        (directory.get_rows_with_status("ok"), directory.get_rows_with_status("pending")),
        (vec![1, 2, 3, 5], vec![4])
    );
    directory.run_cli("cancel last").assert_exit_code(0);
    directory.run_cli("results last --out out").assert_exit_code(0);
    assert_eq!(directory.get_rows_with_status("in_doubt"), [4]);
}

#[test]
fn a_batch_in_doubt_is_resent_whole_even_in_smaller_chunks() {
    let api = MockApi::new(|request| Response::from_status(if request.number == 1 { 502 } else { 200 }));
    let directory = TestDirectory::with_job(&api, &format!("{POST}batch = {{ size = 5 }}"), &create_numbered_csv(5));
    directory.run_job().assert_exit_code(3);
    directory.write_file("job.toml", format!("chunk = {{ size = 2 }}\n{}", directory.read_file("job.toml")));
    directory.run_cli("retry last --in-doubt --job job.toml").assert_exit_code(0);
    let sent: Vec<_> = api
        .get_requests()
        .iter()
        .map(|request| (request.get_header("idempotency-key").to_owned(), request.parse_json()))
        .collect();
    assert_eq!((sent.len(), &sent[0]), (2, &sent[1]));
}

#[test]
fn a_trial_that_halts_is_resumed_as_a_trial() {
    let api = MockApi::new(|request| Response::from_status(if request.number == 1 { 401 } else { 200 }));
    let directory = TestDirectory::with_job(&api, &format!("concurrency = 1\n{POST}"), &create_numbered_csv(10));
    directory.run_cli("run job.toml rows.csv --limit 2").assert_exit_code(1);
    assert_eq!(directory.run_cli("resume last --json").assert_exit_code(0).parse_json()["ok"], 2);
    assert_eq!(directory.run_cli("resume last --json").assert_exit_code(0).parse_json()["ok"], 10);
}

#[test]
fn a_settled_row_can_be_given_the_output_that_later_steps_need() {
    let api = MockApi::new(
        |request| if request.number == 1 { Response::close_connection() } else { Response::from_status(200) },
    );
    let directory = TestDirectory::with_job(&api, crate::aws::STEPS, &create_numbered_csv(1));
    directory.run_job().assert_exit_code(3);
    directory.run_cli(r#"settle last 1 --output {"body":{"ref":123456789012345678901234}}"#).assert_exit_code(0);
    assert_eq!(
        (api.get_requests_to("/create").len(), api.get_requests_to("/tag/123456789012345678901234").len()),
        (1, 1)
    );
}
