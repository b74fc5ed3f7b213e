//! A custom step type: `note` sends a line to a TCP service, which responds `OK RECEIPT`, `BUSY` or `NO REASON`.

use async_trait::async_trait;
use bytes::Bytes;
use paceline_engine::Kinds;
use paceline_engine::step::{Action, Attempt, Cause, Failure, Outcome, Profile, Reply, Step};
use paceline_job::{Compiler, Problem, Scope, StepEntry, Template, Text};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const LONGEST_ANSWER: u64 = 4096;

pub fn register(kinds: Kinds) -> Kinds {
    kinds.step("note", build)
}

/// Sends a line to the note service.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// The service's host and port.
    address: Text,
    /// A template for the line.
    line: Text,
}

struct Note {
    address: String,
    line: Template,
}

fn build(settings: Settings, _: &StepEntry, compiler: &mut Compiler<'_>) -> Result<Action, Problem> {
    Ok(Action::send(Note { address: compiler.constant(&settings.address)?, line: compiler.template(&settings.line)? }))
}

#[async_trait]
impl Step for Note {
    type Request = String;

    fn profile(&self) -> Profile {
        Profile::new(&self.address)
    }

    fn prepare(&self, scope: &Scope) -> Result<String, String> {
        let line = self.line.render(scope)?;
        if line.contains(['\r', '\n']) { Err("a note is one line".into()) } else { Ok(line) }
    }

    async fn send(&self, lines: &[&String], _: &Attempt) -> Reply {
        let socket = match TcpStream::connect(&self.address).await {
            Ok(socket) => socket,
            Err(error) => return Failure::new(Cause::Unreachable, "unreachable", error.to_string()).into(),
        };
        // The line may have been sent, so an I/O error or an unrecognized response leaves the row in doubt.
        let answer = exchange(socket, lines[0]).await.unwrap_or_default();
        let outcome = match answer.trim_end().split_once(' ').unwrap_or((answer.trim_end(), "")) {
            ("OK", receipt) => Outcome::Landed(Bytes::from(serde_json::json!({ "receipt": receipt }).to_string())),
            ("BUSY", _) => Outcome::Throttled(None),
            ("NO", reason) => Outcome::Failed(Failure::new(Cause::Rejected, "refused", reason)),
            _ => Outcome::Failed(Failure::new(Cause::Unknown, "no answer", "the service gave no clear answer")),
        };
        outcome.into()
    }

    fn describe(&self, line: &String) -> String {
        format!("{}: {line}", self.address)
    }
}

async fn exchange(mut socket: TcpStream, line: &str) -> std::io::Result<String> {
    socket.write_all(format!("{line}\n").as_bytes()).await?;
    let mut answer = String::new();
    BufReader::new(socket.take(LONGEST_ANSWER)).read_line(&mut answer).await?;
    Ok(answer)
}
