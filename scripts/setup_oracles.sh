#!/usr/bin/env bash
# Install autoawq and auto-gptq into a venv of their own, by default .venv-oracles, and print its interpreter:
#   MOEQUANT_ORACLES_PYTHON=$(scripts/setup_oracles.sh) scripts/setup.sh pytest tests/engines/test_oracles.py
set -euo pipefail
source "$(dirname "$0")/environments.sh"
venv=${1:-$root/.venv-oracles}

if ! is_current "$venv" "$0"; then
  python=$(find_python 3.14) || { echo "The oracles need Python 3.14: their torch has no build for 3.15." >&2; exit 1; }
  make_venv "$venv" "$python"
  # Without triton, which both ask for, their layers compute in plain torch and so run on a CPU.
  echo triton > "$venv/excludes.txt"
  # Neither imports under transformers 5, and this transformers needs torch.jit.script, which torch 2.16 lacks.
  install_into "$venv" --excludes "$venv/excludes.txt" \
    torch==2.13.0 transformers==4.51.3 peft==0.15.2 datasets zstandard gekko setuptools
  # They are built from source, by scripts that import torch.
  BUILD_CUDA_EXT=0 install_into "$venv" --no-deps --no-build-isolation autoawq==0.2.9 auto-gptq==0.7.1
  mark_current "$venv" "$0"
fi
echo "$venv/bin/python"
