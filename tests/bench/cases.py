"""A job for each source, step type and unusual input shape, parameterized by row count."""

import csv
import gzip
import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import build_http_job, run_sql, write_rows

NO_OP_STEP = '[[steps]]\ntype = "filter"\nkeep = "true"\n'
JOB_SETTINGS = "concurrency = 64\n"


@dataclass
class Case:
    name: str
    job: str
    # Takes a directory and a row count. None for a job with a source, which reads the count from `vars.rows`.
    write_input: Callable[[Path, int], Path] | None
    row_counts: tuple[int, int] = (1000, 100_000)
    expected_status: str = "ok"


@dataclass
class Services:
    nginx_url: str
    api_url: str
    smtp_url: str
    database_url: str


def write_csv(directory: Path, row_count: int) -> Path:
    return write_rows(directory / "rows.csv", row_count)


def create_format_writer(extension: str) -> Callable[[Path, int], Path]:
    def write_input(directory: Path, row_count: int) -> Path:
        csv_path, output_path = write_csv(directory, row_count), directory / f"rows.{extension}"
        rows = csv.DictReader(csv_path.read_text().splitlines())
        if extension == "csv.gz":
            output_path.write_bytes(gzip.compress(csv_path.read_bytes(), 6))
        elif extension == "utf16.csv":
            output_path.write_text(csv_path.read_text(), encoding="utf-16")
        elif extension == "json":
            output_path.write_text(json.dumps(list(rows), indent=1))
        elif extension == "jsonl":
            output_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            subprocess.run(
                [os.environ["TABLES_PYTHON"], "tests/tools/convert_table.py", csv_path, output_path], check=True
            )
        return output_path

    return write_input


def create_source_cases(services: Services) -> list[Case]:
    run_sql(services.database_url, "CREATE TABLE people (id int PRIMARY KEY, email text)")
    run_sql(services.database_url, "INSERT INTO people SELECT n, n || '@example.com' FROM generate_series(1, 100000) n")
    http_settings = f'url = "{services.api_url}/pages/{{{{ vars.rows }}}}"\noffset = {{ param = "from" }}'
    query_settings = (
        f'url = "{services.database_url}"\nsql = "SELECT * FROM people WHERE id <= $1"\nparams = ["vars.rows"]'
    )

    def build_source_job(type_name: str, settings: str) -> str:
        return f'vars.rows = 0\n[source]\ntype = "{type_name}"\n{settings}\n{NO_OP_STEP}'

    extensions = ("csv.gz", "utf16.csv", "jsonl", "json", "xlsx", "parquet")
    return [
        Case("read csv", NO_OP_STEP, write_csv),
        *(Case(f"read {extension}", NO_OP_STEP, create_format_writer(extension)) for extension in extensions),
        Case("read pages of 100", build_source_job("http", http_settings), None),
        Case("read a query", build_source_job("postgres", query_settings + '\nkey = "id"'), None),
        Case("read a listing", build_source_job("s3", 'url = "s3://bench-files/{{ vars.rows }}/"'), None, (100, 5000)),
    ]


def create_step_cases(services: Services) -> list[Case]:
    def build_step_job(type_name: str, *settings: str) -> str:
        return "\n".join([JOB_SETTINGS, "[[steps]]", f'type = "{type_name}"', *settings, ""])

    run_sql(services.database_url, "CREATE TABLE copies (id int, email text)")
    nginx_url, database_setting = services.nginx_url, f'url = "{services.database_url}"'
    params = 'params = ["row.id", "row.email"]'
    email_settings = f'url = "{services.smtp_url}"', 'from = "shop@example.com"', 'to = "{{ row.email }}"'
    llm_settings = (
        f'url = "{nginx_url}/llm"',
        'model = "any"',
        'prompt = "{{ row.name }}"',
        'schema = { required = ["urgent"] }',
    )
    save_settings = 'root = "s3://bench-files/saved"\nsave = "{{ row.id }}.json"'
    return [
        Case("http", build_http_job(nginx_url), write_csv),
        Case("http, batches of 100", build_http_job(nginx_url, step_settings="batch = { size = 100 }"), write_csv),
        Case("http, saved to S3", build_http_job(nginx_url, "", save_settings), write_csv, (100, 2000)),
        Case("llm", build_step_job("llm", *llm_settings), write_csv),
        Case(
            "postgres insert",
            build_step_job("postgres", database_setting, 'sql = "INSERT INTO copies VALUES ($1, $2)"', params),
            write_csv,
        ),
        Case(
            "postgres update",
            build_step_job("postgres", database_setting, 'sql = "UPDATE people SET email = $2 WHERE id = $1"', params),
            write_csv,
        ),
        Case(
            "email",
            build_step_job("email", *email_settings, 'subject = "Hello"', 'text = "Hello {{ row.name }}"'),
            write_csv,
            (100, 2000),
        ),
        Case(
            "lambda, batches of 100", build_step_job("lambda", 'function = "bench-step"', "batch.size = 100"), write_csv
        ),
        Case("set", build_step_job("set", 'values.hash = "{{ row.email | sha256 }}"'), write_csv),
    ]


def create_feature_cases(services: Services) -> list[Case]:
    nginx_url, keyed_settings = services.nginx_url, JOB_SETTINGS + 'key = "email"\n'
    second_step = f'[[steps]]\ntype = "http"\nurl = "{nginx_url}/{{{{ steps.send.body.ok }}}}"'
    hook = f'type = "http"\nurl = "{nginx_url}"\njson = 1'
    totals = 'totals = { age.sum = "row.age", plans.count_by = "row.plan" }\ncolumns.ok = "steps.send.body.ok"'
    small_chunk_job = build_http_job(nginx_url, JOB_SETTINGS + "chunk.size = 10", f"[[progress]]\n{hook}")

    def create_padded_writer(column_count: int, cell: str) -> Callable[[Path, int], Path]:
        return lambda directory, row_count: write_rows(directory / "rows.csv", row_count, column_count, cell)

    return [
        Case("two steps", build_http_job(nginx_url, step_settings=second_step), write_csv),
        Case("key, totals and columns", build_http_job(nginx_url, keyed_settings + totals), write_csv),
        Case("remember", build_http_job(nginx_url, keyed_settings + "remember = true"), write_csv, (100, 5000)),
        Case("for_each of 3", build_http_job(nginx_url, step_settings='for_each = "[1, 2, 3]"'), write_csv),
        Case(
            "all fail, with a hook",
            build_http_job(f"{nginx_url}/bad", JOB_SETTINGS + "max_streak = 0", f"[[failed]]\n{hook}"),
            write_csv,
            expected_status="failed",
        ),
        Case("4 lanes", build_http_job(nginx_url, "concurrency = 16\nlanes = 4"), write_csv),
        Case("chunks of 10, progress", small_chunk_job, write_csv, (100, 2000)),
        Case("200 columns", build_http_job(nginx_url), create_padded_writer(200, "value"), (1000, 20_000)),
        Case(
            "10 KB non-ASCII cells", build_http_job(nginx_url), create_padded_writer(1, "Zoë€字" * 1000), (1000, 20_000)
        ),
        Case(
            "200 KB replies",
            build_http_job(f"{nginx_url}/large", "concurrency = 16", 'method = "GET"'),
            write_csv,
            (50, 500),
        ),
    ]
