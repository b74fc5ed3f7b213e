"""Paceline against the Node script, over TLS to an nginx that offers HTTP/2."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from statistics import median

import harness
from harness import PEERS_DIRECTORY, Measurement

ROW_COUNT = 200_000
ROUND_COUNT = 5
CERTIFICATE_COMMANDS = (
    "-subj /CN=authority -keyout ca.key -out ca.pem",
    (
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    ),
)


def benchmark_tls(_: str, data_directory: Path) -> None:
    for arguments in CERTIFICATE_COMMANDS:
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes {arguments}"
        subprocess.run(command.split(), cwd=data_directory, check=True, capture_output=True)
    input_path, port = harness.write_rows(data_directory / "rows.csv", ROW_COUNT), harness.find_free_port()
    url, ca_path = f"https://127.0.0.1:{port}", data_directory / "ca.pem"
    tls_directives = (
        f"listen 127.0.0.1:{port} ssl http2 backlog=4096; ssl_protocols TLSv1.3; "
        f"ssl_certificate {data_directory}/server.pem; ssl_certificate_key {data_directory}/server.key;"
    )

    def measure_script(protocol: str) -> Measurement:
        script_command = ["node", str(PEERS_DIRECTORY / "script.mjs"), url, str(input_path), "64", protocol]
        with harness.create_temporary_directory() as directory:
            return harness.measure_command(["env", f"NODE_EXTRA_CA_CERTS={ca_path}", *script_command], directory)

    job = harness.build_http_job(f"{url}/rows", step_settings=f'ca = "{ca_path}"')
    clients: dict[str, Callable[[], Measurement]] = {
        "paceline": lambda: harness.measure_job(job, input_path),
        "script, HTTP/2": lambda: measure_script("h2"),
        "script, HTTP/1.1": lambda: measure_script("http/1.1"),
    }
    measurements: dict[str, list[Measurement]] = {name: [] for name in clients}
    with harness.start_nginx(tls_directives) as plain_url:
        for _round in range(ROUND_COUNT):
            for name, measure in clients.items():
                with harness.assert_request_count(plain_url, ROW_COUNT):
                    measurements[name].append(measure())
    seconds = {name: median(run.seconds for run in runs) for name, runs in measurements.items()}
    for name, runs in measurements.items():
        cpu_seconds = median(run.cpu_seconds for run in runs)
        ratio = "" if name == "paceline" else f"; paceline is {seconds[name] / seconds['paceline']:.2f} x as fast"
        print(f"{name:20} {ROW_COUNT / seconds[name]:8,.0f} rows/s, {cpu_seconds:.1f} processor seconds{ratio}")
