"""An emitter made from a declaration and two functions, on the shared schedule and executor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refcomp.emitter import Executable, KernelText, Module, Options, broken
from refcomp.ir.graph import Graph
from refcomp.ir.layout import Layout
from refcomp.ir.types import BOOL, FLOAT32, INT32, INT64, DType, is_complex, is_half, is_supported
from refcomp.kit.code import OPERATORS, Function
from refcomp.kit.flatten import Flattened
from refcomp.passes.decompose import CORE
from refcomp.runtime.clocks import Clocks
from refcomp.runtime.executor import Executor, HostMemory, Machine, Routine, operands, routine_steps
from refcomp.schedule.loops import Kernel
from refcomp.schedule.program import Launch, Product, Program
from refcomp.schedule.schedule import prepare, schedule
from refcomp.schedule.target import Target
from refcomp.shapes.affine import evaluate

# Conditions, addresses, and the rules that take floats apart need these.
_REQUIRED_DTYPES = (BOOL, INT32, INT64, FLOAT32)
_FUNCTIONS = CORE["f"] - OPERATORS
# A longer reduction is done in pieces. A compensated float32 sum drifts as it nears 2**24 terms.
_PIECE = 2**14


class Backend:
    """An emitter for a back end that supplies only kernels.

    write: the source of one function.
    load: given `preamble` and all the functions as one text, and the functions, something to call
        for each. That takes an address for each pointer, and a Python number for each scalar.
    dtypes: those that it has. The 16-bit floats are made from uint16; any other is refused.
    functions: the ufuncs that it has for floats, besides the operators. Most can be left out.
    matmul: by dtype, a routine `(a, b, c, m, n, k)` on dense matrices. Other products become loops.
    dynamic: False specialises sizes and unrolls loops, and refuses what cannot be.
    machine: the memory that the functions work on, if it is not the host's.
    """

    DEVICES = ("cpu",)

    def __init__(
        self,
        *,
        write: Callable[[Function], str],
        load: Callable[[str, Sequence[Function]], Sequence[Routine]],
        dtypes: Iterable[DTypeLike],
        functions: Iterable[np.ufunc] = (),
        preamble: str = "",
        matmul: Mapping[Any, Routine] | None = None,
        dynamic: bool = True,
        machine: Machine | None = None,
    ) -> None:
        self.DYNAMIC, self._machine = dynamic, machine or HostMemory()
        self._write, self._load, self._preamble = write, load, preamble
        self._dtypes, self._functions = _dtypes(dtypes), _functions(functions)
        self._matmul = {np.dtype(dtype): routine for dtype, routine in dict(matmul or {}).items()}
        if not all(map(callable, [write, load, *self._matmul.values()])):
            raise TypeError("write, load and the values of matmul must be functions")
        if not isinstance(preamble, str):
            raise TypeError(f"preamble must be a string, not {preamble!r}")
        if not all(hasattr(self._machine, name) for name in ("allocate", "copy_in", "copy_out")):
            raise TypeError("machine must have allocate, copy_in and copy_out")
        for dtype in self._matmul:
            if dtype not in self._dtypes or dtype == BOOL or is_half(dtype):
                raise ValueError(
                    f"matmul has {dtype}, but is for declared integers, float32 and float64"
                )
        self._target = Target(
            parallel_pieces=2**63,
            serial_elements=_PIECE,
            row_piece=_PIECE,
            column_piece=_PIECE,
            unrolled_length=4,
            is_library_product=lambda dtype, *sizes: dtype in self._matmul,
            is_product_operand=lambda x: Layout(x.shape[-2:], x.strides[-2:]).is_dense(),
            product_converts=False,
            is_atomic=lambda combine, dtype: False,
        )

    def emit(self, graph: Graph, options: Options) -> Module:
        prepared = prepare(graph, self._target)
        program = schedule(prepared, self._target)
        flat: dict[Kernel, Flattened] = {}
        for step in routine_steps(program):
            if isinstance(step, Launch) and step.kernel not in flat:
                flat[step.kernel] = Flattened(
                    step.kernel, self._dtypes, self._functions, step.location
                )
        texts = [KernelText(x.function.name, self._write(x.function)) for x in flat.values()]
        if not all(isinstance(text.source, str) for text in texts):
            raise broken("chosen", "its `write` must return a string")
        source = "\n\n".join([self._preamble, *(text.source for text in texts)])
        load = functools.partial(self._executable, program, flat, source)
        stages = {"prepared": prepared, "scheduled": program}
        return Module(load, source, texts, program.peak_bytes, stages, load_timed=load)

    def _executable(
        self,
        program: Program,
        flat: dict[Kernel, Flattened],
        source: str,
        clocks: Clocks | None = None,
    ) -> Executable:
        loaded = self._load(source, [each.function for each in flat.values()]) if flat else []
        if not isinstance(loaded, Sequence) or [*map(callable, loaded)] != [True] * len(flat):
            wanted = f"a list with something to call for each of the {len(flat)} functions"
            raise broken("chosen", f"its `load` must return {wanted}, not {loaded!r}")
        kernels = {kernel: flat[kernel].routine(each) for kernel, each in zip(flat, loaded)}
        routines = [
            kernels[step.kernel]
            if isinstance(step, Launch)
            else _product(step, self._matmul[step.c.buffer.dtype])
            for step in routine_steps(program)
        ]
        routines = clocks.around(routines) if clocks else routines
        devices = ["cpu"] * len(program.inputs)
        return Executable(Executor(program, devices, self._machine, lambda _: routines).run)


def _dtypes(declared: Iterable[DTypeLike]) -> frozenset[DType]:
    if isinstance(declared, str):
        raise TypeError(f"dtypes must be a list, not {declared!r}")
    dtypes = frozenset(np.dtype(each) for each in declared)
    if foreign := sorted(str(x) for x in dtypes if not is_supported(x) or is_complex(x)):
        raise ValueError(f"dtypes has {', '.join(foreign)}, which no kernel is given")
    if missing := [dtype.name for dtype in _REQUIRED_DTYPES if dtype not in dtypes]:
        raise ValueError(f"dtypes must have {', '.join(missing)}")
    return dtypes


def _functions(declared: Iterable[np.ufunc]) -> frozenset[np.ufunc]:
    functions = frozenset(declared)
    if foreign := sorted(map(repr, functions - _FUNCTIONS - OPERATORS)):
        choice = ", ".join(sorted(f"np.{ufunc.__name__}" for ufunc in _FUNCTIONS))
        raise ValueError(f"functions has {', '.join(foreign)}. Choose from {choice}")
    return functions


def _product(step: Product, matmul: Routine) -> Routine:
    """One call of `matmul` for each matrix of the batch."""
    variables = [buffer.variable for buffer, _ in operands(step)[3:] if buffer.variable]
    layouts, width = [x.layout for x in (step.a, step.b, step.c)], step.c.buffer.dtype.itemsize

    def routine(*arguments: int) -> None:
        known = dict(zip(variables, arguments[3:]))
        *batch, m, n, k = (evaluate(x, known) for x in (*layouts[2].shape, layouts[0].shape[-1]))
        strides = [[evaluate(size, known) * width for size in x.strides[:-2]] for x in layouts]
        for index in np.ndindex(*batch) if m and n else ():
            shifts = (sum(i * stride for i, stride in zip(index, each)) for each in strides)
            matmul(*(start + shift for start, shift in zip(arguments, shifts)), m, n, k)

    return routine
