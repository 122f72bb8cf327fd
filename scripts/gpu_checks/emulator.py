"""Run the GPU kernels, unchanged, on a CPU.

This is Triton's interpreter with what it lacks: inline PTX, correct bf16, and a check that every access stays inside
the tensors that the kernel was given. It is switched on for a block of code, where TRITON_INTERPRET would have to be
set before anything imports triton, and would stay set.
"""

import functools
import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from moequant.kernels import dispatch
from moequant.kernels.gpu import launching, tiles
from moequant.system import first_use

GPUS = {
    "A100": tiles.Gpu(capability=80, multiprocessors=108, shared_bytes=163 * 1024),
    "RTX 4090": tiles.Gpu(capability=89, multiprocessors=128, shared_bytes=99 * 1024),
    "H100": tiles.Gpu(capability=90, multiprocessors=132, shared_bytes=227 * 1024),
}


@contextmanager
def emulated_gpu():
    """Within this block CPU tensors take the GPU's path, as if they were on an H100."""
    with ExitStack() as stack:
        for owner, name, replacement in (
            (JITFunction, "run", _launch),
            (JITFunction, "__call__", lambda self, *args, **kwargs: _interpreted(self.fn).rewrite()(*args, **kwargs)),
            (InterpreterBuilder, "create_inline_asm", _inline_asm),
            (InterpreterBuilder, "create_dot", _dot),
            (InterpreterBuilder, "cast_impl", _cast),
            (interpreter, "_patch_lang_tensor", _patch_tensor),
            (launching, "gdc_launch_dependents", lambda: None),  # launches never overlap here
            (launching, "gdc_wait", lambda: None),
            (tiles, "describe", lambda device: GPUS["H100"]),
            (dispatch, "_on_gpu", lambda device: True),
            (dispatch, "_verdicts", {}),
            (first_use, "_on_gpu", lambda device: True),
            (first_use, "_verdicts", {}),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        # The interpreter passes constant arguments as plain integers, which meet constexprs.
        stack.enter_context(patch.object(tl.constexpr, "__rmod__", lambda self, other: other % self.value, create=True))
        yield


_interpreted = functools.cache(InterpretedFunction)
_plain_cast = InterpreterBuilder.cast_impl
_plain_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor(tensor, scope):
    """Triton 3.6 takes a loop's bounds with int(array), which new releases of numpy refuse."""
    _plain_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _launch(kernel, *args, **kwargs):
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    spans = [(tensor.data_ptr(), tensor.data_ptr() + _extent(tensor)) for tensor in tensors]

    def checked(method, mask_position):
        def access(builder, pointers, *rest, **options):
            mask = rest[mask_position]
            mask.data = mask.data.astype(bool)  # a scalar comparison is spread out as integers
            addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            if addresses.size and not any(low <= addresses.min() and addresses.max() < high for low, high in spans):
                raise IndexError(f"{kernel.fn.__name__} reaches outside its tensors")
            return method(builder, pointers, *rest, **options)

        return access

    load, store = checked(InterpreterBuilder.create_masked_load, 0), checked(InterpreterBuilder.create_masked_store, 1)
    library = interpreter._patch_lang(tl.sum.fn)  # Triton's own functions, such as sum, reach the builtins by `core`
    try:
        with patch.multiple(InterpreterBuilder, create_masked_load=load, create_masked_store=store):
            _interpreted(kernel.fn).run(*args, **kwargs)
    finally:
        library.restore()


def _extent(tensor):
    """Bytes from its first element to the end of its last. A slice has gaps in between."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bf16(values):
    return torch.from_numpy(np.array(values)).to(torch.bfloat16).view(torch.uint16).numpy()


def _floats(handle):
    return _from_bf16(handle.data) if handle.dtype.scalar == tl.bfloat16 else handle.data.astype(np.float32)


def _dot(builder, left, right, addend, *options):
    return TensorHandle(_floats(left) @ _floats(right) + addend.data, tl.float32)


def _cast(builder, source, target):
    if target.scalar == tl.bfloat16:
        return TensorHandle(_to_bf16(_floats(source)), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_floats(source), tl.float32)
    return _plain_cast(builder, source, target)


def _inline_asm(builder, ptx, constraints, inputs, output_types, is_pure, pack):
    registers = {f"${i}": x.data.view(f"u{x.data.itemsize}") for i, x in enumerate(inputs, len(output_types))}
    run_ptx(ptx, registers)

    def result(i):
        dtype = output_types[i].scalar
        return TensorHandle(registers[f"${i}"].view(interpreter._get_np_dtype(dtype)), dtype)

    return SimpleNamespace(get_result=result)


def run_ptx(ptx, registers):
    """Apply straight-line PTX to a dictionary of unsigned arrays. Only the instructions that the kernels use."""

    def value(operand):
        if operand.startswith("{"):
            low, high = (registers[name].astype(np.uint32) for name in operand.strip("{}").split(", "))
            return low | high << 16
        return np.array([int(operand, 0)], np.uint32) if operand[0].isdigit() else registers[operand]

    for statement in ptx.strip("{}").split(";")[:-1]:
        operation, target, *operands = re.findall(r"\{.*?\}|[^\s,]+", statement)
        if operation == ".reg":
            continue
        if operation.startswith("mma.sync"):
            _mma(registers, "bf16" in operation, *(names.strip("{}").split(", ") for names in (target, *operands)))
            continue
        result = _INSTRUCTIONS[operation](*map(value, operands))
        if target.startswith("{"):
            registers.update(zip(target.strip("{}").split(", "), _halves(result), strict=True))
        else:
            registers[target] = result


def _mma(registers, bf16, targets, left, right, addends):
    """m16n8k16, as in the PTX manual: lane 4 g + t has columns 2 t and 2 t + 1 of row g of each 8 x 8."""

    def square(name):
        bits = np.stack(_halves(registers[name]), -1).reshape(-1, 8, 8)  # [warp, g, (t e)]
        return _from_bf16(bits) if bf16 else bits.view(np.float16).astype(np.float32)

    a, b = list(map(square, left)), [square(name).mT for name in right]
    halves = [(a[r] @ b[0] + a[r + 2] @ b[1]).reshape(-1, 2) for r in (0, 1)]  # each [thread, e]
    sums = [registers[name].view(np.float32) + halves[i // 2][:, i % 2] for i, name in enumerate(addends)]
    registers.update(zip(targets, (each.view(np.uint32) for each in sums), strict=True))


def _halves(words):
    return words.astype(np.uint16), (words >> 16).astype(np.uint16)


def _lop3(a, b, c, table):
    """Bit i of the table is the result for the inputs whose bits spell i."""
    rows = [i for i in range(8) if table[0] >> i & 1]
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows]
    return functools.reduce(np.bitwise_or, terms)


def _packed_fma(decode, encode, *operands):
    halves = zip(*map(_halves, operands), strict=True)
    low, high = (encode(decode(a).astype(np.float64) * decode(b) + decode(c)).astype(np.uint32) for a, b, c in halves)
    return low | high << 16


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shr.u32": np.right_shift,
    "lop3.b32": _lop3,
    "fma.rn.bf16x2": functools.partial(_packed_fma, _from_bf16, _to_bf16),
    "fma.rn.f16x2": functools.partial(
        _packed_fma, lambda bits: bits.view(np.float16), lambda values: values.astype(np.float16).view(np.uint16)
    ),
}
