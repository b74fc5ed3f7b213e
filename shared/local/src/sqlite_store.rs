//! The key-value store on SQLite. One thread owns the connection, and commits all pending writes with one sync.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use async_trait::async_trait;
use paceline_engine::ports::{Item, Key, KeyValueStore, Page, PortError, PortResult, PutOutcome};
use rusqlite::{Connection, ErrorCode, OptionalExtension, Row, params};
use tokio::sync::oneshot;

use crate::disk::to_port_error;
use crate::disk_reserve::DiskReserve;
use crate::sqlite_integrity::WriteCountFile;
use crate::sqlite_schema::open_database;
use crate::state_layout::WRITE_COUNT;

const MAX_PAGE_ITEMS: usize = 1000;

/// Responds to the caller, once it is known whether the transaction has committed.
type Responder = Box<dyn FnOnce(Option<&rusqlite::Error>) + Send>;

/// Receives no connection once the transaction has failed.
type Query = Box<dyn FnOnce(Option<&Connection>) -> (Responder, Option<rusqlite::Error>) + Send>;

struct Request {
    is_write: bool,
    query: Query,
}

pub(crate) struct SqliteStore {
    requests: mpsc::Sender<Request>,
    thread: Option<JoinHandle<()>>,
}

/// Closing the connection empties the write-ahead log, which may hold rows that were deleted.
impl Drop for SqliteStore {
    fn drop(&mut self) {
        self.requests = mpsc::channel().0;
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl SqliteStore {
    pub fn open(directory: &Path, reserve: Arc<DiskReserve>) -> paceline_engine::Result<Self> {
        let (connection, count_path) = (open_database(directory)?, directory.join(WRITE_COUNT));
        let count_file = WriteCountFile::open(&count_path).map_err(to_port_error(&count_path))?;
        let (requests, receiver) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            while let Ok(first) = receiver.recv() {
                execute_batch(
                    &connection,
                    [first].into_iter().chain(receiver.try_iter()).collect(),
                    &reserve,
                    &count_file,
                );
            }
        });
        Ok(Self { requests, thread: Some(thread) })
    }

    async fn execute_query<T: Send + 'static>(
        &self,
        is_write: bool,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> PortResult<T> {
        let (sender, response) = oneshot::channel();
        let run = move |connection: Option<&Connection>| {
            let (value, error) = match connection.map(query).transpose() {
                Ok(value) => (value, None),
                Err(error) => (None, Some(error)),
            };
            let respond = move |error: Option<&rusqlite::Error>| {
                let failure =
                    || PortError(format!("the state database: {}", error.map(ToString::to_string).unwrap_or_default()));
                drop(sender.send(value.filter(|_| error.is_none()).ok_or_else(failure)));
            };
            (Box::new(respond) as Responder, error)
        };
        drop(self.requests.send(Request { is_write, query: Box::new(run) }));
        response.await.unwrap_or_else(|_| Err(PortError("the state database has closed".into())))
    }
}

fn execute_batch(connection: &Connection, requests: Vec<Request>, reserve: &DiskReserve, count_file: &WriteCountFile) {
    let is_write = requests.iter().any(|request| request.is_write);
    let execute = |sql| {
        if is_write {
            connection.prepare_cached(sql).and_then(|mut statement| statement.execute([])).err()
        } else {
            None
        }
    };
    let (mut responders, mut failure) = (Vec::new(), execute("BEGIN IMMEDIATE"));
    for request in requests {
        let (responder, error) = (request.query)(failure.is_none().then_some(connection));
        responders.push(responder);
        failure = failure.or(error);
    }
    let failure = failure.or_else(|| execute("COMMIT"));
    if let Some(error) = &failure {
        execute("ROLLBACK");
        if error.sqlite_error_code() == Some(ErrorCode::DiskFull) {
            reserve.release_space();
        }
    } else if is_write {
        count_file.update_count(connection);
    }
    responders.into_iter().for_each(|respond| respond(failure.as_ref()));
}

fn read_item(row: &Row<'_>) -> rusqlite::Result<Item> {
    Ok(Item { version: row.get::<_, i64>(0)? as u64, body: row.get::<_, Vec<u8>>(1)?.into() })
}

fn select_item(connection: &Connection, key: &Key) -> rusqlite::Result<Item> {
    connection
        .prepare_cached("SELECT version, body FROM items WHERE part = ? AND sort = ?")?
        .query_row([&key.partition, &key.sort], read_item)
}

#[async_trait]
impl KeyValueStore for SqliteStore {
    fn is_billed_by_size(&self) -> bool {
        false
    }

    async fn get_item(&self, key: &Key) -> PortResult<Option<Item>> {
        let key = key.clone();
        self.execute_query(false, move |connection| select_item(connection, &key).optional()).await
    }

    async fn put_item(&self, key: &Key, item: Item) -> PortResult<PutOutcome> {
        const UPSERT: &str = "INSERT INTO items VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET version = ?3, body = ?4 WHERE version < ?3";
        let key = key.clone();
        self.execute_query(true, move |connection| {
            match connection.prepare_cached(UPSERT)?.execute(params![
                key.partition,
                key.sort,
                item.version as i64,
                &item.body[..]
            ])? {
                0 => select_item(connection, &key).map(PutOutcome::Conflict),
                _ => Ok(PutOutcome::Stored),
            }
        })
        .await
    }

    async fn list_items(&self, partition: &str, after: Option<&str>) -> PortResult<Page<Item>> {
        const PAGE: &str = "SELECT version, body, sort FROM items WHERE part = ? AND sort > ? ORDER BY sort LIMIT ?";
        let (partition, after) = (partition.to_owned(), after.unwrap_or_default().to_owned());
        self.execute_query(false, move |connection| {
            let mut statement = connection.prepare_cached(PAGE)?;
            let rows = statement.query_map(params![partition, after, MAX_PAGE_ITEMS as i64], |row| {
                Ok((row.get(2)?, read_item(row)?))
            })?;
            let entries: Vec<(String, Item)> = rows.collect::<rusqlite::Result<_>>()?;
            Ok(Page { next: entries.get(MAX_PAGE_ITEMS - 1).map(|(sort, _)| sort.clone()), entries })
        })
        .await
    }

    async fn delete_item(&self, key: &Key) -> PortResult<()> {
        const DELETE: &str = "DELETE FROM items WHERE part = ? AND sort = ?";
        let key = key.clone();
        self.execute_query(true, move |connection| {
            connection.prepare_cached(DELETE)?.execute([&key.partition, &key.sort]).map(drop)
        })
        .await
    }
}
