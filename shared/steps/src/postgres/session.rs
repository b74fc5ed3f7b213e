//! A connection that has validated the step's statement, and one batch's transaction on it.
//!
//! Futures that are joined send their statements in order without waiting, which is what pipelines the rows.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::{join_all, join3, try_join_all};
use paceline_engine::step::{Cause, Failure};
use paceline_job::json;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row, Statement};

use super::database::{Connection, classify_error, classify_setup_error};
use super::insert::{self, ROWS_PER_INSERT};
use super::markers::{IdempotencyTable, Outcomes};
use super::statements::{close_statements_and_roll_back, prepare_statement};
use super::values::{BinaryValue, Param, quote_identifier};

/// The maximum total size of the rows that a batch's statements return.
const MAX_RETURNED_BYTES: usize = 16 << 20;
/// The timeout releases the marker and the locks of a frozen worker.
const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '60s'";

pub struct Session {
    connection: Connection,
    sql: String,
    /// The statement for many rows at once, if it is a plain INSERT.
    multi_row_sql: Option<String>,
    /// `None` for a step that only reads.
    markers: Option<IdempotencyTable>,
}

/// What one row's statement did.
struct StatementResult {
    count: u64,
    rows: Vec<Row>,
}

impl Session {
    pub async fn open(
        connection: Connection,
        sql: &str,
        params: usize,
        markers: Option<&str>,
    ) -> Result<Self, Failure> {
        let client = &connection.client;
        client.batch_execute(BEGIN).await.map_err(classify_setup_error)?;
        let statement = prepare_statement(client, sql, &[]).await.map_err(classify_setup_error)?;
        let (param_types, returns_rows) = (statement.params().to_vec(), !statement.columns().is_empty());
        drop(statement);
        close_statements_and_roll_back(client).await.map_err(classify_setup_error)?;
        if param_types.len() != params {
            let message = format!("`sql` takes {} parameters, and `params` has {params}", param_types.len());
            return Err(Failure::new(Cause::Denied, "params", message));
        }
        let multi_row_sql =
            if returns_rows { None } else { insert::find_multi_row_sql(client, sql, &param_types).await };
        let markers = match markers {
            Some(table) => Some(IdempotencyTable::open(client, table).await?),
            None => None,
        };
        Ok(Self { connection, sql: sql.to_owned(), multi_row_sql, markers })
    }

    pub fn is_open(&self) -> bool {
        !self.connection.client.is_closed()
    }

    /// After an error the session must be dropped, which rolls back.
    pub async fn execute_transaction(&self, rows: &[&Vec<Param>], key: &str) -> Result<Outcomes, Failure> {
        let client = &self.connection.client;
        client.batch_execute(BEGIN).await.map_err(classify_setup_error)?;
        let Some(markers) = &self.markers else {
            client.batch_execute("SET TRANSACTION READ ONLY").await.map_err(classify_setup_error)?;
            let outcomes = self.execute_rows(rows).await?;
            return client.batch_execute("ROLLBACK").await.map(|()| outcomes).map_err(classify_error);
        };
        if let Some(outcomes) = markers.claim_key(client, key).await? {
            return client.batch_execute("ROLLBACK").await.map(|()| outcomes).map_err(classify_setup_error);
        }
        let outcomes = self.execute_rows(rows).await?;
        markers.store_outcomes(client, key, &outcomes).await?;
        client.batch_execute("COMMIT").await.map(|()| outcomes).map_err(|error| match classify_error(error) {
            // A deferred constraint failed. The engine bisects the batch to find the row.
            rejection if rejection.cause == Cause::Rejected => rejection,
            lost => Failure { cause: Cause::Unknown, retry: true, ..lost },
        })
    }

    async fn execute_rows(&self, rows: &[&Vec<Param>]) -> Result<Outcomes, Failure> {
        let (client, returned) = (&self.connection.client, AtomicUsize::new(0));
        let statement = &prepare_statement(client, &self.sql, &[]).await.map_err(classify_setup_error)?;
        client.batch_execute("SAVEPOINT good").await.map_err(classify_error)?;
        if let Some(sql) = self.multi_row_sql.as_ref().filter(|_| rows.len() >= ROWS_PER_INSERT) {
            let multi_row_insert = insert::prepare_multi_row_insert(client, sql, statement.params())
                .await
                .map_err(classify_setup_error)?;
            if self.insert_rows(&multi_row_insert, statement, rows).await? {
                return Ok(vec![Ok(CountOutputCache::default().get_output(1)); rows.len()]);
            }
            client.batch_execute("ROLLBACK TO good").await.map_err(classify_error)?;
        }
        let mut results = join_all(rows.iter().map(|row| self.execute_row(statement, row, &returned))).await;
        if let Some(Err(first)) = results.iter().find(|result| result.is_err()) {
            if first.cause != Cause::Rejected {
                return Err(first.clone());
            }
            returned.store(0, Relaxed);
            client.batch_execute("ROLLBACK TO good").await.map_err(classify_error)?;
            results =
                try_join_all(rows.iter().map(|row| self.execute_row_with_savepoint(statement, row, &returned))).await?;
        }
        if returned.into_inner() > MAX_RETURNED_BYTES {
            let message = format!("the statement returned more than {} MB", MAX_RETURNED_BYTES >> 20);
            return Err(Failure::new(Cause::Rejected, "too large", message));
        }
        let mut outputs = CountOutputCache::default();
        let Some(to_json) = &prepare_json_conversion_query(client, statement).await? else {
            return Ok(results
                .into_iter()
                .map(|result| result.map(|executed| outputs.get_output(executed.count)))
                .collect());
        };
        let output = async |result: Result<StatementResult, Failure>| match result {
            Ok(executed) => build_rows_output(client, to_json, executed).await.map(Ok),
            Err(rejection) => Ok(Err(rejection)),
        };
        try_join_all(results.into_iter().map(output)).await
    }

    /// Returns false unless every row was inserted, since only then is each one's outcome known.
    async fn insert_rows(
        &self,
        multi_row_insert: &Statement,
        single_row_insert: &Statement,
        rows: &[&Vec<Param>],
    ) -> Result<bool, Failure> {
        let (groups, rest) = rows.as_chunks::<ROWS_PER_INSERT>();
        let groups = groups.iter().map(|group| (multi_row_insert, &group[..]));
        let insert = async |(statement, rows): (&Statement, &[&Vec<Param>])| {
            let params: Vec<&Param> = rows.iter().copied().flatten().collect();
            let count = self.connection.client.execute_raw(statement, params).await.map_err(classify_error)?;
            Ok::<_, Failure>(count == rows.len() as u64)
        };
        let outcomes = join_all(groups.chain(rest.chunks(1).map(|row| (single_row_insert, row))).map(insert)).await;
        match outcomes.into_iter().find(|outcome| !matches!(outcome, Ok(true))) {
            Some(Err(failure)) if failure.cause != Cause::Rejected => Err(failure),
            first_mismatch => Ok(first_mismatch.is_none()),
        }
    }

    /// Executes `row` so that its failure rolls back only itself. After a success the savepoint advances and the
    /// rollback is a no-op; after a failure the advance fails too, and the rollback restores the transaction.
    async fn execute_row_with_savepoint(
        &self,
        statement: &Statement,
        row: &[Param],
        returned: &AtomicUsize,
    ) -> Result<Result<StatementResult, Failure>, Failure> {
        let client = &self.connection.client;
        let (advance_savepoint, roll_back) =
            (client.batch_execute("RELEASE good; SAVEPOINT good"), client.batch_execute("ROLLBACK TO good"));
        let (result, moved, rolled_back) =
            join3(self.execute_row(statement, row, returned), advance_savepoint, roll_back).await;
        rolled_back.map_err(classify_setup_error)?;
        match result {
            Ok(executed) => moved.map(|()| Ok(executed)).map_err(classify_setup_error),
            Err(rejection) if rejection.cause == Cause::Rejected => Ok(Err(rejection)),
            Err(other) => Err(other),
        }
    }

    async fn execute_row(
        &self,
        statement: &Statement,
        row: &[Param],
        returned: &AtomicUsize,
    ) -> Result<StatementResult, Failure> {
        const ROW_OVERHEAD: usize = 64;
        let mut stream = pin!(self.connection.client.query_raw(statement, row).await.map_err(classify_error)?);
        let mut rows = Vec::new();
        while let Some(row) = stream.try_next().await.map_err(classify_error)? {
            if returned.fetch_add(row.raw_size_bytes() + ROW_OVERHEAD, Relaxed) <= MAX_RETURNED_BYTES {
                rows.push(row);
            }
        }
        Ok(StatementResult { count: stream.rows_affected().unwrap_or(0), rows })
    }
}

/// Shares one output buffer among consecutive rows with the same count.
#[derive(Default)]
struct CountOutputCache(Option<(u64, Bytes)>);

impl CountOutputCache {
    fn get_output(&mut self, count: u64) -> Bytes {
        self.0.take_if(|(last, _)| *last != count);
        self.0.get_or_insert_with(|| (count, format!("{{\"count\":{count}}}").into())).1.clone()
    }
}

/// The driver receives binary values. Sending them back through `row_to_json` supports every type, including
/// user-defined ones.
async fn prepare_json_conversion_query(client: &Client, statement: &Statement) -> Result<Option<Statement>, Failure> {
    if statement.columns().is_empty() {
        return Ok(None);
    }
    let (mut fields, mut types) = (Vec::new(), Vec::new());
    for (column, number) in statement.columns().iter().zip(1..) {
        fields.push(format!("${number} AS {}", quote_identifier(column.name())));
        types.push(if *column.type_() == Type::VOID { Type::TEXT } else { column.type_().clone() });
    }
    let sql = format!("SELECT row_to_json(paceline_row)::text FROM (SELECT {}) paceline_row", fields.join(", "));
    prepare_statement(client, &sql, &types).await.map(Some).map_err(classify_setup_error)
}

async fn build_rows_output(client: &Client, to_json: &Statement, executed: StatementResult) -> Result<Bytes, Failure> {
    let convert = async |row: &Row| {
        let values = (0..row.len()).map(|index| row.get::<_, Option<BinaryValue<'_>>>(index));
        client.query_raw(to_json, values).await?.try_collect::<Vec<Row>>().await
    };
    let converted = try_join_all(executed.rows.iter().map(convert)).await.map_err(classify_error)?;
    let rows: Vec<&str> = converted.iter().flatten().map(|row| row.get(0)).collect();
    let output = format!("{{\"count\":{},\"rows\":[{}]}}", executed.count, rows.join(","));
    let compact = json::compact(output.as_bytes()).map_err(|reason| {
        Failure::new(Cause::Rejected, "output", format!("a returned row cannot be stored: {reason}"))
    })?;
    Ok(compact.into_owned().into())
}
