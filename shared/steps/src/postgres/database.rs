//! Opens database connections, and classifies database errors.

use std::time::Duration;

use paceline_engine::step::{Cause, Failure};
use paceline_job::{Compiler, Problem, StepEntry, Text};
use tokio::task::JoinHandle;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::{Client, Config, Error};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::connection_string::Parameters;
use super::encryption::Encryption;
use crate::net;
use crate::tls::TlsSettings;

pub struct Database {
    config: Config,
    tls: MakeRustlsConnect,
    connect_timeout: Duration,
    /// The host and port.
    pub destination: String,
}

/// Dropping it closes the socket at once, which rolls back whatever was not committed.
pub struct Connection {
    pub client: Client,
    driver: JoinHandle<Result<(), Error>>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Database {
    pub fn compile(
        url: &Text,
        tls: TlsSettings<'_>,
        entry: &StepEntry,
        compiler: &mut Compiler<'_>,
    ) -> Result<Self, Problem> {
        compiler.job.check_no_retry_statuses(entry)?;
        let (text, credentials) = (compiler.constant(url)?, tls.load_credentials(compiler)?);
        let problem =
            |reason: String| compiler.create_problem(url, format!("this PostgreSQL URL is not usable: {reason}"));
        let help = "write it like postgres://USER:PASSWORD@HOST:5432/DATABASE";
        let mut parameters = Parameters::parse(text.trim()).map_err(|reason| problem(reason).help(help))?;
        let encryption = Encryption::compile(&mut parameters, credentials, compiler).map_err(problem)?;
        let mut config = parameters.into_config().map_err(problem)?;
        // libpq ignores `sslmode` on a Unix socket.
        let is_local = config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
        config.ssl_mode(if is_local { SslMode::Disable } else { encryption.mode });
        let host = match &config.get_hosts()[0] {
            Host::Tcp(name) => name.clone(),
            Host::Unix(path) => path.display().to_string(),
        };
        Ok(Self {
            destination: format!("{host}:{}", config.get_ports().first().unwrap_or(&5432)),
            tls: MakeRustlsConnect::new(encryption.config),
            connect_timeout: net::get_connect_timeout(entry),
            config,
        })
    }

    pub async fn connect(&self) -> Result<Connection, Failure> {
        let unreachable = |reason: String| net::create_unreachable_failure(&self.destination, &reason);
        let connect = async {
            match self.config.connect(self.tls.clone()).await {
                // A server may offer TLS, and admit this client only without it.
                Err(error)
                    if self.config.get_ssl_mode() == SslMode::Prefer
                        && error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) =>
                {
                    self.config.clone().ssl_mode(SslMode::Disable).connect(self.tls.clone()).await.map_err(|_| error)
                }
                connected => connected,
            }
        };
        match tokio::time::timeout(self.connect_timeout, connect).await {
            Ok(Ok((client, connection))) => Ok(Connection { client, driver: tokio::spawn(connection) }),
            Ok(Err(error)) if error.code().is_some_and(|code| !is_transient_sqlstate(code.code())) => {
                Err(classify_setup_error(error))
            }
            Ok(Err(error)) => Err(unreachable(net::get_root_cause(&error))),
            Err(_) => Err(unreachable("timed out".into())),
        }
    }
}

/// Lost connections and statements, deadlocks, resource exhaustion, lock timeouts, cancellations and internal errors.
fn is_transient_sqlstate(code: &str) -> bool {
    ["08", "26", "40", "53", "55P03", "57", "58", "XX"].iter().any(|class| code.starts_with(class))
}

/// Classifies an error before COMMIT, after which the transaction has no effect.
pub fn classify_error(error: Error) -> Failure {
    let Some(rejection) = error.as_db_error() else {
        return Failure::new(
            Cause::Unreachable,
            "connection lost",
            format!("PostgreSQL: {}", net::get_root_cause(&error)),
        );
    };
    let code = rejection.code().code();
    let cause = match code {
        _ if is_transient_sqlstate(code) => Cause::Unavailable,
        // The table changed under the prepared statement, and a new connection prepares it anew.
        "0A000" if rejection.message().starts_with("cached plan") => Cause::Unavailable,
        "42501" if rejection.routine() == Some("ExecWithCheckOptions") => Cause::Rejected,
        "42501" | "42P01" | "42P10" | "42703" | "25006" => Cause::Denied,
        _ => Cause::Rejected,
    };
    create_db_failure(cause, rejection)
}

/// Classifies an error in connecting or in preparing a statement, which is independent of the rows.
pub fn classify_setup_error(error: Error) -> Failure {
    match error.as_db_error() {
        Some(rejection) if !is_transient_sqlstate(rejection.code().code()) => {
            create_db_failure(Cause::Denied, rejection)
        }
        _ => classify_error(error),
    }
}

fn create_db_failure(cause: Cause, error: &DbError) -> Failure {
    let parts: Vec<&str> = [Some(error.message()), error.detail(), error.hint()].into_iter().flatten().collect();
    Failure::new(cause, format!("SQLSTATE {}", error.code().code()), parts.join("; "))
}
