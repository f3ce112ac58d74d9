"""Turns writes to memory into new values, so that later passes need not think about aliasing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from refcomp.ir import ops
from refcomp.ir.graph import Builder, Graph, Node, Value, all_nodes, subgraph
from refcomp.ir.layout import Layout
from refcomp.ir.ops.calls import targets
from refcomp.ir.steps import Broadcast, Steps, Strided, extend
from refcomp.ir.terms import Term
from refcomp.shapes.affine import static

_FAILED = "failed"


@dataclass(frozen=True)
class SharedMemory:
    """Inputs that overlap, as views of one 1-D input that takes their place."""

    base: Value
    members: tuple[tuple[Value, Strided], ...]

    @staticmethod
    def of(members: Sequence[tuple[Value, Layout, int]]) -> SharedMemory:
        """From each input with its layout and the position of its first element."""
        length = max(static(offset + layout.span[1] for _, layout, offset in members))
        name = "_and_".join(value.name for value, _, _ in members)
        base = Value(replace(members[0][0].type, shape=(length,)), name)
        steps = [(x, Strided(each.shape, static(each.strides), at)) for x, each, at in members]
        return SharedMemory(base, tuple(steps))


def functionalize(graph: Graph, shared: Sequence[SharedMemory] = ()) -> Graph:
    """Afterwards no value ever changes.

    A write gives the base of its view a new value, and each view is taken afresh from the base's
    latest. Written inputs are committed at the end, and before anything that can raise, so the
    caller sees the writes that came first. A branch or a loop carries the bases that it writes,
    and commits only on its way to an error.
    """
    members = {value: (group.base, (step,)) for group in shared for value, step in group.members}
    kept = [pair for pair in zip(graph.inputs, graph.input_layouts) if pair[0] not in members]
    kept += [(group.base, Layout.dense(group.base.shape)) for group in shared]
    inputs = tuple(value for value, _ in kept)

    memory = _run(graph, inputs, set(inputs), dict(members))
    memory.commit()
    outputs = tuple(map(memory.read, graph.outputs))
    layouts = tuple(layout for _, layout in kept)
    return replace(
        graph,
        inputs=inputs,
        nodes=tuple(memory.builder.nodes),
        outputs=outputs,
        input_layouts=layouts,
    )


def functionalize_block(graph: Graph) -> Graph:
    """The same for a graph whose inputs are not the caller's. Written bases may be outputs."""
    memory = _run(graph, graph.inputs, set(), {})
    outputs = tuple(map(memory.read, graph.outputs))
    return replace(graph, nodes=tuple(memory.builder.nodes), outputs=outputs)


def _run(
    graph: Graph,
    inputs: Sequence[Value],
    committed: set[Value],
    views: dict[Value, tuple[Value, Steps]],
) -> _Memory:
    for node in all_nodes(graph.nodes):
        if isinstance(node.op, ops.View):
            base, steps = views.get(node.operands[0], (node.operands[0], ()))
            views[node.result] = (base, extend(base.shape, steps, node.op.steps))
        elif isinstance(node.op, ops.Control):  # a subgraph's input stands for its operand
            carries = node.op.carries if isinstance(node.op, ops.Loop) else 0
            pairs = (
                pair
                for g in node.op.subgraphs
                for pair in node.op.passed(node.operands, g)[carries:]
            )
            views.update(
                {to: views.get(given, (given, ())) for given, to in pairs if to is not given}
            )
    scalars = {n.result: n for n in all_nodes(graph.nodes) if not n.operands and _is_scalar(n)}
    memory = _Memory(_Program(committed, views, scalars), graph)
    memory.own.update(inputs)
    memory.run()
    return memory


def _is_scalar(node: Node) -> bool:
    return isinstance(node.op, ops.Constant | ops.SizeOf) and not node.result.shape


@dataclass(frozen=True)
class _Program:
    inputs: set[Value]
    views: dict[Value, tuple[Value, Steps]]  # for each view, its base and the steps from there
    scalars: dict[Value, Node]  # those that a subgraph makes again, rather than be passed them

    def place(self, value: Value) -> tuple[Value, Steps]:
        return self.views.get(value, (value, ()))

    def written_outside(self, node: Node) -> list[Value]:
        """The bases from outside the node that its subgraphs write to."""
        nodes = list(all_nodes([node]))
        own = {result for inner in nodes for result in inner.results}
        for loop in (inner.op for inner in nodes if isinstance(inner.op, ops.Loop)):
            own.update(loop.body.inputs[: 1 + loop.carries])
        bases = dict.fromkeys(self.place(x)[0] for inner in nodes for x in targets(inner))
        return [base for base in bases if base not in own]


@dataclass(frozen=True)
class _Home:
    """An input itself, as a commit names it, and not its contents."""

    input: Value


class _Memory:
    """The contents of each base at one point of one graph. A subgraph has a memory of its own."""

    def __init__(self, program: _Program, graph: Graph, outer: _Memory | None = None) -> None:
        self.program, self.graph, self.outer = program, graph, outer
        self.builder, self.is_failing = Builder(graph.location), graph.name == _FAILED
        self.own = {result for node in graph.nodes for result in node.results}
        self.latest: dict[Value, Value] = {}  # for each base that has been written
        self.taken: dict[Value | _Home, Value] = {}  # from outside, each as a new input
        self.uncommitted: dict[Value, None] = dict(outer.uncommitted) if outer else {}

    def take(self, wanted: Value | _Home) -> Value:
        like = wanted.input if isinstance(wanted, _Home) else wanted
        return self.taken.setdefault(wanted, Value(like.type, like.name))

    def current(self, base: Value | _Home) -> Value:
        if isinstance(base, _Home):
            return self.take(base) if self.outer else base.input
        if base in self.latest or base in self.own:
            return self.latest.get(base, base)
        if base in self.taken or not (self.outer and self.outer.is_scalar_still(base)):
            return self.take(base)
        return self.builder.add(self.program.scalars[base].op)

    def is_scalar_still(self, base: Value) -> bool:
        if base in self.latest or base in self.taken or base not in self.program.scalars:
            return False
        return not self.outer or self.outer.is_scalar_still(base)

    def read(self, value: Value) -> Value:
        base, steps = self.program.place(value)
        if not steps:
            return self.current(base)
        view = self.builder.add(ops.View(steps), self.current(base))
        view.name = value.name
        return view

    def run(self) -> None:
        for node in self.graph.nodes:
            self.builder.location = node.location
            match node.op:
                case ops.View():
                    pass
                case ops.Write() | ops.WriteAt():
                    self.write(node)
                case ops.Call():
                    self.call(node, node.op)
                case ops.Control() if node.op.subgraphs:
                    self.control(node, node.op)
                case ops.Check() if self.outer and self.uncommitted and not self.is_failing:
                    self.control(*_as_branch(node))
                case op:
                    operands = tuple(map(self.read, node.operands))
                    if op.has_effect and not isinstance(op, ops.Opaque | ops.Residence):
                        self.commit()
                    self.builder.nodes.append(Node(op, operands, node.results, node.location))

    def write(self, node: Node) -> None:
        base, steps = self.program.place(node.operands[0])
        old, operands = self.current(base), [self.read(x) for x in node.operands[1:]]
        if isinstance(node.op, ops.WriteAt):
            new = self.builder.add(ops.Scatter(steps, node.op.combine), old, *operands)
        elif steps or base in self.program.inputs:
            new = self.builder.add(ops.Update(steps), old, *operands)
        else:  # nothing is left of the old value, and nobody outside has seen its memory
            whole = Term(self.builder, operands[0]).view(Broadcast(base.shape))
            new = self.builder.add(ops.Copy(), whole.value)
        self.assign(base, new)

    def call(self, node: Node, op: ops.Call) -> None:
        """Each argument that shares a base with a written one becomes a view of that base."""
        operands, results = list(map(self.read, node.operands)), node.results
        orders = {
            base: order if len(order or ()) == len(base.shape) else (0,)  # or of shared memory
            for (base, _), order in zip(map(self.program.place, targets(node)), op.base_orders)
        }
        if orders:
            bases, arguments, given = list(orders), [], operands
            operands = list(map(self.current, bases))
            for k, _, order, is_written in op.arguments:
                base, steps = self.program.place(node.operands[k])
                place = (bases.index(base), steps) if base in orders else (len(operands), ())
                operands += [] if base in orders else [given[k]]
                arguments.append((*place, order, is_written))
            written = tuple(enumerate(order or None for order in orders.values()))
            op = replace(op, arguments=tuple(arguments), written=written, base_orders=())
        later = [Value(base.type) for base in orders]
        self.builder.nodes.append(Node(op, tuple(operands), (*results, *later), node.location))
        for base, result in zip(orders, later):
            self.assign(base, result)

    def assign(self, base: Value, new: Value) -> None:
        new.name, self.latest[base] = base.name, new
        if base in self.program.inputs:
            self.uncommitted[base] = None

    def commit(self) -> None:
        for base in self.uncommitted:
            self.builder.add_effect(ops.Commit(), self.current(_Home(base)), self.current(base))
        self.uncommitted.clear()

    def control(self, node: Node, op: ops.Control) -> None:
        written, is_loop = self.program.written_outside(node), isinstance(op, ops.Loop)
        count = op.own_operands
        first = [self.read(operand) for operand in node.operands[:count]]
        if not self.outer and any(
            isinstance(n.op, ops.Check | ops.Raise) for n in all_nodes([node])
        ):
            self.commit()
        inners = [_Memory(self.program, graph, self) for graph in op.subgraphs]
        outputs = [inner.run_inside(written, count + 1 if is_loop else 0) for inner in inners]
        taken = list(dict.fromkeys(wanted for inner in inners for wanted in inner.taken))
        graphs = [
            replace(
                inner.graph,
                inputs=(
                    *inner.graph.inputs[: count + 1 if is_loop else 0],
                    *map(inner.take, taken),
                ),
                nodes=tuple(inner.builder.nodes),
                outputs=given,
            )
            for inner, given in zip(inners, outputs)
        ]
        operands, results = (*first, *map(self.current, taken)), [Value(b.type) for b in written]
        new = Node(op.with_subgraphs(*graphs), operands, (*node.results, *results), node.location)
        self.builder.nodes.append(new)
        for base, result in zip(written, results):
            self.assign(base, result)

    def run_inside(self, written: list[Value], own_inputs: int) -> tuple[Value, ...]:
        """The outputs of a subgraph, followed by the bases that its node writes."""
        self.own.update(self.graph.inputs[:own_inputs])
        for base in written:  # first, so that in a loop they follow the other carries
            self.take(base)
            if own_inputs:  # an earlier turn may have written it
                self.assign(base, self.take(base))
        self.run()
        return (*map(self.read, self.graph.outputs), *map(self.current, written))


def _as_branch(check: Node) -> tuple[Node, ops.Cond]:
    """`if not holds: check(holds)`, so that a check which passes commits nothing."""
    passed = subgraph("passed", [], [], [], check.location)
    op = ops.Cond(passed, subgraph(_FAILED, [], [check], [], check.location))
    return Node(op, check.operands[:1], (), check.location), op
