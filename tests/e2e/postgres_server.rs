//! A PostgreSQL server of a test's own, from the programs in `$PACELINE_TEST_PG_BIN`.

use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use paceline_tests::{Process, TestDirectory, wait_until};
use rustix::process::Signal;

use crate::http_sockets::create_certificates;

pub struct Postgres {
    pub port: u16,
    process: Process,
    /// Also holds `ca.pem`.
    pub directory: TestDirectory,
}

/// PostgreSQL refuses to run as root, so root runs it as nobody.
fn get_unprivileged_uid() -> Option<u32> {
    rustix::process::geteuid().is_root().then_some(65534)
}

/// An absolute `name` is returned as it is.
pub fn get_program_path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("PACELINE_TEST_PG_BIN").expect("PACELINE_TEST_PG_BIN is not set: use tests/run"))
        .join(name)
}

pub fn create_server_command(directory: &TestDirectory, name: &str) -> Command {
    let mut command = directory.create_command(get_program_path(name));
    if let Some(user) = get_unprivileged_uid() {
        command.uid(user).gid(user);
    }
    command
}

impl Postgres {
    pub fn start() -> Self {
        let directory = TestDirectory::new().with_env("PGPASSWORD", "pass word").with_env("PGCLIENTENCODING", "UTF8");
        create_certificates(&directory);
        directory.write_file("password", "pass word");
        std::fs::set_permissions(directory.get_path("server.key"), PermissionsExt::from_mode(0o600)).unwrap();
        for name in ["", "password", "server.key", "server.pem"] {
            chown(directory.get_path(name), get_unprivileged_uid(), get_unprivileged_uid()).unwrap();
        }
        let init = "-D data -U owner -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync";
        Process::spawn(create_server_command(&directory, "initdb").args(init.split(' '))).wait().assert_exit_code(0);
        // Another test may take the port between our finding it and the server's binding it.
        for _ in 0..5 {
            let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let options = format!(
                "-D data -h 127.0.0.1 -p {port} -F -l --unix_socket_directories= --ssl_cert_file=../server.pem --ssl_key_file=../server.key"
            );
            let mut process = Process::spawn(create_server_command(&directory, "postgres").args(options.split(' ')));
            let is_ready = || {
                std::fs::read_to_string(directory.get_path("data/postmaster.pid"))
                    .is_ok_and(|state| state.contains("ready"))
            };
            wait_until("PostgreSQL has started", || is_ready() || process.has_exited());
            if !process.has_exited() {
                return Self { port, process, directory };
            }
            eprintln!("{}", process.wait().stderr);
        }
        panic!("PostgreSQL does not start");
    }

    pub fn get_url(&self) -> String {
        format!("postgres://owner:pass%20word@127.0.0.1:{}/postgres", self.port)
    }

    /// Runs SQL, and returns the rows as lines with `|` between the columns.
    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        self.query_at(&self.get_url(), sql)
    }

    #[track_caller]
    pub fn query_at(&self, url: &str, sql: &str) -> String {
        let output =
            Process::spawn(create_server_command(&self.directory, "psql").args(["-XqAt", "-d", url, "-c", sql])).wait();
        output.assert_exit_code(0).stdout.trim_end().to_owned()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.process.send_signal(Signal::QUIT);
        wait_until("PostgreSQL has stopped", || self.process.has_exited());
    }
}
