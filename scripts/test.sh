#!/usr/bin/env bash
# Install everything, stock vLLM included, and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
MOEQUANT_VLLM_PYTHON=${MOEQUANT_VLLM_PYTHON:-$(scripts/setup_vllm.sh)}
MOEQUANT_SGLANG=${MOEQUANT_SGLANG:-$(scripts/setup_sglang.sh)}
export MOEQUANT_VLLM_PYTHON MOEQUANT_SGLANG
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}  # the tensors are tiny, and threads that wait for each other only cost time
exec scripts/setup.sh pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
