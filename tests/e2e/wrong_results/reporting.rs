//! `check`, the summary, the report and the CSV outputs tell the truth, and keep users' text as text.

use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv};
use serde_json::json;

use crate::run::POST;

#[test]
fn check_lists_a_row_that_would_fail_after_a_response() {
    let api = MockApi::accept_all();
    for (condition, failing_count) in [("row.id != '3'", 1), ("steps.send.body.go", 0)] {
        let step = "type = \"http\"\nurl = \"API/{{ steps.send.body.id | int }}\"\njson = { seats = \"{{ row.Seats | int }}\" }";
        let job = format!("{POST}[[steps]]\nwhen = \"{condition}\"\n{step}");
        let directory = TestDirectory::with_job(&api, &job, "id,Seats\n1,5\n2,five\n3,six\n");
        let preview = directory.run_cli("check job.toml rows.csv --json").parse_json();
        assert_eq!(preview["failing"], failing_count, "{preview:#}");
        assert!(failing_count == 0 || preview["failures"][0].as_str().unwrap().starts_with("row 2, step2"));
    }
}

#[test]
fn check_keeps_a_total_whose_column_is_named_steps() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(
        &api,
        &format!("totals = {{ all = {{ sum = \"row.steps\" }} }}\n{POST}"),
        "steps\n2\n3\n",
    );
    assert_eq!(directory.run_cli("check job.toml rows.csv --json").parse_json()["totals"], json!({ "all": 5 }));
}

#[test]
fn csv_text_used_as_a_number_is_refused_before_any_request() {
    let api = MockApi::accept_all();
    let job = format!("{POST}[[steps]]\ntype = \"filter\"\nkeep = \"row.Qty > 10\"");
    let directory = TestDirectory::with_job(&api, &job, "Qty\n3\n19\n");
    for command in ["check", "run"] {
        directory.run_cli(&format!("{command} job.toml rows.csv")).assert_exit_code(2).assert_output_contains("| int");
    }
    assert_eq!(api.get_request_count(), 0);
}

#[test]
fn omitted_rows_are_counted_with_their_lines() {
    let api = MockApi::accept_all();
    let job = format!("input = {{ total_rows = \"skip\" }}\n{POST}");
    let directory = TestDirectory::with_job(&api, &job, "company,amount\nAcme,1\nBolt,2\nTotal,3\n");
    for command in ["check job.toml rows.csv", "run job.toml rows.csv", "status last"] {
        directory.run_cli(command).assert_exit_code(0).assert_output_contains("1 × total row, at line 4");
        let omitted = &directory.run_cli(&format!("{command} --json")).parse_json()["omitted"];
        assert_eq!(*omitted, json!([{ "reason": "total row", "rows": 1, "lines": [[4, 4]] }]));
    }
}

#[test]
fn cells_stay_text_in_spreadsheets_and_terminals() {
    let api = MockApi::new(|_| Response::new(422, "\u{1b}[31m"));
    let job = format!(
        "totals = {{ names = {{ count_by = \"row.name\" }} }}\n{POST}json = {{ id = \"{{{{ row.id | int }}}}\" }}"
    );
    let rows =
        [json!({ "id": "\u{1b}[2J", "name": "\0=1+1", "\u{1b}]0;": 1 }), json!({ "id": "2", "name": "x;=1+1;y" })];
    let directory = TestDirectory::with_job(&api, &job, "");
    directory.write_file("rows.jsonl", format!("{}\n{}\n", rows[0], rows[1]));
    for command in
        ["check job.toml rows.jsonl", "run job.toml rows.jsonl --dry-run", "run job.toml rows.jsonl --out out"]
    {
        let output = directory.run_cli(command);
        assert!(!(output.stdout + &output.stderr).contains('\u{1b}'), "{command}");
    }
    let failed = directory.read_file("out/failed.csv");
    assert!(failed.contains(",\"'\0=1+1\",") && failed.contains(",\"x;=1+1;y\","), "{failed:?}");
}

#[test]
fn template_error_suggests_a_corrected_job_and_not_a_plain_retry() {
    let api = MockApi::accept_all();
    let directory =
        TestDirectory::with_job(&api, &format!("{POST}json = \"{{{{ row.name | int }}}}\""), &create_numbered_csv(1));
    let summary = directory.run_job().assert_exit_code(3).parse_json();
    let commands: Vec<_> = summary["next"].as_object().unwrap().keys().collect();
    assert_eq!(commands, [&format!("paceline retry {} --job FIXED.toml", summary["run"].as_str().unwrap())]);
}

#[test]
fn summary_and_report_say_what_they_leave_out() {
    let api =
        MockApi::new(|request| Response::from_status([400, 404, 405, 406, 410, 411, 422][request.get_id().min(7) - 1]));
    let directory = TestDirectory::with_job(&api, &format!("{POST}rate = \"50/s\""), &create_numbered_csv(13));
    directory.run_job().assert_exit_code(3).assert_output_contains("and 2 more");
    let report = directory.read_file("out/report.html");
    assert!(report.contains("2 more in results.csv") && report.contains("0 restarts"));
    let average = report.rsplit_once("13 requests, ").unwrap().1.split_once("&#x2f;").unwrap().0;
    assert!(average.parse::<f64>().unwrap() <= 50.0 || report.contains("min on average"), "{average}");
}

#[test]
fn check_does_not_list_a_row_that_a_response_may_filter_out() {
    let api = MockApi::accept_all();
    let filter = "[[steps]]\ntype = \"filter\"\nkeep = \"steps.send.body.is_new\"\n";
    let job = format!("{POST}{filter}[[steps]]\ntype = \"http\"\nurl = \"API/{{{{ row.name | int }}}}\"");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(1));
    assert_eq!(directory.run_cli("check job.toml rows.csv --json").parse_json()["failing"], 0);
}
