#!/usr/bin/env bash
# Unpack SGLang's Python files into .venv-sglang, and print that folder. The tests run its config matcher from there:
#   MOEQUANT_SGLANG=$(scripts/setup_sglang.sh) scripts/setup.sh pytest tests/engines/test_sglang.py
# Nothing is installed: SGLang is built for Python 3.12 alone, and its dependencies need a GPU.
set -euo pipefail
source "$(dirname "$0")/environments.sh"
folder=$root/.venv-sglang

if ! is_current "$folder" "$0"; then
  python=$(choose_python)
  "$python" -m venv --clear "$folder/download"
  "$folder/download/bin/python" -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
    --platform manylinux_2_34_x86_64 --dest "$folder/download" sglang==1.0.1 >&2
  rm -rf "$folder/sglang"
  "$python" - "$folder" "$folder"/download/sglang-*.whl <<'PYTHON'
import sys, zipfile
with zipfile.ZipFile(sys.argv[2]) as wheel:
    wheel.extractall(sys.argv[1], [name for name in wheel.namelist() if name.startswith("sglang/srt/") and name.endswith(".py")])
PYTHON
  rm -rf "$folder/download"
  mark_current "$folder" "$0"
fi
echo "$folder"
