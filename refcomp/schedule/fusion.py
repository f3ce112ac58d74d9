"""Decides which values are stored, and at which indices each of the others is computed.

Nodes are visited last to first, so that every use of a value is known by the time it is reached.
A value that is fused passes its uses on to its operands. One that is stored becomes a root: it
gets loops of its own, and is the use of its operands.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from refcomp.ir import ops
from refcomp.ir.graph import Graph, Node, Value
from refcomp.ir.layout import Layout
from refcomp.ir.ops.elementwise import broadcast
from refcomp.ir.steps import Broadcast, Index, base_index, view_layout
from refcomp.schedule.estimates import (
    FUNCTION_COST,
    MAX_OPERATIONS,
    RELOAD_COST,
    STORE_COST,
    TINY_AXIS,
    Estimates,
    elements,
)
from refcomp.schedule.loops import symbols
from refcomp.schedule.memory_order import memory_order, reduced_axes
from refcomp.schedule.target import Target
from refcomp.shapes.affine import Affine, Shape, Size, Symbol, atoms, static
from refcomp.shapes.guesses import largest_count, typical_count

Nest = tuple[Symbol, ...]
Folds = frozenset[Symbol]

# An index doubles in length with each reshape of a transpose.
_MAX_INDEX_ATOMS = 12


@dataclass(eq=False)
class Root:
    """A node that stores, with the loops around its store."""

    position: int
    axes: Nest
    indices: list[Index]  # several, if an axis is written out
    grid: Nest  # the axes that can run in parallel
    operations: int = 0


@dataclass(frozen=True)
class Use:
    root: Root
    index: Index
    nest: Nest  # the loops around the computation, up to the last one that `index` depends on


@dataclass
class Plan:
    layouts: dict[Value, Layout]  # for each value, in case it is stored
    unrolled: set[Node]  # reductions without a loop
    roots: dict[Node, Root] = field(default_factory=dict)
    reasons: dict[Value, str] = field(default_factory=dict)  # why each stored value is stored
    indices: dict[Value, list[Index]] = field(default_factory=dict)  # where each is computed

    def reads(self, node: Node, index: Index) -> list[tuple[Value, Index]]:
        """The elements that the node needs for its element at `index`."""
        match node.op:
            case ops.View(steps):
                return [(node.operands[0], base_index(index, node.operands[0].shape, steps))]
            case ops.Pointwise() | ops.Accumulate() | ops.AssociativeScan():
                return [_broadcast_read(x, index) for x in node.operands]
            case ops.Update():
                return [_broadcast_read(node.operands[1], index)]
            case ops.Gather():
                rank = max(len(x.shape) for x in node.operands[1:])
                return [_broadcast_read(x, index[:rank]) for x in node.operands[1:]]
            case ops.Scatter():
                rank = max(len(x.shape) for x in node.operands[2:])
                positions = [_broadcast_read(x, index[:rank]) for x in node.operands[2:]]
                return [_broadcast_read(node.operands[1], index), *positions]
            case ops.Reduce() | ops.ArgReduce():
                return [(node.operands[0], full) for full in self._reduced_indices(node, index)]
        return []

    def fold_axes(self, node: Node, index: Index) -> dict[int, Symbol]:
        """A loop index for each reduced axis, the fastest in memory last."""
        if not isinstance(node.op, ops.Reduce | ops.ArgReduce) or node in self.unrolled:
            return {}
        (x,), taken = node.operands, _free_symbols(index)
        order = [axis for axis in self.layouts[x].order if axis in reduced_axes(node)]
        return loop_indices(x.shape, order, taken)

    def _reduced_indices(self, node: Node, index: Index) -> Iterator[Index]:
        shape, axes, loops = node.operands[0].shape, reduced_axes(node), self.fold_axes(node, index)
        kept = iter(index)
        choices: list[Sequence[Size]] = [
            [next(kept)] if a not in axes else [Affine.of(loops[a])] if a in loops else _all(n)
            for a, n in enumerate(shape)
        ]
        return itertools.product(*choices)


def _all(size: Size) -> range:
    return range(*static([size]))


def _free_symbols(index: Index) -> set[Symbol]:
    return set().union(*map(symbols, index))


def _broadcast_read(value: Value, index: Index) -> tuple[Value, Index]:
    return value, Broadcast(()).parent_index(index, value.shape)


def loop_indices(shape: Shape, order: Sequence[int], taken: set[Symbol]) -> dict[int, Symbol]:
    """A symbol for each axis longer than 1: the first of its extent that is not taken.

    So loops over the same thing get the same symbol, and what they compute twice is recognised.
    """
    found: dict[int, Symbol] = {}
    for axis in order:
        if shape[axis] not in (0, 1):
            candidates = (Symbol(f"i{n}", shape[axis]) for n in itertools.count())
            found[axis] = next(s for s in candidates if s not in taken and s not in found.values())
    return found


def whole(shape: Shape, order: Sequence[int]) -> tuple[Nest, Index]:
    """Loops that visit every element, and the index of the element."""
    loops = loop_indices(shape, order, set())
    index = tuple(Affine.of(loops[a]) if a in loops else 0 for a in range(len(shape)))
    return tuple(loops.values()), index


def trips(nest: Sequence[Symbol]) -> int:
    """How many turns the loops make, by a guess where an extent is symbolic."""
    return typical_count(axis.extent for axis in nest)


def most_trips(nest: Sequence[Symbol]) -> int:
    return largest_count(axis.extent for axis in nest)


def plan_fusion(graph: Graph, target: Target) -> Plan:
    planner = _Planner(graph, target)
    for position in reversed(range(len(graph.nodes))):
        planner.visit(graph.nodes[position], position)
    return planner.plan


class _Planner:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.target, self.estimates = target, Estimates(graph, target)
        self.plan = Plan(_layouts(graph), self.estimates.unrolled)
        # With each use, which of its loops are those of reductions. A store's can look the same.
        self.uses: dict[Value, dict[Use, set[Folds]]] = defaultdict(dict)

    def visit(self, node: Node, position: int) -> None:
        if not node.results or isinstance(node.op, ops.Constant | ops.Control | ops.Bind):
            return
        value, plan = node.result, self.plan
        uses = self.uses.pop(value, {})
        reason = None if isinstance(node.op, ops.View) else self.why_stored(node, uses)
        if reason:
            plan.reasons[value] = reason
            plan.roots[node] = root = self.root(node, position)
            uses = {Use(root, index, root.axes): {Folds()} for index in root.indices}
        plan.indices[value] = list(dict.fromkeys(use.index for use in uses))
        for use, folds in uses.items():
            use.root.operations += isinstance(node.op, ops.Pointwise)
            nest = (*use.nest, *(own := plan.fold_axes(node, use.index).values()))
            for operand, index in plan.reads(node, use.index):
                free = _free_symbols(index)
                depth = max((k + 1 for k, axis in enumerate(nest) if axis in free), default=0)
                found = self.uses[operand].setdefault(Use(use.root, index, nest[:depth]), set())
                found.update(each.union(own).intersection(nest[:depth]) for each in folds)

    def why_stored(self, node: Node, uses: dict[Use, set[Folds]]) -> str | None:
        value, estimates = node.result, self.estimates
        if value in estimates.required:
            return estimates.required[value]
        if any(use.root.position > estimates.deadline[value] for use in uses):
            return "what it reads is overwritten before it is used"
        if any(len(list(atoms(i))) > _MAX_INDEX_ATOMS for use in uses for i in use.index):
            return "its index has been through too many reshapes"
        if not (cost := estimates.cost[value]):
            return None
        if any(use.root.operations > MAX_OPERATIONS for use in uses):
            return "the kernel would be too long"
        computed = sum(trips(use.nest) for use in uses)
        if isinstance(node.op, ops.Reduce | ops.ArgReduce) and node not in self.plan.unrolled:
            return self.why_reduction_is_stored(node, uses)
        size = elements(value)
        is_modest = computed <= 2 * size and cost <= 4 * FUNCTION_COST
        if is_modest and len({use.root for use in uses}) == 1:
            return None  # twice in one kernel, as a softmax over a few classes needs
        if cost * (computed - size) > STORE_COST * size + RELOAD_COST * computed:
            return f"each element would be computed {computed / size:.0f} times"
        return None

    def why_reduction_is_stored(self, node: Node, uses: dict[Use, set[Folds]]) -> str | None:
        results = elements(node.result)
        computed = sum(trips(use.nest) * len(folds) for use, folds in uses.items())
        length = largest_count(node.operands[0].shape[axis] for axis in reduced_axes(node))
        for use, (folds, *_) in uses.items():
            if computed > results or set(use.nest) != _free_symbols(use.index):
                return "the reduction would be repeated"
            # Fused, the kernel is parallel only over the loops that lie outside the reduction.
            pieces = trips(
                [axis for axis in use.root.grid if axis in use.nest and axis not in folds]
            )
            work = max(most_trips(use.nest) * length, most_trips(use.root.axes))
            is_narrower = pieces < max(results, trips(use.root.axes))
            if is_narrower and not self.target.is_parallel_enough(pieces, work):
                return "the kernel would have too little parallel work"
        return None

    def root(self, node: Node, position: int) -> Root:
        layout = self.plan.layouts[node.result]
        shape, order = layout.shape, list(layout.order)
        source = node.result
        match node.op:
            case ops.Empty() | ops.Matmul():
                return Root(position, (), [], ())
            case ops.Update(steps):
                source, shape = node.operands[1], steps[-1].shape if steps else shape
                order = list((view_layout(layout, steps) or Layout.dense(shape)).order)
            case ops.Scatter(steps):
                chosen = broadcast(*(x.shape for x in node.operands[2:]))
                shape = chosen + (steps[-1].shape if steps else shape)[len(node.operands) - 2 :]
                order = list(range(len(shape)))
            case ops.Accumulate(_, axis) | ops.AssociativeScan(_, axis):
                order.append(order.pop(order.index(axis)))
        if 0 in shape:
            return Root(position, (), [], ())
        axes, index = whole(shape, order)
        if isinstance(node.op, ops.Accumulate | ops.AssociativeScan):
            along = node.op.axis
            if isinstance(node.op, ops.AssociativeScan) and node.op.reverse:
                index = (*index[:along], shape[along] - 1 - index[along], *index[along + 1 :])
            return Root(position, axes, [index], axes[: len(axes) - (shape[along] != 1)])
        if isinstance(node.op, ops.Scatter):
            return Root(position, axes, [index], ())
        if (
            source in self.estimates.reduces
            and len(axes) > 1
            and axes[-1].extent in range(TINY_AXIS + 1)
        ):
            # Written out, the reductions for x, y and z share one loop and its work.
            last = Affine.of(axes[-1])
            indices = [tuple(k if i == last else i for i in index) for k in _all(axes[-1].extent)]
            return Root(position, axes[:-1], indices, axes[:-1])
        return Root(position, axes, [index], axes)


def _layouts(graph: Graph) -> dict[Value, Layout]:
    """All the values that come to share memory with an output take the output's layout."""
    layouts = {value: footing.layout for value, footing in memory_order(graph).items()}
    asked = dict(zip(graph.outputs, graph.output_layouts))
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Update | ops.Scatter) and node.result in asked:
            asked[node.operands[0]] = asked[node.result]
        elif isinstance(node.op, ops.Call):
            for k, order in node.op.written:
                asked[node.operands[k]] = Layout.dense(node.operands[k].shape, order)
        elif isinstance(node.op, ops.Attention | ops.Collective):  # dense, whatever is asked
            asked = {x: layout for x, layout in asked.items() if x not in node.results}
        elif isinstance(node.op, ops.Loop):
            for first, last in zip(node.operands, node.results):
                if last in asked and first.shape == last.shape:
                    asked[first] = asked[last]
    return layouts | asked
