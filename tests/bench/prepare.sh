# shellcheck shell=bash
# The benchmarks source this from the repository root. Installs their servers and peers, and builds the CLI.
source tests/tools/install.sh

if ! node -e 'process.exit(parseInt(process.versions.node) >= 26 ? 0 : 1)'; then
  echo "The benchmarks require Node 26 or later." >&2
  exit 1
fi

PATH=$PATH:/usr/sbin
missing_packages=()
for command_and_package in nginx:nginx-light wrk:wrk redis-server:redis-server /usr/bin/time:time; do
  command -v "${command_and_package%%:*}" >/dev/null || missing_packages+=("${command_and_package##*:}")
done
((${#missing_packages[@]} == 0)) || install_packages "${missing_packages[@]}"
install_postgres

export PEERS_DIRECTORY=$tools/peers
packages=(undici@8.14.1 bullmq@6.9.10 ioredis@6.2.0 csv-parse@7.0.3)
if [[ ! -f $PEERS_DIRECTORY/pins || $(<"$PEERS_DIRECTORY/pins") != "${packages[*]}" ]]; then
  mkdir -p "$PEERS_DIRECTORY"
  npm install --silent --prefix "$PEERS_DIRECTORY" "${packages[@]}"
  echo "${packages[*]}" >"$PEERS_DIRECTORY/pins"
fi
cp tests/bench/peers/*.mjs "$PEERS_DIRECTORY"
rustc -O --edition 2024 tests/bench/peers/delay.rs -o "$PEERS_DIRECTORY/delay"

if [[ -z ${PACELINE_EXECUTABLE:-} ]]; then
  # Cargo reports the executable's path, which depends on CARGO_TARGET_DIR and on its configuration.
  PACELINE_EXECUTABLE=$(cargo build --release -p paceline --message-format=json-render-diagnostics |
    python3 -c 'import json, sys; print(*filter(None, (json.loads(line).get("executable") for line in sys.stdin)))')
fi
# The benchmarks run it from other working directories.
PACELINE_EXECUTABLE=$(realpath -e "$PACELINE_EXECUTABLE")
export PACELINE_EXECUTABLE
