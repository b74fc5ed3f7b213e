//! Re-importing a run's CSV outputs as input.

use paceline_tests::emulator::Deployment;
use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv};

use crate::across_runs::{CREATE_AND_CHARGE, CUSTOMERS, create_customer_api};
use crate::aws::get_sorted_ids;
use crate::run::POST;

fn create_api_rejecting_row_two() -> MockApi {
    MockApi::new(|request| Response::from_status(if request.get_id() == 2 { 422 } else { 200 }))
}

#[test]
fn an_ambiguous_number_stays_ambiguous() {
    let api = MockApi::accept_all();
    let directory =
        TestDirectory::with_job(&api, &format!("{POST}json = '{{{{ row.sum | float }}}}'"), "id;sum\n1;1.200\n");
    directory.run_job().assert_exit_code(3);
    directory.run_cli("run job.toml out/failed.csv").assert_exit_code(3);
    directory.run_cli("run job.toml out/results.csv").assert_exit_code(3);
    assert_eq!(api.get_request_count(), 0);
}

#[test]
fn commas_between_semicolons_stay_text() {
    let api = MockApi::new(|request| Response::new(if request.number == 1 { 422 } else { 200 }, "no"));
    let directory =
        TestDirectory::with_job(&api, &format!("input.delimiter = ';'\n{POST}"), "Last, first;Town\nA, B;Bonn\n");
    directory.run_job().assert_exit_code(3);
    directory.run_cli("run job.toml out/failed.csv").assert_exit_code(0);
    assert_eq!(api.get_requests()[1].get_text(), r#"{"Last, first":"A, B","Town":"Bonn"}"#);
}

#[test]
fn reimporting_sent_rows_requires_sent_rows_setting() {
    for (choice, sent) in [("skip", vec![1, 2, 2, 3]), ("keep", vec![1, 1, 2, 2, 3, 3])] {
        let api = create_api_rejecting_row_two();
        let directory =
            TestDirectory::with_job(&api, &format!("input.bad_rows = 'fail'\n{POST}"), &create_numbered_csv(3));
        directory.run_job().assert_exit_code(3);
        directory
            .run_cli("run job.toml out/results.csv")
            .assert_exit_code(2)
            .assert_output_contains("line 2")
            .assert_output_contains("sent_rows");
        directory.write_file("tidied.csv", "id,Paceline Status,Paceline Error\n1,OK,\n");
        directory.run_cli("run job.toml tidied.csv").assert_exit_code(2).assert_output_contains("sent_rows");
        directory.write_file("job.toml", format!("input.sent_rows = '{choice}'\n{}", directory.read_file("job.toml")));
        directory.run_cli("run job.toml out/results.csv --again").assert_exit_code(3);
        assert_eq!(get_sorted_ids(&api, "/"), sent);
    }
}

#[test]
fn reimported_row_repeats_no_step_and_no_element() {
    let api = MockApi::new(|request| Response::from_status(if request.path == "/2" { 422 } else { 200 }));
    let job = "[[steps]]\ntype = 'set'\nvalues.a = 1\n[[steps]]\nname = 'create'\ntype = 'http'\nurl = 'API/'\n\
               [[steps]]\nname = 'tag'\ntype = 'http'\nfor_each = '[1, 2]'\nurl = 'API/{{ item }}'";
    let directory = TestDirectory::with_job(&api, job, &create_numbered_csv(1));
    directory.run_job().assert_exit_code(3);
    directory.run_cli("run job.toml out/failed.csv").assert_exit_code(3);
    assert_eq!(api.get_requests()[3..].iter().map(|request| &request.path).collect::<Vec<_>>(), ["/2"]);
}

#[test]
fn tidied_failed_csv_keeps_its_row_ids_and_an_added_total_is_refused() {
    let api = create_customer_api();
    let directory = TestDirectory::with_job(&api, CREATE_AND_CHARGE, CUSTOMERS);
    directory.run_job().assert_exit_code(3);
    let tidied = directory
        .read_file("out/failed.csv")
        .replace("paceline_row_id", "Paceline Row Id")
        .replace("Bob,n/a", "Rob,20");
    directory.write_file("fixed.csv", format!("{tidied}Total,,20,,\r\n"));
    directory.run_cli("run job.toml fixed.csv").assert_exit_code(2).assert_output_contains("looks like a total");
    directory.write_file("fixed.csv", tidied);
    directory.run_cli("run job.toml fixed.csv").assert_exit_code(0);
    assert_eq!((get_sorted_ids(&api, "/create"), get_sorted_ids(&api, "/charge")), (vec![1, 2, 3], vec![1, 2, 3]));
}

#[test]
fn no_command_writes_its_outputs_over_the_input() {
    let api = create_api_rejecting_row_two();
    let deployment = Deployment::new(TestDirectory::with_job(&api, POST, &create_numbered_csv(2)), &[]);
    let directory = &deployment.directory;
    directory.run_job().assert_exit_code(3);
    directory.write_file("out/failed.csv", directory.read_file("out/failed.csv").replace("name 2", "corrected"));
    for command in ["run", "submit"] {
        deployment
            .run_cli(&format!("{command} job.toml out/failed.csv --out out"))
            .assert_exit_code(2)
            .assert_output_contains("would replace");
    }
    directory.run_cli("run job.toml out/failed.csv").assert_exit_code(3);
    directory.run_cli("retry last --out out").assert_exit_code(2).assert_output_contains("would replace");
    assert_eq!((api.get_request_count(), directory.read_results().len()), (3, 2));
}
