//! Prepared statements that live only inside one transaction.
//!
//! A pooler in transaction mode gives each transaction any server connection, which other clients use as well.

use futures::future::join;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error, SimpleQueryMessage, Statement};

/// Prepares `sql` in the open transaction. Dropping the statement closes it, which must precede the transaction's end.
pub async fn prepare_statement(client: &Client, sql: &str, types: &[Type]) -> Result<Statement, Error> {
    loop {
        let (savepoint, prepared) =
            join(client.batch_execute("SAVEPOINT naming"), client.prepare_typed(sql, types)).await;
        savepoint?;
        match prepared {
            // Another client has left a statement of this name. The driver's next name differs.
            Err(error) if error.code() == Some(&SqlState::DUPLICATE_PSTATEMENT) => {
                client.batch_execute("ROLLBACK TO naming").await?;
            }
            prepared => return prepared,
        }
    }
}

/// Rolls back, after closing the statements that the driver prepared in this transaction to look up user-defined types.
pub async fn close_statements_and_roll_back(client: &Client) -> Result<(), Error> {
    const LIST: &str = "SELECT name FROM pg_prepared_statements WHERE prepare_time >= now() AND name ~ '^s[0-9]+$'";
    let mut sql = String::new();
    for message in client.simple_query(LIST).await? {
        if let SimpleQueryMessage::Row(row) = message {
            sql += &format!("DEALLOCATE {}; ", row.get(0).unwrap_or_default());
        }
    }
    client.batch_execute(&(sql + "ROLLBACK")).await
}
