"""Measures what a job's earlier runs cost a later one."""

from pathlib import Path
from statistics import median

from harness import (
    assert_request_count,
    build_http_job,
    create_temporary_directory,
    measure_command,
    prepare_run_command,
    write_rows,
)

ROW_COUNT = 1_000_000
ADDED_ROW_COUNT = 100
NIGHT_COUNT = 365
NIGHTLY_ROW_COUNT = 100


def measure_added_rows(url: str, data_directory: Path, key_setting: str) -> str:
    job = build_http_job(url, f"concurrency = 64\nincremental = true\n{key_setting}")
    measurements = []
    with create_temporary_directory() as directory:
        for row_count, request_count in ((ROW_COUNT, ROW_COUNT), (ROW_COUNT + ADDED_ROW_COUNT, ADDED_ROW_COUNT)):
            command = prepare_run_command(directory, job, write_rows(data_directory / "rows.csv", row_count))
            with assert_request_count(url, request_count):
                measurements.append(measure_command(command, directory))
    first, second = measurements
    return (
        f"{ADDED_ROW_COUNT} rows added to {ROW_COUNT:,}, {key_setting or 'no key'}: {second.seconds:.1f} s"
        f" ({second.seconds / first.seconds:.2f} of the first run's {first.seconds:.1f} s), {second.peak_mb:.0f} MB"
    )


def measure_nightly_runs(url: str, data_directory: Path) -> str:
    job, input_path = build_http_job(url, 'key = "id"\nincremental = true'), data_directory / "night.csv"
    durations = []
    with create_temporary_directory() as directory, assert_request_count(url, NIGHT_COUNT * NIGHTLY_ROW_COUNT):
        for night in range(NIGHT_COUNT):
            ids = range(night * NIGHTLY_ROW_COUNT, (night + 1) * NIGHTLY_ROW_COUNT)
            input_path.write_text("id\n" + "".join(f"{row_id}\n" for row_id in ids))
            durations.append(measure_command(prepare_run_command(directory, job, input_path), directory).seconds)
    early, late = median(durations[1:10]), median(durations[-9:])
    return (
        f"nightly runs of {NIGHTLY_ROW_COUNT} new rows: {early * 1000:.0f} ms for runs 2 to 10,"
        f" {late * 1000:.0f} ms for the last nine of {NIGHT_COUNT} ({late / early:.2f} times)"
    )


def benchmark_history(url: str, data_directory: Path) -> None:
    for key_setting in ("", 'key = "id"'):
        print(measure_added_rows(url, data_directory, key_setting), flush=True)
    print(measure_nightly_runs(url, data_directory))
