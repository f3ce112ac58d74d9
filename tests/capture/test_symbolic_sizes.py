"""Sizes, strides and ints as symbols: what compiles once, and what is guarded."""

import math
import sys
import types

import numpy as np
import pytest
from comparing import numbers, refusal, same

import refcomp as rc
from emitters import numpy as oracle

SHAPES = [(6, 4), (9, 7), (5, 12), (33, 18)]
WEIGHTS = numbers(4, 3)

EXPRESSIONS = """
x * 2 + x[0] - x[:, :1]
x - x.max(axis=1, keepdims=True), x.sum(0), x.sum(), x.argmax(), x.argmin(0), (x > 0).any(1)
x.cumsum(1), np.cumsum(x), x.T.copy(), x.ravel(), x.T.ravel(), x.reshape(-1, 1), x.flatten("F")
x[1:-1, ::2] * 1, x[::-1, -2:], x[-1], x[:, None, 1], x[len(x) // 2 :], x[::-3, 1:][1:]
x[1:, 1:].reshape(-1, x.shape[1] - 1) + 0, x.reshape(x.shape[1], x.shape[0]) * 1
x @ x.T, x.T @ x[:, 0], np.outer(x[0], x[:, 0]), np.tensordot(x, x, ([0], [0]))
np.concatenate([x, x[1:] * 2]), np.stack([x, x], 1), np.hstack([x[0], x[:, 0]]), np.append(x, 1.0)
np.zeros(x.shape), np.ones_like(x, int), np.full((len(x) + 1, 2), 3.0), np.arange(x.size)
np.arange(1, len(x), 2), np.arange(len(x), 0, -1, dtype=np.float32), np.array_split(x, 3)
x[np.arange(len(x)), x.argmax(1)], x[[0, -1]], np.take_along_axis(x, x.argmin(0)[None], 0)
np.where(x > 0, x, x[0]), np.clip(x, x[0], 1), np.broadcast_to(x[0], (2, *x.shape)) * 1
x.shape, x.size, x.nbytes, len(x) / 2, math.sqrt(len(x)), x.shape[1] ** 2, min(x.shape), x * len(x)
np.expand_dims(x, 1).squeeze(), np.atleast_3d(x), np.flip(x), x.item(1, -1), np.size(x, 1)
x[x > 0], x[x[:, 0] > 0], x[:, x[0] > 0], np.nonzero(x > 1), np.argwhere(x > 1), np.where(x[0] > 0)
x[x > 0] + (x * 2)[x > 0], x[x > 1].sum(), len(x[x > 0]), x[x > 9].size, np.flatnonzero(x)
x[x.argmax() % len(x)], x[: int(x[0, 0])], x[int(x[0, 1]) :: -1], np.ones(abs(int(x[0, 0])))
""".strip().splitlines()


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_one_compilation_serves_all_sizes(expression, backend):
    function = eval(f"lambda x: ({expression},)", {"np": np, "math": math})
    calls = [(numbers(*shape),) for shape in SHAPES]
    assert same(function, *calls, backend=backend, dynamic=True).stats.compiles == 1


def test_writes_with_symbolic_sizes(backend):
    def function(x, y):
        x[1:] += x[:-1]
        x[x > 1] *= 2
        x[x < -2] = 0
        np.add.at(y, x.argmax(0), 1)
        np.add(x[:, 0], y, out=y)

    calls = [(numbers(*shape), numbers(shape[0])) for shape in SHAPES]
    assert same(function, *calls, backend=backend, dynamic=True).stats.compiles == 1


def test_a_size_becomes_symbolic_once_it_changes_and_0_and_1_are_special():
    compiled = same(lambda x: x.sum(0), *[(numbers(n, 3),) for n in (4, 5, 6, 1, 0, 7)])
    assert compiled.stats.compiles == 4
    assert [reason.split("  #")[0] for reason in compiled.stats.recompile_reasons] == [
        "x.shape == (4, 3)",
        "x.shape[0] >= 2",
        "x.shape == (1, 3)",
    ]
    assert "f64[s0, 3]" in compiled.explain(numbers(9, 3)).graphs["captured"]


def test_dynamic_false_always_specialises():
    calls = [(numbers(n), n) for n in (4, 5, 6)]
    assert same(lambda x, n: x[: n - 1] * 2, *calls, dynamic=False).stats.compiles == 3


def conditions(function, *args):
    guards = rc.compile(function, backend="numpy", dynamic=True).explain(*args).guards
    return [guard.split("  # ")[0] for guard in guards if "  # " in guard]


def test_guards_come_in_order_and_name_the_line():
    def function(x, y):
        return x @ y if len(x) > 4 else x

    guards = rc.compile(function, dynamic=True).explain(numbers(5, 3), numbers(3, 7)).guards
    line = function.__code__.co_firstlineno
    wanted = [
        "type(x) is ndarray",
        "type(y) is ndarray",
        f"x.shape[1] == y.shape[0]  # test_symbolic_sizes.py:{line}",
        f"x.shape[0] >= 2  # test_symbolic_sizes.py:{line}",
        "x.strides[0] == x.shape[1] * 8",
        f"x.shape[0] > 4  # test_symbolic_sizes.py:{line + 1}",
    ]
    assert [guard for guard in guards if guard in wanted] == wanted


def test_ranges_and_divisibility_decide_without_a_guard():
    def function(x):
        n, twice = len(x), np.concatenate([x, x])
        assert n > 0 and n != 1 and n * n >= n and (2 * n + 1) % 2 == 1 and len(twice) != 7
        return twice.reshape(-1, 2), x[1:-1], x[n // 2], x[n - 1], np.split(twice, 2)

    assert conditions(function, numbers(5)) == ["x.shape[0] >= 2"]


def test_a_square_is_known_not_to_be_negative():
    def function(x, y):
        return np.zeros((len(x) - len(y)) * (len(x) - len(y)))

    assert conditions(function, numbers(5), numbers(3)) == ["x.shape[0] >= 2", "y.shape[0] >= 2"]


def test_sizes_that_were_equal_by_chance_are_told_apart_once():
    calls = [(numbers(*shape),) for shape in [(4, 4), (5, 5), (4, 6), (7, 3), (8, 8)]]
    compiled = same(lambda x: x.sum(1), *calls, dynamic=True)
    assert compiled.stats.compiles == 2
    assert compiled.stats.recompile_reasons[0].startswith("x.shape[0] == x.shape[1]")


def test_a_size_that_must_match_a_constant_is_not_a_symbol():
    graphs = rc.compile(lambda x: x @ WEIGHTS, dynamic=True).explain(numbers(5, 4)).graphs
    assert "f64[s0, 4]" in graphs["captured"]


def test_a_size_that_must_be_a_multiple_is_written_as_one(backend):
    def function(x):
        return x.reshape(-1, 4).sum(1)

    compiled = same(
        function, *[(numbers(n),) for n in (8, 12, 4, 6, 40)], backend=backend, dynamic=True
    )
    assert compiled.stats.compiles == 2  # one for the error
    assert "f64[s0 * 4]" in compiled.explain(numbers(16)).graphs["captured"]


def test_symbols_are_numbered_afresh_and_know_their_origin():
    def symbols():
        from refcomp.capture.capture import capture
        from refcomp.capture.strategy import History, Strategy

        captured = capture(np.dot, (numbers(2, 3), numbers(3, 4)), {}, Strategy(History(), True))
        return [value.variable for value in captured.graph.inputs if value.variable]

    first, second = symbols(), symbols()
    named = [("s0", "a.shape[0]"), ("s1", "a.shape[1]"), ("s2", "b.shape[1]")]
    assert [
        (s.name, s.origin.replace("args[0]", "a").replace("args[1]", "b")) for s in second
    ] == named
    assert set(first).isdisjoint(second)


def test_strides_become_symbols(backend):
    def views(rows, columns, step):
        return lambda: (numbers(20, 40)[:rows, : columns * abs(step)][:, ::step],)

    def function(x):
        x += 1
        return x * 2, x.T.sum(0)

    calls = [views(3, 4, 2), views(5, 6, 3), views(4, 7, 5)]
    assert same(function, *calls, backend=backend, dynamic=True).stats.compiles == 1
    others = [views(3, 4, -2), views(3, 4, 1), lambda: (numbers(4, 5).T,), views(6, 2, 1)]
    same(function, *calls, *others, backend=backend, dynamic=True)


def test_a_reshape_is_a_view_exactly_when_it_is_in_numpy():
    def function(x, k):
        x[:, :k].reshape(-1)[0] = 99

    same(function, *[(numbers(3, 5), k) for k in (2, 5, 3, 1, 5)], dynamic=True)


def test_broadcasting_follows_the_sizes_of_each_call():
    calls = [(numbers(m), numbers(n)) for m, n in [(5, 4), (2, 4), (4, 3), (4, 4), (2, 1), (7, 6)]]
    same(lambda x, y: x[1:] + y, *calls, dynamic=True)


def test_errors_have_numpys_type_for_any_size():
    def function(x):
        x += 1
        return x[2:].max() + x[3]

    same(function, *[(numbers(n),) for n in (6, 2, 3, 4, 9)], dynamic=True)


def test_ints_become_symbols():
    def function(x, n):
        return np.zeros(n) + x[n], x[:n], x[-n]

    calls = [(numbers(9), n) for n in (3, 1, 5, 8)]
    assert same(function, *calls, dynamic=True).stats.compiles == 1
    assert same(function, *calls).stats.compiles == 2


def test_what_needs_a_number_is_specialised():
    same(lambda x: np.tril(np.ones((len(x), len(x)))) @ x, *[(numbers(n),) for n in (3, 4, 5)])


def test_overlapping_arguments_of_changing_sizes():
    def shifted(n):
        return lambda: ((x := numbers(n))[1:], x[:-1])

    def function(a, b):
        a += b

    same(
        function,
        (numbers(4), numbers(4)),
        shifted(6),
        shifted(9),
        (numbers(7), numbers(7)),
        dynamic=True,
    )


def test_sizes_from_the_data_are_checked_at_run_time(backend):
    def function(x, y):
        x += 1
        return x[x > 0] + y, x[x > 1].max()

    calls = [(np.array(x, float), np.ones(2)) for x in ([1, 2, -5], [1, 2, 3], [0, 0, -5])]
    compiled = same(function, *calls, backend=backend)
    with pytest.raises(rc.RefcompError, match="is not broadcast"):
        compiled(np.array([1.0, -5, -5]), np.ones(2))


def test_a_row_out_of_range_raises_with_its_index(backend):
    compiled = rc.compile(lambda x, i: x[i.item()] * 1, backend=backend, dynamic=True)
    with pytest.raises(IndexError, match="index -7 is out of bounds for axis 0 with size 5"):
        compiled(numbers(5, 2), np.array(-7))


def test_a_size_from_the_data_cannot_be_unrolled():
    assert "depends on the data" in refusal(lambda x: x[x > 0].tolist(), numbers(5)).cause


def test_an_emitter_that_takes_no_variables_gets_none(monkeypatch):
    def emit(graph, options):
        assert not any(node.op.subgraphs or node.variables for node in graph.nodes)
        return oracle.emit(graph, options)

    def function(x, i):
        for k in range(40):
            x = x + k
        return x[i]

    plain = types.SimpleNamespace(DEVICES=("cpu",), emit=emit)
    for module in ("compiled", "pipeline"):
        monkeypatch.setattr(
            sys.modules[f"refcomp.runtime.{module}"], "find_emitter", lambda _: plain
        )
    same(function, *[(numbers(n, 2), n - 2) for n in (3, 4, 5)], backend="plain", dynamic=True)
    assert "back end" in refusal(lambda x: x[x > 0], numbers(4), backend="plain").cause


@pytest.mark.parametrize(
    "expression",
    [
        "(x[x > 0] ** 2).sum(), x[x > -1].max(), (x[m := x > 0] * (x + 1)[m]).min(initial=9)",
        "(x[x[:, 0] > 0] - x[0]).sum(0), (x[x[:, 0] > 9] > 0).all(), (x[x > 9] * np.nan).sum()",
    ],
)
def test_a_selection_that_is_only_reduced_is_not_made(expression, backend):
    compiled = same(
        eval(f"lambda x: ({expression})", {"np": np}), (numbers(20, 3),), backend=backend
    )
    assert "nonzero" not in compiled.explain(numbers(20, 3)).graphs["simplified"]


@pytest.mark.parametrize(
    "convert", ["np.ascontiguousarray(x)", "x.reshape(-1)", "x.ravel()", "x[1:].T.ravel()"]
)
def test_a_strided_specialisation_is_not_used_where_numpy_gives_a_view(convert):
    calls = [
        lambda: (numbers(9, 9)[:3, :4],),
        lambda: (numbers(9, 9)[:4, :5],),
        (numbers(4, 5),),
        (numbers(2, 5),),
    ]
    same(eval(f"lambda x: {convert}", {"np": np}), *calls)
    same(eval(f"lambda x: np.add(y := {convert}, 1, out=y).sum()", {"np": np}), *calls)


def test_a_changing_step_is_a_symbol():
    calls = [(numbers(20), k) for k in (2, 3, 7, 30)]
    assert same(lambda x, k: x[1::k] * 2, *calls, dynamic=True).stats.compiles == 1
