//! A query as a job's source, read a page at a time in the order of its key.

use std::num::NonZeroU32;
use std::pin::pin;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use paceline_engine::step::{Action, Attempt, Cause, Failure, Profile, Reply, Step};
use paceline_job::spec::OneOrMany;
use paceline_job::{Compiler, Expr, Problem, Scope, StepEntry, Text, json};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::database::{Connection, Database, classify_error};
use super::statements::{close_statements_and_roll_back, prepare_statement};
use super::values::{self, Param, quote_identifier};
use crate::net::Pool;
use crate::tls::TlsSettings;

const PAGE_ROWS: u32 = 5000;
/// A page ends early once it holds this much.
const PAGE_BYTES: usize = 4 << 20;
/// All pages share this transaction's snapshot. The timeout ends it if the process freezes or waits for long.
const BEGIN_SNAPSHOT: &str =
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = '60s'";

/// Takes the job's rows from a query.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Such as postgres://USER:PASSWORD@HOST/DATABASE?sslmode=verify-full.
    url: Text,
    /// A query, with $1, $2 and so on for the values.
    sql: Text,
    /// An expression for each parameter.
    #[serde(default)]
    params: Vec<Text>,
    /// The column of the query, or the columns, that are unique and never null. Rows come in this order.
    key: OneOrMany<String>,
    /// Rows in a page.
    page_size: Option<NonZeroU32>,
    /// The certificate authority of the server: PEM text, or a file of it.
    ca: Option<Text>,
    /// A client certificate: PEM text, or a file of it.
    client_cert: Option<Text>,
    /// The certificate's private key, unless `client_cert` holds it: PEM text, or a file of it.
    client_key: Option<Text>,
}

struct Source {
    database: Database,
    params: Vec<Expr>,
    key: String,
    page_rows: u32,
    null_key_sql: String,
    first_page_sql: String,
    next_page_sql: String,
    /// Returns the key columns, for their types.
    key_types_sql: String,
    /// Counts the rows up to a key.
    count_sql: String,
    snapshots: Pool<Snapshot>,
}

/// An open transaction, and the number of rows that have been read in order up to its next page.
struct Snapshot {
    connection: Connection,
    row_count: u64,
}

struct Page {
    /// The job's parameters, and on later pages the last row's key.
    params: Vec<Param>,
    is_first: bool,
    /// The number of rows in earlier pages. `None` in a position that does not record it.
    earlier_row_count: Option<u64>,
}

pub fn build(settings: Settings, entry: &StepEntry, compiler: &mut Compiler<'_>) -> Result<Action, Problem> {
    if settings.key.0.is_empty() {
        return Err(compiler.job.create_problem(entry.span.clone(), "`key` names no column"));
    }
    let query = format!("(\n{}\n) paceline_row", values::compile_sql(&settings.sql, compiler)?);
    let columns: Vec<String> =
        settings.key.0.iter().map(|name| format!("paceline_row.{}", quote_identifier(name))).collect();
    let each = |pattern: &dyn Fn(&str, usize) -> String, between: &str| {
        columns
            .iter()
            .zip(settings.params.len() + 1..)
            .map(|(column, number)| pattern(column, number))
            .collect::<Vec<_>>()
            .join(between)
    };
    let (order, page_rows) = (columns.join(", "), settings.page_size.map_or(PAGE_ROWS, u32::from));
    let texts = each(&|column, _| format!("{column}::text"), ", ");
    let key_params = each(&|_, number| format!("${number}"), ", ");
    // One extra row shows whether another page follows, and whether the key repeats across the page boundary.
    let page = |filter: &str| {
        format!(
            "SELECT row_to_json(paceline_row)::text, json_build_array({texts})::text, rank() OVER (ORDER BY {order}) \
             FROM {query} {filter} ORDER BY {order} LIMIT {}",
            u64::from(page_rows) + 1
        )
    };
    let tls = TlsSettings { ca: &settings.ca, client_cert: &settings.client_cert, client_key: &settings.client_key };
    Ok(Action::send(Source {
        database: Database::compile(&settings.url, tls, entry, compiler)?,
        params: settings.params.iter().map(|param| compiler.expr(param)).collect::<Result<_, _>>()?,
        key: settings.key.0.join(", "),
        null_key_sql: format!(
            "SELECT FROM {query} WHERE {} LIMIT 1",
            each(&|column, _| format!("{column} IS NULL"), " OR ")
        ),
        first_page_sql: page(""),
        next_page_sql: page(&format!("WHERE ({order}) > ({key_params})")),
        page_rows,
        key_types_sql: format!("SELECT {order} FROM {query}"),
        count_sql: format!("SELECT count(*) FROM {query} WHERE ({order}) <= ({key_params})"),
        snapshots: Pool::default(),
    }))
}

impl Source {
    async fn fetch_page(&self, page: &Page) -> Result<Bytes, Failure> {
        // A snapshot can have ended unnoticed, so any error in it is repeated on a new connection.
        if let Some(snapshot) =
            self.snapshots.take_idle().filter(|snapshot| Some(snapshot.row_count) == page.earlier_row_count)
            && let Ok(output) = self.read_in_snapshot(snapshot.connection, page).await
        {
            return Ok(output);
        }
        let connection = self.database.connect().await?;
        connection.client.batch_execute(BEGIN_SNAPSHOT).await.map_err(classify_error)?;
        self.check_earlier_pages(&connection.client, page).await?;
        self.read_in_snapshot(connection, page).await
    }

    async fn read_in_snapshot(&self, connection: Connection, page: &Page) -> Result<Bytes, Failure> {
        match self.query_page(&connection.client, page).await? {
            (output, Some(row_count)) => {
                self.snapshots.put_idle(Snapshot { connection, row_count });
                Ok(output)
            }
            (output, None) => {
                close_statements_and_roll_back(&connection.client).await.map(|()| output).map_err(classify_error)
            }
        }
    }

    /// In a new snapshot, a row whose time key was updated would be read a second time.
    async fn check_earlier_pages(&self, client: &Client, page: &Page) -> Result<(), Failure> {
        let Some(expected_count) = page.earlier_row_count.filter(|_| !page.is_first) else { return Ok(()) };
        let key_columns = prepare_statement(client, &self.key_types_sql, &[]).await.map_err(classify_source_error)?;
        if !key_columns
            .columns()
            .iter()
            .any(|column| matches!(*column.type_(), Type::TIMESTAMP | Type::TIMESTAMPTZ | Type::DATE))
        {
            return Ok(());
        }
        let count_statement = prepare_statement(client, &self.count_sql, &[]).await.map_err(classify_source_error)?;
        let mut rows = pin!(client.query_raw(&count_statement, &page.params).await.map_err(classify_source_error)?);
        let count = rows.try_next().await.map_err(classify_source_error)?.map_or(0, |row| row.get::<_, i64>(0));
        (count.cast_unsigned() == expected_count).ok_or_else(|| {
            let message = format!(
                "rows moved in the order of the key ({}) while the read was interrupted: the {expected_count} that were read are now {count}; \
                 run the job again, or use a key that never changes",
                self.key
            );
            Failure::new(Cause::Rejected, "key", message)
        })
    }

    /// Returns the output and, if another page follows, the number of rows up to it.
    async fn query_page(&self, client: &Client, page: &Page) -> Result<(Bytes, Option<u64>), Failure> {
        let query = async |sql: &str| {
            let statement = prepare_statement(client, sql, &[]).await.map_err(classify_source_error)?;
            if statement.params().len() != page.params.len() {
                return Err(Failure::new(
                    Cause::Rejected,
                    "params",
                    "`params` does not have one value for each parameter of `sql`",
                ));
            }
            client.query_raw(&statement, &page.params).await.map_err(classify_source_error)
        };
        let bad_key = |reason: String| {
            Failure::new(
                Cause::Rejected,
                "key",
                format!("the key ({}) {reason}, so paging by it would lose rows", self.key),
            )
        };
        if page.is_first
            && pin!(query(&self.null_key_sql).await?).try_next().await.map_err(classify_source_error)?.is_some()
        {
            return Err(bad_key("is null in some rows".into()));
        }
        let mut rows = pin!(query(if page.is_first { &self.first_page_sql } else { &self.next_page_sql }).await?);
        let (mut out, mut count, mut last_key, mut has_next) = (b"{\"rows\":[".to_vec(), 0, String::new(), false);
        while let Some(row) = rows.try_next().await.map_err(classify_source_error)? {
            if row.get::<_, i64>(2) <= i64::from(count) {
                return Err(bad_key(format!("is {last_key} in more than one row")));
            }
            if count == self.page_rows || out.len() >= PAGE_BYTES {
                has_next = true;
                break;
            }
            let unreadable = |reason| Failure::new(Cause::Rejected, "row", format!("a row cannot be read: {reason}"));
            json::write_comma(&mut out);
            out.extend_from_slice(&json::compact(row.get::<_, &str>(0).as_bytes()).map_err(unreadable)?);
            row.get::<_, &str>(1).clone_into(&mut last_key);
            count += 1;
        }
        let row_count = page.earlier_row_count.filter(|_| has_next).map(|earlier| earlier + u64::from(count));
        // The position is the key's values as strings, followed by the row count as a number.
        let next = match row_count {
            Some(row_count) => format!("{}, {row_count}]", last_key.trim_suffix(']')),
            None if has_next => last_key,
            None => "null".to_owned(),
        };
        out.extend_from_slice(format!("],\"next\":{next}}}").as_bytes());
        Ok((out.into(), row_count))
    }
}

/// An invalid source query rejects the job, whereas an invalid step statement halts the run.
fn classify_source_error(error: tokio_postgres::Error) -> Failure {
    match classify_error(error) {
        failure if failure.cause == Cause::Denied => Failure { cause: Cause::Rejected, ..failure },
        failure => failure,
    }
}

#[async_trait]
impl Step for Source {
    type Request = Page;

    fn profile(&self) -> Profile {
        Profile { idempotent: true, ..Profile::new(&self.database.destination) }
    }

    fn prepare(&self, scope: &Scope) -> Result<Page, String> {
        let mut params = values::evaluate_params(&self.params, scope)?;
        let position = scope.get("position").unwrap_or_default();
        let parts: Vec<_> = position.try_iter().into_iter().flatten().collect();
        params.extend(parts.iter().filter_map(|part| part.as_str()).map(|text| Param::Text(text.to_owned())));
        let earlier_row_count = parts.last().map_or(Some(0), |last| last.as_usize().map(|count| count as u64));
        Ok(Page { is_first: parts.is_empty(), params, earlier_row_count })
    }

    async fn send(&self, pages: &[&Page], _: &Attempt) -> Reply {
        self.fetch_page(pages[0]).await.into()
    }

    fn describe(&self, page: &Page) -> String {
        values::describe_statement(&self.first_page_sql, &page.params)
    }
}
