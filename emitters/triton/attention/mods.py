"""Writes the mods of an attention step as Triton functions, whose arguments broadcast.

`context` holds the captures, their gradients, and then the sizes that the functions ask for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from emitters.triton import scalars
from emitters.triton.text import Text
from refcomp.ir import ops
from refcomp.ir.graph import Node, Value
from refcomp.ir.ops.attention import KEEP, SCORE, SCORE_GRADIENT
from refcomp.schedule.loops import Role
from refcomp.schedule.program import Attend
from refcomp.shapes.affine import Size

_INPUTS = "score", "b", "h", "q", "kv", "g"


class ModWriter:
    def __init__(self, step: Attend) -> None:
        self._op, self._mod, self._captures = step.op, step.op.mod, step.parts.captures
        self.places = [*self._captures, *step.results[3:]]
        self.sizes: list[Size] = []

    def functions(self) -> list[str]:
        outputs = self._mod.graph.outputs
        found = [
            self._function("keeps(b, h, q, kv, context)", [outputs[KEEP]]),
            self._function("modify(score, b, h, q, kv, context)", [outputs[SCORE]]),
        ]
        if isinstance(self._op, ops.AttentionGradient):
            heading = "derive(score, b, h, q, kv, g, keep, context, ADDS: tl.constexpr)"
            found.append(self._function(heading, outputs[SCORE_GRADIENT:], self._add_to_taps))
        return found

    def _function(
        self, heading: str, outputs: Sequence[Value], ending: Callable[[], None] = lambda: None
    ) -> str:
        self._text, self._names = Text(), dict(zip(self._mod.graph.inputs, _INPUTS))
        # The axes of the scores along which each value changes, with a row for each query.
        axes: Sequence[set[int]] = ({0, 1}, set(), set(), {0}, {1}, {0, 1})
        self._axes: dict[Value, set[int]] = dict(zip(self._mod.graph.inputs, axes))
        for node in self._mod.nodes_for(outputs):
            self._text.cite(node.location if isinstance(node.op, ops.Ufunc) else None)
            self._text.add(f"{(name := f'v{len(self._names)}')} = {self._value(node)}")
            self._names[node.result] = name
            self._axes[node.result] = set().union(*(self._axes[x] for x in node.operands))
        ending()
        self._text.add(f"return {self._names[outputs[0]]}")
        return "\n".join(["@triton.jit", f"def {heading}:", *self._text.lines, ""])

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        self.sizes += [size] * (size not in self.sizes)
        return f"context[{len(self.places) + self.sizes.index(size)}]"

    def _pointer(self, number: int, indices: Sequence[Value]) -> str:
        pairs = zip(indices, self.places[number].layout.strides)
        offsets = (f"{self._names[i]} * {self._size(step)}" for i, step in pairs)
        return " + ".join([f"context[{number}]", *offsets])

    def _value(self, node: Node) -> str:
        match node.op:
            case ops.Constant():
                return scalars.constant(node.op.array[()])
            case ops.Number(number):
                return f"tl.cast({self._size(self._op.numbers[number])}, tl.int64)"
            case ops.Lookup(number, dtype) if self.places[number].buffer.role is Role.SCALAR:
                return scalars.from_parameter(f"context[{number}]", dtype)
            case ops.Lookup(number, dtype):
                return scalars.from_memory(
                    f"tl.load({self._pointer(number, node.operands)})", dtype
                )
            case ops.Copy() | ops.View():
                return self._names[node.operands[0]]
        assert isinstance(node.op, ops.Pointwise)
        names = [self._names[x] for x in node.operands]
        return scalars.operation(node.op, node.operands[0].dtype, names)

    def _add_to_taps(self) -> None:
        """What goes to one element is summed first, since atomic additions to it would queue up."""
        assert isinstance(self._op, ops.AttentionGradient)
        for number, value, at in self._mod.tapped([len(x.layout.shape) for x in self._captures]):
            pointer = self._pointer(len(self._captures) + self._op.wanted.index(number), at)
            with self._text.under("if ADDS:"):
                self._text.add(f"part = tl.where(keep, {self._names[value]}, 0.0).to(tl.float32)")
                for axis in sorted({0, 1}.difference(*(self._axes[index] for index in at))):
                    self._text.add(f"part = tl.sum(part, {axis}, keep_dims=True)")
                self._text.add(f"place = {pointer} + tl.zeros(part.shape, tl.int64)")
                self._text.add('tl.atomic_add(place, part, mask=part != 0.0, sem="relaxed")')
