"""The benchmarks. Each prints its measurements, and verifies the request count at the server."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import harness
from growth import benchmark_growth
from harness import (
    PACELINE_EXECUTABLE,
    PEERS_DIRECTORY,
    assert_request_count,
    build_http_job,
    create_temporary_directory,
    measure_command,
    measure_job,
    write_rows,
)
from history import benchmark_history
from pacing import benchmark_faults, benchmark_llm, benchmark_pacing
from postgres import benchmark_postgres
from tls import benchmark_tls

ROUND_COUNT = 5
TEMPLATED_SETTINGS = """headers = { X-Plan = "{{ row.plan }}" }
[steps.json]
id = "{{ row.id }}"
email = "{{ row.email | lower }}"
name = "{{ row.name }}"
plan = "{{ row.plan }}"
age = "{{ row.age | int }}"
"""


def measure_wrk_rate(*arguments: str) -> float:
    output = subprocess.check_output(["wrk", "-t1", *arguments], text=True)
    return float(re.findall(r"Requests/sec:\s*(\S+)", output)[0])


def benchmark_peers(url: str, data_directory: Path) -> None:
    row_count = 200_000
    input_path, script_path = write_rows(data_directory / "rows.csv", row_count), data_directory / "post.lua"
    script_path.write_text(
        'wrk.method = "POST"\nwrk.body = \'{"id":"1","email":"user1@example.com","name":"User 1"}\'\n'
    )

    def measure_paceline_rate(job: str) -> float:
        with assert_request_count(url, row_count):
            return row_count / measure_job(job, input_path).seconds

    def measure_node_rate(name: str, *extra_arguments: str) -> float:
        command = ["node", str(PEERS_DIRECTORY / name), url, str(input_path), "64", *extra_arguments]
        with assert_request_count(url, row_count), create_temporary_directory() as directory:
            return row_count / measure_command(command, directory).seconds

    def measure_bullmq_rate() -> float:
        port = harness.find_free_port()
        with create_temporary_directory() as directory:
            durability_options = ["--appendonly", "yes", "--appendfsync", "always", "--dir", str(directory)]
            with harness.start_server(
                ["redis-server", "--bind", "127.0.0.1", "--port", str(port), *durability_options], port
            ):
                return measure_node_rate("bullmq.mjs", str(port))

    clients: dict[str, Callable[[], float]] = {
        "wrk": lambda: measure_wrk_rate("-c64", "-d2s", "-s", str(script_path), f"{url}/rows"),
        "paceline": lambda: measure_paceline_rate(build_http_job(f"{url}/rows")),
        "paceline, templated": lambda: measure_paceline_rate(
            build_http_job(url + "/rows/{{ row.id }}", step_settings=TEMPLATED_SETTINGS)
        ),
        "undici script": lambda: measure_node_rate("script.mjs"),
    }
    rounds = [{name: measure() for name, measure in clients.items()} for _ in range(ROUND_COUNT)]
    throughputs = {name: median(rates[name] for rates in rounds) for name in clients}
    throughputs["BullMQ"] = measure_bullmq_rate()
    for name, throughput in throughputs.items():
        wrk_ratio, script_ratio = throughput / throughputs["wrk"], throughput / throughputs["undici script"]
        print(f"{name:20} {throughput:8,.0f} rows/s, {wrk_ratio:4.0%} of wrk, {script_ratio:.2f} x the script")


def benchmark_scale(url: str, data_directory: Path) -> None:
    input_path = write_rows(data_directory / "rows.csv", 10)
    print(f"10 rows: {median(measure_job(build_http_job(url), input_path).seconds for _ in range(11)) * 1000:.0f} ms")
    for row_count in (100_000, 1_000_000):
        with assert_request_count(url, row_count):
            measurement = measure_job(build_http_job(url), write_rows(data_directory / "rows.csv", row_count))
        print(f"{row_count:,} rows: {measurement.seconds:.2f} s, {measurement.peak_mb:.0f} MB")
    for row_count in (500, 5000):
        job = build_http_job(f"{url}/large", "concurrency = 16", 'method = "GET"')
        with assert_request_count(url, row_count):
            measurement = measure_job(job, write_rows(data_directory / "rows.csv", row_count))
        print(f"{row_count:,} responses of 200 KB: {measurement.seconds:.2f} s, {measurement.peak_mb:.0f} MB")


def benchmark_huge(url: str, data_directory: Path) -> None:
    """The small runs precede and follow the large one, so that varying machine load affects both sizes."""
    small_input, large_input = (
        write_rows(data_directory / f"{row_count}.csv", row_count) for row_count in (1_000_000, 10_000_000)
    )
    with assert_request_count(url, 14_000_000):
        measurements = [
            measure_job(build_http_job(url), input_path)
            for input_path in (small_input, small_input, large_input, small_input, small_input)
        ]
    large_run, small_run_seconds = measurements.pop(2), median(measurement.seconds for measurement in measurements)
    print(
        "1,000,000 rows:",
        ", ".join(f"{measurement.seconds:.1f} s in {measurement.peak_mb:.0f} MB" for measurement in measurements),
    )
    ratio = large_run.seconds / small_run_seconds
    print(f"10,000,000 rows: {large_run.seconds:.1f} s in {large_run.peak_mb:.0f} MB, {ratio:.1f} times as long")


def benchmark_latency(_: str, data_directory: Path) -> None:
    row_count, port = 200_000, harness.find_free_port()
    input_path, rounds = write_rows(data_directory / "rows.csv", row_count), []
    with harness.start_server([str(PEERS_DIRECTORY / "delay"), str(port)], port) as api_url:
        for _round in range(ROUND_COUNT):
            with assert_request_count(api_url, row_count):
                throughput = row_count / measure_job(build_http_job(api_url, "concurrency = 512"), input_path).seconds
            rounds.append((measure_wrk_rate("-c512", "-d10s", api_url), throughput))
    wrk_efficiency, paceline_efficiency = (
        median(throughputs) / (512 / 0.05) for throughputs in zip(*rounds, strict=True)
    )
    print(f"50 ms, 512 in flight: {paceline_efficiency:.1%} of concurrency over latency; wrk gets {wrk_efficiency:.1%}")


def benchmark_slow_rows(_: str, data_directory: Path) -> None:
    with harness.start_slow_api() as api_url:
        seconds = measure_job(
            build_http_job(f"{api_url}/mixed"), write_rows(data_directory / "rows.csv", 90_000)
        ).seconds
    utilization = 90_000 * (0.99 * 0.05 + 0.01 * 2) / 64 / seconds
    print(f"one row in 100 takes 2 s: slots {utilization:.1%} busy over {seconds:.0f} s")


def benchmark_restart(_: str, data_directory: Path) -> None:
    delays = []
    for _round in range(ROUND_COUNT):
        with harness.start_slow_api() as api_url, create_temporary_directory() as directory:
            command = harness.prepare_run_command(
                directory, build_http_job(api_url), write_rows(data_directory / "rows.csv", 5000)
            )
            with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process:
                time.sleep(2.5)
                process.kill()
            time.sleep(0.1)
            restart_time = time.time()
            measure_command(command, directory)
            accepted = harness.get_arrival_times(api_url)
            delays.append(min(arrival for arrival in accepted if arrival > restart_time) - restart_time)
    print(f"first request after a kill: {median(delays) * 1000:.0f} ms from restarting")


def benchmark_commands(url: str, data_directory: Path) -> None:
    with create_temporary_directory() as directory:
        input_path = write_rows(data_directory / "rows.csv", 1_000_000)
        measure_command(harness.prepare_run_command(directory, build_http_job(url), input_path), directory)
        for arguments in (
            ["status", "last"],
            ["results", "last", "--status", "failed"],
            ["check", "job.toml", str(input_path)],
        ):
            seconds = measure_command([PACELINE_EXECUTABLE, *arguments], directory).seconds
            print(f"{arguments[0]}, a million rows: {seconds * 1000:.0f} ms")
        rerun_command = [
            *harness.prepare_run_command(directory, build_http_job(url), write_rows(data_directory / "one.csv", 1)),
            "--again",
        ]
        for _ in range(1000):
            measure_command(rerun_command, directory)
        for arguments in (["list"], ["status", "last"]):
            seconds = measure_command([PACELINE_EXECUTABLE, *arguments], directory).seconds
            print(f"{arguments[0]}, a thousand runs: {seconds * 1000:.0f} ms")


def main() -> None:
    benchmarks = {
        "peers": benchmark_peers,
        "tls": benchmark_tls,
        "scale": benchmark_scale,
        "huge": benchmark_huge,
        "latency": benchmark_latency,
        "slow_rows": benchmark_slow_rows,
        "pacing": benchmark_pacing,
        "llm": benchmark_llm,
        "faults": benchmark_faults,
        "restart": benchmark_restart,
        "postgres": benchmark_postgres,
        "commands": benchmark_commands,
        "growth": benchmark_growth,
        "history": benchmark_history,
    }
    if unknown_names := [name for name in sys.argv[1:] if name not in benchmarks]:
        raise SystemExit(f"unknown benchmark {unknown_names[0]}; expected one of: {', '.join(benchmarks)}")
    with harness.start_nginx() as url, create_temporary_directory() as data_directory:
        for name in sys.argv[1:] or benchmarks:
            print(f"\n# {name}", flush=True)
            benchmarks[name](url, data_directory)


if __name__ == "__main__":
    main()
