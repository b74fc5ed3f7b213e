"""Measures how CPU time, memory and state size grow when one dimension of a job grows tenfold.

Linear growth gives a ratio of 10 or less, and quadratic growth up to 100. PACELINE_GROWTH_SCALE multiplies the size of
every axis: 0.1 suits a build that is too slow for the full sizes.
"""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import harness
from cases import NO_OP_STEP
from harness import build_http_job, write_rows

GROWTH_FACTOR = 10


@dataclass
class Workload:
    job: str
    input_path: Path
    row_count: int
    request_count: int


@dataclass
class Axis:
    name: str
    base_size: int
    # Takes the server's URL, a directory for the input, and the size.
    create_workload: Callable[[str, Path, int], Workload]
    server_url: str


def create_csv_workload(
    job: str, directory: Path, row_count: int, request_count: int, extra_column_count: int = 0
) -> Workload:
    return Workload(job, write_rows(directory / "rows.csv", row_count, extra_column_count), row_count, request_count)


def create_for_each_workload(url: str, directory: Path, element_count: int) -> Workload:
    step_settings = f'for_each = "range({element_count})"\njson.id = "{{{{ item }}}}"'
    job = build_http_job(f"{url}/random/2000", step_settings=step_settings)
    return create_csv_workload(job, directory, row_count=1, request_count=element_count)


def create_batch_workload(url: str, directory: Path, batch_size: int) -> Workload:
    job = build_http_job(f"{url}/echo", step_settings=f"batch.size = {batch_size}")
    return create_csv_workload(job, directory, row_count=10_000, request_count=math.ceil(10_000 / batch_size))


def create_column_workload(url: str, directory: Path, column_count: int) -> Workload:
    fields = "".join(f'c{index} = "{{{{ row.c{index} }}}}"\n' for index in range(column_count))
    job = build_http_job(url, step_settings=f"[steps.json]\n{fields}")
    return create_csv_workload(job, directory, row_count=1000, request_count=1000, extra_column_count=column_count)


def create_set_workload(_url: str, directory: Path, step_count: int) -> Workload:
    expressions = ["row.id", *(f"steps.s{index}.id" for index in range(step_count - 1))]
    job = "".join(
        f'[[steps]]\nname = "s{index}"\ntype = "set"\nvalues.id = "{{{{ {expression} }}}}"\n'
        for index, expression in enumerate(expressions)
    )
    return create_csv_workload(job, directory, row_count=1000, request_count=0)


def create_lane_workload(url: str, directory: Path, lane_count: int) -> Workload:
    # `concurrency` is per lane, and 160 lanes must stay below the usual limit of 1,024 file descriptors.
    job = build_http_job(url, f'key = "email"\nlanes = {lane_count}\nconcurrency = 4')
    return create_csv_workload(job, directory, row_count=100_000, request_count=100_000)


def create_sparse_json_workload(_url: str, directory: Path, key_count: int) -> Workload:
    input_path = directory / "rows.jsonl"
    input_path.write_text("".join(f'{{"k{index}":1}}\n' for index in range(key_count)))
    return Workload(NO_OP_STEP, input_path, row_count=key_count, request_count=0)


def measure_axis(axis: Axis, size: int) -> tuple[float, float, float]:
    """Returns the CPU seconds, peak memory in MB and final state size in MB of one run."""
    with harness.create_temporary_directory() as directory:
        workload = axis.create_workload(axis.server_url, directory, size)
        command = harness.prepare_run_command(directory, workload.job, workload.input_path)
        with harness.assert_request_count(axis.server_url, workload.request_count):
            measurement = harness.measure_command(command, directory)
        if (ok_count := json.loads((directory / "out/summary.json").read_text())["ok"]) != workload.row_count:
            raise SystemExit(f"{axis.name} = {size}: expected {workload.row_count} ok rows, got {ok_count}")
        state_bytes = sum(path.stat().st_size for path in (directory / ".paceline").rglob("*") if path.is_file())
        return measurement.cpu_seconds, measurement.peak_mb, state_bytes / 2**20


def benchmark_growth(nginx_url: str, _data_directory: Path) -> None:
    scale = float(os.environ.get("PACELINE_GROWTH_SCALE", "1"))
    print(f"{'axis':18}{'size':>16}", *(f"{title:>24}" for title in ("CPU seconds", "peak MB", "state MB")), sep=" |")
    with harness.start_echo_api() as echo_url:
        for axis in (
            Axis("for_each elements", 10_000, create_for_each_workload, echo_url),
            Axis("batch.size", 100, create_batch_workload, echo_url),
            Axis("named columns", 500, create_column_workload, nginx_url),
            Axis("set steps", 50, create_set_workload, nginx_url),
            Axis("keyed lanes", 16, create_lane_workload, nginx_url),
            Axis("sparse JSON keys", 1600, create_sparse_json_workload, nginx_url),
        ):
            base_size = max(1, round(axis.base_size * scale))
            large_size = base_size * GROWTH_FACTOR
            pairs = zip(measure_axis(axis, base_size), measure_axis(axis, large_size), strict=True)
            cells = (f"{base:8.2f}{large:9.2f}{large / base:6.1f}x" for base, large in pairs)
            print(f"{axis.name:18}{base_size:8,}{large_size:8,}", *cells, sep=" |", flush=True)
