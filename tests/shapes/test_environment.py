"""Symbolic arithmetic and proofs, against the same done on numbers."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refcomp.shapes import algebra
from refcomp.shapes.affine import Affine, Variable, as_python, bounds, evaluate, maximum, minimum
from refcomp.shapes.environment import Facts, Relation, ShapeEnvironment
from refcomp.shapes.proofs import is_nonnegative

N, K = Variable("n", 2, 7), Variable("k", -4, 4)
INDEX = Variable("i", 0, Affine.of(N) - 1)
POINTS = [
    {N: n, K: k, INDEX: i}
    for n, k in itertools.product(range(2, 8), range(-4, 5))
    for i in range(n)
]
n, k, i = map(Affine.of, (N, K, INDEX))

# Each is a pair: a size, and the function that gives its value at a point.
LEAVES = st.integers(-6, 6).map(lambda c: (c, lambda _: c)) | st.sampled_from(
    [(Affine.of(v), operator.itemgetter(v)) for v in (N, K, INDEX)]
)
DIVISORS = st.sampled_from(
    [(2, lambda _: 2), (3, lambda _: 3), (n, lambda p: p[N]), (i + 1, lambda p: p[INDEX] + 1)]
)


def combined(functions, a, b):
    symbolic, plain = functions
    return symbolic(a[0], b[0]), lambda point: plain(a[1](point), b[1](point))


def grown(parts):
    ring = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
    anything = st.sampled_from([*ring, (minimum, min), (maximum, max)])
    division = st.sampled_from([(f, f) for f in (operator.floordiv, operator.mod)])
    return st.builds(combined, anything, parts, parts) | st.builds(
        combined, division, parts, DIVISORS
    )


EXPRESSIONS = st.recursive(LEAVES, grown, max_leaves=5)
SEEDED = settings(max_examples=300, derandomize=True, deadline=None)


@SEEDED
@given(EXPRESSIONS)
def test_simplifying_keeps_the_value_and_the_bounds_hold(expression):
    size, value = expression
    low, high = bounds(size)
    code = compile(as_python(size, str), "<size>", "eval")
    for point in POINTS[::7]:
        assert evaluate(size, point) == value(point)
        assert eval(code, {variable.name: x for variable, x in point.items()}) == value(point)
        assert low <= value(point) <= high


@SEEDED
@given(EXPRESSIONS, st.lists(EXPRESSIONS, max_size=2))
def test_nothing_false_is_proved(goal, facts):
    allowed = [point for point in POINTS if all(value(point) >= 0 for _, value in facts)]
    if allowed:
        just_too_much = min(map(goal[1], allowed)) + 1
        assert not is_nonnegative(goal[0] - just_too_much, [size for size, _ in facts])


@pytest.mark.parametrize(
    "size", [n - 1 - i, n * n - 1 - (i * n + i), n - 1 - n // 2, n - minimum(k, i) - 1, i - i % 3]
)
def test_what_indexing_needs_is_proved(size):
    assert is_nonnegative(size)


def test_sympy_divides_polynomials():
    assert algebra.divided((n + k) * (n - 1) * (i + 2), n - 1) == (n + k) * (i + 2)
    assert algebra.divided(n * n - 1, n + 1) == n - 1
    assert algebra.divided(n * n + 1, n + 1) is None


def test_a_guard_is_added_once_and_only_if_needed():
    guards = []
    shapes = ShapeEnvironment(guards.append)
    size = Affine.of(shapes.new_backed("len(x)", 9, 2, 1000))
    answers = [shapes.decide(Relation(size, ">", limit)) for limit in (1, 5, 3, 5, 20, 30)]
    assert answers == [True, True, True, True, False, False]
    assert guards == [Relation(size, ">", 5), Relation(size, "<=", 20)]


def test_a_fact_ends_with_its_scope():
    shapes = ShapeEnvironment()
    positive = Relation(Affine.of(shapes.new_unbacked()), ">", 0)
    with shapes.scope(Facts()):
        shapes.assume(positive)
        assert shapes.decide(positive)
    assert shapes.decide(positive) is None
