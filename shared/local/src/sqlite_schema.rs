//! Opens the database: creates or migrates its schema, and refuses it if it is damaged or missing.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use paceline_engine::ports::PortError;
use paceline_engine::{Error, Result};
use paceline_job::Problem;
use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior};

use crate::disk::to_port_error;
use crate::sqlite_integrity::{CREATE_TOTALS, WriteCountFile, get_write_count, verify_keys_and_versions};
use crate::state_layout::{DATABASE, WRITE_COUNT, has_run_blobs};

/// The statement at index `n` takes the schema from version `n` to the next.
const MIGRATIONS: [&str; 2] = [
    "CREATE TABLE items (part TEXT NOT NULL, sort TEXT NOT NULL, version INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (part, sort))",
    CREATE_TOTALS,
];

pub(crate) fn open_database(directory: &Path) -> Result<Connection> {
    let path = directory.join(DATABASE);
    // These are read first, because another process may be creating the state or writing to it.
    let min_write_count = WriteCountFile::read_count(&directory.join(WRITE_COUNT));
    let has_earlier_state = min_write_count > 0 || has_run_blobs(directory);
    if has_earlier_state && !fs::metadata(&path).is_ok_and(|metadata| metadata.len() > 0) {
        return Err(create_damage_error(directory, "is missing or empty"));
    }
    create_private_file(&path).map_err(to_port_error(&path))?;
    let convert_error = |error: rusqlite::Error| match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) | None => {
            create_damage_error(directory, &format!("is damaged ({error})"))
        }
        Some(_) => PortError(format!("{}: {error}", path.display())).into(),
    };
    let connection = open_connection(&path).map_err(convert_error)?;
    let lacks_writes = format!("lacks its latest writes, because {DATABASE}-wal is missing or damaged");
    match get_schema_version(&connection).map_err(convert_error)? {
        version if version > MIGRATIONS.len() => return Err(Error::NewerFormat(path.display().to_string())),
        0 if has_earlier_state => return Err(create_damage_error(directory, &lacks_writes)),
        version if version < MIGRATIONS.len() => migrate_schema(&connection).map_err(convert_error)?,
        _ => {}
    }
    if get_write_count(&connection).map_err(convert_error)? < min_write_count {
        return Err(create_damage_error(directory, &lacks_writes));
    }
    let is_intact = verify_keys_and_versions(&connection).map_err(convert_error)?;
    is_intact.then_some(connection).ok_or_else(|| create_damage_error(directory, "is damaged"))
}

/// Returns free pages to the file system, once they are a quarter of the file.
pub(crate) fn compact_database(directory: &Path) -> rusqlite::Result<()> {
    let connection = open_connection(&directory.join(DATABASE))?;
    let get_count = |pragma| connection.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0));
    if 4 * get_count("freelist_count")? >= get_count("page_count")? {
        connection.execute_batch("VACUUM")?;
    }
    Ok(())
}

fn create_damage_error(directory: &Path, damage: &str) -> Error {
    let directory = directory.display();
    let help = format!(
        "it records which rows were sent, so restore the whole of {directory} from a backup. The files in \
         {directory}/runs/*/out are intact. To start without that record, which may send rows again, move {directory} away"
    );
    Problem::new(format!("{directory}/{DATABASE} {damage}")).help(help).into()
}

/// SQLite gives the files that it creates beside the database the same permissions.
fn create_private_file(path: &Path) -> io::Result<()> {
    // Closing a descriptor would release this process's locks on an open database, so an existing file is not opened.
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            if fs::metadata(path)?.mode() & 0o077 != 0 {
                // This fails for another user's database, which then stays as they set it.
                let _ = fs::set_permissions(path, Permissions::from_mode(0o600));
            }
            Ok(())
        }
        result => result.map(drop),
    }
}

fn open_connection(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(10))?;
    // Two processes that create the database at once get "busy" here without any waiting.
    let mut attempt_count = 0;
    while let Err(error) = connection.execute_batch("PRAGMA journal_mode = WAL") {
        attempt_count += 1;
        if attempt_count > 100 || error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) {
            return Err(error);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")?;
    // In KiB. Log records are written once and rarely read.
    connection.execute_batch("PRAGMA cache_size = -512")?;
    Ok(connection)
}

fn get_schema_version(connection: &Connection) -> rusqlite::Result<usize> {
    connection.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)).map(|version| version as usize)
}

fn migrate_schema(connection: &Connection) -> rusqlite::Result<()> {
    let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
    // Another process may have migrated it while this one waited for the lock.
    for (statements, version) in MIGRATIONS.iter().zip(1..).skip(get_schema_version(&transaction)?) {
        transaction.execute_batch(&format!("{statements}; PRAGMA user_version = {version}"))?;
    }
    transaction.commit()
}
