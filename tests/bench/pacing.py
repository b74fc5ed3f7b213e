"""How much of a limit a job uses with nothing set but `rate`, against a server with a strict sliding window."""

import json
import os
import subprocess
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import harness
from harness import (
    PEERS_DIRECTORY,
    Measurement,
    build_http_job,
    create_temporary_directory,
    measure_command,
    write_rows,
)

RECONCILE = """[steps.reconcile]
url = "URL/search"
query = { id = "{{ row.id }}" }
applied_if = "reply.body.found"
"""


@dataclass
class ApiSettings:
    limit: int = 10**9
    window_ms: int = 1000
    latency_ms: tuple[int, int] = (50, 50)
    # The share of responses that take up to eight times as long.
    tail_probability: float = 0
    # With 0, no request waits for another.
    worker_count: int = 0
    throttle_probability: float = 0
    retry_after: int = 1
    # The share of requests that get a 500. Half of those have their effect.
    error_probability: float = 0
    # For two minutes after the 200th request: a status, "refused" or "silent".
    outage: str = ""


@dataclass
class ApiLog:
    """The times are Unix milliseconds."""

    accepted: list[float]
    throttled: list[float]
    effects: list[str]

    def compute_throughput(self, skipped_seconds: float = 0) -> float:
        times = self.accepted[bisect_left(self.accepted, self.accepted[0] + 1000 * skipped_seconds) :]
        return 1000 * (len(times) - 1) / (times[-1] - times[0])


@dataclass
class RunResult:
    measurement: Measurement
    summary: dict[str, Any]
    log: ApiLog


@contextmanager
def start_api(settings: ApiSettings) -> Iterator[str]:
    port = harness.find_free_port()
    command = ["node", str(PEERS_DIRECTORY / "realistic_api.mjs"), str(port), json.dumps(asdict(settings))]
    with harness.start_server(command, port) as url:
        yield url


def fetch_log(url: str) -> ApiLog:
    return ApiLog(**json.loads(harness.fetch_text(f"{url}/log")))


def run_job(
    settings: ApiSettings, job: str, row_count: int, arguments: Sequence[str] = (), kill_count: int = 0
) -> RunResult:
    """`URL` in `job` stands for the API's address."""
    with start_api(settings) as url, create_temporary_directory() as directory:
        input_path = write_rows(directory / "rows.csv", row_count)
        command = [*harness.prepare_run_command(directory, job.replace("URL", url), input_path), *arguments]
        for _ in range(kill_count):
            with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as process:
                time.sleep(3)
                process.kill()
        measurement = measure_command(command, directory)
        return RunResult(measurement, json.loads((directory / "out/summary.json").read_text()), fetch_log(url))


def build_paced_job(rate: str, extra_settings: str = "") -> str:
    return build_http_job("URL", "", f'rate = "{rate}"\n{extra_settings}' if rate else "")


def print_concurrently(cases: Sequence[Callable[[], str]], thread_count: int = 8) -> None:
    """These cases mostly wait, so they can share the machine."""
    with ThreadPoolExecutor(thread_count) as pool:
        for line in pool.map(lambda case: case(), cases):
            print(line, flush=True)


def measure_share(limit: int, latency_ms: int, seconds: int, tail: float, arguments: Sequence[str] = ()) -> str:
    settings = ApiSettings(limit, latency_ms=(latency_ms, latency_ms), tail_probability=tail)
    result = run_job(settings, build_paced_job(f"{limit}/s"), limit * seconds, arguments)
    whole, steady = (result.log.compute_throughput(skipped) / limit for skipped in (0, 4 * latency_ms / 1000))
    return (
        f"{limit}/s, {latency_ms} ms{', long tail' if tail else ''}: {whole:.1%} of the limit, {steady:.1%} after four"
        f" reply times, {len(result.log.throttled)} of {limit * seconds} throttled, {result.summary['chunks']} chunks,"
        f" {result.measurement.peak_mb:.0f} MB"
    )


def print_shares(arguments: Sequence[str] = (), thread_count: int = 8) -> None:
    slow_cases = [(100, 400, 150), (20, 3000, 300)]
    print_concurrently(
        [partial(measure_share, *case, tail, arguments) for case in slow_cases for tail in (0, 0.05)], thread_count
    )
    print_concurrently([partial(measure_share, 1000, 200, 100, tail, arguments) for tail in (0, 0.05)], 1)


def measure_llm_job(row_count: int, limit: int, burst: int | None) -> str:
    """`burst` is None for lm-deluge."""
    settings = ApiSettings(limit, 60_000, (2000, 6000))
    if burst is None:
        with start_api(settings) as url, create_temporary_directory() as directory:
            script = Path(__file__).resolve().parent / "peers/deluge.py"
            command = [os.environ["DELUGE_PYTHON"], str(script), url, str(row_count), str(limit)]
            label, measurement, log = "lm-deluge", measure_command(command, directory), fetch_log(url)
    else:
        job = (
            f'[[steps]]\ntype = "llm"\nurl = "URL"\nmodel = "mock"\nprompt = "{{{{ row.id }}}}"\nrate = "{limit}/min"\n'
        )
        result = run_job(settings, job + (f"burst = {burst}" if burst else ""), row_count)
        label, measurement, log = f"burst = {burst}" if burst else "evenly", result.measurement, result.log
    return (
        f"{row_count} LLM calls at {limit}/min, {label}: {measurement.seconds:.1f} s, {len(log.throttled)} throttled,"
        f" {row_count - len(log.accepted)} lost, {measurement.peak_mb:.0f} MB"
    )


def measure_slow_server(latency_ms: int) -> str:
    settings = ApiSettings(latency_ms=(latency_ms, latency_ms), worker_count=4)
    result = run_job(settings, build_paced_job("100/s"), 400_000 // latency_ms)
    return (
        f"four at a time, {latency_ms} ms each, at 100/s: {100 / result.measurement.seconds:.1%} busy,"
        f" {result.summary['in_doubt']} timed out"
    )


def measure_spurious_throttles(retry_after: int) -> str:
    settings = ApiSettings(100, throttle_probability=0.01, retry_after=retry_after)
    log = run_job(settings, build_paced_job("100/s"), 5000).log
    allowed = len(log.accepted) / (len(log.accepted) / 99 + retry_after * len(log.throttled))
    return f"1% get 429 with Retry-After {retry_after}: {log.compute_throughput():.0f}/s; the holds allow {allowed:.0f}"


def measure_hidden_limit() -> str:
    log = run_job(ApiSettings(100), build_paced_job(""), 5600).log
    return f"no rate, 100/s hidden: {log.compute_throughput() / 100:.1%} of the limit, {len(log.throttled)} throttled"


def measure_two_processes() -> str:
    with start_api(ApiSettings(50)) as url, create_temporary_directory() as directory:
        write_rows(directory / "rows.csv", 250)
        processes = []
        for name in ("first.toml", "second.toml"):
            (directory / name).write_text(build_paced_job("50/s").replace("URL", url))
            command = [harness.PACELINE_EXECUTABLE, "run", name, "rows.csv"]
            processes.append(
                subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
        if sum(abs(process.wait()) for process in processes):
            raise SystemExit("a run failed")
        log = fetch_log(url)
    return f"two processes on 50/s: {log.compute_throughput() / 50:.1%} of the limit, {len(log.throttled)} throttled"


def measure_outage(kind: str) -> str:
    result = run_job(ApiSettings(100, outage=kind), build_paced_job("100/s"), 2000)
    counts = ", ".join(f"{result.summary[status]} {status}" for status in ("ok", "failed", "in_doubt"))
    return f"two minutes of {kind}: {result.summary['state']} after {result.measurement.seconds:.0f} s with {counts}"


def measure_reconcile() -> str:
    result = run_job(ApiSettings(error_probability=0.01), build_paced_job("1000/s", RECONCILE), 20_000, kill_count=5)
    effects, summary = result.log.effects, result.summary
    return (
        f"reconcile, 1% get 500, {summary['restarts']} kills: {len(effects)} effects for {len(set(effects))} rows,"
        f" {summary['in_doubt']} in doubt, {summary['resent']} resent"
    )


def benchmark_pacing(_: str, __: Path) -> None:
    print_shares()
    print(measure_two_processes(), flush=True)


def benchmark_llm(_: str, __: Path) -> None:
    cases = [(1500, 600, 0), (1500, 600, 600), (1500, 600, None), (400, 1200, 1200), (400, 1200, None)]
    print_concurrently([partial(measure_llm_job, *case) for case in cases[:3]])
    print_concurrently([partial(measure_llm_job, *case) for case in cases[3:]], 1)


def benchmark_faults(_: str, __: Path) -> None:
    cases: list[Callable[[], str]] = [measure_reconcile, measure_hidden_limit]
    cases += [partial(measure_outage, kind) for kind in ("refused", "503", "502", "silent")]
    cases += [partial(measure_slow_server, latency_ms) for latency_ms in (200, 3200)]
    cases += [partial(measure_spurious_throttles, retry_after) for retry_after in (0, 1)]
    print_concurrently(cases, len(cases))
