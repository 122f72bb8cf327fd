#!/usr/bin/env bash
# Install moequant into .venv and run a command there:  scripts/setup.sh moequant --help
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
if ! cmp -s "$root/pyproject.toml" "$venv/installed.toml"; then
  "${PYTHON:-python3}" -m venv "$venv"
  # The torch release that the tests and figures were run on. Any from 2.11 on will do.
  "$venv/bin/pip" install --quiet "torch==${TORCH_VERSION:-2.13.0}" --editable "$root[dev]" >&2
  cp "$root/pyproject.toml" "$venv/installed.toml"
fi
PATH=$venv/bin:$PATH exec "$@"
