//! Connection pooling, timeouts and failures for network steps.

use std::error::Error;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use paceline_engine::step::{Attempt, Cause, Failure, Profile};
use paceline_job::{Compiler, Problem, StepEntry, Text};

/// A third of the step's timeout, so that an unresponsive host is reported as unreachable instead of in doubt.
pub fn get_connect_timeout(entry: &StepEntry) -> Duration {
    entry.spec.timeout.map_or(Profile::TIMEOUT, |time| time.0).min(Profile::TIMEOUT) / 3
}

pub fn create_unreachable_failure(destination: &str, reason: &str) -> Failure {
    Failure::new(Cause::Unreachable, "unreachable", format!("cannot connect to {destination}: {reason}"))
}

/// Fails the row for a reason that may not have applied to an earlier attempt, so a resend stays in doubt.
pub fn create_row_failure(attempt: &Attempt, kind: impl Into<String>, message: impl Into<String>) -> Failure {
    Failure::new(if attempt.is_resend { Cause::Unavailable } else { Cause::Rejected }, kind, message).with_retry(false)
}

/// Idle connections. One in use is owned by its request, so a request that times out closes it.
pub struct Pool<T>(Mutex<Vec<T>>);

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Pool<T> {
    pub fn take_idle(&self) -> Option<T> {
        self.0.lock().expect("the lock is not poisoned").pop()
    }

    pub fn put_idle(&self, connection: T) {
        self.0.lock().expect("the lock is not poisoned").push(connection);
    }
}

/// Renders a credential, and masks it if it uses `secret()`. Masking a literal such as "none" would remove that word
/// from every result.
pub fn render_credential(text: &Text, compiler: &mut Compiler<'_>) -> Result<String, Problem> {
    let value = compiler.constant(text)?;
    if text.as_str().contains("secret(") {
        compiler.secrets.add_masked_value(&value);
    }
    Ok(value)
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// The message of the innermost error. Outer errors may contain the URL.
pub fn get_root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
