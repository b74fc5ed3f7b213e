# shellcheck shell=bash
# Source this from the repository root.
source tests/tools/install.sh

install_aws_tools() {
  install_tool ministack ministack==1.5.33 aws-sam-translator==1.115.0
  install_tool cargo-lambda cargo-lambda==1.9.2 ziglang==0.17.1
  install_sam
}

# Also exports the emulator's endpoint, and stops the emulator when the shell exits.
start_emulator() {
  emulator_directory=$(mktemp -d)
  trap stop_emulator EXIT
  GATEWAY_PORT=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  source infra/emulator.sh
  export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null
  # A recent lastVersionCheck disables the update check of SAM.
  export __SAM_CLI_APP_DIR=$emulator_directory
  echo "{\"lastVersionCheck\": $(date +%s), \"telemetryEnabled\": false}" >"$emulator_directory/metadata.json"
  # A separate process group lets stop_emulator kill the function processes too.
  set -m
  TMPDIR=$emulator_directory "$tools/ministack/bin/ministack" </dev/null >target/ministack.log 2>&1 &
  emulator_pid=$!
  set +m
  for _ in {1..600}; do
    if (: <>"/dev/tcp/127.0.0.1/$GATEWAY_PORT") 2>/dev/null; then
      return
    fi
    kill -0 "$emulator_pid" || break
    sleep 0.2
  done
  echo "The emulator did not start:" >&2
  cat target/ministack.log >&2
  exit 1
}

stop_emulator() {
  if [[ -n ${emulator_pid:-} ]]; then
    { kill -KILL -- "-$emulator_pid" && wait "$emulator_pid"; } 2>/dev/null || true
  fi
  rm -rf "$emulator_directory"
}
