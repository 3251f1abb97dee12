"""Makes Triton's interpreter compute bfloat16 as a GPU does, check its addresses, and run without a driver.

This patches the interpreter's private parts, so another version of Triton than the locked one may need changes. Sums
are NumPy's, whose last bit may differ from a GPU's, and races between a kernel's programs cannot show.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import autotuner, interpreter


def install():
    _bfloat16()
    _addresses()
    _no_driver()
    # The interpreter computes its overflow checks and never looks at them. A wrapped offset fails `_addresses`.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    np.seterr(invalid="ignore", divide="ignore")  # lanes that are masked out hold NaN by design


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(handle):
    rounded = torch.from_numpy(np.array(handle.data, np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _bfloat16():
    """The interpreter keeps bfloat16 as uint16, multiplies those integers in `dot`, and truncates in a cast."""
    builder = interpreter.InterpreterBuilder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def casting(self, source, to):
        return _narrowed(_widened(source)) if to.scalar == tl.bfloat16 else cast(self, _widened(source), to)

    def refusing(self, left, right, operation):
        if left.dtype.is_bf16():
            raise NotImplementedError("elementwise bfloat16 arithmetic would be done on the bits")
        return binary(self, left, right, operation)

    builder.cast_impl, builder.binary_op = casting, refusing
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)


def _extent(tensor):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()


def _addresses():
    """The unmasked addresses of each load or store must lie within one tensor argument of the launch."""
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, launch = builder.create_masked_load, builder.create_masked_store, executor.__call__
    patch_language, extents, patched = interpreter._patch_lang, [], {}

    def check(pointers, mask):
        live = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if live.size:
            low, high = int(live.min()), int(live.max())
            if not any(start <= low and high < end for start, end in extents):
                raise IndexError("a kernel reached outside its arguments")

    def loading(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def storing(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def launching(self, *args, **kwargs):
        extents[:] = [_extent(arg) for arg in (*args, *kwargs.values()) if torch.is_tensor(arg) and arg.numel()]
        patched.clear()
        return launch(self, *args, **kwargs)

    def once_a_launch(function):
        # Only for speed: each call of tl.max, tl.sum or tl.cdiv would patch the whole language again.
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    builder.create_masked_load, builder.create_masked_store, executor.__call__ = loading, storing, launching
    interpreter._patch_lang = once_a_launch


def _no_driver():
    """Timing needs a GPU, so the autotuner takes the first configuration that survives Diffulex's pruning."""
    autotuner.Autotuner._bench = lambda *_, **__: [0.0, 0.0, 0.0]
