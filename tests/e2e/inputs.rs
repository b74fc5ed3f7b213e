//! Input files through the CLI. `shared/sources/tests` covers each format in detail.

use std::fs::{self, File};

use paceline_tests::{
    MockApi, Process, Response, TestDirectory, create_numbered_csv, get_executable_path, get_workspace_root,
};
use serde_json::json;

const POST: &str = "concurrency = 1\n[[steps]]\ntype = 'http'\nurl = 'API/rows'\n";

fn get_request_bodies(api: &MockApi) -> Vec<String> {
    api.get_requests().iter().map(|request| request.get_text().to_owned()).collect()
}

#[test]
fn a_spreadsheets_export_arrives_unchanged() {
    let api = MockApi::accept_all();
    let job = "[[steps]]\ntype = 'http'\nurl = 'API/zips/{{ row.zip }}'";
    let csv = "\u{FEFF}Customers;;\r\n;;\r\n\" ZIP \";Note;\r\n00731;\"one\r\ntwo\";\r\n;;\r\n+4400;1.50;";
    let directory = TestDirectory::with_job(&api, job, csv);
    assert_eq!(directory.run_job().assert_exit_code(0).parse_json()["rows"], 2);
    assert_eq!(api.get_requests_to("/zips/00731")[0].parse_json(), json!({ "ZIP": "00731", "Note": "one\r\ntwo" }));
    assert_eq!(api.get_requests_to("/zips/%2B4400")[0].parse_json(), json!({ "ZIP": "+4400", "Note": "1.50" }));
}

#[test]
fn stdin_format_is_detected_from_content() {
    let fixture = |name: &str| fs::read(get_workspace_root().join("shared/sources/tests/fixtures").join(name)).unwrap();
    for (content, sent) in [
        (b"id\tname\n007\tAnn\n".to_vec(), r#"{"id":"007","name":"Ann"}"#),
        (b"{\"id\":18446744073709551617}\n".to_vec(), r#"{"id":18446744073709551617}"#),
        (
            fixture("values-1904.xlsx"),
            r#""day":"2021-01-01","moment":"2021-01-01T13:45:30","time":"09:30:00","number":44197,"#,
        ),
        (fixture("values.parquet"), r#"{"id":18446744073709551615,"zip":"00731","price":-0.50,"#),
    ] {
        let api = MockApi::accept_all();
        let directory = TestDirectory::with_job(&api, POST, "").with_env("TZ", "Pacific/Auckland");
        directory.write_file("piped", content);
        let mut command = directory.create_command(get_executable_path("paceline"));
        command.args(["run", "job.toml", "-"]).stdin(File::open(directory.get_path("piped")).unwrap());
        Process::spawn(&mut command).wait().assert_exit_code(0);
        assert!(get_request_bodies(&api)[0].contains(sent), "{:?}", get_request_bodies(&api));
    }
}

#[test]
fn error_at_end_of_file_sends_nothing() {
    let api = MockApi::accept_all();
    let valid = create_numbered_csv(20_000);
    for (name, content, message) in [
        ("quote.csv", format!("{valid}1,\"Ann\n2,Bo\n"), "quote.csv, line 20002: a quote opens here"),
        ("wide.csv", format!("{valid}1,Smith, Jo\n"), "wide.csv, line 20002: this row has 3 cells"),
        ("cut.jsonl", "{\"id\":1}\n".repeat(20_000) + "{\"id\":", "cut.jsonl, line 20001"),
    ] {
        let directory = TestDirectory::with_job(&api, POST, "");
        directory.write_file(name, content);
        directory.run_cli(&format!("run job.toml {name}")).assert_exit_code(2).assert_output_contains(message);
    }
    TestDirectory::with_job(&api, POST, "")
        .run_cli("run job.toml none.csv")
        .assert_exit_code(2)
        .assert_output_contains("there is no file none.csv");
    assert_eq!(api.get_request_count(), 0);
}

#[test]
fn header_alone_is_a_run_of_no_rows() {
    let api = MockApi::accept_all();
    for csv in ["id,name", "id,name\n"] {
        assert_eq!(TestDirectory::with_job(&api, POST, csv).run_job().assert_exit_code(0).parse_json()["rows"], 0);
    }
    assert_eq!(api.get_request_count(), 0);
}

#[test]
fn a_row_with_too_many_cells_can_fail_alone() {
    let api = MockApi::accept_all();
    let job = format!("{POST}[input]\nbad_rows = 'fail'");
    let directory = TestDirectory::with_job(&api, &job, "id,name\n1,Ann\n2,Smith, Jo\n3,Cy\n");
    directory.run_job().assert_exit_code(3);
    assert_eq!((directory.get_rows_with_status("failed"), api.get_request_count()), (vec![2], 2));
    assert_eq!(directory.read_results()[1]["input"], json!({ "id": "2", "name": "Smith", "extra_3": " Jo" }));
    assert!(directory.read_file("out/failed.csv").contains(" Jo"));
}

#[test]
fn reimported_failed_csv_keeps_values() {
    let api = MockApi::new(|request| Response::from_status(if request.number <= 2 { 422 } else { 200 }));
    let job = format!("{POST}[input]\ndelimiter = ';'\nheader_row = 2");
    let directory = TestDirectory::with_job(&api, &job, "Title\nphone;@note\n+4400;'=1, \"two\"\n007;'tis\n");
    directory.run_job().assert_exit_code(3);
    directory.run_cli("run job.toml out/failed.csv --out again").assert_exit_code(0);
    let bodies = get_request_bodies(&api);
    assert_eq!(bodies[0], r#"{"phone":"+4400","@note":"'=1, \"two\""}"#);
    assert_eq!(bodies[..2], bodies[2..]);
}

#[test]
fn ambiguous_decimal_separator_fails_row() {
    let (api, csv) = (MockApi::accept_all(), "id;sum\n1;1.200\n2;0.125\n3;950\nSumme;2.150\n");
    let job = |filter: &str| {
        let top = "input.total_rows = 'skip'\ntotals.all.sum = 'row.sum'";
        format!("{top}\n[[steps]]\ntype = 'http'\nurl = 'API/'\njson = \"{{{{ row.sum | {filter} }}}}\"")
    };
    let unstated = TestDirectory::with_job(&api, &job("float"), csv);
    assert_eq!(unstated.run_job().assert_exit_code(3).parse_json()["rows"], 3);
    assert!(unstated.read_results()[0]["error"]["message"].as_str().unwrap().contains("float(decimal=',')"));
    assert_eq!(unstated.get_rows_with_status("ok"), [2, 3]);
    let summary =
        TestDirectory::with_job(&api, &job("float(decimal='.')"), csv).run_job().assert_exit_code(0).parse_json();
    assert!(summary["totals"]["all"]["error"].as_str().unwrap().contains("`1.200`"));
    TestDirectory::with_job(&api, &job("float"), &csv.replace(';', ",")).run_job().assert_exit_code(0);
}

#[test]
fn init_takes_an_encoding_and_a_job_may_name_an_accented_column() {
    let (api, directory) = (MockApi::accept_all(), TestDirectory::new());
    directory.write_file("rows.csv", b"Stra\xDFe\nK\xF6ln\n");
    directory.write_file("sums.csv", "id,sum\n1,2\nTotal,2\n");
    directory.run_cli("init sums.csv --job sums.toml").assert_exit_code(0);
    directory.run_cli("init rows.csv").assert_exit_code(2).assert_output_contains("--encoding windows-1252");
    directory.run_cli("init rows.csv --encoding windows-1252").assert_exit_code(0);
    let job = directory.read_file("job.toml").replace("https://api.example.com", &api.url);
    directory.write_file("job.toml", job.replace("row['Straße']", "row.Straße"));
    directory.run_job().assert_exit_code(0);
    assert_eq!(get_request_bodies(&api), [r#"{"Straße":"Köln"}"#]);
}
