# shellcheck shell=bash
# Source this from the repository root.

tools=$PWD/target/tools

# install_tool NAME REQUIREMENT...: each tool gets its own virtual environment, because their pinned versions conflict.
install_tool() {
  local venv=$tools/$1
  shift
  if [[ -f $venv/pins && $(<"$venv/pins") == "$*" ]]; then
    return
  fi
  echo "Installing $* into $venv" >&2
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"
  echo "$*" >"$venv/pins"
}

install_sam() {
  install_tool sam aws-sam-cli==1.170.0 aws-sam-translator==1.115.0
}

install_packages() {
  local sudo_command=(env)
  ((EUID == 0)) || sudo_command=(sudo)
  if ! command -v apt-get >/dev/null; then
    echo "apt-get is not available; install $* manually. For PostgreSQL, set PACELINE_TEST_PG_BIN to the directory of initdb." >&2
    exit 1
  fi
  echo "Installing $*" >&2
  "${sudo_command[@]}" apt-get update -qq
  "${sudo_command[@]}" DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

# Also exports PACELINE_TEST_PG_BIN, the directory of the PostgreSQL executables.
install_postgres() {
  find_postgres_bin_directory >/dev/null || install_packages postgresql
  PACELINE_TEST_PG_BIN=$(find_postgres_bin_directory)
  export PACELINE_TEST_PG_BIN
}

# Also exports PACELINE_TEST_PGBOUNCER, the path of the executable.
install_pgbouncer() {
  PATH=$PATH:/usr/sbin command -v pgbouncer >/dev/null || install_packages pgbouncer
  PACELINE_TEST_PGBOUNCER=$(PATH=$PATH:/usr/sbin command -v pgbouncer)
  export PACELINE_TEST_PGBOUNCER
}

find_postgres_bin_directory() {
  local directory
  for directory in "${PACELINE_TEST_PG_BIN:-}" "$(pg_config --bindir 2>/dev/null)" /usr/lib/postgresql/*/bin; do
    if [[ -x $directory/initdb ]]; then
      echo "$directory"
      return
    fi
  done
  return 1
}
