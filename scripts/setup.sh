#!/usr/bin/env bash
# Install moequant into .venv and run a command there:  scripts/setup.sh moequant --help
# PYTHON names the interpreter, and UV_DEFAULT_INDEX a mirror of the package index.
set -euo pipefail
source "$(dirname "$0")/environments.sh"
venv=$root/.venv

if ! is_current "$venv" "$root/pyproject.toml"; then
  python=$(choose_python)
  echo "Installing moequant into $venv, with $("$python" -V)" >&2
  make_venv "$venv" "$python"
  install_into "$venv" --editable "$root[dev]"
  mark_current "$venv" "$root/pyproject.toml"
fi
unset PYTHONDONTWRITEBYTECODE  # uv leaves compiling to the first import, and every later process would repeat it
PATH=$venv/bin:$PATH exec "$@"
