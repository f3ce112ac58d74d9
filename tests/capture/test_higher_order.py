"""rc.cond, the loops, the scans and rc.check. Outside rc.compile they are the reference."""

import collections
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from comparing import numbers, refusal, same

import refcomp as rc

BOTH_WAYS = [(numbers(6, 3), np.array(flag), np.array(2)) for flag in (True, False)]
Pair = collections.namedtuple("Pair", "scale shift")


@dataclass
class Moments:
    total: np.ndarray
    count: int


class Tagged:
    def __init__(self, array, tag):
        self.array, self.tag = array, tag


rc.register_pytree(Tagged, lambda t: ([t.array], t.tag), lambda tag, parts: Tagged(*parts, tag))


def affine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def signs(*shape, seed=0):
    return np.sign(numbers(*shape, seed=seed) + 0.1)


def test_the_plain_functions_do_what_the_loops_say():
    x = numbers(5, 2)
    assert rc.cond(x[0, 0] > 9, lambda a: a, lambda a: -a, (3,)) == -3
    assert rc.while_loop(lambda i, n: i < 4, lambda i, n: (i + 1, n * 2), (0, 1)) == (4, 16)
    assert rc.fori_loop(2, 5, lambda i, n: (n + i,), (0,)) == (9,)
    carry, ys = rc.scan(lambda c, row: (c + row, c + row), np.zeros(2), x)
    np.testing.assert_array_equal(ys, np.cumsum(x, 0))
    np.testing.assert_array_equal(carry, x.sum(0))
    backwards = rc.associative_scan(lambda a, b: a * 2 + b, np.arange(3), reverse=True)
    np.testing.assert_array_equal(backwards, [(2 * 2 + 1) * 2 + 0, 2 * 2 + 1, 2])


def test_a_row_chosen_outside_a_cond_is_used_inside(backend):
    def function(x, flag, index):
        row = x[index.item()]
        return rc.cond(flag, lambda: row * 2, lambda: row + x[0])

    same(function, *BOTH_WAYS, (numbers(6, 3), np.array(True), np.array(-1)), backend=backend)


@pytest.mark.parametrize("is_alike", [False, True])
def test_a_size_from_the_data_leaves_a_branch(backend, is_alike):
    def function(x, flag, index):
        y = rc.cond(flag, lambda: x[x > 0] * 2, lambda: x[x > 0] if is_alike else x[0, 1:] * 1)
        return y + 1, y.shape[0]

    same(function, *BOTH_WAYS, backend=backend)


def test_an_outer_size_leaves_both_branches_as_itself(backend):
    def function(x, flag, index):
        chosen = x[x > 0]
        return rc.cond(flag, lambda: chosen * 2, lambda: chosen - 1) + chosen

    compiled = same(function, *BOTH_WAYS, backend=backend)
    assert "check" not in compiled.explain(*BOTH_WAYS[0]).graphs["simplified"]


def test_a_symbol_that_only_a_subgraph_uses_survives(backend):
    def function(x, flag, index):
        n = index.item()
        return rc.cond(flag, lambda: np.ones(n).sum(), lambda: np.float64(0))

    same(function, *BOTH_WAYS, backend=backend)


def test_a_symbol_made_inside_does_not_leak():
    def function(x, flag, index):
        return rc.cond(flag, lambda: x[: index.item()].sum(), lambda: x.sum())

    graph = rc.trace(function, *BOTH_WAYS[0])
    assert not graph.free_variables
    assert not any(node.variables or node.result.variable for node in graph.nodes)


def test_a_fact_checked_in_one_branch_holds_only_there(backend):
    def function(x, flag, index):
        n = index.item()

        def checked():
            rc.check(0 <= n < 6)
            return x[n] * 1

        return rc.cond(flag, checked, lambda: x[n] * 2) + x[n]

    calls = [(numbers(6, 3), np.array(f), np.array(n)) for f in (True, False) for n in (2, -2, 6)]
    compiled = same(function, *calls, backend=backend)
    assert compiled.explain(*calls[0]).graphs["simplified"].count("IndexError") == 2


def test_a_derived_size_is_computed_in_both_branches(backend):
    def function(x, flag, index):
        def side(scale):
            return lambda x: np.full(x.shape[0] * x.shape[1] // 2, scale) + x.ravel()[0]

        return rc.cond(flag, side(1.0), side(2.0), (x,))

    calls = [(numbers(n, 3), np.array(n % 2 == 0), np.array(0)) for n in (6, 5, 8, 7)]
    assert same(function, *calls, backend=backend, dynamic=True).stats.compiles == 1


def test_carries_of_different_symbols_are_guarded_equal(backend):
    def function(a, b):
        return rc.while_loop(
            lambda a, b: a.sum() < 40, lambda a, b: (b + 1, a + 2), (a[1:] * 1, b * 1)
        )

    calls = [(numbers(n + 1), numbers(n, seed=1)) for n in (4, 6, 7)]
    compiled = same(function, *calls, backend=backend, dynamic=True)
    assert compiled.stats.compiles == 1
    assert any(
        "b.shape[0] == a.shape[0] - 1" in guard for guard in compiled.explain(*calls[0]).guards
    )
    with pytest.raises(rc.RefcompError, match=r"float64\[4\].*float64\[6\]"):
        compiled(numbers(5), numbers(6))


def test_a_counter_stays_in_a_register_beside_device_arrays():
    def function(x):
        return rc.while_loop(
            lambda i, x: i < 50, lambda i, x: (i + 1, x * 0.5 + i), (np.int32(0), x * 1)
        )[1]

    text = rc.compile(function, backend="triton").explain(numbers(64)).graphs["scheduled"]
    inside = [line for line in text.split("\nprogram ")[1].splitlines() if line.startswith(" " * 8)]
    assert sum("function_map" in line for line in inside) == 1
    assert not any("[0]" in line for line in inside)  # no load by the host


def test_they_nest_and_close_over_outer_values(backend):
    def function(x, flag, index):
        def row(i, total):
            def step(carry, value):
                carry = rc.cond(
                    flag & (value > 0), lambda: carry + value * i, lambda: carry - x[0, 0]
                )
                return carry, carry

            _, ys = rc.scan(step, total[0], x[i])
            return rc.while_loop(lambda t: t.sum() > 4, lambda t: (t - 1,), (total + ys,))

        return rc.fori_loop(1, index + 3, row, (np.zeros(3),))

    same(function, *BOTH_WAYS, backend=backend)


def test_carries_are_trees(backend):
    def function(state, x):
        def body(i, state, pair):
            moments = Moments(state["m"].total + x[i] * pair.scale, state["m"].count + 1)
            return {"m": moments, "name": state["name"]}, Pair(pair.shift, pair.scale)

        last, pair = rc.fori_loop(0, len(x), body, (state, Pair(x[0, 0], x[0, 1])))
        return last["m"].total, last["m"].count, last["name"], pair

    state = {"m": Moments(np.zeros(3), 0), "name": "run"}
    same(function, (state, numbers(5, 3)), (state, numbers(4, 3)), backend=backend)


def test_a_body_writes_in_place(backend):
    def function(x):
        def body(i, x):
            x[i] += x[i - 1]
            return (x,)

        return rc.fori_loop(1, len(x), body, (x,))[0]

    same(function, (numbers(6),), (numbers(9),), backend=backend)


@pytest.mark.parametrize("length", [0, 1, 5])
def test_scan_over_trees(backend, length):
    def function(a, b):
        def step(h, x):
            h = h * x["a"].array + x["b"]
            return h, {"h": h, "parts": (h.sum(), None)}

        return rc.scan(step, np.ones(3), {"a": Tagged(a, "gate"), "b": b})

    same(function, (signs(length, 3), numbers(length)), backend=backend)


@pytest.mark.parametrize(
    ("axis", "reverse", "mode"),
    list(itertools.product([0, 1, -1], [False, True], ["pointwise", "generic"])),
)
def test_associative_scan_along_any_axis(backend, axis, reverse, mode):
    def function(a, b):
        return rc.associative_scan(affine, (a, b), axis, reverse, mode)

    shapes = [(3, 5, 19), (4, 1, 6), (2, 0, 3)]
    same(function, *[(signs(*s), numbers(*s, seed=1)) for s in shapes], backend=backend)


def test_associative_scan_with_stretched_leaves_and_a_closure(backend):
    def function(a, b, modulus):
        def combine(left, right):
            scale, shift = affine(left, right)
            return Pair(scale, shift % (modulus + 1))

        return rc.associative_scan(combine, Pair(a, b))

    modulus = np.array([2.0, 3.0, 4.0])
    compiled = same(
        function, (np.ones((9, 1)), np.abs(numbers(9, 3)) % 2, modulus), backend=backend
    )
    assert (
        "loop" not in compiled.explain(np.ones((9, 1)), numbers(9, 3), modulus).graphs["simplified"]
    )


def test_associative_scan_with_a_python_branch(backend):
    same(lambda x: rc.associative_scan(lambda a, b: max(a, b), x), (numbers(20),), backend=backend)


@pytest.mark.parametrize("reverse", [False, True])
def test_generic_associative_scan_of_matrices(backend, reverse):
    def function(a, b):
        def combine(left, right):
            return right[0] @ left[0], right[0] @ left[1] + right[1]

        return rc.associative_scan(combine, (a, b), reverse=reverse, combine_mode="generic")

    same(function, *[(signs(n, 2, 2), numbers(n, 2)) for n in (6, 4)], backend=backend)


def test_a_subgraph_is_emitted_once():
    def function(x, n):
        return rc.fori_loop(0, n, lambda i, x: (np.tanh(x),), (x,))

    explained = rc.compile(function).explain(numbers(100), 5)
    assert explained.graphs["scheduled"].count("tanh(") == 1


def test_check_raises_at_run_time_and_spares_later_checks(backend):
    def function(x, n):
        rc.check(n.item() >= 0, "n is negative")
        rc.check(n.item() < len(x))
        return x[n.item()] * 1

    compiled = same(
        function, *[(numbers(4, 2), np.int64(n)[...]) for n in (1, 4, -1)], backend=backend
    )
    with pytest.raises(AssertionError, match="n is negative"):
        compiled(numbers(4, 2), np.array(-1))
    assert "IndexError" not in compiled.explain(numbers(4, 2), np.array(1)).graphs["simplified"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: rc.cond(x[0] > 0, lambda: x, lambda: x > 0), ["float64[4]", "bool[4]"]),
        (lambda x: rc.cond(x[0] > 0, lambda: (x, x), lambda: (x,)), ["tuple of 2", "tuple of 1"]),
        (lambda x: rc.cond(x[0] > 0, np.sin, np.cos, x), ["tuple"]),
        (lambda x: rc.fori_loop(0, 3, lambda i, y: (y[1:],), (x,)), ["float64[4]", "float64[3]"]),
        (lambda x: rc.fori_loop(0, 3, lambda i, y: y, (x,)), ["tuple"]),
        (lambda x: rc.fori_loop(0, 3, lambda i, y: (y, y), (x,)), ["1 items", "2"]),
        (
            lambda x: rc.while_loop(lambda y: y[0] > 0, lambda y: (y > 0,), (x,)),
            ["float64[4]", "bool[4]"],
        ),
        (lambda x: rc.scan(lambda c, y: c, x[0], x), ["(carry, y)"]),
        (lambda x: rc.scan(lambda c, y: (c, x[x > y]), 0, x), ["size"]),
        (lambda x: rc.scan(lambda c, y: (c, y), 0, None), ["at least one array"]),
        (lambda x: rc.associative_scan(lambda a, b: a > b, x), ["float64[]", "bool[]"]),
        (lambda x: rc.associative_scan(np.add, x, combine_mode="fast"), ["fast"]),
        (
            lambda x: rc.associative_scan(np.matmul, np.ones((3, 2, 2)) * x[0]),
            ["element by element"],
        ),
    ],
)
def test_bad_input_gets_a_clear_error(function, words):
    error = refusal(function, numbers(4))
    assert error.location.file == __file__
    assert all(word in error.cause for word in words), error.cause


def test_errors_that_the_plain_functions_raise():
    same(lambda x: rc.cond(x > 0, lambda: x, lambda: -x), (numbers(4),))
    same(lambda x: rc.scan(lambda c, y: (c, None), 0, (x, x[1:])), (numbers(4),))
    same(lambda x: rc.associative_scan(np.add, x, axis=2), (numbers(4),))


def test_they_work_without_the_functions_source():
    function = eval("lambda x: rc.fori_loop(0, x.shape[0], lambda i, t: (t + x[i],), (x[0],))")
    compiled = same(function, (numbers(4),), (numbers(7),), dynamic=True)
    assert compiled.stats.compiles == 1


def test_dicts_are_matched_by_key():
    def function(x):
        def combine(a, b):
            return {"q": a["q"] * b["q"], "p": a["p"] + b["p"]}

        scanned = rc.associative_scan(combine, {"p": x, "q": np.sign(x)})
        chosen = rc.cond(x[0] > 0, lambda: {"a": x + 1, "b": x * 2}, lambda: {"b": -x, "a": x * 3})
        return scanned["p"], scanned["q"], chosen["a"], chosen["b"]

    same(function, (numbers(6),), (-numbers(6),))


def test_a_carry_can_be_the_previous_row():
    def function(rows):
        last, changes = rc.scan(lambda before, row: (row, row - before), np.zeros(3), rows)
        return last * 1, changes

    same(function, (numbers(5, 3),))
    last = rc.compile(lambda rows: rc.scan(lambda _, row: (row, None), np.zeros(3), rows)[0])
    np.testing.assert_array_equal(last(numbers(5, 3)), numbers(5, 3)[-1])


def test_the_message_of_a_check_can_hold_run_time_values():
    with pytest.raises(AssertionError, match="bad -1.5"):
        rc.compile(lambda x: rc.check(x[0] > 0, f"bad {x[0]}"))(np.array([-1.5]))
