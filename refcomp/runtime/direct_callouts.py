"""A `Server` for host memory as straight-line code, which takes a third of the time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refcomp.ir import ops
from refcomp.ir.graph import map_sizes
from refcomp.ir.layout import Layout
from refcomp.ir.ops.calls import Slot
from refcomp.ir.steps import view_layout
from refcomp.ir.types import Kind
from refcomp.runtime.callouts import FIRST_ADDRESS, Serve
from refcomp.schedule.program import Callout
from refcomp.shapes.affine import Shape, Size, as_python, evaluate

_SERVE = """
def serve(n, pending, space):
    {arguments}
    try:
        [{outputs}] = found = {call}
        if not ({fits}):
            check(n, found, [{given}])
    except BaseException as error:
        op.failed(error)
        {is_ok} = 0
        return
    {stores}
    {is_ok} = 1
"""
_READS = {Kind.ARRAY: "", Kind.SCALAR: "[()]", Kind.PYTHON: ".item()"}


def direct_server(step: Callout) -> Serve | None:
    """None unless the op can use each array where it lies."""
    op, places = step.op, step.places
    if not op or op.limits or op.numbers or any(x.buffer.grows for x in places):
        return None
    layouts, written = [], dict(op.written)
    for k, steps, order, _ in op.arguments:
        layout, order = view_layout(places[k].layout, steps), written.get(k, order)
        if (
            not layout
            or isinstance(order, Layout)
            or (order and not places[k].layout.is_dense(order))
        ):
            return None
        layouts.append(layout)
    if any(layout.size == 0 for layout in (*layouts, *(x.layout for x in places))):
        return None  # it may have no address
    return _Writer(step, op).server(layouts)


class _Writer:
    def __init__(self, step: Callout, op: ops.Call) -> None:
        self._step, self._op, self._places = step, op, step.places
        self._names: dict[Any, str] = {
            x: f"n[{k}]" for k, x in enumerate(step.variables, len(step.places))
        }
        self._globals: dict[str, Any] = {"op": op, "ndarray": np.ndarray, "check": self._check}

    def server(self, layouts: list[Layout]) -> Serve:
        is_ok, given = len(self._step.arguments), [f"x{k}" for k in range(len(layouts))]
        outputs = {k: x.layout for k, x in enumerate(self._places) if k > is_ok}
        fits = (
            f"y{k}.base is None and y{k}.dtype is {self._dtype(k)} "
            f"and y{k}.shape == {self._shape(layout.shape)}"
            for k, layout in outputs.items()
        )
        text = _SERVE.format(
            arguments="\n    ".join(map(self._argument, range(len(layouts)), layouts)),
            outputs=", ".join(f"y{k}" for k in outputs),
            call=self._call(given),
            fits=" and ".join(fits) or True,
            given=", ".join(given),
            stores="\n    ".join(f"{self._array(k, x)}[...] = y{k}" for k, x in outputs.items()),
            is_ok=f"space[n[{is_ok}] - {FIRST_ADDRESS}]",
        )
        exec(compile(text, "<refcomp>", "exec"), self._globals)
        serve: Serve = self._globals["serve"]
        return serve

    def _argument(self, position: int, layout: Layout) -> str:
        k, _, _, is_written = self._op.arguments[position]
        is_copied = self._op.callee.is_effectful and k not in dict(self._op.written)
        line = f"x{position} = {self._array(k, layout)}" + ".copy('K')" * is_copied
        return line if is_written else f"{line}; x{position}.setflags(False)"

    def _call(self, given: list[str]) -> str:
        if not (callee := self._op.callee).plain:
            return f"op.callee([{', '.join(given)}])"
        body, arguments = callee.plain
        texts = (
            given[x.number] + _READS[x.kind] if type(x) is Slot else self._given(x)
            for x in arguments
        )
        return f"{self._given(callee.flattened)}({self._given(body)}({', '.join(texts)}))"

    def _check(self, numbers: Sequence[int], results: Any, arrays: Any) -> None:
        known = dict(zip(self._names, numbers[len(self._places) :]))
        map_sizes(self._op, lambda size: evaluate(size, known)).checked(results, arrays)

    def _array(self, k: int, layout: Layout) -> str:
        size = self._places[k].buffer.dtype.itemsize
        start = self._size(layout.offset * size - FIRST_ADDRESS)
        strides = "" if layout.is_dense() else f", {self._shape(layout.byte_strides(size))}"
        shape = self._shape(layout.shape)
        return f"ndarray({shape}, {self._dtype(k)}, space, n[{k}] + {start}{strides})"

    def _dtype(self, k: int) -> str:
        return self._given(self._places[k].buffer.dtype)

    def _shape(self, sizes: Shape) -> str:
        return f"({''.join(f'{self._size(size)}, ' for size in sizes)})"

    def _size(self, size: Size) -> str:
        return as_python(size, self._names.__getitem__)

    def _given(self, thing: object) -> str:
        self._globals[name := f"given{len(self._globals)}"] = thing
        return name
