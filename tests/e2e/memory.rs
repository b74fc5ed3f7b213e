//! `remember` across failures, kills and overlapping runs.

use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv};

use crate::across_runs::{
    CREATE_AND_CHARGE, CUSTOMERS, assert_rows_sent_once, create_customer_api, get_run_id, kill_run_at_row_four,
};
use crate::aws::get_sorted_ids;
use crate::run::POST;

const REMEMBER: &str = "key = 'id'\nremember = true\n[[steps]]\ntype = 'filter'\nkeep = 'not previous'\n";

#[test]
fn half_done_key_resumes_from_its_failed_step() {
    let api = create_customer_api();
    let directory = TestDirectory::with_job(&api, &format!("repeat = true\n{REMEMBER}{CREATE_AND_CHARGE}"), CUSTOMERS);
    directory.run_job().assert_exit_code(3);
    directory.write_file("rows.csv", CUSTOMERS.replace("n/a", "20"));
    for expected in [vec![2], vec![]] {
        directory.run_job().assert_exit_code(0);
        assert_eq!(directory.get_rows_with_status("ok"), expected);
    }
    assert_eq!((get_sorted_ids(&api, "/create"), get_sorted_ids(&api, "/charge")), (vec![1, 2, 3], vec![1, 2, 3]));
}

#[test]
fn half_done_key_survives_a_run_that_skips_it() {
    let api = create_customer_api();
    let job = format!(
        "repeat = true\n{}{CREATE_AND_CHARGE}",
        REMEMBER.replace("not previous", "row.amount and not previous")
    );
    let directory = TestDirectory::with_job(&api, &job, "");
    for (amount, exit_code) in [("n/a", 3), ("", 0), ("", 0), ("20", 0)] {
        directory.write_file("rows.csv", CUSTOMERS.replace("n/a", amount));
        directory.run_job().assert_exit_code(exit_code);
    }
    assert_eq!((get_sorted_ids(&api, "/create"), get_sorted_ids(&api, "/charge")), (vec![1, 2, 3], vec![1, 2, 3]));
}

#[test]
fn keys_and_doubts_survive_a_kill_a_cancel_and_again() {
    let (api, directory, run_id) = kill_run_at_row_four(&format!("{REMEMBER}{POST}"));
    directory.run_cli(&format!("cancel {run_id}")).assert_exit_code(0);
    for row_count in [11, 12] {
        directory.write_file("rows.csv", create_numbered_csv(row_count));
        directory.run_cli("run job.toml rows.csv --again --out out").assert_exit_code(3);
        assert_rows_sent_once(&api, &directory, row_count);
    }
}

#[test]
fn repeated_key_in_doubt_is_held_until_it_is_settled() {
    let api = MockApi::new(
        |request| if request.number == 1 { Response::close_connection() } else { Response::from_status(200) },
    );
    let directory = TestDirectory::with_job(&api, &format!("repeat = true\n{REMEMBER}{POST}"), "id\n1\n");
    directory.run_job().assert_exit_code(3);
    directory.write_file("rows.csv", "id\n1\n2\n1\n");
    for _ in 0..2 {
        directory.run_job().assert_exit_code(3);
        assert_eq!(
            (directory.get_rows_with_status("in_doubt"), directory.get_rows_with_status("failed")),
            (vec![1], vec![3])
        );
    }
    for (command, exit_code) in [("retry", 3), ("settle", 3), ("retry", 0)] {
        directory.run_cli(&format!("{command} last")).assert_exit_code(exit_code);
    }
    directory.run_job().assert_exit_code(0);
    assert_eq!(get_sorted_ids(&api, "/"), [1, 2]);
}

#[test]
fn resumed_run_skips_the_keys_that_a_later_run_created() {
    let api =
        MockApi::new(|request| Response::from_status(if request.get_header("token") == "valid" { 200 } else { 401 }));
    let job = format!("{REMEMBER}{POST}headers.token = \"{{{{ secret('TOKEN') }}}}\"");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(200)).with_env("TOKEN", "expired");
    let halted_id = get_run_id(directory.run_job().assert_exit_code(1));
    let (directory, rejected_count) = (directory.with_env("TOKEN", "valid"), api.get_request_count());
    directory.write_file("other.csv", create_numbered_csv(150));
    directory.run_cli("run job.toml other.csv").assert_exit_code(0);
    directory.run_cli(&format!("resume {halted_id} --out out")).assert_exit_code(0);
    let mut ids: Vec<usize> = api.get_requests()[rejected_count..].iter().map(|request| request.get_id()).collect();
    ids.sort();
    assert_eq!((ids, directory.get_rows_with_status("ok")), (Vec::from_iter(1..=200), Vec::from_iter(151..=200)));
}

#[test]
fn memory_of_another_job_file_or_destination_is_refused_unless_it_has_moved() {
    let (staging, production) = (MockApi::accept_all(), MockApi::accept_all());
    let job =
        format!("repeat = true\nvars.url = '{}'\n{REMEMBER}{}", staging.url, POST.replace("API", "{{ vars.url }}"));
    let directory = TestDirectory::with_job(&staging, "", &create_numbered_csv(2));
    ["crm/sync.toml", "billing/sync.toml"].iter().for_each(|path| directory.write_file(path, &job));
    directory.run_cli("run crm/sync.toml rows.csv").assert_exit_code(0);
    for arguments in ["billing/sync.toml".to_owned(), format!("crm/sync.toml --var url={}", production.url)] {
        directory.run_cli(&format!("run {arguments} rows.csv")).assert_exit_code(2).assert_output_contains("`name`");
    }
    directory.run_cli("run billing/sync.toml rows.csv --moved").assert_exit_code(0);
    directory.run_cli("delete last").assert_exit_code(0).assert_output_contains("still remembers the keys");
    directory.run_cli("run billing/sync.toml rows.csv").assert_exit_code(0);
    assert_eq!((staging.get_request_count(), production.get_request_count()), (2, 0));
}
