# shellcheck shell=sh
# Configures this shell for a local ministack emulator, so that no tool connects to real AWS:
#   source infra/emulator.sh
export GATEWAY_PORT="${GATEWAY_PORT:-4566}"
export AWS_ENDPOINT_URL="http://127.0.0.1:$GATEWAY_PORT"
export AWS_REGION=us-east-1 AWS_DEFAULT_REGION=us-east-1
export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_EC2_METADATA_DISABLED=true
export SAM_CLI_TELEMETRY=0
unset AWS_PROFILE AWS_SESSION_TOKEN AWS_IGNORE_CONFIGURED_ENDPOINT_URLS

# Enforce IAM, and listen on loopback only.
export AUTH=true BIND_HOST=127.0.0.1 MINISTACK_HOST=127.0.0.1 IOT_MTLS_ENABLED=0 SFTP_ENABLED=0
# ministack would otherwise start and remove containers through the real Docker socket.
export DOCKER_HOST="unix://$PWD/target/no-docker.sock"
