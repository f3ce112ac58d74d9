import io

import numpy as np
import pytest

import refcomp as rc

X = np.array([1.0, 2.0, 3.0])


def straight(x):
    print("before", x, x[0], 2, None, [x[1], {"k": x.shape}], sep="|", end="!\n")
    x += 1
    print(f"after {x} {x[0]:.2f} {x!r} {len(x):>4} {{}}")
    rc.debug_print("loss {} and {name:.1f}", (x**2).sum(), name=x[2])
    rc.debug_print("loss {} and {name:.1f}", (x**2).sum(), name=x[2])
    print()


def control(x):
    for i in range(len(x)):
        if x[i] > 1.5:
            print("large", i, x[i] > 2, float(x[i]))
        x[i] *= 2
    while x.sum() < 50:
        x *= 2
        print(x[x > 8])


def formatted_before_a_write(x):
    def double():
        x[...] *= 2

    print(f"{x}", x, double())


def scanned(x):
    def step(carry, item):
        print(carry)
        return carry + item, carry

    rc.scan(step, np.float64(0), x)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("program", [straight, control, formatted_before_a_write, scanned])
def test_each_call_prints_what_python_does(program, dynamic, backend, capsys):
    f = rc.compile(program, backend=backend, dynamic=dynamic)
    for x in (X, X[::-1] + 0.5):
        program(x.copy())
        expected = capsys.readouterr().out
        f(x.copy())
        assert capsys.readouterr().out == expected != ""


def test_print_takes_a_file():
    f = rc.compile(lambda x, file: print(x.sum(), file=file))
    for file in (io.StringIO(), io.StringIO()):
        f(X, file)
        assert file.getvalue() == "6.0\n"


def test_text_stays_text(backend, capsys):
    text = '*/ "); abort(); %s \\ \n'
    rc.compile(lambda x: print(text, x[0]), backend=backend)(X)
    assert capsys.readouterr().out == f"{text} 1.0\n"


def test_a_print_before_an_error_happens_and_one_after_it_does_not(backend, capsys):
    def f(x, i):
        print("one")
        y = x[i[0]]
        print("two", y)

    with pytest.raises(IndexError):
        rc.compile(f, backend=backend)(X, np.array([7]))
    assert capsys.readouterr().out == "one\n"


def test_an_effect_may_keep_its_arguments(backend):
    kept = []
    keep = rc.custom_op(lambda x: kept.append(x), effectful=True)

    def f(x):
        while x[0] < 8:
            x = x * 2
            keep(x)

    rc.compile(f, backend=backend)(X)
    np.testing.assert_array_equal(kept, [X * 2, X * 4, X * 8])


def loud(x):
    print("region")
    return np.tanh(x @ np.outer(x, x))


@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_a_gradient_repeats_no_print(budget, backend, capsys):
    def loss(x):
        while x.sum() < 20:
            print("turn", x[0])
            x = x * np.cos(x / 99) * 2
        return (rc.checkpoint(loud)(x / 99) * loud(x / 99)).sum()

    loss(X)
    expected = capsys.readouterr().out
    rc.compile(rc.grad(loss), backend=backend, activation_memory_budget=budget)(X)
    assert capsys.readouterr().out == expected


def ticker():
    ticks = []

    @rc.custom_op(effectful=True)
    def tick():
        ticks.append(len(ticks) + 2.0)
        return ticks[-1]

    tick.def_shape(lambda: rc.ArraySpec((), float))
    return tick, ticks


@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_an_effect_is_never_merged_removed_or_recomputed(budget):
    tick, ticks = ticker()

    def loss(x):
        tick()
        return (np.exp(x * tick()) * tick()).sum()

    found = rc.compile(rc.grad(loss), activation_memory_budget=budget)(X)
    assert ticks == [2, 3, 4]
    np.testing.assert_allclose(found, 12 * np.exp(3 * X))


def test_an_effect_that_a_checkpoint_would_need_again_is_refused():
    tick, ticks = ticker()
    with pytest.raises(rc.RefcompError, match="tick has an effect"):
        rc.grad(lambda x: rc.checkpoint(lambda x: x * tick())(x).sum())(X)
    assert not ticks


def test_effects_of_rules_and_hooks_stay_in_the_backward_pass(capsys):
    op = rc.custom_op(lambda x: x * 2)
    op.def_shape(lambda x: x)

    @op.def_vjp
    def _(inputs, output, g):
        print("rule")
        return g * 2

    def f(x):
        print("forward")
        return op(rc.on_grad(x, lambda g: print("hook", g)))

    _, pullback = rc.vjp(f, X)
    assert capsys.readouterr().out == "forward\n"
    pullback(X)
    assert capsys.readouterr().out == "rule\nhook [2. 4. 6.]\n"


def test_vmap_prints_example_by_example(capsys):
    def f(x):
        print("next")
        print(x)
        return x * 2

    np.testing.assert_array_equal(rc.vmap(f)(X[:2]), [2, 4])
    assert capsys.readouterr().out == "next\n1.0\nnext\n2.0\n"


def test_verify_refuses_to_repeat_an_effect(capsys):
    with pytest.raises(rc.RefcompError, match="would repeat print"):
        rc.compile(straight, verify=True)(X.copy())
    assert not capsys.readouterr().out


def test_a_hook_in_a_checkpoint_or_a_counted_loop_prints_once(capsys):
    def region(x):
        return rc.on_grad(x * 2, lambda g: print("hook")) * 3

    def f(x):
        while x.sum() < 10:
            x = region(x)
        x = rc.checkpoint(region)(x)
        print("forward")
        return x

    _, pullback = rc.vjp(f, X)
    assert capsys.readouterr().out == "forward\n"
    pullback(X)
    assert capsys.readouterr().out == "hook\nhook\n"
