//! No command deletes or overwrites a file that a user wrote or edited.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::run::POST;

/// The paths of the files under `path`, sorted.
fn list_files(directory: &TestDirectory, path: &str) -> Vec<String> {
    let output = Process::spawn(directory.create_command("find").args([path, "-type", "f"])).wait();
    let mut paths: Vec<String> = output.stdout.lines().map(str::to_owned).collect();
    paths.sort();
    paths
}

fn create_api_that_rejects_row_2() -> MockApi {
    MockApi::new(|request| Response::from_status(if request.parse_json()["id"] == "2" { 422 } else { 200 }))
}

fn build_save_job(root: &str, settings: &str) -> String {
    format!("concurrency = 1\n{POST}root = \"{root}\"\nsave = \"{{{{ row.file }}}}\"\n{settings}")
}

#[test]
fn delete_rejects_paths_and_unknown_names() {
    let api = MockApi::new(|_| Response::from_json(200, json!("x".repeat(40_000))));
    let job = format!("key = \"id\"\nremember = true\n{POST}when = \"not previous\"");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(2));
    directory.run_job().assert_exit_code(0);
    let files = list_files(&directory, ".");
    for name in ["../..", "..", "", ".", "job/..", "/"] {
        directory.run_cli(&format!("delete --memory={name}")).assert_exit_code(2);
        directory.run_cli(&format!("delete {name}")).assert_exit_code(2);
    }
    directory.run_cli("delete --memory jbo").assert_exit_code(2).assert_output_contains("no memory of a job named");
    assert_eq!(list_files(&directory, "."), files);
    directory.run_cli("run job.toml rows.csv --again").assert_exit_code(0);
    assert_eq!(api.get_request_count(), 2);

    directory.run_cli("delete --memory job").assert_exit_code(0);
    directory.run_cli("run job.toml rows.csv --again").assert_exit_code(0);
    assert_eq!(api.get_request_count(), 4);
}

#[test]
fn edited_outputs_are_kept_under_another_name() {
    let api = create_api_that_rejects_row_2();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(3));
    directory.run_job().assert_exit_code(3);
    let original = directory.read_file("out/results.csv");
    let commands = ["run job.toml rows.csv --out out", "retry last --out out", "results last --out out"];
    for (number, command) in (1..).zip(commands) {
        for file in ["results", "failed"] {
            directory.write_file(&format!("out/{file}.csv"), format!("{file} edit {number}"));
        }
        directory.run_cli(command).assert_output_contains(&format!("kept as out/failed.edited-{number}.csv"));
        for file in ["results", "failed"] {
            assert_eq!(
                directory.read_file(&format!("out/{file}.edited-{number}.csv")),
                format!("{file} edit {number}")
            );
        }
        assert_eq!(directory.read_file("out/results.csv"), original);
    }
    let files = list_files(&directory, "out");
    directory.run_job().assert_exit_code(3);
    assert_eq!(list_files(&directory, "out"), files, "an unedited output was kept");
}

#[test]
fn output_edited_in_the_state_directory_survives_retry_and_delete() {
    let api = create_api_that_rejects_row_2();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(3));
    let summary = directory.run_cli("run job.toml rows.csv --json").assert_exit_code(3).parse_json();
    let output_directory = summary["results"].as_str().unwrap();
    directory.write_file(&format!("{output_directory}/failed.csv"), "first edit");
    directory.run_cli("results last --out out").assert_exit_code(0);
    assert!(directory.read_file("out/failed.csv").contains("name 2"));
    directory.run_cli("retry last").assert_exit_code(3).assert_output_contains("failed.edited-1.csv");
    directory.write_file(&format!("{output_directory}/results.csv"), "second edit");
    directory.run_cli("delete last").assert_exit_code(0).assert_output_contains("it was kept");
    let contents: Vec<_> =
        list_files(&directory, ".paceline/runs").iter().map(|path| directory.read_file(path)).collect();
    assert_eq!(contents, ["first edit", "second edit"]);
}

#[test]
fn outputs_never_replace_the_input() {
    let api = create_api_that_rejects_row_2();
    let directory = TestDirectory::with_job(&api, POST, "");
    directory.write_file("results.csv", create_numbered_csv(3));
    directory.run_cli("run job.toml results.csv").assert_exit_code(3);
    for command in ["results last --status failed", "results last", "retry last", "run job.toml results.csv"] {
        directory.run_cli(&format!("{command} --out .")).assert_exit_code(2).assert_output_contains("would replace");
    }
    assert_eq!((directory.read_file("results.csv"), api.get_request_count()), (create_numbered_csv(3), 3));
}

#[test]
fn rejected_response_does_not_replace_a_saved_file() {
    let api = MockApi::new(|request| {
        Response::new(200, format!("version {}", request.number)).with_header("x-valid", request.number != 2)
    });
    let job = build_save_job("files", "ok_if = \"reply.headers['x-valid'] == 'true'\"");
    let directory = TestDirectory::with_job(&api, &job, "file\na.txt\n");
    fs::create_dir(directory.get_path("files")).unwrap();
    for (exit_code, content) in [(0, "version 1"), (3, "version 1"), (0, "version 3")] {
        directory.run_cli("run job.toml rows.csv --again").assert_exit_code(exit_code);
        assert_eq!(directory.read_file("files/a.txt"), content);
    }
    directory.write_file("files/a.txt", "edited");
    directory.run_cli("run job.toml rows.csv --again").assert_exit_code(3);
    assert_eq!((directory.read_file("files/a.txt"), list_files(&directory, "files").len()), ("edited".into(), 1));
}

#[test]
fn save_cannot_replace_the_state_the_job_or_the_input() {
    let api = MockApi::new(|_| Response::new(200, "response"));
    let csv = "file\n.paceline/state.db\n.paceline/new\njob.toml\nrows.csv\nnew.txt\n";
    let directory = TestDirectory::with_job(&api, &build_save_job(".", ""), csv);
    let job = directory.read_file("job.toml");
    directory.run_job().assert_exit_code(3);
    assert_eq!(directory.get_rows_with_status("failed"), [1, 2, 3, 4]);
    assert_eq!(["job.toml", "rows.csv", "new.txt"].map(|name| directory.read_file(name)), [&job, csv, "response"]);
    directory.run_cli("status last").assert_exit_code(0);
}

#[test]
fn second_row_that_saves_to_one_name_fails_and_names_the_first() {
    let api = MockApi::new(|request| Response::new(200, format!("response {}", request.number)));
    let directory = TestDirectory::with_job(&api, &build_save_job(".", ""), "file\na.txt\nb.txt\na.txt\n");
    directory.run_job().assert_exit_code(3);
    assert_eq!(
        (directory.get_rows_with_status("failed"), directory.read_file("a.txt")),
        (vec![3], "response 1".into())
    );
    let error = directory.read_results()[2]["error"].to_string();
    assert!(error.contains("row 1"), "{error}");
}

#[test]
fn state_in_an_existing_directory_is_private_and_ignored_by_git() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(1));
    directory.write_file("shared/notes.txt", "notes");
    fs::create_dir(directory.get_path("empty")).unwrap();
    let run_git = |arguments: &str| Process::spawn(directory.create_command("git").args(arguments.split(' '))).wait();
    run_git("init").assert_exit_code(0);
    for state in ["shared", "empty"] {
        directory.run_cli(&format!("run job.toml rows.csv --state {state}")).assert_exit_code(0);
        for entry in ["state.db", "runs"] {
            let mode = fs::metadata(directory.get_path(state).join(entry)).unwrap().permissions().mode();
            assert_eq!(mode & 0o077, 0, "{state}/{entry}");
        }
    }
    let untracked = run_git("ls-files --others --exclude-standard shared empty").stdout;
    assert_eq!(untracked, "shared/notes.txt\n");
}

#[test]
fn delete_is_rejected_during_retry() {
    let api = MockApi::new(|request| match request.number {
        1 => Response::from_status(422),
        _ => Response::from_status(200).with_delay_millis(600_000),
    });
    let directory = TestDirectory::with_job(&api, &format!("{POST}timeout = \"10min\""), &create_numbered_csv(1));
    directory.run_job().assert_exit_code(3);
    let mut retry = directory.spawn_cli("retry last");
    api.wait_for_requests(2);
    directory.run_cli("delete last").assert_exit_code(2);
    assert_eq!(directory.run_cli("status last --json").parse_json()["state"], "running");
    assert!(!retry.has_exited());
}

#[test]
fn delete_needs_the_runs_lock() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(1));
    let run_id = directory.run_job().assert_exit_code(0).parse_json()["run"].as_str().unwrap().parse().unwrap();
    let state = paceline_local::StateDirectory::open(directory.get_path(".paceline")).unwrap();
    let lock = state.try_lock_run(run_id).unwrap().unwrap();
    directory.run_cli("delete last").assert_exit_code(2).assert_output_contains("another process");
    drop(lock);
    directory.run_cli("delete last").assert_exit_code(0);
}

#[test]
fn interrupted_delete_shows_as_deleting_and_can_be_completed() {
    let api = MockApi::accept_all();
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(3));
    let output_directory = directory.run_cli("run job.toml rows.csv --json").parse_json()["results"].clone();
    // Reading a FIFO blocks, which holds `delete` in the middle of the run's blobs.
    let manifest = directory.get_path(output_directory.as_str().unwrap()).join(".paceline-outputs.json");
    let manifest_content = fs::read(&manifest).unwrap();
    fs::remove_file(&manifest).unwrap();
    Process::spawn(directory.create_command("mkfifo").arg(&manifest)).wait().assert_exit_code(0);
    let delete = directory.spawn_cli("delete last");
    wait_until("the run is marked", || directory.run_cli("list --json").parse_json()[0]["state"] == "deleting");
    delete.send_signal(Signal::TERM);
    assert_ne!(delete.wait().code, Some(0));
    fs::remove_file(&manifest).and_then(|()| fs::write(&manifest, manifest_content)).unwrap();

    assert_eq!(directory.run_cli("status last --json").parse_json()["state"], "deleting");
    for command in ["results last", "retry last", "resume last"] {
        directory.run_cli(command).assert_exit_code(2).assert_output_contains("paceline delete");
    }
    directory.run_cli("delete last").assert_exit_code(0);
    assert_eq!((list_files(&directory, ".paceline/runs"), api.get_request_count()), (vec![], 3));
}

#[test]
fn kill_during_save_leaves_no_temporary_file() {
    use std::io::{Read, Write};
    let (sender, receiver) = std::sync::mpsc::channel();
    let port = crate::http_sockets::spawn_tcp_server(move |mut socket| {
        assert!(socket.read(&mut [0; 4096]).unwrap() > 0);
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 99999999\r\n\r\n").unwrap();
        // More than the socket buffers hold, so the client has begun to write the file.
        socket.write_all(&vec![b'x'; 32 << 20]).unwrap();
        sender.send(socket).unwrap();
    });
    let directory = TestDirectory::new();
    directory.write_file("job.toml", build_save_job("files", "").replace("API", &format!("http://127.0.0.1:{port}")));
    directory.write_file("rows.csv", "file\na.txt\n");
    directory.write_file("files/notes.tmp", "notes");
    let process = directory.spawn_job();
    let _socket = receiver.recv_timeout(std::time::Duration::from_secs(120)).unwrap();
    process.kill();
    assert_eq!(list_files(&directory, "files"), ["files/notes.tmp"]);
    directory.run_cli("cancel last").assert_exit_code(0);
    directory.run_cli("delete --older-than 0s").assert_exit_code(0);
    assert_eq!(list_files(&directory, ".paceline/locks"), [""; 0]);
    assert_eq!(fs::read_dir(directory.get_path(".paceline/runs")).unwrap().count(), 0);
}

#[test]
fn earlier_failed_jsonl_is_removed_unless_it_was_edited() {
    let api = create_api_that_rejects_row_2();
    for is_edited in [false, true] {
        let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(1));
        directory.write_file("rows.jsonl", "{\"id\":\"2\"}\n");
        directory.run_cli("run job.toml rows.jsonl --out out").assert_exit_code(3);
        if is_edited {
            directory.write_file("out/failed.jsonl", "{\"id\":\"22\"}\n");
        }
        directory.run_job().assert_exit_code(0);
        assert_eq!(directory.get_path("out/failed.jsonl").exists(), is_edited);
    }
}
