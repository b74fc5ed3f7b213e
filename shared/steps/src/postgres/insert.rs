//! Joins the rows of a plain INSERT into one statement, which is several times faster than one each.

use regex::{Captures, Regex};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error, Statement};

use super::statements::prepare_statement;

/// The rows in one joined statement.
pub const ROWS_PER_INSERT: usize = 50;
/// The driver counts a statement's parameters in 16 bits.
const MAX_PARAMS: usize = i16::MAX as usize / ROWS_PER_INSERT;

/// The SQL for [`ROWS_PER_INSERT`] rows, unless its effect could differ from that of single-row statements.
pub async fn find_multi_row_sql(client: &Client, sql: &str, param_types: &[Type]) -> Option<String> {
    const IS_PLAIN: &str = "SELECT relkind = 'r' AND NOT (relhasrules OR relrowsecurity)
        AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND (NOT tgisinternal OR tgconstrrelid = c.oid))
        FROM pg_class c WHERE oid = to_regclass($1::text)";
    let (table, sql) = build_multi_row_insert(sql, param_types.len())?;
    client.query_typed_one(IS_PLAIN, &[(&table, Type::TEXT)]).await.ok().filter(|found| found.get(0))?;
    client.batch_execute("BEGIN").await.ok()?;
    let is_valid = prepare_multi_row_insert(client, &sql, param_types).await.is_ok();
    client.batch_execute("ROLLBACK").await.ok().filter(|()| is_valid).map(|()| sql)
}

pub async fn prepare_multi_row_insert(client: &Client, sql: &str, param_types: &[Type]) -> Result<Statement, Error> {
    let types: Vec<Type> = (0..ROWS_PER_INSERT).flat_map(|_| param_types).cloned().collect();
    prepare_statement(client, sql, &types).await
}

/// The table and the joined statement, unless a row's values could read the table.
fn build_multi_row_insert(sql: &str, params: usize) -> Option<(String, String)> {
    let (name, constant) = (r#"(?:[[:word:]]+|"[[:word:] ]+")"#, r"'[^'$\\]*'|now\(\)");
    let columns = format!(r"\s*(?:\((?:{name}|[\s,])+\))?\s*");
    let head = format!(r"INSERT\s+INTO\s+({name}(?:\.{name})?){columns}VALUES\s*");
    let values = format!(r"\((?:[\s,:\[\][:word:]]|\$[0-9]+|{constant})+\)");
    let conflict = format!(r"\s*ON\s+CONFLICT{columns}(?:[\s,.=+]|{name}|{constant})+");
    let pattern = |text: &str| Regex::new(text).expect("the pattern is valid");
    let parts = pattern(&format!("(?i)^({head})({values})({conflict})?$")).captures(sql)?;
    let (parameter, tail) = (pattern(r"\$([0-9]+)"), parts.get(4).map_or("", |tail| tail.as_str()));
    let values_of = |row: usize| {
        let renumber = |found: &Captures<'_>| format!("${}", found[1].parse::<usize>().unwrap_or(0) + row * params);
        parameter.replace_all(&parts[3], renumber)
    };
    let rows: Vec<_> = (0..ROWS_PER_INSERT).map(values_of).collect();
    (params <= MAX_PARAMS).then(|| (parts[2].to_owned(), format!("{}{}{tail}", &parts[1], rows.join(","))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_renumbered_for_each_row() {
        let sql = build_multi_row_insert(
            "insert into s.\"My T\" (a, b) values ($2::int[], $1, 'x', now()) on conflict do nothing",
            2,
        );
        let (table, sql) = sql.unwrap();
        assert_eq!(table, "s.\"My T\"");
        assert!(sql.starts_with("insert into s.\"My T\" (a, b) values ($2::int[], $1, 'x', now()),($4::int[], $3,"));
        assert!(sql.ends_with(",($100::int[], $99, 'x', now()) on conflict do nothing"), "{sql}");
    }

    #[test]
    fn other_statements_are_not_combined() {
        for sql in [
            "INSERT INTO t VALUES ($1, (SELECT count(*) FROM t))",
            "INSERT INTO t VALUES ($1, next_number())",
            "INSERT INTO t VALUES ($1), ($1)",
            "INSERT INTO t VALUES ($1, 'costs $1')",
            "INSERT INTO t VALUES ($1, $$ $1 $$)",
            "INSERT INTO t VALUES ($1) ON CONFLICT (id) DO UPDATE SET n = $1",
            "INSERT INTO t VALUES ($1) ON CONFLICT (id) DO UPDATE SET n = (SELECT max(n) FROM t)",
            "WITH gone AS (DELETE FROM t) INSERT INTO t VALUES ($1)",
            "UPDATE t SET n = $1",
        ] {
            assert_eq!(build_multi_row_insert(sql, 1), None, "{sql}");
        }
    }
}
