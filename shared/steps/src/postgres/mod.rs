//! The `postgres` step and source.

mod connection_string;
mod database;
mod encryption;
mod insert;
mod markers;
mod session;
pub mod source;
mod statements;
mod values;
mod verifier;

use async_trait::async_trait;
use paceline_engine::step::{Action, Attempt, Failure, Outcome, Profile, Reply, Step, Weight};
use paceline_job::{Compiler, Expr, Problem, Scope, StepEntry, Text};
use schemars::JsonSchema;
use serde::Deserialize;

use self::database::Database;
use self::markers::Outcomes;
use self::session::Session;
use self::values::Param;
use crate::batching::get_batch_limits;
use crate::net::Pool;
use crate::tls::TlsSettings;

/// Rows and bytes in a transaction.
const DEFAULT_BATCH_LIMITS: (usize, usize) = (1000, 8 << 20);
const DEFAULT_MARKERS_TABLE: &str = "paceline_markers";

/// Runs a statement for each row, exactly once.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Such as postgres://USER:PASSWORD@HOST/DATABASE?sslmode=verify-full.
    url: Text,
    /// One statement, with $1, $2 and so on for the values.
    sql: Text,
    /// An expression for each parameter.
    #[serde(default)]
    params: Vec<Text>,
    /// The statement only reads, so it needs no marker and may run on a replica.
    #[serde(default)]
    read_only: bool,
    /// The table that records which batches have committed. Defaults to "paceline_markers".
    markers: Option<Text>,
    /// The certificate authority of the server: PEM text, or a file of it.
    ca: Option<Text>,
    /// A client certificate: PEM text, or a file of it.
    client_cert: Option<Text>,
    /// The certificate's private key, unless `client_cert` holds it: PEM text, or a file of it.
    client_key: Option<Text>,
}

struct Postgres {
    database: Database,
    sql: String,
    params: Vec<Expr>,
    markers: Option<String>,
    batch: (usize, usize),
    concurrency: u16,
    sessions: Pool<Session>,
}

pub fn build(settings: Settings, entry: &StepEntry, compiler: &mut Compiler<'_>) -> Result<Action, Problem> {
    let markers = settings.markers.as_ref().map_or(Ok(DEFAULT_MARKERS_TABLE.into()), |name| compiler.constant(name))?;
    let tls = TlsSettings { ca: &settings.ca, client_cert: &settings.client_cert, client_key: &settings.client_key };
    Ok(Action::send(Postgres {
        database: Database::compile(&settings.url, tls, entry, compiler)?,
        sql: values::compile_sql(&settings.sql, compiler)?,
        params: settings.params.iter().map(|param| compiler.expr(param)).collect::<Result<_, _>>()?,
        markers: (!settings.read_only).then_some(markers),
        batch: get_batch_limits(entry, compiler.job, DEFAULT_BATCH_LIMITS)?,
        // Concurrent write transactions can deadlock, and commit out of order.
        concurrency: if settings.read_only { 4 } else { 1 },
        sessions: Pool::default(),
    }))
}

impl Postgres {
    async fn execute_batch(&self, rows: &[&Vec<Param>], key: &str) -> Result<Outcomes, Failure> {
        let session = match std::iter::from_fn(|| self.sessions.take_idle()).find(Session::is_open) {
            Some(session) => session,
            None => {
                Session::open(self.database.connect().await?, &self.sql, self.params.len(), self.markers.as_deref())
                    .await?
            }
        };
        let outcomes = session.execute_transaction(rows, key).await?;
        self.sessions.put_idle(session);
        Ok(outcomes)
    }
}

#[async_trait]
impl Step for Postgres {
    type Request = Vec<Param>;

    fn profile(&self) -> Profile {
        let profile = Profile { relies_on_key: self.markers.is_some(), ..Profile::new(&self.database.destination) };
        Profile { idempotent: true, concurrency: Some(self.concurrency), batch: Some(self.batch), ..profile }
    }

    fn prepare(&self, scope: &Scope) -> Result<Vec<Param>, String> {
        values::evaluate_params(&self.params, scope)
    }

    async fn send(&self, rows: &[&Vec<Param>], attempt: &Attempt) -> Reply {
        self.execute_batch(rows, &attempt.key).await.map_or_else(Outcome::Failed, Outcome::Each).into()
    }

    fn describe(&self, params: &Vec<Param>) -> String {
        values::describe_statement(&self.sql, params)
    }

    fn weigh(&self, params: &Vec<Param>) -> Weight {
        Weight { bytes: params.iter().map(Param::get_size).sum(), cost: 0 }
    }
}
