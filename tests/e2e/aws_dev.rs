//! `paceline dev` with `cargo lambda watch`.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use paceline_aws::Stack;
use paceline_tests::emulator::{
    Deployment, block_on, create_aws_client, create_unique_name, get_tool_path, poll_until,
};
use paceline_tests::{MockApi, Process, TestDirectory, create_numbered_csv, get_executable_path, get_workspace_root};
use rustix::process::Signal;

use crate::aws::{STEPS, assert_sent_once, respond_to_steps};

/// Stopped with SIGINT, so that it terminates its function processes too.
struct WatchServer(Process);

impl WatchServer {
    fn spawn(directory: &TestDirectory, stack: &str, port: u16) -> Self {
        // `cargo run -p` would compile the AWS SDK again, with other features than the workspace's build has.
        let (executable_directory, cargo) = (get_executable_path("worker"), env!("CARGO"));
        let executable_directory = executable_directory.parent().unwrap().display();
        let shim = format!(
            "#!/bin/sh\n[ \"$1\" = run ] || exec '{cargo}' \"$@\"\nuntil [ \"$1\" = --bin ]; do shift; done\nexec '{executable_directory}'/\"$2\"\n"
        );
        directory.write_file("cargo", shim);
        std::fs::set_permissions(directory.get_path("cargo"), PermissionsExt::from_mode(0o755)).unwrap();

        let mut watch = Command::new(get_tool_path("cargo-lambda", "cargo-lambda"));
        watch.current_dir(get_workspace_root()).env("CARGO", directory.get_path("cargo")).env("PACELINE_STACK", stack);
        watch.args("lambda watch -p paceline-functions --offline --ignore-changes --concurrency 4".split(' '));
        Self(Process::spawn(watch.args(["-A", "127.0.0.1", "-P", &port.to_string()]).process_group(0)))
    }
}

impl Drop for WatchServer {
    fn drop(&mut self) {
        if !self.0.has_exited() {
            self.0.send_signal(Signal::INT);
        }
        paceline_tests::wait_until("cargo lambda watch has ended", || self.0.has_exited());
    }
}

#[test]
fn an_upload_runs_through_cargo_lambda_watch() {
    let (api, name) = (MockApi::new(respond_to_steps), create_unique_name());
    let job = format!("lanes = 4\nchunk = {{ size = 5 }}\n{STEPS}");
    let directory = TestDirectory::with_job(&api, &job, &create_numbered_csv(80));
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let dev = directory.spawn_cli(&format!("dev --stack {name} --watch 127.0.0.1:{port}"));
    let find_stack = || block_on(Stack::find(&create_aws_client(), &name));
    poll_until("the stack is set up", || find_stack().is_ok());
    let deployment = Deployment { stack: find_stack().unwrap(), directory };

    // The upload waits for a server that starts late.
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");
    let _watch = WatchServer::spawn(&deployment.directory, &name, port);
    deployment.fetch_outputs(&deployment.wait_for_runs(1)[0]);

    assert_sent_once(&api, 80);
    assert_eq!(deployment.directory.get_rows_with_status("ok"), (1..=80).collect::<Vec<_>>());
    dev.interrupt()
        .assert_exit_code(130)
        .assert_output_contains(&format!("PACELINE_STACK={name} cargo lambda watch"))
        .assert_output_contains("worker: handled a message");
}
