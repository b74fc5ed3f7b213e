"""Times loading rows into PostgreSQL with Paceline, with one prepared INSERT a row, and with COPY.

The row-by-row client is pgbench, which reads no file and sends 100 INSERTs in each transaction. Paceline's time
includes reading the CSV and writing its results.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import harness

SAMPLE_DIRECTORY = Path(__file__).resolve().parents[2] / "samples/postgres"
ROW_COUNT = 100_000
ROUND_COUNT = 5
ROWS_PER_TRANSACTION = 100


def benchmark_postgres(_: str, data_directory: Path) -> None:
    orders_path, script_path = data_directory / "orders.csv", data_directory / "insert.sql"
    lines = (f"{index:07},buyer{index}@example.com,19.90,2026-03-04\n" for index in range(ROW_COUNT))
    orders_path.write_text("Order,Email,Total,Placed\n" + "".join(lines))
    insert = "INSERT INTO orders VALUES (:number, :email, :total, :placed);\n"
    script_path.write_text(f"BEGIN;\n{insert * ROWS_PER_TRANSACTION}COMMIT;\n")
    values = ["-Dnumber=0000001", "-Demail=buyer1@example.com", "-Dtotal=19.90", "-Dplaced=2026-03-04"]
    pgbench = ["pgbench", "-n", "-Mprepared", f"-f{script_path}", f"-t{ROW_COUNT // ROWS_PER_TRANSACTION}", *values]

    def measure_load_seconds(load: Callable[[], object]) -> float:
        harness.run_sql(url, "TRUNCATE orders")
        start = time.perf_counter()
        load()
        elapsed = time.perf_counter() - start
        if (row_count := int(harness.run_sql(url, "SELECT count(*) FROM orders"))) != ROW_COUNT:
            raise SystemExit(f"expected {ROW_COUNT} rows in the table, found {row_count}")
        return elapsed

    loaders: dict[str, Callable[[], object]] = {
        "INSERT a row": lambda: harness.run_postgres_program(*pgbench, url),
        "paceline": lambda: harness.measure_job((SAMPLE_DIRECTORY / "orders.toml").read_text(), orders_path),
        "COPY": lambda: harness.run_sql(url, rf"\copy orders FROM '{orders_path}' CSV HEADER"),
    }
    with harness.start_postgres() as url:
        os.environ["DATABASE_URL"] = url
        harness.run_sql(url, (SAMPLE_DIRECTORY / "schema.sql").read_text())
        rounds = [{name: measure_load_seconds(load) for name, load in loaders.items()} for _ in range(ROUND_COUNT)]
    medians = {name: median(times[name] for times in rounds) for name in loaders}
    for name, seconds in medians.items():
        print(f"{name:14}{seconds:7.2f} s{ROW_COUNT / seconds:11,.0f} rows/s{medians['INSERT a row'] / seconds:7.1f}x")
