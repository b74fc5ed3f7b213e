//! The idempotency table. A batch's marker row commits in the batch's transaction, and stores its outcomes.

use bytes::Bytes;
use paceline_engine::step::{Cause, Failure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::database::{classify_error, classify_setup_error};
use super::values::quote_identifier;

pub type Outcomes = Vec<Result<Bytes, Failure>>;

/// Its statements are unnamed, so they work through a pooler.
pub struct IdempotencyTable {
    insert_sql: String,
    update_sql: String,
    select_sql: String,
}

/// Consecutive rows with the same outcome.
#[derive(Serialize, Deserialize)]
struct OutcomeRange {
    rows: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<(String, String)>,
}

impl IdempotencyTable {
    /// Creates the table only if it is missing, so that a role without CREATE can use an existing one.
    pub async fn open(client: &Client, name: &str) -> Result<Self, Failure> {
        let table = name.split('.').map(quote_identifier).collect::<Vec<_>>().join(".");
        let found = client
            .query_typed_one("SELECT to_regclass($1) IS NOT NULL", &[(&table, Type::TEXT)])
            .await
            .map_err(classify_setup_error)?;
        if !found.get::<_, bool>(0) {
            // IF NOT EXISTS alone fails when two sessions race.
            let create = format!(
                "BEGIN; SELECT pg_advisory_xact_lock(hashtext('paceline markers')); CREATE TABLE IF NOT EXISTS {table} \
                 (key text PRIMARY KEY, outcomes text, created timestamptz NOT NULL DEFAULT now()); COMMIT"
            );
            client.batch_execute(&create).await.map_err(|error| {
                let mut failure = classify_setup_error(error);
                failure.detail.message = format!(
                    "cannot create the table {name}, which prevents duplicate writes: {}",
                    failure.detail.message
                );
                failure
            })?;
        }
        Ok(Self {
            insert_sql: format!("INSERT INTO {table} (key) VALUES ($1) ON CONFLICT DO NOTHING"),
            update_sql: format!("UPDATE {table} SET outcomes = $2 WHERE key = $1"),
            select_sql: format!("SELECT outcomes FROM {table} WHERE key = $1"),
        })
    }

    /// Inserts the marker for `key`, or returns the outcomes of a committed attempt. Blocks while another attempt's
    /// transaction is open.
    pub async fn claim_key(&self, client: &Client, key: &str) -> Result<Option<Outcomes>, Failure> {
        if client.execute_typed(&self.insert_sql, &[(&key, Type::TEXT)]).await.map_err(classify_setup_error)? == 1 {
            return Ok(None);
        }
        let marker =
            client.query_typed_one(&self.select_sql, &[(&key, Type::TEXT)]).await.map_err(classify_setup_error)?;
        let unreadable = || {
            Failure::new(Cause::Unknown, "marker", "the batch was committed, and its marker cannot be read")
                .with_retry(false)
        };
        marker.try_get(0).ok().and_then(decode_outcomes).map(Some).ok_or_else(unreadable)
    }

    pub async fn store_outcomes(&self, client: &Client, key: &str, outcomes: &Outcomes) -> Result<(), Failure> {
        client
            .execute_typed(&self.update_sql, &[(&key, Type::TEXT), (&encode_outcomes(outcomes), Type::TEXT)])
            .await
            .map(drop)
            .map_err(classify_error)
    }
}

fn encode_outcomes(outcomes: &Outcomes) -> String {
    let to_range = |rows_in_range: &[Result<Bytes, Failure>]| OutcomeRange {
        rows: rows_in_range.len(),
        output: rows_in_range[0].as_ref().ok().map(|output| serde_json::from_slice(output).expect("outputs are JSON")),
        error: rows_in_range[0]
            .as_ref()
            .err()
            .map(|failure| (failure.detail.kind.clone(), failure.detail.message.clone())),
    };
    let ranges: Vec<OutcomeRange> =
        outcomes.chunk_by(|a, b| matches!((a, b), (Ok(a), Ok(b)) if a == b)).map(to_range).collect();
    serde_json::to_string(&ranges).expect("JSON values serialize")
}

fn decode_outcomes(text: &str) -> Option<Outcomes> {
    let mut outcomes = Vec::new();
    for OutcomeRange { rows, output, error } in serde_json::from_str::<Vec<OutcomeRange>>(text).ok()? {
        let outcome = match error {
            Some((kind, message)) => Err(Failure::new(Cause::Rejected, kind, message)),
            None => Ok(Bytes::from(output?.get().to_owned())),
        };
        outcomes.extend(std::iter::repeat_n(outcome, rows));
    }
    Some(outcomes)
}
