"""Writes the mods of an attention step as functions on rows of scores. See attention.h."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from emitters.c import toolchain
from emitters.c.code import Code
from emitters.c.sizes import as_c
from emitters.c.spelling import Needs, Spelling, literal, stored_type
from emitters.c.vectorise import Lanes
from refcomp.ir import ops
from refcomp.ir.graph import Node, Value
from refcomp.ir.ops.attention import KEEP, SCORE, SCORE_GRADIENT
from refcomp.ir.types import INT64, short_name
from refcomp.schedule.program import Attend
from refcomp.shapes.affine import Size, Symbol, variables

_PARAMETERS = "const i64 *context, const rc_scores *where, void *scores, void *keep, void *g"
# What a value changes with. Each is computed in the outermost loop that it can be.
_LANES, _ROWS = 1, 2


class ModWriter:
    """The context holds the addresses of `places`, and then `variables`."""

    def __init__(self, step: Attend, needs: Needs, lanes_are_keys: bool) -> None:
        self._op, self._needs, self._mod = step.op, needs, step.op.mod
        self._captures = step.parts.captures
        self.places = [*self._captures, *step.results[3:]]
        strides = (stride for place in self.places for stride in place.layout.strides)
        self.variables = sorted(variables(*strides, *step.op.numbers), key=lambda x: x.serial)
        self._score, self._b, self._h, query, key, *self._g = self._mod.graph.inputs
        self._row, self._lane = (query, key) if lanes_are_keys else (key, query)
        self._element = short_name(self._score.dtype)
        self._bits = 8 * self._score.dtype.itemsize

    def functions(self) -> dict[str, str]:
        """The name of each, by its field in `rc_attention`."""
        outputs, found = self._mod.graph.outputs, {}
        if self._op.block:
            found["mask"] = self._function("mask", [outputs[KEEP]], self._store_mask)
        if self._mod.changes_scores:
            found["modify"] = self._function("modify", [outputs[SCORE]], self._store_score)
            if self._g:
                wanted = outputs[SCORE_GRADIENT:]
                found["derive"] = self._function("derive", wanted, self._store_gradients)
        return found

    def _function(self, kind: str, outputs: Sequence[Value], store: Callable[[], None]) -> str:
        nodes, code = self._mod.nodes_for(outputs), Code()
        self._code, self._names = code, {self._b: "at.b", self._h: "at.h", self._row: "row"}
        self._names |= {
            self._lane: "position",
            self._score: "score",
            **dict.fromkeys(self._g, "dy"),
        }
        self._varies = {self._row: _ROWS, self._lane: _LANES}
        self._varies |= dict.fromkeys([self._score, *self._g], _LANES | _ROWS)
        for node in nodes:
            self._varies[node.result] = 0
            for operand in node.operands:
                self._varies[node.result] |= self._varies.get(operand, 0)
        used = {*outputs, *(x for node in nodes for x in (*node.operands, node.result))}
        widest = max(x.dtype.itemsize for x in [self._score, *filter(self._is_vector, used)])
        lanes = Lanes(Symbol("lane", 1), toolchain.vector_bytes() // widest, 8 * widest)
        self._vectors = vectors = Spelling(self._needs, lanes)

        with code.block(f"({_PARAMETERS})"):
            code.line("const rc_scores at = *where;")
            for k, place in enumerate(self.places):
                code.line(f"{stored_type(place.buffer.dtype)} *array{k} = (void *)context[{k}];")
            for k in range(len(self.variables)):
                code.line(f"const i64 size{k} = context[{len(self.places) + k}];")
            self._define(nodes, 0)
            with code.block(f"for (i64 i = 0; i < at.lanes; i += {lanes.count})"):
                if self._lane in used:  # idle lanes repeat the last, so that indices stay in range
                    first, last = (
                        vectors.splat(x, INT64) for x in ("at.first_lane + i", "at.last")
                    )
                    own = vectors.call(
                        "minimum", "i64", f"{first} + {vectors.call('iota', 'i64')}", last
                    )
                    code.line(f"const {vectors.type(INT64)} position = {own};")
                self._define(nodes, _LANES)
                with code.block(
                    "for (i64 row = at.first_row; row < at.first_row + at.rows; row++)"
                ):
                    code.line("const i64 k = (row - at.first_row) * at.stride + i;")
                    for value, array in zip([self._score, *self._g], ["scores", "g"]):
                        if value in used:
                            load = vectors.call("load", self._element, self._place(array))
                            code.line(
                                f"const {vectors.type(value.dtype)} {self._names[value]} = {load};"
                            )
                    self._define(nodes, _ROWS, _LANES | _ROWS)
                    store()
        name = f"rc_{kind}_{hashlib.sha256(str(code).encode()).hexdigest()[:12]}"
        self._needs.wrappers[name] = f"RC_OUTLINED void {name}{code}"
        return name

    def _is_vector(self, value: Value) -> bool:
        return bool(self._varies.get(value, 0) & _LANES)

    def _vector(self, value: Value) -> str:
        name = self._names[value]
        return name if self._is_vector(value) else self._vectors.splat(name, value.dtype)

    def _in_lane(self, value: Value) -> str:
        return self._names[value] + "[lane]" * self._is_vector(value)

    def _size(self, size: Size) -> str:
        return as_c(size, lambda atom: f"size{self.variables.index(atom)}")  # type: ignore[arg-type]

    def _place(self, array: str, element: str = "") -> str:
        return f"({element or self._element} *){array} + k"

    def _item(self, number: int, indices: Sequence[Value]) -> str:
        pairs = zip(indices, self.places[number].layout.strides)
        offset = " + ".join(f"{self._in_lane(i)} * ({self._size(step)})" for i, step in pairs)
        return f"array{number}[{offset or 0}]"

    def _define(self, nodes: list[Node], *levels: int) -> None:
        for node in (x for x in nodes if self._varies[x.result] in levels):
            spelling = self._vectors if self._is_vector(node.result) else Spelling(self._needs)
            text, name = self._text(node, spelling), f"v{len(self._names)}"
            self._names[node.result] = name
            if isinstance(node.op, ops.Ufunc):
                self._code.mention(node.location)
            self._code.line(f"const {spelling.type(node.result.dtype)} {name} = {text};")

    def _text(self, node: Node, spelling: Spelling) -> str:
        match node.op:
            case ops.Constant():
                return literal(node.op.array[()])
            case ops.Number(number):
                return self._size(self._op.numbers[number])
            case ops.Lookup(number, dtype):
                item = self._item(number, node.operands)
                item = spelling.gather(stored_type(dtype), item) if spelling.lanes else item
                return spelling.loaded(item, dtype)
            case ops.Copy() | ops.View():
                return self._names[node.operands[0]]
        assert isinstance(node.op, ops.Pointwise)
        operands = [self._vector(x) if spelling.lanes else self._names[x] for x in node.operands]
        return spelling.apply(node.op, [x.dtype for x in node.operands], operands)

    def _store(self, array: str, element: str, text: str) -> None:
        store = self._vectors.call("store", element, self._place(array, element), text)
        self._code.line(f"{store};")

    def _store_mask(self) -> None:
        keep, vectors = self._vector(self._mod.graph.outputs[KEEP]), self._vectors
        self._store("keep", f"i{self._bits}", vectors.mask(keep, vectors.mask_bits, self._bits))

    def _store_score(self) -> None:
        self._store("scores", self._element, self._vector(self._mod.graph.outputs[SCORE]))

    def _store_gradients(self) -> None:
        assert isinstance(self._op, ops.AttentionGradient)
        self._store("g", self._element, self._vector(self._mod.graph.outputs[SCORE_GRADIENT]))
        is_kept = f"(!keep || ({self._place('keep', f'i{self._bits}')})[lane])"
        for number, value, at in self._mod.tapped([len(x.layout.shape) for x in self._captures]):
            total = self._item(len(self._captures) + self._op.wanted.index(number), at)
            with self._code.block(f"RC_EACH_LANE({self._vectors.count})"):
                test = f"at.first_lane + i + lane <= at.last && {is_kept}"
                self._code.line(f"if ({test}) {total} += {self._in_lane(value)};")
