//! Disk and memory grow in proportion to the data. The benchmarks measure time along the same axes.

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv, find_files, get_executable_path};
use serde_json::json;

use crate::run::POST;

fn measure_disk_usage(directory: &TestDirectory, path: &str) -> u64 {
    find_files(&directory.get_path(path)).iter().map(|file| file.metadata().unwrap().len()).sum()
}

/// Text that does not compress.
fn generate_text(seed: usize, length: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..length).map(|_| rng.alphanumeric()).collect()
}

#[test]
fn long_for_each_stores_each_response_once_in_bounded_memory() {
    const ELEMENT_COUNT: usize = 5000;
    const RESPONSE_BYTES: usize = 20_000;
    let api = MockApi::new(|request| Response::from_json(200, json!(generate_text(request.get_id(), RESPONSE_BYTES))));
    let job =
        format!("{POST}method = \"PUT\"\nfor_each = \"range({ELEMENT_COUNT})\"\njson = {{ id = \"{{{{ item }}}}\" }}");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(1));
    let killed = directory.spawn_job();
    api.wait_for_requests(ELEMENT_COUNT / 2);
    killed.kill();
    // The responses alone are 100 MB.
    let mut shell = directory.create_command("sh");
    shell
        .args(["-c", "ulimit -d 90000; exec \"$0\" run job.toml rows.csv --out out"])
        .arg(get_executable_path("paceline"));
    Process::spawn(&mut shell).wait().assert_exit_code(0);

    let outputs = &directory.read_results()[0]["steps"]["send"];
    assert!((0..ELEMENT_COUNT).all(|index| outputs[index]["body"] == generate_text(index, RESPONSE_BYTES)));
    let blobs = find_files(&directory.get_path(".paceline/runs"));
    assert_eq!(blobs.iter().find(|path| path.parent().unwrap().ends_with("spill")), None);
    // One copy is the stored `results.jsonl`.
    assert!(measure_disk_usage(&directory, ".paceline/runs") < (ELEMENT_COUNT * RESPONSE_BYTES) as u64 * 21 / 10);
}

#[test]
fn spilled_outputs_reach_later_steps_columns_and_retry() {
    let mut has_failed = false;
    let api = MockApi::new(move |request| match request.get_id() {
        150 if !std::mem::replace(&mut has_failed, true) => Response::from_status(422),
        id => Response::from_json(200, json!(generate_text(id, 20_000))),
    });
    let job = format!(
        "columns = {{ last = \"steps.send[199].body[:5]\" }}\n{POST}for_each = \"range(200)\"\njson = {{ id = \"{{{{ item }}}}\" }}\n\
         [[steps]]\ntype = \"http\"\nurl = \"API/next/{{{{ steps.send[3].body[:5] }}}}\""
    );
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(1));
    directory.run_job().assert_exit_code(3);
    assert_eq!(directory.read_results()[0]["steps"]["send"][0]["body"], generate_text(0, 20_000));
    directory.run_cli("retry last --out out").assert_exit_code(0);
    assert_eq!(
        (api.get_request_count(), &api.get_requests()[201].path),
        (202, &format!("/next/{}", generate_text(3, 5)))
    );
    assert!(directory.read_file("out/results.csv").contains(&generate_text(199, 5)));
}

#[test]
fn batch_response_is_stored_once_and_every_row_can_read_it() {
    let api = MockApi::new(|request| Response::from_json(200, json!({ "ref": "r1", "echo": request.parse_json() })));
    let job = format!(
        "columns = {{ ref = \"steps.send.body.ref\" }}\n{POST}batch = {{ size = 2000 }}\n\
         [[steps]]\nname = \"next\"\ntype = \"set\"\nvalues = {{ ref = \"{{{{ steps.send.body.ref }}}}\" }}"
    );
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(2000));
    directory.run_job().assert_exit_code(0);
    let results = directory.read_results();
    assert_eq!(results[0]["steps"]["send"]["body"]["echo"].as_array().unwrap().len(), 2000);
    assert_eq!(results[1999]["steps"], json!({ "send": { "same_as_row": 1 }, "next": { "ref": "r1" } }));
    assert_eq!(directory.read_file("out/results.csv").matches(",r1,ok,").count(), 2000);
    assert!(measure_disk_usage(&directory, ".paceline") < 2_000_000);
}

#[test]
fn sparse_json_does_not_get_a_csv_column_for_each_key() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, "[[steps]]\ntype = \"filter\"\nkeep = \"true\"", "");
    directory.write_file("rows.jsonl", (0..4000).map(|index| format!("{{\"k{index}\":1}}\n")).collect::<String>());
    directory.run_cli("run job.toml rows.jsonl --out out").assert_exit_code(0);
    assert!(
        directory
            .read_file("out/results.csv")
            .contains("paceline_input,paceline_status,paceline_error\r\n\"{\"\"k0\"\":1}\",ok,")
    );
    assert!(measure_disk_usage(&directory, ".paceline") < 1_000_000);
}

#[test]
fn delete_shrinks_the_database() {
    let api = MockApi::new(|request| Response::from_json(200, json!(generate_text(request.get_id(), 2000))));
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(1000));
    let get_size = || directory.get_path(".paceline/state.db").metadata().unwrap().len();
    directory.run_job().assert_exit_code(0);
    assert!(get_size() > 200_000);
    directory.run_cli("delete last").assert_exit_code(0);
    assert!(get_size() < 50_000);
}
