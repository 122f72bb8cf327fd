#!/usr/bin/env bash
# Install autoawq and auto-gptq into a venv of their own, by default .venv-oracles, and print its interpreter:
#   MOEQUANT_ORACLES_PYTHON=$(scripts/setup_oracles.sh) scripts/setup.sh pytest tests/engines/test_oracles.py
set -euo pipefail
venv=${1:-$(cd "$(dirname "$0")/.." && pwd)/.venv-oracles}
if ! cmp -s "$0" "$venv/installed.sh"; then
  "${PYTHON:-python3}" -m venv "$venv"
  install() { "$venv/bin/pip" install --quiet --no-compile --no-warn-conflicts "$@" >&2; }
  # Neither imports under transformers 5.
  install torch==2.13.0 transformers==4.51.3 peft==0.15.2 'datasets<4' zstandard gekko
  # Without triton, which both ask for, their layers compute in plain torch and so run on a processor.
  install --no-deps autoawq==0.2.9 auto-gptq==0.7.1
  "$venv/bin/pip" uninstall --quiet --yes triton >&2  # a CUDA build of torch brings it
  cp "$0" "$venv/installed.sh"
fi
echo "$venv/bin/python"
