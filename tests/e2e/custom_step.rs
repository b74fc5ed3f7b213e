//! The sample step in Rust, in the sample's own CLI.

use std::io::{BufRead, BufReader, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use paceline_tests::{Process, TestDirectory, get_executable_path, get_workspace_root};
use serde_json::json;

use crate::http_sockets::spawn_tcp_server;

#[test]
fn custom_step_gets_the_engines_guarantees() {
    let was_busy = AtomicBool::new(false);
    let port = spawn_tcp_server(move |mut socket| {
        let response = match BufReader::new(&socket).lines().next().unwrap().unwrap().as_str() {
            "Hello, name 2" if !was_busy.swap(true, SeqCst) => "BUSY\n",
            "Hello, name 3" => "NO not on the list\n",
            "Hello, name 4" => "",
            _ => "OK r-1\n",
        };
        socket.write_all(response.as_bytes()).unwrap();
    });
    let (directory, sample) = (TestDirectory::new(), get_workspace_root().join("samples/custom-step"));
    let run = |program: &str| {
        let mut command = directory.create_command(get_executable_path(program));
        command.arg("run").args([sample.join("notes.toml"), sample.join("people.csv")]);
        Process::spawn(command.args(["--out", "out", "--json", "--var", &format!("address=127.0.0.1:{port}")])).wait()
    };
    run("paceline").assert_exit_code(2).assert_output_contains("there is no type `note`");
    assert_eq!(run("custom-paceline").assert_exit_code(3).parse_json()["throttled"], 1);
    let results = directory.read_results();
    assert_eq!(
        results.iter().map(|line| line["status"].clone()).collect::<Vec<_>>(),
        ["ok", "ok", "failed", "in_doubt"]
    );
    assert_eq!(results[0]["steps"]["greet"], json!({ "receipt": "r-1" }));
}
