"""A call of Python that the compiler cannot see into: a custom op, or a print.

A call never raises. It gives whether it went well, and the `Rethrow` after it raises what it
caught. So the writes that came first are committed just as they are for any other check.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcomp.errors import RefcompError
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.ops.control import Control, Opaque
from refcomp.ir.ops.effects import Check, Write, WriteAt
from refcomp.ir.steps import Steps, apply_steps
from refcomp.ir.types import BOOL, Array, DType, Kind, Type
from refcomp.shapes.affine import Size, static

Order = tuple[int, ...] | None  # the axes of a dense array from slowest to fastest, or any layout

_caught = threading.local()


@dataclass(frozen=True)
class Slot:
    """In place of an array or a number, among a body's arguments or its results."""

    number: int
    kind: Kind


class Callee:
    """The Python side. Its rules are graphs, traced when a transform asks for them."""

    name: str
    is_effectful: bool
    kinds: Sequence[Kind] = ()  # of its arguments, where it tells arrays from scalars
    is_checked = True  # whether a `Rethrow` follows. If not, an exception ends the run at once.
    is_marker = False  # its outputs are its last operands, and it is there only for its gradient
    is_kernel = False  # a Triton kernel, which a GPU's program launches without Python
    # Where no argument is a tree: the body, and a constant or a `Slot` for each argument.
    plain: tuple[Callable[..., Any], tuple[Any, ...]] | None = None

    def flattened(self, result: Any) -> Sequence[Any]:
        """The outputs, from what that body has returned."""
        raise NotImplementedError

    def __call__(self, arrays: list[Array]) -> Sequence[Any]:
        raise NotImplementedError

    def pullback(self, node: Node, types: Sequence[Type]) -> Graph:
        """From the operands, the outputs and the float outputs' cotangents, to the gradients."""
        raise NotImplementedError

    def batched(self, node: Node, length: Size, is_batched: Sequence[bool]) -> Graph | None:
        """From the operands to the outputs, with the batch first. None if there is no rule."""
        raise NotImplementedError


@dataclass(frozen=True)
class Unknown:
    """In the shape of an output: the call's size of this number."""

    number: int


@dataclass(frozen=True, eq=False)
class Call(Opaque):
    """Gives `(is_ok, *sizes, *outputs)`, and once it is functional, the written operands after it.

    As captured, each argument is an operand and is written where it lies. Functionalization puts
    the bases in place of the written views, so that arguments which share memory still do.
    """

    callee: Callee
    # Each is an operand, a view of that, how it must lie, and whether it is written.
    arguments: tuple[tuple[int, Steps, Order | Layout, bool], ...]
    written: tuple[tuple[int, Order], ...]  # operands
    limits: tuple[tuple[Size, Size], ...]  # of each size that the body decides
    outputs: tuple[tuple[DType, tuple[Size | Unknown, ...]], ...]
    # Until functionalization: for each written operand, the order of its base.
    base_orders: tuple[Order, ...] = ()
    numbers: tuple[Size, ...] = ()  # the callee gets these after the arrays

    @property
    def name(self) -> str:
        return self.callee.name

    @property
    def has_effect(self) -> bool:
        return self.callee.is_effectful or bool(self.base_orders)

    @property
    def own_operands(self) -> int:
        return len({argument[0] for argument in self.arguments})

    @property
    def first_output(self) -> int:
        return 1 + len(self.limits)

    def outputs_among(self, results: Sequence[Value]) -> Sequence[Value]:
        return results[self.first_output : self.first_output + len(self.outputs)]

    def updates(self, node: Node) -> list[tuple[Value, Value]]:
        later = node.results[self.first_output + len(self.outputs) :]
        return [(node.operands[k], result) for (k, _), result in zip(self.written, later)]

    def assert_fits(self, operands: Sequence[Value], results: Sequence[Value]) -> None:
        count = self.first_output + len(self.outputs) + len(self.written) - len(self.base_orders)
        assert (len(operands), len(results), results[0].dtype) == (self.own_operands, count, BOOL)

    def spell(self, *operands: str) -> str:
        written = dict(self.written)
        marked = ("written " * (k in written) + name for k, name in enumerate(operands))
        return f"call {self.name}({', '.join(marked)})"

    def evaluate(self, *operands: Any) -> list[Any]:
        updated = {} if self.base_orders else {k: np.array(operands[k]) for k, _ in self.written}
        found = self.run([updated.get(k, x) for k, x in enumerate(operands)])
        return [*(np.array(0 if x is None else x) for x in found), *updated.values()]

    def run(self, operands: Sequence[Array]) -> list[Any]:
        """`(is_ok, *sizes, *outputs)`. The written operands are changed in place."""
        held = {k: _in_order(operands[k], order) for k, order in self.written}
        arrays, homes = [], []
        for k, steps, order, is_written in self.arguments:
            home = apply_steps(held[k], steps) if k in held else operands[k]
            x = _in_order(home, order) if k not in held or isinstance(order, Layout) else home
            homes += [(home, x)] * (is_written and x is not home)
            # An effect may keep what it is given, and this memory will be used again.
            x = x.copy("K") if self.callee.is_effectful and k not in held else x.view()
            if not is_written:
                x.setflags(write=False)
            arrays.append(x)
        try:
            return self.checked(self.callee([*arrays, *map(np.array, self.numbers)]), arrays)
        except BaseException as error:
            return self.failed(error)
        finally:
            for home, x in [*homes, *((operands[k], x) for k, x in held.items())]:
                if x is not home:
                    home[...] = x

    def failed(self, error: BaseException) -> list[Any]:
        if not self.callee.is_checked:
            raise error
        _caught.error = self._explained(error)
        return [False, *(low for low, _ in self.limits), *[None] * len(self.outputs)]

    def checked(self, results: Sequence[Any], arrays: list[Array]) -> list[Any]:
        sizes: dict[int, int] = {}
        for x, (dtype, shape) in zip(results, self.outputs):
            if sizes or self.limits:
                pairs = zip(shape, (*x.shape, *[-1] * len(shape)))
                shape = tuple(
                    sizes.setdefault(m.number, n) if isinstance(m, Unknown) else m for m, n in pairs
                )
            if x.shape != shape or x.dtype != dtype:
                raise disagreement(self.name, f"{x.dtype}{list(x.shape)}", f"{dtype}{list(shape)}")
            if x.base is not None and any(np.may_share_memory(x, given) for given in arrays):
                raise RefcompError(
                    f"The op {self.name} returns an argument, or a view of one.", "Return a copy."
                )
        for k, (low, high) in enumerate(self.limits):
            if not low <= sizes[k] <= high:  # type: ignore[operator]
                raise disagreement(self.name, f"a size of {sizes[k]}", f"from {low} to {high}")
        return [True, *sizes.values(), *results]

    def _explained(self, error: BaseException) -> BaseException:
        is_refusal = type(error) is ValueError and str(error).endswith("read-only")
        if not is_refusal or all(argument[3] for argument in self.arguments):
            return error
        explained = RefcompError(
            f"The op {self.name} writes to an argument that it does not declare: {error}.",
            "Name that parameter in `mutates`.",
        )
        explained.__cause__ = error
        return explained


def disagreement(name: str, found: str, declared: str) -> RefcompError:
    if name.startswith("np."):
        return RefcompError(
            f"For this data {name} gives {found}, and refcomp has compiled it for {declared}.",
            "Call it outside the compiled function.",
        )
    return RefcompError(
        f"The op {name} returns {found}, but its shape rule says {declared}.",
        "Correct the body or the rule. rc.check_op compares them.",
    )


def _in_order(x: Array, order: Order | Layout) -> Array:
    """Code in C may count on the layout that NumPy would have given it."""
    if isinstance(order, Layout):
        return _with_strides(x, order)
    if order is None or x.transpose(order).flags.c_contiguous:
        return x
    return x.transpose(order).copy().transpose(np.argsort(order))


def _with_strides(x: Array, layout: Layout) -> Array:
    strides, (low, high) = static(layout.byte_strides(x.itemsize)), static(layout.span)
    if not x.size or all(n == 1 or a == b for n, a, b in zip(x.shape, x.strides, strides)):
        return x
    copy = np.ndarray(
        x.shape, x.dtype, np.empty((high - low) * x.itemsize, np.uint8), -low * x.itemsize, strides
    )
    copy[...] = x
    return copy


@dataclass(frozen=True)
class Rethrow(Check):
    """`rethrow(is_ok, 0)`, which directly follows a call."""

    is_of_an_effect: bool

    def exception(self, detail: int, *more: Any) -> Exception:
        error: Exception = vars(_caught).pop("error")
        return error

    def spell(self, *operands: str) -> str:
        return f"rethrow({operands[0]})"


def targets(node: Node) -> Sequence[Value]:
    """What a node writes to, in a graph that is not yet functional."""
    if isinstance(node.op, Call) and node.op.base_orders:
        return [node.operands[k] for k, _ in node.op.written]
    return node.operands[:1] if isinstance(node.op, Write | WriteAt) else ()


def calls_in(nodes: Iterable[Node]) -> list[Call]:
    """Those that running the nodes may make. Those of a hook wait for the backward pass."""
    found = []
    for node in nodes:
        if isinstance(node.op, Call):
            found.append(node.op)
        elif isinstance(node.op, Control):
            found += [op for graph in node.op.subgraphs for op in calls_in(graph.nodes)]
    return found


def effects_in(nodes: Iterable[Node]) -> list[Call]:
    return [op for op in calls_in(nodes) if op.callee.is_effectful]
