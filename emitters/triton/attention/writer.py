"""Writes the kernel of an attention step: its constants, its mods, the templates and an entry."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from emitters.triton import scalars
from emitters.triton.attention.mods import ModWriter
from emitters.triton.attention.tiles import choose_tiles, padded
from emitters.triton.launches import Setting, aligned_operands
from emitters.triton.source import KernelSource, stating_multiple
from emitters.triton.text import new_namer
from emitters.triton.variants import Family, Grid, Numbers
from refcomp.ir import ops
from refcomp.ir.types import is_half
from refcomp.runtime.executor import ALIGNMENT
from refcomp.schedule.loops import Buffer, Role
from refcomp.schedule.program import Attend, Place
from refcomp.shapes.affine import Size, exact_quotient, is_static, static

_LONG_ROW = 2**23  # from this stride on, the offsets within a tile need 64 bits


def write_attention(
    steps: Sequence[Attend], setting: Setting, unaligned: Collection[Buffer] = ()
) -> list[Grid | Family]:
    """One for each step. Those of equal layers are equal."""
    found: list[Grid | Family] = []
    for step in steps:
        family = AttentionFamily(step, setting)
        is_aligned = family.vector_pointers <= aligned_operands(step, unaligned)
        found.append(family if step.variables else family.write(family.choose((), is_aligned)))
    return found


class _Variant(NamedTuple):
    is_aligned: bool
    even_queries: bool
    even_keys: bool
    has_long_rows: bool


class AttentionFamily:
    def __init__(self, step: Attend, setting: Setting) -> None:
        self._step, self._setting, self.passed = step, setting, len(step.arguments)
        self.variables = {x: self.passed + k for k, x in enumerate(step.variables)}
        parts = step.parts
        self._widths = static([parts.q.layout.shape[3], parts.v.layout.shape[3]])
        self._tiles = choose_tiles(step, max(self._widths), setting)
        self._lengths = parts.q.layout.shape[2], step.key_count
        self._with_rows = [parts.q, parts.k, parts.v, *parts.rest[2:]]
        pointers = [*self._with_rows, *parts.rest, *step.results[:3]]
        self.vector_pointers = frozenset(k for k, x in enumerate(step.arguments) if x in pointers)
        self._strides = [n for place in self._with_rows for n in _strides(place, 3)]
        self._lanes = ALIGNMENT // parts.q.buffer.dtype.itemsize
        known = (*self._lengths, *self._strides)
        self.measures = tuple(dict.fromkeys(n for n in known if not is_static(n)))

    def choose(self, measures: Numbers, is_aligned: bool) -> _Variant:
        values: dict[Size, Any] = dict(zip(self.measures, measures))
        strides, tile = [values.get(n, n) for n in self._strides], max(self._tiles[:2])
        is_aligned = is_aligned and not any(values.get(n, 0) % self._lanes for n in self._strides)
        # A symbolic length is not looked at, so that a growing context needs no other kernel.
        queries, keys = (
            exact_quotient(n, tile) is not None and self._step.op.block % tile == 0
            for n in self._lengths
        )
        return _Variant(is_aligned, queries, keys, max(map(abs, strides[2::3])) >= _LONG_ROW)

    def write(self, variant: _Variant) -> Grid:
        step, mods = self._step, ModWriter(self._step)
        is_gradient = isinstance(step.op, ops.AttentionGradient)
        self._sizes: dict[Size, str] = {}
        functions = mods.functions()
        call, programs = self._gradient_call() if is_gradient else self._forward_call()
        context = _listed([*map(self._name, mods.places), *map(self._size, [*mods.sizes, 0])])
        multiples = [n for n in self._sizes if n in self._strides and variant.is_aligned]
        name = new_namer().fresh(f"{self._setting.name[:16]}_{step.op.name}")
        parameters = [*(f"a{k}" for k in range(self.passed)), *self._sizes.values()]
        body = [
            *(stating_multiple(self._sizes[n], self._lanes) for n in multiples),
            f"{call}, {context})",
        ]
        entry = f"@triton.jit\ndef {name}({', '.join(parameters)}):\n    " + "\n    ".join(body)
        constants = (f"{k} = tl.constexpr({x!r})" for k, x in self._constants(variant).items())
        templates = map(_template, ["parts", "gradient" if is_gradient else "forward"])
        text = "\n\n".join(["\n".join(constants) + "\n", *functions, *templates, entry + "\n"])
        signature = [
            (scalars.scalar_type if x.role is Role.SCALAR else scalars.pointer_type)(x.dtype)
            for x in (place.buffer for place in step.arguments)
        ]
        aligned = self.vector_pointers if variant.is_aligned else frozenset()
        types = (*signature, *["i64"] * len(self._sizes))
        return Grid(
            KernelSource(name, text, types, aligned, *self._tiles[2:]), programs, (*self._sizes,)
        )

    def _constants(self, variant: _Variant) -> dict[str, Any]:
        op, (q, k), (width, value_width) = self._step.op, self._step.arguments[:2], self._widths
        heads, shared = static([q.layout.shape[1], k.layout.shape[1]])
        modifies = op.mod.changes_scores
        # Three products of halves of the bits: about float32's accuracy, on the tensor cores.
        precise = "ieee" if self._setting.hardware or self._setting.interpreted else "tf32x3"
        return {
            **{"HEADS": heads, "GROUP": heads // shared, "BLOCK": op.block, "SPLITS": op.splits},
            **{"WIDTH": width, "PADDED": padded(width)},
            **{"VALUE_WIDTH": value_width, "VALUE_PADDED": padded(value_width)},
            **{"ROWS": self._tiles.rows, "STEP": self._tiles.step},
            **{"EVEN_QUERIES": variant.even_queries, "EVEN_KEYS": variant.even_keys},
            **{"SCALE": op.scale, "UNIT": 1.0 if modifies else op.scale, "MODIFIES": modifies},
            **{"IS_PAGED": op.is_paged, "KEEPS_NAN": op.keeps_nan, "HAS_TAPS": bool(op.mod.taps)},
            "HAS_LONG_ROWS": variant.has_long_rows,
            # One instruction less for each score, at an error that only 16 bits can afford.
            "IS_FUSED": is_half(q.buffer.dtype) and not modifies,
            "PRECISION": "tf32" if self._setting.allow_tf32 or is_half(q.buffer.dtype) else precise,
        }

    def _name(self, place: Place) -> str:
        return f"a{self._step.arguments.index(place)}"

    def _size(self, size: Size) -> str:
        if isinstance(size, int):  # in a loop, Triton 3.6 loses the constexprs of nested tuples
            return f"tl.full([], {size}, tl.int{32 if abs(size) < _LONG_ROW else 64})"
        return self._sizes.setdefault(size, f"size{len(self._sizes)}")

    def _counts(self, *sizes: Size) -> str:
        return _listed(f"tl.cast({self._size(n)}, tl.int32)" for n in sizes)

    def _array(self, place: Place | None, strides: int) -> str:
        if place is None:
            return _listed([self._size(0)])
        return _listed([self._name(place), *map(self._size, _strides(place, strides))])

    def _tile_count(self, length: Size) -> Size:
        rows, block = self._tiles.rows, self._step.op.block
        if not block or (isinstance(length, int) and length <= block):
            return (length + rows - 1) // rows
        return (length + block - 1) // block * -(-block // rows)

    def _forward_call(self) -> tuple[str, Size]:
        """Without its last argument, and with the number of programs."""
        parts, (batch, heads, *_) = self._step.parts, self._step.parts.q.layout.shape
        tiles = self._tile_count(self._lengths[0])
        given = [self._array(x, 3) for x in self._with_rows]
        given += [self._array((*parts.runs, None)[0], 4), self._array(parts.pages, 1)]
        given += [_listed(map(self._name, self._step.results))]
        given += [self._counts(*self._lengths, tiles)]
        return f"attend({', '.join(given)}", batch * heads * self._step.op.splits * tiles

    def _gradient_call(self) -> tuple[str, Size]:
        parts, (batch, heads, *_) = self._step.parts, self._step.parts.q.layout.shape
        tiles = [self._tile_count(n) for n in self._lengths]
        given = [self._array(x, 3) for x in self._with_rows[:3]]
        given += [_listed(self._array(x, 4) for x in (*parts.runs, None, None)[:2])]
        given += [_listed([self._array(parts.rest[2], 3), *map(self._name, parts.rest[:2])])]
        given += [_listed(map(self._name, self._step.results[:3]))]
        given += [self._counts(*self._lengths, *tiles)]
        programs = batch * (heads * tiles[0] + parts.k.layout.shape[1] * tiles[1])
        return f"derive_all({', '.join(given)}", programs


def _strides(place: Place, count: int) -> list[Size]:
    return [
        0 if n == 1 else step for n, step in zip(place.layout.shape[:count], place.layout.strides)
    ]


def _listed(items: Iterable[str]) -> str:
    return f"({', '.join(items)},)"


@functools.cache
def _template(name: str) -> str:
    text = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    return text.partition("F821\n")[2].strip() + "\n"
