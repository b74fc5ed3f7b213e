//! Damaged or missing state is refused. It is never sent as data, and never mistaken for a fresh start.

use std::fs;
use std::path::{Path, PathBuf};

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv, find_files, wait_until};
use serde_json::{Value, json};

use crate::run::POST;

const ROW_COUNT: usize = 40;
/// With these, a run stores every kind of item and blob.
const JOBS: [(&str, &str); 2] = [
    (
        "killed",
        "key = \"id\"\nremember = true\nconcurrency = 1\nchunk = { size = 15 }\n[[steps]]\nrate = \"9999/s\"\nmethod = \"PUT\"",
    ),
    (
        "failed",
        "key = \"id\"\nlanes = 2\n[[steps]]\nbatch = { size = 20 }\nmethod = \"PUT\"\nurl = \"API/batch\"\ntype = \"http\"\n[[steps]]",
    ),
];
const COMMANDS: [&str; 3] = ["run killed.toml rows.csv", "retry FAILED", "results FAILED"];

/// A killed run and a finished run with a failed row. Returns the id of the latter too.
fn create_killed_and_failed_runs() -> (MockApi, TestDirectory, String) {
    let (mut rng, mut seen) = (fastrand::Rng::with_seed(1), std::collections::HashSet::new());
    let padding: String = (0..40_000).map(|_| rng.alphanumeric()).collect();
    let api = MockApi::new(move |request| {
        let is_first = seen.insert((request.path.clone(), request.body.clone()));
        match (request.path.as_str(), request.parse_json()["id"].as_str()) {
            ("/killed", Some("25")) if is_first => Response::from_status(200).with_delay_millis(600_000),
            ("/failed", Some("7")) if is_first => Response::from_status(422),
            ("/batch", _) | (_, Some("3" | "20")) => Response::from_json(200, json!(padding)),
            _ => Response::from_status(200),
        }
    });
    let directory = TestDirectory::with_job(&api, "", &create_numbered_csv(ROW_COUNT));
    for (name, job) in JOBS {
        let job = format!("{job}\ntype = \"http\"\nurl = \"API/{name}\"\ntimeout = \"10min\"");
        directory.write_file(&format!("{name}.toml"), job.replace("API", &api.url));
    }
    let summary = directory.run_cli("run failed.toml rows.csv --json").assert_exit_code(3).parse_json();
    let process = directory.spawn_cli(COMMANDS[0]);
    wait_until("24 rows are recorded and one is in flight", || {
        api.get_requests_to("/killed").len() == 25 && directory.run_cli("status last --json").parse_json()["ok"] == 24
    });
    process.kill();
    (api, directory, summary["run"].as_str().unwrap().to_owned())
}

fn copy_directory(directory: &TestDirectory, source: &str, target: &str) {
    fs::remove_dir_all(directory.get_path(target)).ok();
    Process::spawn(directory.create_command("cp").args(["-r", source, target])).wait().assert_exit_code(0);
}

/// Flips one bit, or truncates.
fn damage_bytes(bytes: &mut Vec<u8>, rng: &mut fastrand::Rng) {
    let index = rng.usize(..bytes.len());
    if rng.u8(..4) == 0 { bytes.truncate(index) } else { bytes[index] ^= 1 << rng.u8(..8) }
}

/// The text of `name` without its digits and hexadecimal ids, which is the same for all state of one kind.
fn get_state_kind(name: &str) -> String {
    name.split(['/', '-', '_', '.']).filter(|word| !word.contains(|c: char| c.is_ascii_digit())).collect()
}

#[derive(Debug)]
enum Target {
    File(PathBuf),
    Item(i64),
}

/// The stored values, grouped by kind.
fn list_stored_values_by_kind(state: &Path) -> Vec<Vec<Target>> {
    let mut kinds = std::collections::BTreeMap::<String, Vec<Target>>::new();
    let database = rusqlite::Connection::open(state.join("state.db")).unwrap();
    let mut query = database.prepare("SELECT rowid, part || '/' || sort FROM items").unwrap();
    for item in query.query_map([], |row| Ok((row.get(0)?, row.get::<_, String>(1)?))).unwrap() {
        let (row_id, name) = item.unwrap();
        kinds.entry(get_state_kind(&name)).or_default().push(Target::Item(row_id));
    }
    let blobs = ["runs", "memory"].into_iter().flat_map(|name| find_files(&state.join(name)));
    let files = blobs.chain(["state.db", "state.db-wal", "state.db-count"].map(|name| state.join(name)));
    for path in files.filter(|path| !path.parent().unwrap().ends_with("out")) {
        let name = path.strip_prefix(state).unwrap().to_str().unwrap();
        kinds.entry(get_state_kind(name)).or_default().push(Target::File(path));
    }
    kinds.into_values().collect()
}

#[test]
fn damage_to_any_stored_kind_gives_a_refusal_or_the_right_result() {
    let (api, directory, failed_id) = create_killed_and_failed_runs();
    let state = directory.get_path(".paceline");
    copy_directory(&directory, ".paceline", "intact");
    // Returns the outputs, and the requests in sorted order.
    let run_commands = || {
        let previous_count = api.get_request_count();
        let outputs = COMMANDS.map(|command| directory.run_cli(&command.replace("FAILED", &failed_id)));
        let requests = api.get_requests().split_off(previous_count).into_iter();
        let mut requests: Vec<_> = requests.map(|request| (request.path, request.body)).collect();
        requests.sort();
        (outputs, requests)
    };
    let kinds = list_stored_values_by_kind(&state);
    assert!(kinds.len() >= 18, "{kinds:?}");
    let (expected_outputs, expected_requests) = run_commands();
    assert_eq!((expected_outputs.each_ref().map(|output| output.code), expected_requests.len()), ([Some(0); 3], 17));

    let mut refusal_count = 0;
    for (targets, seed) in kinds.iter().cycle().take(4 * kinds.len()).zip(0..) {
        let mut rng = fastrand::Rng::with_seed(seed);
        copy_directory(&directory, "intact", ".paceline");
        let target = rng.choice(targets).unwrap();
        match target {
            Target::File(path) if rng.u8(..5) == 0 => fs::remove_file(path).unwrap(),
            Target::File(path) => {
                let mut bytes = fs::read(path).unwrap();
                damage_bytes(&mut bytes, &mut rng);
                fs::write(path, bytes).unwrap();
            }
            Target::Item(row_id) => {
                let database = rusqlite::Connection::open(state.join("state.db")).unwrap();
                let mut body =
                    database.query_row("SELECT body FROM items WHERE rowid = ?", [row_id], |row| row.get(0)).unwrap();
                damage_bytes(&mut body, &mut rng);
                database.execute("UPDATE items SET body = ? WHERE rowid = ?", (body, row_id)).unwrap();
            }
        }
        let (outputs, requests) = run_commands();
        let context = format!("seed {seed}, {target:?}: {outputs:#?}");
        assert!(requests.iter().all(|request| expected_requests.contains(request)), "{context}");
        assert!(requests.array_windows().all(|[first, second]| first != second), "{context}");
        let is_refusal = |text: &String| ["damaged", "missing", "newer version"].iter().any(|word| text.contains(word));
        if outputs.iter().any(|output| output.code != Some(0)) {
            refusal_count += 1;
            assert!(outputs.iter().all(|output| matches!(output.code, Some(0..=2))), "{context}");
            assert!(outputs.iter().any(|output| is_refusal(&output.stderr) || is_refusal(&output.stdout)), "{context}");
        } else {
            assert!(requests == expected_requests && outputs[2].stdout == expected_outputs[2].stdout, "{context}");
        }
    }
    assert!(refusal_count > kinds.len(), "{refusal_count}");
}

#[test]
fn lost_database_or_write_ahead_log_is_refused() {
    let (api, directory, _) = create_killed_and_failed_runs();
    let request_count = api.get_request_count();
    copy_directory(&directory, ".paceline", "intact");
    for (script, expected) in [
        ("rm state.db-wal", "state.db-wal is missing or damaged"),
        ("truncate -s 20000 state.db-wal", "state.db-wal is missing or damaged"),
        ("rm state.db", "state.db is missing"),
        ("rm state.db*", "state.db is missing"),
        ("truncate -s 0 state.db", "state.db is missing or empty"),
        ("truncate -s 6000 state.db; rm state.db-wal", "state.db"),
    ] {
        copy_directory(&directory, "intact", ".paceline");
        let mut shell = directory.create_command("sh");
        Process::spawn(shell.args(["-c", &format!("cd .paceline; {script}")])).wait().assert_exit_code(0);
        for command in [COMMANDS[0], COMMANDS[0], "list"] {
            directory
                .run_cli(command)
                .assert_exit_code(2)
                .assert_output_contains(expected)
                .assert_output_contains("backup");
        }
    }
    assert_eq!(api.get_request_count(), request_count);
}

#[test]
fn damaged_segment_is_named_and_the_other_results_are_recoverable() {
    let api = MockApi::accept_all();
    let job = format!("{POST}when = \"row.id == '1'\"");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(9000));
    directory.run_job().assert_exit_code(0);
    let files = find_files(&directory.get_path(".paceline/runs")).into_iter();
    let segment = files.filter(|path| path.parent().unwrap().ends_with("segments")).min().unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    bytes[6] ^= 8;
    fs::write(&segment, bytes).unwrap();
    let output = directory.run_cli("results last").assert_exit_code(1).assert_output_contains("segments/0000000-1");
    let first: Value = serde_json::from_str(output.stdout.lines().next().unwrap()).unwrap();
    assert_eq!((&first["row"], output.stdout.lines().count()), (&json!(8193), 808));
}
