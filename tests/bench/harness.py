"""Starts loopback servers, generates inputs, and measures commands."""

import json
import os
import resource
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PACELINE_EXECUTABLE = os.environ["PACELINE_EXECUTABLE"]
PEERS_DIRECTORY = Path(os.environ["PEERS_DIRECTORY"])
NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 100000000; default_type application/json;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    {directives}
    location / {{ return 200 '{{"ok":true}}'; }}
    location /bad {{ return 422 '{{"error":"no"}}'; }}
    location /llm {{ return 200 '{completion}'; }}
    location /large {{ root {directory}; }}
    location /count {{ stub_status; }}
  }}
}}
"""
COMPLETION = json.dumps(
    {
        "choices": [{"finish_reason": "stop", "message": {"content": '{"urgent": false}'}}],
        "usage": {"prompt_tokens": 30, "completion_tokens": 6},
    }
).replace("\\", "\\\\")


@dataclass
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def find_free_port() -> int:
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return int(probe_socket.getsockname()[1])


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    # Under target/, because fsync costs nothing if the system's temporary directory is a tmpfs.
    with tempfile.TemporaryDirectory(dir="target") as directory:
        yield Path(directory).resolve()


@contextmanager
def start_server(command: list[str], port: int) -> Iterator[str]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe_socket:
                    if probe_socket.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@contextmanager
def start_nginx(server_directives: str = "") -> Iterator[str]:
    with create_temporary_directory() as directory:
        port = find_free_port()
        (directory / "large").write_text(json.dumps({"text": os.urandom(100_000).hex()}))
        (directory / "nginx.conf").write_text(
            NGINX_CONF.format(port=port, directory=directory, completion=COMPLETION, directives=server_directives)
        )
        with start_server(["nginx", "-p", str(directory), "-c", "nginx.conf", "-e", "stderr"], port) as url:
            yield url


@contextmanager
def start_slow_api() -> Iterator[str]:
    port = find_free_port()
    with start_server(["node", str(PEERS_DIRECTORY / "api.mjs"), str(port)], port) as url:
        yield url


@contextmanager
def start_echo_api() -> Iterator[str]:
    port = find_free_port()
    with start_server(["node", str(PEERS_DIRECTORY / "echo.mjs"), str(port)], port) as url:
        yield url


@contextmanager
def start_smtp_server() -> Iterator[str]:
    port = find_free_port()
    with start_server(["node", str(PEERS_DIRECTORY / "smtp.mjs"), str(port)], port):
        yield f"smtp://127.0.0.1:{port}"


def run_postgres_program(name: str, *arguments: str, user: int | None = None) -> str:
    program = Path(os.environ["PACELINE_TEST_PG_BIN"], name)
    return subprocess.run([program, *arguments], check=True, capture_output=True, text=True, user=user).stdout


def run_sql(url: str, sql: str) -> str:
    return run_postgres_program("psql", "-XqAt", "-d", url, "-c", sql).strip()


@contextmanager
def start_postgres() -> Iterator[str]:
    """Yields the URL of a server with the default durability settings."""
    # PostgreSQL refuses to run as root.
    user, port = 65534 if os.geteuid() == 0 else None, find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        if user:
            os.chown(directory, user, user)
        data_option, options = f"-D{directory}/data", f"-h 127.0.0.1 -p {port} --unix_socket_directories="
        run_postgres_program(
            "initdb", data_option, "-Uowner", "-Atrust", "--no-locale", "-EUTF8", "--no-sync", user=user
        )
        run_postgres_program("pg_ctl", "start", data_option, f"-l{directory}/log", "-o", options, user=user)
        try:
            yield f"postgres://owner@127.0.0.1:{port}/postgres"
        finally:
            run_postgres_program("pg_ctl", "stop", data_option, "-mimmediate", user=user)


def fetch_text(url: str) -> str:
    with urllib.request.urlopen(url) as response:
        return str(response.read().decode())


def get_arrival_times(url: str) -> list[float]:
    """Returns the Unix times, in seconds, of the requests that api.mjs received."""
    return [time_ms / 1000 for time_ms in json.loads(fetch_text(f"{url}/log"))]


@contextmanager
def assert_request_count(url: str, expected_count: int) -> Iterator[None]:
    """Exits unless the server at `url` receives exactly `expected_count` requests."""

    def get_request_count() -> int:
        return int(fetch_text(f"{url}/count").splitlines()[2].split()[2])

    initial_count = get_request_count()
    yield
    if (received_count := get_request_count() - initial_count - 1) != expected_count:
        raise SystemExit(f"expected {expected_count} requests, but {url} received {received_count}")


def write_rows(path: Path, row_count: int, extra_column_count: int = 0, cell: str = "x") -> Path:
    extra_names = [f"c{index}" for index in range(extra_column_count)]
    with path.open("w") as file:
        file.write(",".join(["id", "email", "name", "plan", "age", *extra_names]) + "\n")
        extra_cells = f",{cell}" * extra_column_count
        file.writelines(
            f"{index},user{index}@example.com,User {index},pro,{index % 60 + 18}{extra_cells}\n"
            for index in range(row_count)
        )
    return path


def get_child_cpu_seconds() -> float:
    """Returns the user and system time of exited child processes, which excludes the running servers."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_command(command: list[str], directory: Path) -> Measurement:
    report_path = directory / "time.txt"
    timed_command = ["/usr/bin/time", "-qo", str(report_path), "-f", "%M", *command]
    cpu_before, start_time = get_child_cpu_seconds(), time.perf_counter()
    result = subprocess.run(timed_command, cwd=directory, capture_output=True, check=False)
    seconds = time.perf_counter() - start_time
    if result.returncode not in (0, 3):
        raise SystemExit(result.stderr.decode())
    return Measurement(seconds, get_child_cpu_seconds() - cpu_before, int(report_path.read_text()) / 1024)


def prepare_run_command(directory: Path, job: str, input_path: Path) -> list[str]:
    (directory / "job.toml").write_text(job)
    return [PACELINE_EXECUTABLE, "run", "job.toml", str(input_path), "--out", "out"]


def measure_job(job: str, input_path: Path) -> Measurement:
    with create_temporary_directory() as directory:
        return measure_command(prepare_run_command(directory, job, input_path), directory)


def build_http_job(url: str, job_settings: str = "concurrency = 64", step_settings: str = "") -> str:
    return f'{job_settings}\n[[steps]]\nname = "send"\ntype = "http"\nurl = "{url}"\n{step_settings}\n'
