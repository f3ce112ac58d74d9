"""Puts custom ops into a fuzzed program, in place of steps that mean the same."""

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

def through_op(x):
    is_plain = isinstance(x, np.ndarray) and x.ndim == 1
    return op_copy(x) if is_plain else x
"""
_NO_OPERANDS = (ast.Slice, ast.Constant)


def with_ops(program: Program, writes: bool = True) -> Program:
    """An op that writes has no gradient, so a program that is differentiated takes no `writes`."""
    tree, random = ast.parse(program.source), Random(program.source)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name != "arguments":
            _Rewriter(random, writes).visit(node)
    return replace(program, source=f"{_OPS}\n{ast.unparse(tree)}\n")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, random: Random, writes: bool) -> None:
        self._random, self._writes = random, writes

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        """It may be the function of a pointwise scan, which can hold no op."""
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _call("through_op", node) if self._random.random() < 0.3 else node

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
