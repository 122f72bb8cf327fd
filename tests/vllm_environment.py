"""The environment of stock vLLM and stock transformers, which scripts/setup_vllm.sh makes."""

import os

import pytest

VLLM_PYTHON = os.environ.get("MOEQUANT_VLLM_PYTHON")
needs_vllm = pytest.mark.skipif(
    not VLLM_PYTHON,
    reason="needs vLLM, which has no build for Python 3.15: scripts/test.sh installs it with 3.14 on x86-64 Linux",
)
