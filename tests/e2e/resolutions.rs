//! Finding rows with `search`, and resolving doubts through `in_doubt.csv`.

use paceline_tests::emulator::Deployment;
use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv};
use serde_json::{Value, json};

use crate::across_runs::{CREATE_AND_CHARGE, CUSTOMERS, create_customer_api, get_run_id, list_requests_after};

#[test]
fn settle_from_applies_each_rows_resolution_and_output() {
    let api = MockApi::new(|request| match request.number {
        1..=3 => Response::close_connection(),
        _ => Response::from_json(200, json!({ "customer": "resent" })),
    });
    let csv = create_numbered_csv(3).replace("name\n", "name,amount\n").replace("name ", "Zoë,");
    let deployment = Deployment::new(TestDirectory::with_job(&api, CREATE_AND_CHARGE, &csv), &[]);
    let directory = &deployment.directory;
    let run_id = get_run_id(deployment.run_cli("run job.toml rows.csv --out out --json").assert_exit_code(3));
    let in_doubt = directory.read_file("out/in_doubt.csv");
    let resolve = |csv: &str, row: u32, cells: &str| {
        csv.replace(&format!("{run_id}-{row},,,"), &format!("{run_id}-{row},{cells},"))
    };
    for (edited, message) in [
        (in_doubt.clone(), "resolves no row"),
        (resolve(&in_doubt, 1, "maybe,"), "`maybe` is not a resolution"),
        (resolve(&in_doubt, 1, "applied,{"), "is not JSON"),
        (resolve(&in_doubt, 1, "applied,").replace(&run_id, "0123456789ab"), "a row of run 0123456789ab"),
        (csv, "no column `paceline_row_id`"),
    ] {
        directory.write_file("edited.csv", edited);
        deployment.run_cli("settle last --from edited.csv").assert_exit_code(2).assert_output_contains(message);
    }
    let edited = resolve(&in_doubt, 1, r#" Applied,"{""body"": {""customer"": ""found""}}""#);
    directory.write_file("edited.csv", resolve(&edited, 3, "not applied,"));
    deployment.run_cli("settle last --from edited.csv --out out").assert_exit_code(3);
    let expected = [
        r#"POST /charge/found {"id":"1","amount":1}"#,
        r#"POST /charge/resent {"id":"3","amount":3}"#,
        r#"POST /create {"id":"3","name":"Zoë"}"#,
    ];
    assert_eq!(list_requests_after(&api, 3), expected);
    assert_eq!(
        (directory.get_rows_with_status("in_doubt"), directory.read_file("out/in_doubt.csv").lines().count()),
        (vec![2], 2)
    );
    deployment.run_cli("settle last --from edited.csv").assert_exit_code(2).assert_output_contains("not in doubt");
}

#[test]
fn search_shows_a_rows_steps_in_every_run() {
    let api = create_customer_api();
    let directory = TestDirectory::with_job(&api, CREATE_AND_CHARGE, CUSTOMERS);
    directory.run_job().assert_exit_code(3);
    directory.write_file("rows.csv", CUSTOMERS.replace("n/a", "20"));
    directory.run_cli("run job.toml rows.csv --incremental").assert_exit_code(0);
    let output = directory.run_cli("search BOB --json").assert_exit_code(0);
    let hits: Vec<Value> = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let summarize =
        |hit: &Value| json!([hit["row"], hit["status"], hit["steps"][0]["outcome"], hit["steps"][1]["outcome"]]);
    assert_eq!(
        hits.iter().map(summarize).collect::<Value>(),
        json!([[2, "ok", "reused", "ok"], [2, "failed", "ok", "failed"]])
    );
    assert!(hits[0]["steps"][0]["sent"].is_string() && hits[0]["steps"][0]["sent"] == hits[1]["steps"][0]["sent"]);
    directory.run_cli("search Ann").assert_output_contains("charge: ok, 1 attempt, sent at 20");
    directory.run_cli("search Ann --job other").assert_exit_code(0).assert_output_contains("No row");
}
