"""Moves to the device the branches and loops for which the host would have to wait.

A device can only launch kernels and test a bool in its memory, so all else is put in those terms:

- A register that is assigned inside becomes a *cell*: one element of memory.
- A check notes its failure in cells, and turns off what must not follow. The host raises it later.
- A loop that swaps buffers is written out twice, the second time with the two names exchanged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from refcomp.errors import Location
from refcomp.ir import ops
from refcomp.ir.layout import Layout
from refcomp.ir.types import BOOL, INT64, DType
from refcomp.schedule.loops import (
    Argument,
    Buffer,
    Expr,
    Indirect,
    Role,
    Store,
    indirections,
    needed_by,
)
from refcomp.schedule.lowering import Shared
from refcomp.schedule.merging import Group, Work, join_scalars, reads_of, writes_of
from refcomp.schedule.program import (
    Assign,
    Branch,
    Invocation,
    Place,
    Product,
    Repeat,
    Series,
    Stop,
    Swap,
    all_steps,
    map_blocks,
)
from refcomp.schedule.waiting import (
    alternates,
    assigned,
    groups_of,
    host_sizes,
    registers_read,
    waits,
    why_on_host,
)
from refcomp.shapes.affine import Affine, Atom, Size, bounds, is_static, variables

_SCALAR = Layout((), ())


def with_residents(work: Sequence[Work], outputs: Sequence[Place], shared: Shared) -> list[Work]:
    """The work with a `Series` for each outermost branch or loop that gains by it."""
    steps = list(all_steps(work))
    reads = Counter(x for step in steps for x in registers_read(step, shared.registers))
    reads.update(place.buffer for place in outputs)
    reads.update(shared.registers[v] for place in outputs for v in variables(*place.layout.shape))
    writes = Counter(filter(None, map(assigned, steps)))
    swapped = {x for step in steps if isinstance(step, Swap) for x in (step.a, step.b)}
    handed_on = swapped if any(x.role is Role.INPUT for x in swapped) else set()

    def moved(block: Iterable[Work], is_repeated: bool) -> Iterator[Work]:
        for item in block:
            if not isinstance(item, Branch | Repeat):
                yield item
                continue
            inside = list(all_steps([item]))
            own_writes = Counter(filter(None, map(assigned, inside)))
            own_reads = Counter(x for s in inside for x in registers_read(s, shared.registers))
            brought = [x for x in own_writes if writes[x] > own_writes[x]]
            taken = [
                x for x in own_writes if reads[x] > own_reads[x] or (is_repeated and x in brought)
            ]
            if any(map(waits, inside if isinstance(item, Repeat) else [item])):
                if not (reason := why_on_host(item, bool(taken))):
                    yield from _Region(shared, own_writes, handed_on, item.location).steps(
                        item, brought, taken
                    )
                    continue
                item = replace(item, why_on_host=reason)
            is_in_loop = is_repeated or isinstance(item, Repeat)
            yield map_blocks(item, lambda inner: moved(inner, is_in_loop))  # noqa: B023

    return list(moved(work, False))


class _Region:
    """Rewrites one branch or loop. `handed_on` may hold an input's memory."""

    def __init__(
        self,
        shared: Shared,
        registers: Iterable[Buffer],
        handed_on: Collection[Buffer],
        at: Location,
    ) -> None:
        self._shared, self._exprs, self._handed_on, self._at = shared, shared.exprs, handed_on, at
        self._cells = {x: self._cell(x.name, x.dtype) for x in registers}
        self._is_ok = self._cell("is_ok", BOOL)
        self._start: list[Work] = []
        self._reports: list[Stop] = []
        self._loads: dict[Expr, Expr] = {}
        self._indices: dict[Atom, Size] = {}
        for register, cell in self._cells.items():
            self._loads[self._load(register)] = self._load(cell)
            if register.variable:
                low, high = register.variable.bounds
                self._indices[register.variable] = Affine.of(
                    Indirect(self._load(cell), high + 1, low)
                )

    def steps(self, item: Work, brought: Iterable[Buffer], taken: Iterable[Buffer]) -> list[Work]:
        body, at = self._block([item], None), self._at
        start = [Group([Store(self._cells[x], 0, self._load(x), (), at)]) for x in brought]
        start += self._start + [self._set(self._is_ok, True)] * bool(self._reports)
        resident = Series(self._finished([*start, *body]), at)
        reports = [Branch(self._is_ok, (), tuple(self._reports), at)] * bool(self._reports)
        return [resident, *reports, *(Assign(x, self._load(self._cells[x]), at) for x in taken)]

    def _finished(self, block: Iterable[Work]) -> tuple[Work, ...]:
        inner = [map_blocks(item, self._finished) for item in block]
        return tuple(join_scalars(inner, self._shared.target, self._exprs))

    def _block(self, block: Iterable[Work], is_odd: Buffer | None) -> list[Work]:
        """With `is_odd`, the block's own swaps are left for `_renamed`, and noted in that cell."""
        segments: list[list[Work]] = [[]]
        may_have_failed = False
        for item in block:
            if may_have_failed and not self._is_harmless(item):
                segments.append([])
                may_have_failed = False
            reports = len(self._reports)
            if isinstance(item, Swap) and is_odd:
                segments[-1] += [item, self._set(is_odd, True)]
            else:
                segments[-1] += self._translated(item)
            may_have_failed |= len(self._reports) > reports
        return [*segments[0], *(Branch(self._is_ok, tuple(x), (), self._at) for x in segments[1:])]

    def _is_harmless(self, item: Work) -> bool:
        """Whether it may run after a failed check, which throws its work away.

        It must leave the caller's arrays alone, and no check may be what keeps it within bounds.
        """
        if isinstance(item, Branch | Repeat | Invocation):
            return False
        written = {item.a, item.b} if isinstance(item, Swap) else writes_of(item)
        if any(x.role is Role.INPUT or x in self._handed_on for x in written):
            return False
        indices = [x.index for group in groups_of(item) for x in group.loads]
        indices += [x.index for group in groups_of(item) for x in group.stores]
        sizes = [*host_sizes(item), *(x.size for x in reads_of(item) | written)]
        return is_static(*sizes) and not variables(*indices) and not any(map(indirections, indices))

    def _translated(self, item: Work) -> list[Work]:
        match item:
            case Group():
                return [self._group(item.stores)]
            case Product(epilogue=later):
                return [replace(item, epilogue=later and self._group(later.stores))]
            case Invocation():
                return [item]
            case Assign(register, value):
                return [self._set(self._cells[register], value)]
            case Swap():
                return [self._exchange(item)]
            case Stop():
                return self._note_failure(item)
            case Branch(condition, if_true, if_false):
                arms = (tuple(self._block(arm, None)) for arm in (if_true, if_false))
                return [Branch(self._in_memory(condition), next(arms), next(arms), item.location)]
        return self._loop(item)

    def _loop(self, loop: Repeat) -> list[Work]:
        index, again = self._cells[loop.index], self._cell("goes_on", BOOL)
        is_odd = self._cell("is_odd", BOOL) if alternates(loop) else None
        reports = len(self._reports)
        turn, start = (
            self._block(loop.body, is_odd),
            [self._set(index, self._exprs.position(loop.start))],
        )
        tests = [self._load(loop.goes_on) if loop.goes_on else self._exprs.const(np.True_)]
        tests += [self._load(self._is_ok)] * (len(self._reports) > reports)
        if loop.stop is not None:
            tests.append(self._apply(np.less, self._load(index), self._exprs.position(loop.stop)))
            start.append(self._set(again, tests[-1]))
        turn.append(
            self._set(index, self._apply(np.add, self._load(index), self._exprs.position(1)))
        )
        turn.append(self._set(again, self._apply(np.bitwise_and, *tests)))
        end = []
        if is_odd:
            swaps = [item for item in loop.body if isinstance(item, Swap)]
            names: dict[Buffer, Buffer] = {}
            first, second = (self._renamed(turn, names, is_odd, odd) for odd in (True, False))
            turn = [*first, Branch(again, tuple(second), (), loop.location)]
            start.append(self._set(is_odd, False))
            end = [Branch(is_odd, tuple(map(self._exchange, swaps)), (), loop.location)]
        carried = tuple(x for x in loop.carried if x.role is not Role.SCALAR)
        repeat: Work = Repeat(loop.index, 0, None, tuple(turn), again, carried, loop.location)
        if loop.stop is not None and bounds(loop.stop - loop.start)[0] <= 0:
            repeat = Branch(again, (repeat,), (), loop.location)
        return [*start, repeat, *end]

    def _renamed(
        self, block: Iterable[Work], names: dict[Buffer, Buffer], is_odd: Buffer, odd: bool
    ) -> list[Work]:
        """Without swaps: `names` follows them, and says where each buffer's contents are."""

        def regrouped(group: Group) -> Group:
            return Group(
                self._exprs.rebuild(group.stores, relocate=lambda x, at: (names.get(x, x), at))
            )

        done: list[Work] = []
        for item in block:
            match item:
                case Swap(one, other):
                    names[one], names[other] = names.get(other, other), names.get(one, one)
                case Group() if is_odd in writes_of(item):
                    done.append(self._set(is_odd, odd))
                case Group():
                    done.append(regrouped(item))
                case Product():
                    a, b, c = (_moved(x, names) for x in (item.a, item.b, item.c))
                    done.append(
                        replace(
                            item, a=a, b=b, c=c, epilogue=item.epilogue and regrouped(item.epilogue)
                        )
                    )
                case Invocation(arguments=given):
                    done.append(replace(item, arguments=tuple(_moved(x, names) for x in given)))
                case _:
                    done.append(map_blocks(item, lambda x: self._renamed(x, names, is_odd, odd)))
        return done

    def _exchange(self, swap: Swap) -> Group:
        a, b = (Place(buffer, Layout.dense((swap.a.size,))) for buffer in (swap.a, swap.b))
        return Group(
            [*self._shared.copy(a, b, swap.location), *self._shared.copy(b, a, swap.location)]
        )

    def _note_failure(self, stop: Stop) -> list[Work]:
        """Only the first failure counts, since later checks may be looking at nonsense."""
        exprs, is_ok, passed = self._exprs, self._load(self._is_ok), self._cell("passed", BOOL)
        holds = self._load(stop.holds) if stop.holds else exprs.const(np.False_)
        fails = self._apply(np.bitwise_and, is_ok, self._apply(np.invert, holds))
        details = {x: self._cell(x.name, x.dtype) for x in (stop.detail, *stop.more) if x}
        work = [
            self._set(cell, exprs.apply(ops.Select(), fails, self._load(x), self._load(cell)))
            for x, cell in details.items()
        ]
        stays = self._apply(np.bitwise_and, self._load(passed), self._apply(np.invert, fails))
        work += [
            self._set(passed, stays),
            self._set(self._is_ok, self._apply(np.bitwise_and, is_ok, holds)),
        ]
        self._start.append(self._set(passed, True))
        detail, more = stop.detail and details[stop.detail], tuple(details[x] for x in stop.more)
        self._reports.append(replace(stop, holds=passed, detail=detail, more=more))
        return work

    def _in_memory(self, condition: Buffer) -> Buffer:
        if condition.role is not Role.SCALAR or condition in self._cells:
            return self._cells.get(condition, condition)
        cell = self._cell(condition.name, BOOL)
        self._start.append(self._set(cell, self._load(condition)))
        return cell

    def _cell(self, name: str, dtype: DType = INT64) -> Buffer:
        return Buffer(name, dtype, 1, Role.TEMPORARY, "the device steers itself by it")

    def _load(self, scalar: Buffer) -> Expr:
        return self._shared.load(Place(scalar, _SCALAR))

    def _set(self, cell: Buffer, value: Expr | bool) -> Group:
        expr = self._exprs.const(np.bool_(value)) if isinstance(value, bool) else value
        return self._group([Store(cell, 0, expr, (), self._at)])

    def _group(self, stores: Sequence[Store]) -> Group:
        loads: dict[Expr, Expr] = {
            x: self._loads[x]
            for x in needed_by(stores)
            if isinstance(x, Argument) and x in self._loads
        }
        return Group(self._exprs.rebuild(stores, loads, indices=self._indices))

    def _apply(self, ufunc: np.ufunc, first: Expr, *rest: Expr) -> Expr:
        if ufunc.nin == 1:
            return self._exprs.apply(ops.Ufunc(ufunc), first)
        for operand in rest:
            first = self._exprs.apply(ops.Ufunc(ufunc), first, operand)
        return first


def _moved(place: Place, names: Mapping[Buffer, Buffer]) -> Place:
    return Place(names.get(place.buffer, place.buffer), place.layout)
