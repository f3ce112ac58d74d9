"""What each transform gives, beside what it should. Scripts quote this file, so it stands alone."""

import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import refcomp as rc

Function = Callable[..., Any]

# By the order of the derivative. Rounding puts about 1e-16 / step**order into a difference.
STEPS = {1: 2.0**-17, 2: 2.0**-11}
# Relative to the largest expected element, or to 1. Order 0 is the value itself.
TOLERANCES = {0: 1e-9, 1: 1e-6, 2: 1e-5}
# How much better than the tolerance the differences must agree with each other to be believed.
MARGIN = 10


class Case(NamedTuple):
    transform: str  # the outermost first, as in "vmap-grad"
    argnums: tuple[int, ...]
    in_axes: tuple[int | None, ...]
    out_axis: int
    dynamic: bool | None
    budget: float
    solver: str


class Claim(NamedTuple):
    subject: str
    actual: Any
    expected: Any
    order: int

    def holds(self) -> bool:
        if np.shape(self.actual) != np.shape(self.expected):
            return False
        return bool(np.all(abs(self.actual - self.expected) <= allowed(self.expected, self.order)))


class Rough(Exception):
    """The call is near a kink or a change of branch, or rounding swamps its differences."""


def allowed(expected: Any, order: int) -> Any:
    return TOLERANCES[order] * np.max(np.abs(expected), initial=1)


def noise(seed: Any, shape: Any) -> Any:
    return np.random.default_rng(seed).uniform(-2, 2, shape)


def arguments(call: Any) -> list[Any]:
    """Four arrays, each contiguous, transposed, reversed or stepped, and two ints."""
    n, m, j, k, layouts, seeds = call
    arrays: list[Any] = []
    for shape, layout, seed in zip([(n,), (n,), (m,), (n, m)], layouts, seeds):
        a = noise([seed, len(arrays)], shape)
        views = {"t": a.T.copy().T, "r": a[::-1].copy()[::-1], "s": a.repeat(2, -1)[..., ::2]}
        arrays.append(arrays[0] if layout == "=" else views.get(layout, a))
    return [*arrays, j, k]


def mapped(function: Function) -> Function:
    """A program's own `rc.vmap`, as a loop. The compiled program gets the real one."""
    return lambda *arrays: np.stack([function(*row) for row in zip(*arrays)])


def along(function: Function, point: Sequence[Any], direction: Sequence[Any], order: int) -> Any:
    """The derivative of each of the plain function's results, by central differences.

    The differences of two orders higher vanish on a smooth curve. They hold both the gap between
    two step sizes and that between the two sides, so they show a kink even at the point itself.
    """
    step, reach, found = STEPS[order], order + 1, []
    try:
        samples = [
            function(*(p + t * step * d for p, d in zip(point, direction)))
            for t in range(-reach, reach + 1)
        ]
        curves = [np.stack(curve) for curve in zip(*samples)]
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise Rough from error
    weights = {1: [1, -8, 0, 8, -1], 2: [0, -1, 16, -30, 16, -1, 0]}[order]
    for curve in curves:
        slope = np.tensordot(weights, curve - curve[reach], 1) / (12 * step**order)
        roughness = abs(np.diff(curve, order + 2, axis=0)) / step**order
        if not np.all(roughness * MARGIN <= allowed(slope, order)):
            raise Rough
        found.append(slope)
    return found


def weighted(results: Sequence[Any]) -> Any:
    """A scalar in which every element of the results has a weight of its own."""
    total = np.float64(0)
    for position, result in enumerate(results):
        flat = np.ravel(result)
        total = total + (flat * np.cos(np.arange(len(flat)) + position)).sum()
    return total


def copies(arrays: Sequence[Any]) -> list[Any]:
    """A program may write to its arguments."""
    return [array.copy() for array in arrays]


def applied(name: str, function: Function, case: Case, direction: Sequence[Any]) -> Function:
    """One transform, from a function of four arrays that gives a tuple to another such."""

    def value_and_grad(*point: Any) -> Any:
        value, gradients = rc.value_and_grad(lambda *p: weighted(function(*p)), case.argnums)(
            *point
        )
        return (value, *gradients)

    def jvp(*point: Any) -> Any:
        values, tangents = rc.jvp(function, point, direction)
        return (*values, *tangents)

    if name == "vmap":
        return rc.vmap(function, case.in_axes, case.out_axis)
    return value_and_grad if name == "grad" else jvp


def slope_by(name: str, function: Function, direction: Sequence[Any]) -> Function:
    """The derivative of a scalar function along the direction, in reverse or forward mode."""

    def reverse(*point: Any) -> Any:
        gradients = rc.grad(function, (0, 1, 2, 3))(*point)
        return sum((g * d).sum() for g, d in zip(gradients, direction))

    return reverse if name == "grad" else lambda *point: rc.jvp(function, point, direction)[1]


class Trial:
    """One program under one transform. It is compiled once, for all its calls."""

    def __init__(self, program: Function, case: Case, compile: Function) -> None:
        self.program, self.case = program, case
        self.outside = outside = types.SimpleNamespace()
        program = types.FunctionType(program.__code__, program.__globals__ | {"mapped": rc.vmap})
        self.names = names = case.transform.split("-")
        self.is_second = len(names) == 2 and "vmap" not in names

        def second(point: Any, direction: Any, j: int) -> Any:
            first = slope_by(names[1], lambda *p: weighted(program(*p, j, outside.k)), direction)
            return slope_by(names[0], first, direction)(*point)

        def composed(point: Any, direction: Any, j: int) -> Any:
            function: Function = lambda *p: program(*p, j, outside.k)  # noqa: E731
            for name in names[::-1]:
                function = applied(name, function, case, direction)
            return function(*point)

        self.compiled: Function = compile(
            program if names == ["vjp"] else second if self.is_second else composed,
            dynamic=case.dynamic,
            activation_memory_budget=case.budget,
            activation_memory_budget_solver=case.solver,
        )

    def runs(self, calls: Sequence[Any]) -> list[list[Any]]:
        """Neighbours that differ only in their data are the examples of one batch."""
        return [list(group) for _, group in itertools.groupby(calls, lambda call: call[:-1])]

    def claims(self, calls: Sequence[Any]) -> list[Claim]:
        examples = [arguments(call)[:4] for call in calls]
        j, k = calls[0][2:4]
        self.outside.k = k
        plain = functools.partial(self.program, j=j, k=k)
        point = examples[0]
        if "vmap" in self.names:
            point = [
                column[0] if axis is None else np.stack(column, axis)
                for column, axis in zip(zip(*examples), self.case.in_axes)
            ]
        inner = examples[0] if self.names[0] == "vmap" else point
        direction = tuple(noise([9, i], p.shape) / 2 for i, p in enumerate(inner))
        if self.names == ["vjp"]:
            return list(self.pulled_back(plain, point, direction, j, k))
        if self.is_second:
            (expected,) = along(lambda *p: [weighted(plain(*p))], point, direction, 2)
            return [Claim("the curvature", self.compiled(point, direction, j), expected, 2)]
        if self.names[0] == "vmap":
            name = self.names[1] if len(self.names) > 1 else ""
            wanted = [self.expected(name, plain, each, direction) for each in examples]
            results = self.compiled(point, direction, j)
            actual = zip(*(np.moveaxis(r, self.case.out_axis, 0) for r in results), strict=True)
            return [
                claim
                for expected, found in zip(wanted, actual, strict=True)
                for claim in self.paired(name, found, expected, direction)
            ]
        function = self.looped(plain, len(examples)) if "vmap" in self.names else plain
        expected = self.expected(self.names[0], function, point, direction)
        results = self.compiled(point, direction, j)
        return list(self.paired(self.names[0], results, expected, direction))

    def looped(self, plain: Function, count: int) -> Function:
        def loop(*point: Any) -> Any:
            pairs = list(zip(point, self.case.in_axes))
            results = [
                plain(*(p.copy() if axis is None else p.take(i, axis) for p, axis in pairs))
                for i in range(count)
            ]
            return [np.stack(column, self.case.out_axis) for column in zip(*results)]

        return loop

    def expected(self, name: str, plain: Function, point: Any, direction: Any) -> tuple[Any, Any]:
        """The values and the slopes. Even a value is not to be trusted next to a jump."""
        if name != "grad":
            slopes = along(plain, point, direction, 1)
            return plain(*copies(point)), slopes if name else []
        slopes = self.partials(lambda *p: weighted(plain(*p)), point, direction, self.case.argnums)
        return [weighted(plain(*copies(point)))], slopes

    def partials(self, loss: Function, point: Any, direction: Any, argnums: Any) -> list[Any]:
        return [
            along(lambda *p: [loss(*p)], point, [d * (i == n) for i, d in enumerate(direction)], 1)[
                0
            ]
            for n in argnums
        ]

    def paired(self, name: str, results: Any, expected: Any, direction: Any) -> Iterator[Claim]:
        values, slopes = expected
        yield Claim("the number of results", len(results), len(values) + len(slopes), 0)
        for i, (found, value) in enumerate(zip(results, values)):
            yield Claim(f"result {i}", found, value, 0)
        for i, (found, slope) in enumerate(zip(results[len(values) :], slopes)):
            if name == "grad":
                yield self.projected(self.case.argnums[i], found, slope, direction)
            else:
                yield Claim(f"tangent {i}", found, slope, 1)

    def projected(self, n: int, gradient: Any, slope: Any, direction: Any) -> Claim:
        """A random direction shows an error in any element."""
        if np.shape(gradient) != direction[n].shape:
            return Claim(f"gradient {n}", gradient, direction[n] * np.nan, 1)
        return Claim(
            f"gradient {n}, along the direction,", np.vdot(gradient, direction[n]), slope, 1
        )

    def pulled_back(
        self, plain: Function, point: Any, direction: Any, j: int, k: int
    ) -> Iterator[Claim]:
        """`rc.vjp` from outside, where the forward and the backward pass are two programs."""
        along(plain, point, direction, 1)
        values = plain(*copies(point))
        weights = tuple(noise([8, i], np.shape(v)[::-1]).T[()] for i, v in enumerate(values))

        def loss(*p: Any) -> Any:
            return sum(np.vdot(w, v) for w, v in zip(weights, plain(*p)))

        slopes = self.partials(loss, point, direction, range(4))
        results, pullback = rc.vjp(functools.partial(self.compiled, j=j, k=k), *point)
        yield from self.paired("", results, (values, []), direction)
        # A second call shows a backward pass that spoils what was saved.
        for _ in range(2):
            for n, gradient in enumerate(pullback(weights)):
                yield self.projected(n, gradient, slopes[n], direction)
