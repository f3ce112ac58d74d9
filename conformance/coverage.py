"""Finds what the compiler has and no entry of the table uses.

What it has is read from its registries, and what an entry uses is observed while it is traced.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np

import refcomp as rc
from conformance.judge import Function, observe
from conformance.ops import Depth, Op, cases_of, functions
from emitters.c.target import CPU
from refcomp.capture.intrinsics import INTRINSICS
from refcomp.ir import graph, ops
from refcomp.numpy_api.operators import PROPERTIES
from refcomp.numpy_api.traced import Traced, lowerings
from refcomp.passes.split_complex import has_complex, split_complex
from refcomp.schedule.schedule import prepare
from refcomp.transforms.derivatives import RULES

# Each ufunc that these take is an op of its own. `outer` only calls its ufunc.
_METHODS = {np.ufunc.reduce: "(x)", np.ufunc.accumulate: "(x)", np.ufunc.at: "(x, [0], x[:1])"}


def missing(entries: Iterable[Op]) -> list[str]:
    return sorted(required().difference(*map(used_by, entries)))


def required() -> set[str]:
    return {
        *map(_primitive, _primitives(graph.Op)),
        *map(_name, [*lowerings, *_own_functions()]),
        *(f"ndarray.{name}" for name in [*_operators(), *PROPERTIES]),
        *(f"the derivative of {_name(ufunc)}" for ufunc in RULES),
        *(
            f"{_name(ufunc)}.{method.__name__}"
            for ufunc in lowerings
            for method in _METHODS
            if isinstance(ufunc, np.ufunc) and ufunc.nin == 2 and _is_fused(ufunc, method)
        ),
    }


def _primitives(family: type[graph.Op]) -> Iterator[type]:
    """The compiler's own, less the bases that are never a node's op."""
    for kind in family.__subclasses__():
        is_base = kind is ops.Hook or (kind.__subclasses__() and "__init__" not in vars(kind))
        if kind.__module__.startswith("refcomp.") and not is_base:
            yield kind
        yield from _primitives(kind)


def _primitive(kind: type) -> str:
    return f"the primitive {kind.__name__}"


def _name(function: Any) -> str:
    if isinstance(function, np.ufunc):
        return f"np.{function.__name__}"
    package = getattr(function, "__module__", "").partition(".")[0]
    prefix = {"numpy": "np.", "refcomp": "rc.", "_operator": "operator."}.get(package, "")
    return f"{prefix}{function.__qualname__}"


def _own_functions() -> list[Function]:
    return [getattr(rc, name) for name in rc.__all__ if getattr(rc, name) in INTRINSICS]


def _operators() -> list[str]:
    """Plain, reflected and in place. Two give a Python value, and so only take constants."""
    names = {name.strip("_") for name in vars(operator)} - {"index", "contains"} | {"divmod"}
    spellings = {f"__{side}{name}__" for name in names for side in ("", "r")}
    return [name for name, x in vars(Traced).items() if name in spellings and callable(x)]


def _is_fused(ufunc: np.ufunc, method: Any) -> bool:
    function = functions(f"{_name(ufunc)}.{method.__name__}{_METHODS[method]}", 1)["op"]
    arrays = [np.ones(2, dtype) for dtype in (bool, np.int64, np.float64)]
    accepted = (x for x in arrays if not observe(function, [x]).error)
    graphs = (observe(rc.trace, [function, x]).result for x in accepted)
    return any(g and not any(isinstance(node.op, ops.Call) for node in g.nodes) for g in graphs)


@functools.cache
def used_by(op: Op) -> frozenset[str]:
    """For the first of its cases that returns, or if none does the first."""
    cases = cases_of(op, Depth.FULL)
    function = functions(op.code, len(cases[0].values))["op"]
    case = next((case for case in cases if not case.trial.error), cases[0])
    with _Watch() as watch:
        traced = observe(lambda: _prepared(rc.trace(function, *case.arguments())), [])
    return frozenset(() if traced.error else watch.seen)


def _prepared(traced: graph.Graph) -> graph.Graph:
    return prepare(split_complex(traced) if has_complex(traced) else traced, CPU)


class _Watch(contextlib.ExitStack):
    """While it is entered, notes the name of each thing that the compiler uses."""

    def __enter__(self) -> "_Watch":
        self.seen: set[str] = set()
        self._depth = 0
        tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = [
            (lowerings, {f: self._lowering(f, lowering) for f, lowering in lowerings.items()}),
            (INTRINSICS, {f: self._noting(_name(f), INTRINSICS[f]) for f in _own_functions()}),
            (PROPERTIES, {n: self._noting(f"ndarray.{n}", f) for n, f in PROPERTIES.items()}),
            (RULES, {ufunc: self._rules(ufunc) for ufunc in RULES}),
        ]
        for table, watched in tables:
            self.enter_context(mock.patch.dict(table, watched))
        for name in _operators():
            method = self._noting(f"ndarray.{name}", vars(Traced)[name])
            self.enter_context(mock.patch.object(Traced, name, method))
        self.enter_context(mock.patch.object(graph.Node, "__init__", self._node()))
        return self

    def _noting(self, name: str, function: Callable[..., Any]) -> Function:
        def noting(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if not self._depth:  # what a lowering calls has no entry by that
                self.seen.add(name)
            return result

        return noting

    def _lowering(self, key: Any, lowering: Function) -> Function:
        def nested(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                return lowering(*args, **kwargs)
            finally:
                self._depth -= 1

        def method(recorder: Any, ufunc: np.ufunc, *args: Any, **kwargs: Any) -> Any:
            noting = self._noting(f"{_name(ufunc)}.{key.__name__}", nested)
            return noting(recorder, ufunc, *args, **kwargs)

        return self._noting(_name(key), method if key in _METHODS else nested)

    def _rules(self, ufunc: np.ufunc) -> tuple[Any, ...]:
        name = f"the derivative of {_name(ufunc)}"
        return tuple(rule and self._noting(name, rule) for rule in RULES[ufunc])

    def _node(self) -> Function:
        initialise = graph.Node.__init__

        def noting(node: graph.Node, *args: Any, **kwargs: Any) -> None:
            initialise(node, *args, **kwargs)
            self.seen.add(_primitive(type(node.op)))

        return noting
