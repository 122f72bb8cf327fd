"""Use single functions and kernels from an unpacked vLLM wheel, which need be neither installed nor whole."""

import ast
import functools
import inspect
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl


@functools.cache
def functions(vllm, file, *names):
    """A module that holds only these top-level functions of a file."""
    if vllm is None:
        raise FileNotFoundError("this peer needs --vllm")
    path = vllm / file
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in names]
    module = sys.modules[f"vllm_{names[0]}"] = ModuleType(f"vllm_{names[0]}")
    platform = SimpleNamespace(is_xpu=lambda: False)
    vars(module).update(torch=torch, triton=triton, tl=tl, np=np, current_platform=platform, __file__=str(path))
    vars(module).update(ScalarType=object, GPTQ_MARLIN_TILE=16)
    exec(compile(tree, str(path), "exec"), vars(module))
    return module


def call_with_known(function, launch=None, **arguments):
    """Pass only the arguments that this version of the function has."""
    names = inspect.signature(getattr(function, "fn", function)).parameters
    return (launch or function)(**{name: value for name, value in arguments.items() if name in names})


@functools.cache
def operators(vllm):
    """vLLM's wrappers of its compiled MoE operators, with their library loaded."""
    wrappers = functions(vllm, "_custom_ops.py", "moe_wna16_marlin_gemm", "moe_align_block_size")
    libraries = sorted(vllm.glob("_moe_C*.so"))
    if not libraries:
        raise FileNotFoundError(f"no _moe_C*.so in {vllm}")
    torch.ops.load_library(libraries[0])
    return wrappers
