#!/usr/bin/env bash
# Install moequant into .venv and run a command there:  scripts/setup.sh moequant --help
# It takes the interpreter that PYTHON names, or else Python 3.14, on which vLLM runs too, or else a later one.
set -euo pipefail
source "$(dirname "$0")/environments.sh"
venv=$root/.venv

choose_python() {
  if [[ ! ${PYTHON:-} ]] && { find_python "$(< "$root/.python-version")" || find_python 3.15; }; then
    return
  fi
  local command
  command=$(type -P "${PYTHON:-python3}") || { echo "${PYTHON:-python3} was not found" >&2; return 1; }
  [[ $command == /* ]] || command=$PWD/$command
  # Away from the clone, where a pyenv shim would insist on the release in .python-version.
  cd / && "$command" -c 'import sys
if sys.version_info < (3, 14):
    sys.exit("moequant needs Python 3.14 or later, and %s is %s" % (sys.executable, sys.version.split()[0]))
print(sys.executable)'
}

if ! is_current "$venv" "$root/pyproject.toml"; then
  python=$(choose_python)
  echo "Installing moequant into $venv, with $("$python" -V)" >&2
  make_venv "$venv" "$python"
  install_into "$venv" --editable "$root[dev]"
  mark_current "$venv" "$root/pyproject.toml"
fi
PATH=$venv/bin:$PATH exec "$@"
