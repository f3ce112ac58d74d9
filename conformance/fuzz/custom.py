"""Puts the user's own code into a fuzzed program: ops, wrappers, collectives, state and draws."""

import ast
from dataclasses import replace
from random import Random

from conformance.fuzz.program import Program

_OPS = """
import refcomp as rc

@rc.custom_op
def op_copy(x):
    return x.copy()

op_copy.def_shape(lambda x: x)
op_copy.def_vjp(lambda inputs, output, g: op_copy(g))
op_copy.def_vmap(lambda axes, x: (op_copy(x), 0))

@rc.custom_op(mutates=("target",))
def op_assign(target, source):
    target[...] = source

@rc.custom_op(mutates=("target",))
def op_add(target, source):
    target += source

def is_vector(x):
    return isinstance(x, np.ndarray) and x.ndim == 1

def through_op(x):
    return op_copy(x) if is_vector(x) else x

def through_ranks(x):
    # In a world of one, each of these is a copy.
    if not is_vector(x) or x.dtype == bool:
        return x
    ranks = rc.distributed
    return ranks.broadcast(ranks.all_gather(ranks.reduce_scatter(ranks.all_reduce(x))))

class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def __array_function__(self, function, types, args, kwargs):
        return Wrapped(function(self.inner))

def through_wrappers(x):
    return np.copy(Wrapped(Wrapped(x))).inner.inner if is_vector(x) else x
"""
_KERNEL = """
import triton
import triton.language as tl

@rc.triton_kernel(mutates="out")
@triton.jit
def kernel_copy(x, out, n, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at * step, mask=at < n), mask=at < n)

@rc.custom_op(inline=True)
def op_launch(x):
    x, out = x.copy()[::-1], np.empty(len(x), x.dtype)
    kernel_copy[(triton.cdiv(len(x), 4096),)](x, out, len(x), -1, 4096)
    return out[::-1].copy()

op_launch.def_vjp(lambda inputs, output, g: op_launch(g))

def through_kernel(x):
    return op_launch(x) if is_vector(x) and x.itemsize >= 4 else x
"""
_WITH_STATE = """
plain_arguments = arguments

def arguments(call):
    return [*plain_arguments(call), {"hash": 0, "log": []}]
"""
# Each says when it ran, to the judge, who compares the arguments after the call.
_CHANGES = (
    'kept["hash"] = (kept["hash"] * 3 + 1) % 1009',
    'kept["hash"] = (kept["hash"] + int(rng.integers(100))) % 1009',
    'kept["last"] = rng.random(2)',
)
_NO_OPERANDS = (ast.Slice, ast.Constant)


def with_ops(program: Program, writes: bool = True, kernels: bool = False) -> Program:
    """An op that writes has no gradient, so a program that is differentiated takes no `writes`."""
    tree, random = ast.parse(program.source), Random(program.source)
    ways = [
        "through_op",
        "through_op",
        "through_wrappers",
        "through_ranks",
        *["through_kernel"] * kernels,
    ]
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name != "arguments":
            _Rewriter(random, writes, ways).visit(node)
    return replace(program, source=f"{_OPS}{_KERNEL * kernels}\n{ast.unparse(tree)}\n")


def with_state(program: Program) -> Program:
    """It changes a dict and a list that it is passed, draws, and keeps its variables outside."""
    tree, random = ast.parse(program.source), Random(program.source)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "program":
            node.args.args.append(ast.arg("kept"))
            node.body[:0] = ast.parse("rng = np.random.default_rng(0)").body
            _add_changes(node, random, False)
    source = ast.unparse(tree).replace("box = Box()", "box = outside")
    return replace(program, source=f"{source}\n{_WITH_STATE}")


def _add_changes(node: ast.stmt, random: Random, is_in_loop: bool) -> None:
    is_in_loop |= isinstance(node, ast.For | ast.While)
    choices = _CHANGES + ('kept["log"].append(kept["hash"])',) * (not is_in_loop)
    for block in (getattr(node, name, []) for name in ("body", "orelse")):
        for inner in (each for each in block if not isinstance(each, ast.FunctionDef)):
            _add_changes(inner, random, is_in_loop)
        for position in range(len(block) - 1, isinstance(node, ast.FunctionDef) - 1, -1):
            if random.random() < 0.3:
                block[position:position] = ast.parse(random.choice(choices)).body


def extended(program: Program, kind: str, emitter: str) -> Program:
    """With some of all that, as far as this kind of program can take it."""
    random, is_plain = Random(program.source), kind != "transformed"
    if is_plain and random.random() < 0.6:
        program = with_state(program)
    if not is_plain or random.random() < 0.6:
        program = with_ops(program, is_plain, kernels=emitter == "triton")
    return replace(program, freezes=kind == "control" and random.random() < 0.3)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, random: Random, writes: bool, ways: list[str]) -> None:
        self._random, self._writes, self._ways = random, writes, ways

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        """It may be the function of a pointwise scan, which can hold no op."""
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _call(self._random.choice(self._ways), node) if self._random.random() < 0.3 else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return self._write("op_assign", node, node.targets[0])

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        is_sum = isinstance(node.op, ast.Add)
        return self._write("op_add", node, node.target) if is_sum else self.generic_visit(node)

    def _write(self, op: str, node: ast.Assign | ast.AugAssign, target: ast.expr) -> ast.AST:
        self.generic_visit(node)
        if not (self._writes and isinstance(target, ast.Subscript)):
            return node
        keys = target.slice.elts if isinstance(target.slice, ast.Tuple) else [target.slice]
        is_view = any(isinstance(key, ast.Slice) or ast.unparse(key) == "..." for key in keys)
        if not is_view or not all(isinstance(key, _NO_OPERANDS) for key in keys):
            return node
        return ast.Expr(_call(op, target, node.value))


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name), list(arguments), [])
