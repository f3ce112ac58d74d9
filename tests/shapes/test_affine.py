import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from refcomp.schedule.dependence import are_disjoint
from refcomp.shapes.affine import Affine, Symbol, bounds, dot, substitute

SYMBOLS = [Symbol("i", 4), Symbol("j", 6)]
POINTS = list(itertools.product(range(4), range(6)))
small = st.integers(-13, 13)
linear = st.tuples(small, small, small)
seeded = settings(derandomize=True, deadline=None, max_examples=300)


def build(a, b, c):
    return dot(map(Affine.of, SYMBOLS), (a, b)) + c


def at(size, point):
    return substitute(size, dict(zip(SYMBOLS, point)).get)


@seeded
@given(linear, st.integers(1, 12), st.integers(1, 5))
def test_division_agrees_with_pythons_and_stays_in_bounds(terms, first, second):
    size = build(*terms)
    for formula in (lambda x: x // first // second, lambda x: x // first % second + x % first):
        low, high = bounds(result := formula(size))
        for point in POINTS:
            assert low <= at(result, point) == formula(at(size, point)) <= high


def test_a_reshape_and_its_inverse_cancel():
    flat = Affine.of(Symbol("k", 60))
    assert dot([flat // 20, flat // 5 % 4, flat % 5], (20, 5, 1)) == flat


@seeded
@given(linear, linear)
def test_what_is_called_disjoint_is(first, second):
    a, b = build(*first), build(*second)
    if are_disjoint(a, b):
        assert {at(a, p) for p in POINTS}.isdisjoint(at(b, p) for p in POINTS)


def test_columns_and_alternate_elements_are_disjoint():
    assert are_disjoint(build(12, 1, 0), build(12, 1, 6))
    assert are_disjoint(build(0, 2, 0), build(0, 2, 1))
