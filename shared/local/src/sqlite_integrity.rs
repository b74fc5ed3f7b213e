//! Detects a database that is damaged or has lost transactions. Item bodies have their own checksums.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rusqlite::Connection;

/// Triggers keep the totals, so they stay correct while a process of an earlier release still writes.
pub(crate) const CREATE_TOTALS: &str = "
    CREATE TABLE totals AS SELECT 0 AS write_count, coalesce(sum(version), 0) AS version_sum FROM items;
    CREATE TRIGGER count_insert AFTER INSERT ON items BEGIN
        UPDATE totals SET write_count = write_count + 1, version_sum = version_sum + new.version; END;
    CREATE TRIGGER count_update AFTER UPDATE ON items BEGIN
        UPDATE totals SET write_count = write_count + 1, version_sum = version_sum + new.version - old.version; END;
    CREATE TRIGGER count_delete AFTER DELETE ON items BEGIN
        UPDATE totals SET write_count = write_count + 1, version_sum = version_sum - old.version; END;";

/// A file beside the database with a lower bound on its write count.
///
/// Without its write-ahead log a database is valid but out of date, which nothing inside it can show.
pub(crate) struct WriteCountFile(File);

impl WriteCountFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(path).map(Self)
    }

    /// 0 if the file is missing or damaged.
    pub fn read_count(path: &Path) -> i64 {
        let content = fs::read(path).unwrap_or_default();
        let count = content.first_chunk().map_or(0, |bytes| i64::from_le_bytes(*bytes));
        if content == encode_count(count) { count } else { 0 }
    }

    /// To be called after a commit. It needs no sync, because a stale count is still a lower bound.
    pub fn update_count(&self, connection: &Connection) {
        if let Ok(count) = get_write_count(connection) {
            let _ = self.0.write_all_at(&encode_count(count), 0);
        }
    }
}

fn encode_count(count: i64) -> Vec<u8> {
    [count.to_le_bytes(), (!count).to_le_bytes()].concat()
}

pub(crate) fn get_write_count(connection: &Connection) -> rusqlite::Result<i64> {
    connection.prepare_cached("SELECT write_count FROM totals")?.query_row([], |row| row.get(0))
}

/// Whether the table and its index hold the same keys, and the versions add up to their recorded sum.
///
/// Unlike `PRAGMA integrity_check`, it does not read the overflow pages of large bodies.
pub(crate) fn verify_keys_and_versions(connection: &Connection) -> rusqlite::Result<bool> {
    let transaction = connection.unchecked_transaction()?;
    let sum_key_hashes = |sql: &str| {
        let hash_key = |row: &rusqlite::Row<'_>| {
            let mut hasher = crc32fast::Hasher::new_with_initial(row.get::<_, i64>(0)? as u32);
            for column in [1, 2] {
                hasher.update(row.get_ref(column)?.as_str()?.as_bytes());
                hasher.update(&[0]);
            }
            Ok(u64::from(hasher.finalize()))
        };
        transaction.prepare(sql)?.query_map([], hash_key)?.sum::<rusqlite::Result<u64>>()
    };
    let are_keys_equal = sum_key_hashes("SELECT rowid, part, sort FROM items NOT INDEXED")?
        == sum_key_hashes("SELECT rowid, part, sort FROM items ORDER BY part, sort")?;
    const VERSIONS_MATCH: &str = "SELECT version_sum = (SELECT coalesce(sum(version), 0) FROM items) FROM totals";
    Ok(are_keys_equal && transaction.query_row(VERSIONS_MATCH, [], |row| row.get(0))?)
}
