"""Times every case through the CLI and through the release functions. Started by tests/bench/functions."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import cases
import harness
import pacing
from harness import (
    PACELINE_EXECUTABLE,
    Measurement,
    build_http_job,
    create_temporary_directory,
    measure_command,
    write_rows,
)

WORKER_EXECUTABLE = Path(os.environ["SAM_BUILD_DIRECTORY"]) / "WorkerFunction/bootstrap"
STAGES = ("intake", "worker", "aggregator")
STACK_ARGUMENTS = ["--stack", "bench"]


def find_function_processes(stage: str) -> list[Path]:
    """Returns the /proc directories of the function for `stage`, which runs in the emulator's process group."""
    pgrep = subprocess.run(["pgrep", "-g", os.environ["EMULATOR_PID"]], capture_output=True, text=True, check=True)
    name = f"AWS_LAMBDA_FUNCTION_NAME=bench-{stage}\0".encode()
    directories = (Path("/proc", pid) for pid in pgrep.stdout.split())
    return [directory for directory in directories if name in (directory / "environ").read_bytes()]


def read_and_reset_peak_mb(stage: str) -> float:
    """Returns the function's peak resident memory, and resets the peak."""
    peak = 0
    for process in find_function_processes(stage):
        peak = max(peak, int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0]))
        (process / "clear_refs").write_text("5")
    return peak / 1024


def get_function_cpu_seconds() -> float:
    """Returns the cumulative CPU time of the three functions, excluding the emulator's."""
    fields = [(process / "stat").read_text().split() for stage in STAGES for process in find_function_processes(stage)]
    return sum(int(field[13]) + int(field[14]) for field in fields) / os.sysconf("SC_CLK_TCK")


def measure_worker_startup() -> float:
    """Returns the seconds from starting the worker to its first Runtime API connection."""
    pairs = (find_function_processes("worker")[0] / "environ").read_text().split("\0")
    environment = dict(pair.split("=", 1) for pair in pairs if pair)
    with socket.create_server(("127.0.0.1", 0)) as runtime:
        environment["AWS_LAMBDA_RUNTIME_API"] = f"127.0.0.1:{runtime.getsockname()[1]}"
        start_time = time.perf_counter()
        with (
            subprocess.Popen([WORKER_EXECUTABLE], env=environment, stdout=subprocess.DEVNULL) as worker,
            runtime.accept()[0],
        ):
            worker.kill()
            return time.perf_counter() - start_time


def measure_local_and_stack(case: cases.Case, row_count: int) -> list[Measurement]:
    """Runs `case` on local state and then on the stack, and verifies the row count of each summary."""
    with create_temporary_directory() as directory:
        (directory / "job.toml").write_text(case.job)
        input_arguments = (
            [str(case.write_input(directory, row_count))] if case.write_input else ["--var", f"rows={row_count}"]
        )
        command = [PACELINE_EXECUTABLE, "run", "job.toml", *input_arguments, "--out", "out", "--again"]
        measurements = []
        for backend_arguments in ([], STACK_ARGUMENTS):
            measurements.append(measure_command([*command, *backend_arguments], directory))
            actual_count = json.loads((directory / "out/summary.json").read_text())[case.expected_status]
            if actual_count != row_count:
                raise SystemExit(f"{case.name}: expected {row_count} {case.expected_status} rows, got {actual_count}")
        return measurements


def benchmark_case(case: cases.Case) -> None:
    small = measure_local_and_stack(case, case.row_counts[0])
    cpu_before = get_function_cpu_seconds()
    local, stack = measure_local_and_stack(case, case.row_counts[1])
    peaks = ", ".join(f"{read_and_reset_peak_mb(stage):.0f}" for stage in STAGES)
    print(
        f"{case.name:24} {case.row_counts[0]:5,} and {case.row_counts[1]:7,} rows"
        f" | CLI {small[0].seconds:5.2f} {local.seconds:5.2f} s, {local.peak_mb:3.0f} MB"
        f" | functions {small[1].seconds:5.1f} {stack.seconds:5.1f} s,"
        f" {get_function_cpu_seconds() - cpu_before:5.1f} s CPU, {peaks} MB",
        flush=True,
    )


def benchmark_commands(url: str) -> None:
    with create_temporary_directory() as directory:
        run_command = harness.prepare_run_command(
            directory, build_http_job(f"{url}/bad", "concurrency = 64\nmax_streak = 0"), directory / "rows.csv"
        )
        write_rows(directory / "rows.csv", 100_000)
        measure_command([*run_command, "--again", *STACK_ARGUMENTS], directory)
        for line in ("push job.toml", "list", "status last", "results last --out out", "retry last", "delete last"):
            seconds = measure_command([PACELINE_EXECUTABLE, *line.split(), *STACK_ARGUMENTS], directory).seconds
            print(f"{line}: {seconds:.2f} s", flush=True)


def benchmark_lanes(api_url: str) -> None:
    def measure_stack_seconds(lane_count: int) -> float:
        case = cases.Case("lanes", build_http_job(api_url, f"concurrency = 1\nlanes = {lane_count}"), cases.write_csv)
        return measure_local_and_stack(case, 800)[1].seconds

    one_lane_seconds, four_lane_seconds = measure_stack_seconds(1), measure_stack_seconds(4)
    speedup = one_lane_seconds / four_lane_seconds
    print(f"a slow API: 1 lane {one_lane_seconds:.1f} s, 4 lanes {four_lane_seconds:.1f} s, {speedup:.2f} times faster")


def main() -> None:
    def is_selected(name: str) -> bool:
        return any(pattern in name for pattern in sys.argv[1:] or [""])

    with (
        harness.start_nginx() as nginx_url,
        harness.start_slow_api() as api_url,
        harness.start_smtp_server() as smtp_url,
        harness.start_postgres() as database_url,
    ):
        services = cases.Services(nginx_url, api_url, smtp_url, database_url)
        for case in (
            *cases.create_source_cases(services),
            *cases.create_step_cases(services),
            *cases.create_feature_cases(services),
        ):
            if is_selected(case.name):
                benchmark_case(case)
        if is_selected("commands"):
            benchmark_commands(nginx_url)
        if is_selected("pacing"):
            pacing.print_shares(["--again", *STACK_ARGUMENTS], thread_count=1)
        if is_selected("slow"):
            benchmark_lanes(api_url)
    executable = WORKER_EXECUTABLE.read_bytes()
    sizes = f"{len(executable) / 1e6:.0f} MB, {len(gzip.compress(executable, 6)) / 1e6:.0f} MB zipped"
    print(f"the worker is {sizes}, and starts in {median(measure_worker_startup() for _ in range(11)) * 1000:.0f} ms")


if __name__ == "__main__":
    main()
