//! The real template, deployed by `sam deploy` to the emulator that `tests/run` starts, with IAM enforced.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_lambda::primitives::Blob;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use paceline_aws::{Aws, Stack};
use paceline_engine::Stage;
use paceline_engine::ports::ObjectStore;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{Output, Process, TestDirectory, get_executable_path, get_workspace_root, wait_until};

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    RUNTIME.block_on(future)
}

/// Fails the test unless the environment points to the emulator, and to nothing else.
fn get_endpoint() -> String {
    let endpoint = std::env::var("AWS_ENDPOINT_URL").ok().filter(|url| url.starts_with("http://127.0.0.1:"));
    let has_no_metadata = std::env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value == "true");
    endpoint.filter(|_| has_no_metadata).expect("this test needs the emulator: use tests/run")
}

pub fn create_aws_client() -> Aws {
    get_endpoint();
    Aws::new()
}

/// For the calls that a test makes and Paceline does not.
pub fn get_sdk_config() -> &'static SdkConfig {
    static CONFIG: LazyLock<SdkConfig> =
        LazyLock::new(|| block_on(aws_config::defaults(BehaviorVersion::latest()).endpoint_url(get_endpoint()).load()));
    &CONFIG
}

/// A program that `tests/run` has installed, in the virtual environment `venv`.
pub fn get_tool_path(venv: &str, program: &str) -> PathBuf {
    let tools = std::env::var_os("PACELINE_TEST_TOOLS").expect("this test needs tools: use tests/run");
    PathBuf::from(tools).join(venv).join("bin").join(program)
}

/// A name that no other test on the emulator has.
pub fn create_unique_name() -> String {
    format!("test-{:08x}", fastrand::u32(..))
}

/// Like [`wait_until`], for a condition that is expensive for the emulator to evaluate.
#[track_caller]
pub fn poll_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_until(description, || condition() || (std::thread::sleep(Duration::from_millis(300)), false).1);
}

pub fn invoke_function(function: &str, event: &Value) -> Value {
    let request = aws_sdk_lambda::Client::new(get_sdk_config()).invoke().function_name(function);
    let reply = block_on(request.payload(Blob::new(event.to_string())).send()).unwrap();
    serde_json::from_slice(reply.payload().unwrap().as_ref()).unwrap_or_default()
}

/// The bodies of a queue's messages, even those that are delayed or in flight. Peeking does not receive them.
pub fn peek_messages(queue_url: &str) -> Vec<String> {
    let url = format!("{}/_ministack/sqs/messages?QueueUrl={queue_url}", get_endpoint());
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let response = block_on(async { client.get(url.parse().unwrap()).await.unwrap().into_body().collect().await });
    let response: Value = serde_json::from_slice(&response.unwrap().to_bytes()).unwrap();
    let messages = response["messages"]["000000000000"]["us-east-1"][queue_url].as_array().unwrap();
    messages.iter().map(|message| message["Body"].as_str().unwrap().to_owned()).collect()
}

/// A stack on the emulator, and a directory from which to use it.
pub struct Deployment {
    pub stack: Stack,
    pub directory: TestDirectory,
}

impl Deployment {
    /// `parameters` are the template's, like `FunctionTimeout=5`.
    pub fn new(directory: TestDirectory, parameters: &[&str]) -> Self {
        let (name, aws) = (create_unique_name(), create_aws_client());
        let mut template = fs::read_to_string(get_workspace_root().join("infra/template.yaml")).unwrap();
        // This replaces `sam build`. The functions come in the order of the stages.
        for stage in Stage::ALL.map(Stage::get_name) {
            let (path_prefix, program) = (directory.get_path(stage), get_executable_path(stage));
            let (path_prefix, program) = (path_prefix.display(), program.display());
            let script =
                format!("#!/bin/sh\necho $$ >>'{path_prefix}.pids'\nexec '{program}' >>'{path_prefix}.log' 2>&1\n");
            directory.write_file(&format!("{stage}/bootstrap"), script);
            fs::set_permissions(directory.get_path(stage).join("bootstrap"), PermissionsExt::from_mode(0o755)).unwrap();
            template = template.replacen("CodeUri: ../functions", &format!("CodeUri: {stage}"), 1);
        }
        directory.write_file("template.yaml", template);
        fs::copy(get_workspace_root().join("infra/samconfig.toml"), directory.get_path("samconfig.toml")).unwrap();

        deploy_stack(&directory, &name, parameters);
        let stack = block_on(Stack::find(&aws, &name)).unwrap();
        // The emulator speaks plain HTTP, and enforces the buckets' policies, whose one rule forbids that.
        for bucket in [&stack.inbox_bucket, &stack.work_bucket] {
            block_on(aws_sdk_s3::Client::new(get_sdk_config()).delete_bucket_policy().bucket(bucket).send()).unwrap();
        }
        Self { stack, directory }
    }

    pub fn spawn_cli(&self, arguments: &str) -> Process {
        self.directory.spawn_cli(&format!("{arguments} --stack {}", self.stack.name))
    }

    /// Runs `paceline` against this stack.
    pub fn run_cli(&self, arguments: &str) -> Output {
        self.spawn_cli(arguments).wait()
    }

    pub fn set_secret(&self, name: &str, value: &str) {
        let request = aws_sdk_ssm::Client::new(get_sdk_config()).put_parameter().r#type("SecureString".into());
        block_on(request.name(format!("/paceline/{}/secrets/{name}", self.stack.name)).value(value).send()).unwrap();
    }

    /// Uploads a file of the directory to the inbox.
    pub fn upload_file(&self, file: &str, key: &str) {
        block_on(create_aws_client().upload_file(&self.stack.inbox_bucket, key, self.directory.open_file(file)))
            .unwrap();
    }

    pub fn get_function_name(&self, stage: Stage) -> String {
        format!("{}-{}", self.stack.name, stage.get_name())
    }

    /// What `paceline list` shows, newest first.
    pub fn list_runs(&self) -> Vec<Value> {
        self.run_cli("list --json").assert_exit_code(0).parse_json().as_array().unwrap().clone()
    }

    /// Waits until there are `count` runs, none of them in progress.
    #[track_caller]
    pub fn wait_for_runs(&self, count: usize) -> Vec<Value> {
        let (mut runs, active_states) = (Vec::new(), ["reading", "running", "finishing"]);
        poll_until(&format!("{count} runs have ended"), || {
            runs = self.list_runs();
            runs.len() >= count && runs.iter().all(|run| !active_states.contains(&run["state"].as_str().unwrap()))
        });
        assert_eq!(runs.len(), count, "{runs:#?}");
        runs
    }

    /// Copies description the aggregator wrote to `out` in the directory, and returns the summary.
    pub fn fetch_outputs(&self, run: &Value) -> Value {
        let blobs = self.stack.create_ports(&create_aws_client()).blobs;
        for file in ["results.jsonl", "summary.json"] {
            let name = format!("runs/{}/out/{file}", run["run"].as_str().unwrap());
            let content = block_on(blobs.get_blob(&name.parse().unwrap()))
                .unwrap()
                .unwrap_or_else(|| panic!("no outputs for {run:#}"));
            self.directory.write_file(&format!("out/{file}"), content);
        }
        serde_json::from_str(&self.directory.read_file("out/summary.json")).unwrap()
    }

    /// Everything that a function has printed.
    pub fn read_log(&self, stage: Stage) -> String {
        fs::read_to_string(self.directory.get_path(&format!("{}.log", stage.get_name()))).unwrap_or_default()
    }

    /// The lines of a function's log that have this message.
    pub fn find_log_entries(&self, stage: Stage, message: &str) -> Vec<Value> {
        let parse = |line| serde_json::from_str::<Value>(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
        self.read_log(stage).lines().map(parse).filter(|line| line["message"] == message).collect()
    }

    pub fn send_message(&self, stage: Stage, body: &str) {
        let request =
            aws_sdk_sqs::Client::new(get_sdk_config()).send_message().queue_url(self.stack.get_queue_url(stage));
        block_on(request.message_body(body).send()).unwrap();
    }

    /// Deletes every message of the stage, even those in flight.
    pub fn purge_queue(&self, stage: Stage) {
        let request =
            aws_sdk_sqs::Client::new(get_sdk_config()).purge_queue().queue_url(self.stack.get_queue_url(stage));
        block_on(request.send()).unwrap();
    }

    /// Waits until every message has been acknowledged.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        let is_empty = |stage| peek_messages(self.stack.get_queue_url(stage)).is_empty();
        poll_until("the queues are empty", || Stage::ALL.into_iter().all(is_empty));
    }

    /// Sends SIGKILL to this stack's processes for `stage`, which recorded their ids as they started.
    pub fn kill_function(&self, stage: Stage) {
        let log = self.directory.get_path(&format!("{}.log", stage.get_name())).canonicalize().unwrap();
        // The id of a process that has exited may have been reused.
        let is_own_process = |pid: &&str| fs::read_link(format!("/proc/{pid}/fd/1")).is_ok_and(|output| output == log);
        for pid in self.directory.read_file(&format!("{}.pids", stage.get_name())).lines().filter(is_own_process) {
            kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).ok();
        }
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        for stage in Stage::ALL {
            if std::thread::panicking() {
                let log = self.read_log(stage);
                let last_lines: Vec<&str> = log.lines().skip(log.lines().count().saturating_sub(25)).collect();
                eprintln!("--- the end of the {} log\n{}", stage.get_name(), last_lines.join("\n"));
            }
            // Its processes end with it. A stack from `paceline dev` has no such function.
            let request = aws_sdk_lambda::Client::new(get_sdk_config())
                .delete_function()
                .function_name(self.get_function_name(stage));
            block_on(request.send()).ok();
        }
    }
}

fn deploy_stack(directory: &TestDirectory, name: &str, parameters: &[&str]) {
    // The first deployment creates the bucket for the code, which two cannot do at once.
    static DEPLOY_LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _guard = DEPLOY_LOCK.lock();
    let mut sam = Command::new(get_tool_path("sam", "sam"));
    sam.current_dir(directory.get_path("")).env("SAM_CLI_POLL_DELAY", "0.2");
    sam.args(["deploy", "--no-confirm-changeset", "--stack-name", name]);
    if !parameters.is_empty() {
        sam.arg("--parameter-overrides").args(parameters);
    }
    Process::spawn(&mut sam).wait().assert_exit_code(0);
}
