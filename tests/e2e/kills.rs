//! SIGKILL against real processes: promises 1 to 4.

use std::collections::{BTreeMap, BTreeSet};

use paceline_tests::{MockApi, Process, Response, TestDirectory, create_numbered_csv, get_executable_path, wait_until};
use serde_json::{Value, json};

use crate::run::{DONE, POST};

const ROWS: usize = 5000;
const KILLS: usize = 100;
const CONCURRENCY: usize = 8;

/// Kills the run at seeded points: in start-up and recovery, and after some requests.
fn run_with_kills(api: &MockApi, step_settings: &str) -> (TestDirectory, Value) {
    let directory = TestDirectory::with_job(
        api,
        &format!("concurrency = {CONCURRENCY}\nchunk = {{ size = 150 }}\n{POST}{step_settings}\n{DONE}{step_settings}"),
        &create_numbered_csv(ROWS),
    );
    let mut rng = fastrand::Rng::with_seed(7);
    for kill in 0..KILLS {
        let (mut process, target) = (directory.spawn_job(), api.get_request_count() + rng.usize(1..40));
        if kill % 4 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(rng.u64(..80)));
        } else {
            wait_until("the kill is due", || api.get_request_count() >= target || process.has_exited());
        }
        assert_eq!(process.kill().code, None, "the run ended before kill {kill}");
    }
    let summary = directory.run_job().parse_json();
    assert_eq!(
        (&summary["state"], &summary["pending"], &summary["failed"]),
        (&json!("finished"), &json!(0), &json!(0))
    );
    assert_eq!(api.get_requests_to("/done").len(), 1);
    (directory, summary)
}

#[test]
fn idempotency_keys_give_one_effect_per_row() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(20));
    let (directory, summary) = run_with_kills(&api, "idempotent = true\n");
    let requests = api.get_requests_to("/rows");
    let effects: BTreeSet<_> =
        requests.iter().map(|request| (request.get_header("idempotency-key"), request.get_text())).collect();
    assert_eq!(
        (effects.len(), requests.iter().map(|request| request.get_id()).collect::<BTreeSet<_>>().len()),
        (ROWS, ROWS)
    );
    assert_eq!(directory.get_rows_with_status("ok").len(), ROWS);
    let resent = summary["resent"].as_u64().unwrap() as usize;
    assert!(requests.len() > ROWS && requests.len() - ROWS <= resent && resent <= KILLS * 2 * CONCURRENCY, "{resent}");
}

#[test]
fn by_default_no_post_is_duplicated_and_unknown_outcomes_are_reported() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(20));
    let (directory, summary) = run_with_kills(&api, "");
    let arrived: BTreeSet<usize> = api.get_requests_to("/rows").iter().map(|request| request.get_id()).collect();
    assert_eq!(arrived.len(), api.get_requests_to("/rows").len());
    let (ok, in_doubt) = (directory.get_rows_with_status("ok"), directory.get_rows_with_status("in_doubt"));
    assert!(ok.iter().all(|row| arrived.contains(row)) && ok.len() + in_doubt.len() == ROWS);
    assert!(!in_doubt.is_empty() && in_doubt.len() <= KILLS * 2 * CONCURRENCY && summary["resent"] == 0);
}

#[test]
fn a_second_ctrl_c_is_a_hard_kill() {
    let api = MockApi::new(|request| {
        Response::from_status(200).with_delay_millis(if request.number == 1 { 600_000 } else { 0 })
    });
    let directory =
        TestDirectory::with_job(&api, &format!("concurrency = 1\n{POST}timeout = \"10min\""), &create_numbered_csv(3));
    let mut process = directory.spawn_job();
    api.wait_for_requests(1);
    assert_eq!(directory.run_cli("status last --json").parse_json()["state"], "running");
    wait_until("it has ended", || {
        process.send_signal(rustix::process::Signal::INT);
        std::thread::sleep(std::time::Duration::from_millis(100));
        process.has_exited()
    });
    process.wait().assert_exit_code(130);
    assert_eq!(directory.run_cli("status last --json").parse_json()["state"], "interrupted");
    directory.run_job().assert_exit_code(3).assert_output_contains("paceline settle");
    assert_eq!((directory.get_rows_with_status("in_doubt"), api.get_request_count()), (vec![1], 3));
}

#[test]
fn ambiguous_outcomes_are_resent_only_if_idempotent() {
    for (settings, attempt_count) in
        [("", 1), ("idempotent = true", 3), ("idempotent = true\nkey_lifetime = \"1ms\"", 1)]
    {
        let api = MockApi::new(|request| match request.get_id() {
            1 => Response::from_status(500),
            2 => Response::close_connection(),
            3 => Response::from_status(200).with_delay_millis(60_000),
            _ => Response::from_status(200),
        });
        let job = format!("{POST}timeout = \"2s\"\nretry = {{ attempts = 3, backoff = \"20ms\" }}\n{settings}");
        let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(4));
        let summary = directory.run_job().assert_exit_code(3).parse_json();
        assert_eq!(
            (directory.get_rows_with_status("in_doubt"), api.get_request_count()),
            (vec![1, 2, 3], 3 * attempt_count + 1),
            "{settings}"
        );
        assert_eq!(summary["resent"], 3 * (attempt_count - 1));
    }
}

#[test]
fn large_outputs_survive_a_kill_between_steps() {
    let job = r#"
        concurrency = 4
        [[steps]]
        name = "fetch"
        type = "http"
        url = "API/fetch"
        idempotent = true

        [[steps]]
        type = "http"
        method = "PUT"
        url = "API/use"
        json = { id = "{{ row.id }}", end = "{{ steps.fetch.body.text[-8:] }}", big = "{{ steps.fetch.body.big }}" }
    "#;
    let generate_text = |id: usize| {
        let mut rng = fastrand::Rng::with_seed(id as u64);
        (0..500_000).map(|_| rng.alphanumeric()).collect::<String>()
    };
    let api = MockApi::new(move |request| match request.path.as_str() {
        "/fetch" => Response::new(
            200,
            format!(r#"{{"big":18446744073709551617,"text":"{}"}}"#, generate_text(request.get_id())),
        ),
        _ => Response::from_status(200).with_delay_millis(100),
    });
    let directory = TestDirectory::with_job(&api, job, &create_numbered_csv(16));
    let first = directory.spawn_job();
    wait_until("a second step has begun", || !api.get_requests_to("/use").is_empty());
    first.kill();
    let checkpointed_id = api.get_requests_to("/use")[0].get_id();
    directory.run_job().assert_exit_code(0);
    assert_eq!(api.get_requests_to("/fetch").iter().filter(|request| request.get_id() == checkpointed_id).count(), 1);
    let sent: BTreeMap<usize, String> =
        api.get_requests_to("/use").iter().map(|request| (request.get_id(), request.get_text().to_owned())).collect();
    for (id, line) in (1..).zip(directory.read_results()) {
        assert_eq!(
            sent[&id],
            format!(r#"{{"id":"{id}","end":"{}","big":18446744073709551617}}"#, &generate_text(id)[500_000 - 8..])
        );
        assert!(line["steps"]["fetch"]["body"]["text"] == generate_text(id));
    }
}

#[test]
fn a_full_disk_halts_with_nothing_lost_or_in_doubt() {
    let api = MockApi::new(|_| {
        Response::from_json(200, json!((0..2000).map(|_| fastrand::alphanumeric()).collect::<String>()))
    });
    let directory = TestDirectory::with_job(&api, POST, &create_numbered_csv(4000));
    // A small file system of its own, which needs no privileges in a user namespace.
    let script = r#"mkdir state && mount -t tmpfs -o size=12m none state || exit 99
        "$0" run job.toml rows.csv --state state; echo "first run: $?"
        mount -o remount,size=100m state && "$0" run job.toml rows.csv --state state --out out"#;
    Process::spawn(
        directory.create_command("unshare").args(["-rm", "sh", "-c", script]).arg(get_executable_path("paceline")),
    )
    .wait()
    .assert_exit_code(0)
    .assert_output_contains("first run: 1")
    .assert_output_contains("is full");
    assert_eq!((directory.get_rows_with_status("ok").len(), api.get_request_count()), (4000, 4000));
}
