//! Runs the real `paceline` binary in a temporary directory.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub fn get_workspace_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The path of a workspace executable, as Cargo reports it. Cargo rebuilds the executable first if it is out of date.
pub fn get_executable_path(name: &str) -> PathBuf {
    static ARTIFACTS: LazyLock<Vec<Value>> = LazyLock::new(|| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(get_workspace_root()).args([
            "build",
            "--workspace",
            "--all-targets",
            "--message-format=json",
        ]);
        // Build scripts watch the variables that `cargo test` sets for this package, and would run again.
        for (variable, _) in std::env::vars() {
            if variable.starts_with("CARGO_PKG_") || variable.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(variable);
            }
        }
        let output = Process::spawn(&mut cargo).wait().assert_exit_code(0);
        output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    });
    let executable = ARTIFACTS
        .iter()
        .filter(|artifact| artifact["target"]["name"] == name && artifact["profile"]["test"] == false)
        .find_map(|artifact| artifact["executable"].as_str());
    executable.unwrap_or_else(|| panic!("the workspace has no executable named {name}")).into()
}

pub struct TestDirectory {
    root: tempfile::TempDir,
    env: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    streams: [File; 2],
}

impl Default for TestDirectory {
    fn default() -> Self {
        Self::new()
    }
}

impl TestDirectory {
    pub fn new() -> Self {
        let directory = Self { root: tempfile::tempdir().unwrap(), env: Vec::new() };
        let endpoint = std::env::var("AWS_ENDPOINT_URL").ok().filter(|url| url.starts_with("http://127.0.0.1:"));
        directory
            .with_env("AWS_ENDPOINT_URL", endpoint.as_deref().unwrap_or("http://127.0.0.1:9"))
            .with_env("AWS_EC2_METADATA_DISABLED", "true")
            .with_env("AWS_REGION", "us-east-1")
            .with_env("AWS_ACCESS_KEY_ID", "test")
            .with_env("AWS_SECRET_ACCESS_KEY", "test")
    }

    /// A directory with `job.toml`, in which `API` stands for `api`'s URL, and `rows.csv`.
    pub fn with_job(api: &crate::MockApi, job: &str, csv: &str) -> Self {
        let directory = Self::new();
        directory.write_file("job.toml", job.replace("API/", &format!("{}/", api.url)));
        directory.write_file("rows.csv", csv);
        directory
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.get_path(name).parent().unwrap()).unwrap();
        fs::write(self.get_path(name), content).unwrap();
    }

    pub fn open_file(&self, name: &str) -> File {
        File::open(self.get_path(name)).unwrap()
    }

    #[track_caller]
    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// A command for `program` in this directory, with nothing of the caller's environment but `PATH`.
    pub fn create_command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.root.path())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.root.path());
        command.envs(self.env.iter().cloned()).stdin(Stdio::null());
        command
    }

    /// Starts `paceline` with arguments that are split at spaces.
    pub fn spawn_cli(&self, arguments: &str) -> Process {
        Process::spawn(self.create_command(get_executable_path("paceline")).args(arguments.split(' ')))
    }

    pub fn run_cli(&self, arguments: &str) -> Output {
        self.spawn_cli(arguments).wait()
    }

    /// Starts `job.toml` on `rows.csv`, with the outputs in `out` and the summary on stdout.
    pub fn spawn_job(&self) -> Process {
        self.spawn_cli("run job.toml rows.csv --out out --json")
    }

    pub fn run_job(&self) -> Output {
        self.spawn_job().wait()
    }

    /// The lines of `out/results.jsonl`.
    #[track_caller]
    pub fn read_results(&self) -> Vec<Value> {
        self.read_file("out/results.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The numbers of the rows in `out/results.jsonl` that have this status.
    #[track_caller]
    pub fn get_rows_with_status(&self, status: &str) -> Vec<usize> {
        self.read_results()
            .iter()
            .filter(|line| line["status"] == status)
            .map(|line| line["row"].as_u64().unwrap() as usize)
            .collect()
    }
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let streams = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let child =
            command.stdout(streams[0].try_clone().unwrap()).stderr(streams[1].try_clone().unwrap()).spawn().unwrap();
        Self { child, streams }
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Ctrl-C.
    pub fn interrupt(self) -> Output {
        self.send_signal(Signal::INT);
        self.wait()
    }

    /// SIGKILL.
    pub fn kill(mut self) -> Output {
        self.child.kill().unwrap();
        self.wait()
    }

    pub fn wait(mut self) -> Output {
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(400);
        while !self.has_exited() {
            assert!(std::time::Instant::now() < deadline, "timed out waiting for the process to exit");
            std::thread::sleep(std::time::Duration::from_millis(3));
        }
        let [stdout, stderr] = self.streams.each_mut().map(|file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        });
        Output { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _already_exited = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Output {
    #[track_caller]
    pub fn assert_exit_code(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Checks that stdout or stderr has this text.
    #[track_caller]
    pub fn assert_output_contains(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no `{text}` in:\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error} in:\n{}\n{}", self.stdout, self.stderr))
    }
}
