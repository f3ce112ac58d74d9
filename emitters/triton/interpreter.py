"""The interpreted machine: Triton's interpreter on host memory, to check kernels without a GPU.

We drive the interpreter ourselves. Its own launcher wants torch's tensors, guesses the types of
scalars, and patches the language anew at every call of a helper.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from emitters.triton.interpreter_combining import speed_up_combining
from emitters.triton.interpreter_numerics import LIBDEVICE, correct_builder
from emitters.triton.machines import Launcher
from emitters.triton.source import KernelSource, define, parameter_format
from emitters.triton.users import Span, UserRoutine

_ALIGNMENT = 256
# Fresh memory reads as NaN or -1, so a kernel that counts on zeros fails here as on a GPU.
_POISON = 0xFF

# The interpreter keeps the running program's index, and its patches, in global state.
_running = threading.RLock()


class HostBlock:
    __slots__ = ("__weakref__", "_bytes", "end", "pointer")

    def __init__(self, nbytes: int) -> None:
        self._bytes = np.full(nbytes + _ALIGNMENT, _POISON, np.uint8)
        address: int = self._bytes.ctypes.data
        self.pointer = address + -address % _ALIGNMENT
        self.end = self.pointer + nbytes
        with _running:
            _blocks.add(self)


_blocks: weakref.WeakSet[HostBlock] = weakref.WeakSet()


class Interpreter:
    interpreted = True
    allocate = staticmethod(HostBlock)

    def load(self, kernels: Sequence[KernelSource]) -> list[Launcher]:
        with _running:
            return [_InterpretedLauncher(kernel) for kernel in kernels]

    def copy_in(self, pointer: int, host_address: int, nbytes: int) -> None:
        ctypes.memmove(pointer, host_address, nbytes)

    def copy_out(self, host_address: int, pointer: int, nbytes: int) -> None:
        ctypes.memmove(host_address, pointer, nbytes)


class _InterpretedLauncher:
    was_cached = False

    def __init__(self, kernel: KernelSource) -> None:
        self._kernel = kernel
        self._function = _rewritten(define(kernel, _REPLACEMENTS).fn)

    def __call__(self, programs: int, /, *arguments: float) -> None:
        for position in self._kernel.aligned:
            # A GPU would fault, or compute something else.
            if programs and arguments[position] % 16:
                raise ValueError(f"Argument {position} of {self._kernel.name} is not aligned")
        typed = list(zip(arguments, self._kernel.signature, strict=True))
        with _running, _interpreting() as patches:
            _check_addresses(patches, [x for x, kind in typed if kind[0] == "*"], self._kernel.name)
            _run(self._function, (programs, 1, 1), [_tensor(*pair) for pair in typed])

    def on_grid(self, programs: int) -> Callable[..., None]:
        return functools.partial(self, programs)


def _run(function: Callable[..., Any], grid: Sequence[int], values: Sequence[Any]) -> None:
    builder = interpreter.interpreter_builder
    builder.set_grid_dim(*grid)
    for program in itertools.product(*map(range, grid)):
        builder.set_grid_idx(*program)
        function(*values)


def interpret_users(routine: UserRoutine, *operands: Any) -> None:
    """There is nothing to time here, so an autotuned kernel runs in its first configuration."""
    bound, definition = routine.bound(routine.variants[0], operands), routine.definition
    given = iter(bound.values)
    with _running, _interpreting() as patches:
        values = [
            x.value if x.kind == "constexpr" else _tensor(next(given), x.kind)
            for x in bound.parameters
        ]
        written = routine.spans(operands, is_written=True)
        spans = written + routine.spans(operands, is_written=False)
        _check_addresses(patches, [start for start, _ in spans], definition.name)
        _check_writes(patches, written, definition.undeclared_write)
        _run(_rewritten(definition.function.fn), bound.grid, values)


def _check_writes(patches: Any, spans: Sequence[Span], refusal: Callable[[], Exception]) -> None:
    def checked(method: str, position: int, mask_position: int | None) -> None:
        unchecked = getattr(interpreter.interpreter_builder, method)

        def write(*operands: Any, **settings: Any) -> Any:
            stray = True if mask_position is None else operands[mask_position].data.astype(bool)
            for start, end in spans:
                stray = stray & (
                    (operands[position].data < start) | (operands[position].data >= end)
                )
            if np.any(stray):
                raise refusal()
            return unchecked(*operands, **settings)

        patches.set_attr(interpreter.interpreter_builder, method, write)

    checked("create_masked_store", 0, 2)
    checked("create_atomic_rmw", 1, 3)
    checked("create_atomic_cas", 0, None)


def _check_addresses(patches: Any, pointers: Sequence[float], name: str) -> None:
    """A stray access may fault on a GPU, and here it would go unnoticed."""
    spans = [(b.pointer, b.end) for b in _blocks if any(b.pointer <= p <= b.end for p in pointers)]
    if not all(any(start <= p <= end for start, end in spans) for p in pointers if p):
        return  # some of the memory is not ours

    def checked(method: str, mask_position: int) -> None:
        unchecked = getattr(interpreter.interpreter_builder, method)

        def access(*operands: Any, **settings: Any) -> Any:
            addresses, mask = np.broadcast_arrays(operands[0].data, operands[mask_position].data)
            if (used := addresses[mask.astype(bool)]).size:
                low, high = int(used.min()), int(used.max())
                if not any(start <= low and high < end for start, end in spans):
                    raise MemoryError(f"The kernel {name} reaches outside its arrays")
            return unchecked(*operands, **settings)

        patches.set_attr(interpreter.interpreter_builder, method, access)

    checked("create_masked_load", 1)
    checked("create_masked_store", 2)


def _tensor(value: float, name: str) -> Any:
    cell, kind = np.array([value], parameter_format(name)), tl.str_to_ty(name, None)
    data = cell.view(np.uint64) if kind.is_ptr() else cell
    return tl.tensor(interpreter.TensorHandle(data, kind), kind)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _call_helper(helper: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _rewritten(helper.fn)(*arguments, **keywords)


def _loop(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    """A loop whose index has the type that it has when compiled, and is not a Python int."""
    bounds = bounds if step is None else (*bounds, step)
    semantic = interpreter.interpreter_semantic
    kinds = [semantic.to_tensor(bound).dtype for bound in bounds]
    kind = functools.reduce(semantic.integer_promote_impl, kinds, tl.int32)
    for index in range(*bounds):
        data = np.array([index], interpreter._get_np_dtype(kind))
        yield tl.tensor(interpreter.TensorHandle(data, kind), kind)


_REPLACEMENTS = (("libdevice", LIBDEVICE), ("range", _loop))


@contextlib.contextmanager
def _interpreting() -> Iterator[Any]:
    """Patch Triton's language so that calling a kernel's function runs one program."""
    patches = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        # Which of the two `@triton.jit` made depends on the environment when it ran.
        patches.set_attr(triton.JITFunction, "__call__", _call_helper)
        patches.set_attr(interpreter.InterpretedFunction, "__call__", _call_helper)
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
        patches.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        patches.set_attr(tl, "range", _loop)
        correct_builder(patches)
        speed_up_combining(patches)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield patches
    finally:
        patches.restore()
