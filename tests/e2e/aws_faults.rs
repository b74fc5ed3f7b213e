//! Kills, duplicate and lost messages, and function timeouts, on the deployed template.

use std::collections::BTreeSet;

use paceline_engine::Stage;
use paceline_tests::emulator::{Deployment, invoke_function, peek_messages, poll_until};
use paceline_tests::{MockApi, Response, TestDirectory, create_numbered_csv};
use serde_json::json;

use crate::aws::{STEPS, assert_sent_once, get_sorted_ids, respond_to_steps};

const ROWS: usize = 160;
const CONCURRENCY: usize = 4;
const KILLS: usize = 3;

/// The first step is idempotent, and the second is not.
const JOB: &str = r#"
concurrency = 4
chunk = { size = 40 }

[[steps]]
type = "http"
url = "API/keyed"
idempotent = true

[[steps]]
type = "http"
url = "API/plain"

[[done]]
type = "http"
url = "API/done"
json = {}
"#;

fn duplicate_messages(deployment: &Deployment) {
    for stage in Stage::ALL {
        peek_messages(deployment.stack.get_queue_url(stage))
            .iter()
            .take(2)
            .for_each(|body| deployment.send_message(stage, body));
    }
}

#[test]
fn kills_and_duplicated_or_deleted_messages_cause_no_loss_or_duplicate() {
    let api = MockApi::new(|_| Response::from_status(200).with_delay_millis(80));
    let deployment =
        Deployment::new(TestDirectory::with_job(&api, JOB, &create_numbered_csv(ROWS)), &["FunctionTimeout=10"]);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");

    // The first kill leaves the message to be delivered again, the second leaves copies too, and the third none.
    for kill in 0..KILLS {
        api.wait_for_requests(api.get_request_count() + 20);
        duplicate_messages(&deployment);
        api.wait_for_requests(api.get_request_count() + 10);
        deployment.kill_function(Stage::Worker);
        match kill {
            0 => {}
            1 => duplicate_messages(&deployment),
            _ => deployment.purge_queue(Stage::Worker),
        }
    }
    let run_sweep = || invoke_function(&deployment.get_function_name(Stage::Intake), &json!({ "task": "sweep" }));
    // A duplicate that was being handled during the last purge may have enqueued another message.
    poll_until("the sweep has requeued the run", || {
        deployment.purge_queue(Stage::Worker);
        run_sweep();
        !deployment.find_log_entries(Stage::Intake, "requeueing").is_empty()
    });
    poll_until("the run has finished", || {
        run_sweep();
        duplicate_messages(&deployment);
        !api.get_requests_to("/done").is_empty()
    });
    let summary = deployment.fetch_outputs(&deployment.wait_for_runs(1)[0]);
    deployment.wait_until_idle();
    assert!(summary["restarts"].as_u64() >= Some(1));

    // An API that honours idempotency keys has had one effect for each row.
    let keyed = api.get_requests_to("/keyed");
    let effects: BTreeSet<_> =
        keyed.iter().map(|request| (request.get_id(), request.get_header("idempotency-key"))).collect();
    assert_eq!(effects.iter().map(|(id, _)| *id).collect::<Vec<_>>(), (1..=ROWS).collect::<Vec<_>>());

    // The non-idempotent step has no duplicate, and each row that is not ok is reported as in doubt.
    let (plain, directory) = (get_sorted_ids(&api, "/plain"), &deployment.directory);
    let (ok, in_doubt) = (directory.get_rows_with_status("ok"), directory.get_rows_with_status("in_doubt"));
    assert!(plain.windows(2).all(|pair| pair[0] < pair[1]), "{plain:?}");
    assert!(ok.iter().all(|row| plain.contains(row)));
    assert_eq!(ok.len() + in_doubt.len(), ROWS);
    assert!(in_doubt.len() + keyed.len() - ROWS <= KILLS * 2 * CONCURRENCY, "{summary:#}");
    assert_eq!(api.get_requests_to("/done").len(), 1);
}

#[test]
fn sweep_starts_scheduled_jobs_and_requeues_a_lost_message() {
    let api = MockApi::new(respond_to_steps);
    let job = format!("[chunk]\nsize = 2\npause = \"4s\"\n{STEPS}");
    let deployment = Deployment::new(TestDirectory::with_job(&api, &job, &create_numbered_csv(4)), &[]);
    let other = MockApi::new(|_| Response::from_json(200, json!([{ "id": 1 }, { "id": 2 }])));
    let (source, step) = (format!("url = \"{}/source\"", other.url), format!("url = \"{}/rows\"", other.url));
    let scheduled = format!(
        "schedule = \"cron(* * * * ? *)\"\n[source]\ntype = \"http\"\n{source}\n[[steps]]\ntype = \"http\"\n{step}"
    );
    deployment.directory.write_file("minutely.toml", scheduled);
    deployment.run_cli("push minutely.toml").assert_exit_code(0);
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");

    let is_second_hop = |body: &String| body.contains("\"hop\":1");
    poll_until("a chunk is done", || {
        peek_messages(deployment.stack.get_queue_url(Stage::Worker)).iter().any(is_second_hop)
    });
    deployment.purge_queue(Stage::Worker);

    // The first sweep comes a minute after the deployment.
    other.wait_for_requests(3);
    assert_eq!(get_sorted_ids(&other, "/rows"), [1, 2]);
    api.wait_for_requests(9);
    assert_sent_once(&api, 4);
    assert!(!deployment.find_log_entries(Stage::Intake, "requeueing").is_empty());
    assert_eq!(deployment.find_log_entries(Stage::Intake, "sweep completed")[0]["RunsStalled"], 0);
}
