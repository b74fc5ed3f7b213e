//! A run that no single invocation could finish.

use std::net::SocketAddr;
use std::time::Duration;

use aws_sdk_lambda::types::Environment;
use paceline_engine::Stage;
use paceline_engine::ports::SEGMENT_ROWS;
use paceline_tests::emulator::{Deployment, block_on, get_sdk_config};
use paceline_tests::{MockApi, Response, TestDirectory};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::aws::get_sorted_ids;

// An invocation works for 7.5 s of its 10. The delays below give each stage more than that to wait for, on any machine.
const PAGES: usize = 14;
const ROWS: usize = PAGES * SEGMENT_ROWS as usize;
const PAGE_MILLIS: u64 = 1_100;
const ROW_MILLIS: u64 = 140;
const S3_READ_LATENCY: Duration = Duration::from_millis(400);

const JOB: &str = r#"
concurrency = 1
source = { type = "http", url = "API/pages/0" }

[[steps]]
type = "filter"
keep = "row.id % 1000 == 0"

[[steps]]
type = "http"
url = "API/rows"

[[done]]
type = "http"
url = "API/done"
json = {}
"#;

fn build_page(number: usize) -> Response {
    let ids = (1..=SEGMENT_ROWS as usize).map(|index| number * SEGMENT_ROWS as usize + index);
    let page =
        Response::from_json(200, ids.map(|id| json!({ "id": id })).collect::<Value>()).with_delay_millis(PAGE_MILLIS);
    if number + 1 < PAGES { page.with_header("link", format!("</pages/{}>; rel=\"next\"", number + 1)) } else { page }
}

/// Proxies a connection to the emulator, and delays each GET.
async fn proxy_with_delay(client: TcpStream, emulator: SocketAddr) -> std::io::Result<()> {
    let (mut from_client, mut to_client) = client.into_split();
    let (mut from_emulator, mut to_emulator) = TcpStream::connect(emulator).await?.into_split();
    tokio::spawn(async move { tokio::io::copy(&mut from_emulator, &mut to_client).await });
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = from_client.read(&mut buffer).await? {
        if buffer[..length].starts_with(b"GET ") {
            tokio::time::sleep(S3_READ_LATENCY).await;
        }
        to_emulator.write_all(&buffer[..length]).await?;
    }
    Ok(())
}

fn add_s3_latency(function: &str) {
    let lambda = aws_sdk_lambda::Client::new(get_sdk_config());
    let emulator = get_sdk_config().endpoint_url().unwrap().trim_start_matches("http://").parse().unwrap();
    block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let configuration = lambda.get_function_configuration().function_name(function).send().await.unwrap();
        let environment = Environment::builder().set_variables(configuration.environment.unwrap().variables);
        let environment =
            environment.variables("AWS_ENDPOINT_URL_S3", format!("http://{}", listener.local_addr().unwrap()));
        let update = lambda.update_function_configuration().function_name(function).environment(environment.build());
        update.send().await.unwrap();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(proxy_with_delay(client, emulator));
            }
        });
    });
}

#[test]
fn every_stage_checkpoints_before_the_timeout_and_resumes_without_duplicates() {
    let api = MockApi::new(|request| match request.path.strip_prefix("/pages/") {
        Some(number) => build_page(number.parse().unwrap()),
        None => Response::from_status(200).with_delay_millis(ROW_MILLIS),
    });
    let deployment = Deployment::new(TestDirectory::with_job(&api, JOB, ""), &["FunctionTimeout=10"]);
    add_s3_latency(&deployment.get_function_name(Stage::Aggregator));
    deployment.run_cli("push job.toml").assert_exit_code(0);
    let summary =
        deployment.fetch_outputs(&deployment.run_cli("submit job --wait --json").assert_exit_code(0).parse_json());

    let sent: Vec<usize> = (1000..=ROWS).step_by(1000).collect();
    assert_eq!((get_sorted_ids(&api, "/rows"), api.get_request_count()), (sent.clone(), PAGES + sent.len() + 1));
    assert_eq!(
        (deployment.directory.get_rows_with_status("ok"), &summary["skipped"]),
        (sent.clone(), &json!(ROWS - sent.len()))
    );
    for stage in Stage::ALL {
        // One of the aggregator's is for the done step. After a timeout, a message would have been redelivered.
        let invocations = deployment.find_log_entries(stage, "message received");
        assert!(invocations.len() >= 3, "{stage:?}: {invocations:?}");
        assert!(invocations.iter().all(|line| line["delivery"] == 1), "{stage:?}: {invocations:?}");
    }
}
