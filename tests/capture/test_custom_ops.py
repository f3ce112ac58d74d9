import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import refcomp as rc
from refcomp.trees import tree_leaves


def like(x, *_):
    return rc.ArraySpec(x.shape, x.dtype)


@rc.custom_op
def sine(x):
    return np.sin(x)


@rc.custom_op
def cosine(x):
    return np.cos(x)


for op in (sine, cosine):
    op.def_shape(like)
sine.def_vjp(lambda inputs, output, g: (g * cosine(inputs[0]),))
cosine.def_vjp(lambda inputs, output, g: (-g * sine(inputs[0]),))
sine.def_vmap(lambda axes, x: (sine(x), 0))


@rc.custom_op(mutates=("a", "b"))
def mix(a, b):
    a += 1
    b *= a


@rc.custom_op(mutates=("out",))
def sort_into(x, out):
    out[...] = np.sort(x)


@rc.custom_op
def positives(x):
    return x[x > 0], np.flatnonzero(x > 0)


@positives.def_shape
def _(x):
    count = rc.unknown_size(max=x.shape[0])
    return rc.ArraySpec((count,), x.dtype), rc.ArraySpec((count,), np.int64)


@positives.def_vjp
def _(inputs, output, cotangent):
    gradient = np.zeros_like(inputs[0])
    gradient[output[1]] = cotangent[0]
    return gradient


@rc.custom_op
def scaled(x, factor=2.0, how="times"):
    assert type(factor) is float
    return {"all": x * factor if how == "times" else x / factor, "sum": x.sum()}


scaled.def_shape(lambda x, *_: {"all": like(x), "sum": rc.ArraySpec((), x.dtype)})


def numbers(*shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(float)


def agrees(f, *args, **options):
    plain, given = copy.deepcopy(args), copy.deepcopy(args)
    compiled = rc.compile(f, **options)
    for _ in range(2):
        expected, found = (f(*plain), plain), (compiled(*given), given)
        for x, y in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            assert type(x) is type(y)
            if y is not None:
                np.testing.assert_allclose(x, y, rtol=1e-12, strict=True)
    return compiled


def rows(t):
    mix(t[0], t[1])
    return t + 1


def overlapping_views(t):
    t = t * 2
    mix(t[:, 1:], t[:, :-1])
    return t


def old_value_is_kept(t):
    before = t.copy()
    mix(t[0], t[2])
    return before, t.sum()


def equal_values_stay_apart(t):
    a, b = np.ones(4), np.ones(4)
    mix(a, b)
    return a, b + t


def reads_what_it_writes(t):
    sort_into(t[0, ::-1], t[0])
    sort_into(t.T[1:3, 0], t[1:, 1])


def through_a_reshape(t):
    u = t.T * 2
    mix(u.T.reshape(-1)[:3], u.T.reshape(2, -1)[1, :3])
    return u


def in_a_loop(t):
    for i in range(len(t) - 1):
        mix(t[i], t[i + 1])
    while t.sum() > -1e3 and t[0, 0] < 12:
        t[0] += sine(t[1]) ** 2
        mix(t[0, :1], t[2, 1:2])


def in_a_branch(t):
    if t[0, 0] > 0:
        mix(t[0], t[1])
    else:
        t[2] = sine(t[2])
    return t[1] * 2


def on_a_chosen_array(t):
    u = t[::-1] * 2
    sort_into(u[0], t[1] if t[0, 0] > 0 else t[2])


def unknown_sizes(t):
    values, places = positives(t[0])
    total = values.sum()
    for i in range(len(t)):
        total += positives(t[i])[1].sum()
    return values * places, len(values), total, positives(-np.abs(t[0]))[0]


def scalars_and_options(t):
    found = scaled(t, how="by", factor=float(t[0, 0]) + 20)
    return found, scaled(t[::-1, ::2])["all"], sine(t[0, 0]), sine(np.float32(2)), sine(t[:0])


def zero_dimensional(t):
    a, b = np.array(t[0, 0]), np.array(3.0)
    mix(a, b)
    return a + b


PROGRAMS = [
    rows,
    overlapping_views,
    old_value_is_kept,
    equal_values_stay_apart,
    reads_what_it_writes,
    through_a_reshape,
    in_a_loop,
    in_a_branch,
    on_a_chosen_array,
    unknown_sizes,
    scalars_and_options,
    zero_dimensional,
]


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_an_op_does_what_it_does_in_python(program, dynamic, backend):
    agrees(program, numbers(3, 4), backend=backend, dynamic=dynamic)


def test_arguments_of_the_function_that_overlap_still_do(backend):
    plain, given = numbers(8), numbers(8)
    mix(plain[:5], plain[2:7])
    rc.compile(lambda a, b: mix(a, b), backend=backend)(given[:5], given[2:7])
    np.testing.assert_array_equal(given, plain)


def test_one_build_serves_every_size():
    f = rc.compile(unknown_sizes, dynamic=True)
    for x in (numbers(3, 4), numbers(5, 9)):
        np.testing.assert_array_equal(f(x)[0], unknown_sizes(x)[0])
    assert f.stats.compiles == 1


def test_an_op_gets_the_layout_that_numpy_would_give_it(backend):
    @rc.custom_op(mutates=("out",))
    def layouts(x, out):
        return np.array([x.flags.c_contiguous, x.flags.f_contiguous, out.flags.f_contiguous])

    layouts.def_shape(lambda x, out: rc.ArraySpec((3,), bool))
    agrees(lambda x: layouts(x.T.copy(), x.T * 2), numbers(3, 4), backend=backend)
    agrees(lambda x: layouts(np.ones((3, 4)), np.zeros((3, 4))), numbers(3, 4), backend=backend)


def kernels(f, *args):
    return len(rc.compile(f, backend="c").explain(*args).kernels)


def test_a_write_is_copied_only_if_the_old_value_lives():
    def two_outputs(x):
        a, b = np.empty_like(x), np.empty_like(x)
        sort_into(x, a)
        sort_into(a[::-1], b)
        return a, b

    x = numbers(3, 4)
    assert kernels(lambda t: mix(t[0], t[1]), x) == kernels(two_outputs, x) == 0
    assert kernels(lambda t: (t.copy(), mix(t[0], t[1])), x) == 1
    assert not np.shares_memory(*agrees(two_outputs, x)(x))


def test_rules_give_derivatives_of_any_order(backend):
    x, first = numbers(5), rc.grad(lambda x: sine(2 * x).sum())
    second = rc.grad(lambda x: first(x).sum())
    found = rc.compile(
        lambda x: (first(x), second(x), rc.jvp(sine, (x,), (x,))[1]), backend=backend
    )
    np.testing.assert_allclose(found(x), [2 * np.cos(2 * x), -4 * np.sin(2 * x), x * np.cos(x)])


@pytest.mark.parametrize("budget", [1.0, 0.0])
@pytest.mark.parametrize("dynamic", [None, True])
def test_gradients_pass_through_loops_checkpoints_and_unknown_sizes(budget, dynamic):
    def loss(sin, keep):
        def f(x):
            while x.sum() < 20:
                x = x + sin(x) ** 2 + 1
            return (sin(keep(rc.checkpoint(sin)(x))) ** 2).sum()

        return rc.compile(rc.grad(f), dynamic=dynamic, activation_memory_budget=budget)

    x = numbers(5)
    expected = loss(np.sin, lambda x: x[x > 0])(x)
    np.testing.assert_allclose(loss(sine, lambda x: positives(x)[0])(x), expected)
    assert expected.any()


def counted(has_rule):
    shapes = []

    @rc.custom_op
    def total(x, w):
        shapes.append(x.shape)
        return (x * w).sum(-1)

    total.def_shape(lambda x, w: rc.ArraySpec(x.shape[:-1], x.dtype))
    total.def_vjp(lambda given, _, g: (g[..., None] * given[1], None))
    if has_rule:
        total.def_vmap(lambda axes, x, w: (total(x, w).T, -1) if x.ndim == 2 else (total(x, w), 0))
    return total, shapes


@pytest.mark.parametrize("has_rule", [True, False])
def test_nested_vmap_uses_the_rule_or_else_a_loop(has_rule, backend):
    (total, shapes), x, w = counted(has_rule), numbers(2, 3, 4), numbers(4)
    f = rc.vmap(rc.vmap(total, in_axes=(0, None)), in_axes=(0, None))
    np.testing.assert_array_equal(rc.compile(f, backend=backend)(x, w), x @ w)
    assert shapes == ([x.shape] if has_rule else [(4,)] * 6)
    gradient = rc.compile(rc.grad(lambda x: f(x, w).sum()), backend=backend)(x)
    np.testing.assert_array_equal(gradient, np.broadcast_to(w, x.shape))


def test_vmap_keeps_an_example_from_an_op_in_a_branch_that_it_skips():
    @rc.custom_op
    def root(x):
        assert (x >= 0).all()
        return np.sqrt(x)

    root.def_shape(like)
    root.def_vmap(lambda axes, x: (root(x), 0))
    found = rc.vmap(lambda x: root(x) if x >= 0 else -x)(np.array([4.0, -3.0]))
    np.testing.assert_array_equal(found, [2, 3])


def test_vmap_of_an_op_that_writes():
    plain, given = numbers(3, 2, 4), numbers(3, 2, 4)
    expected = np.stack([rows(each) for each in plain])
    np.testing.assert_array_equal(rc.vmap(rows)(given), expected)
    np.testing.assert_array_equal(given, plain)


def test_a_new_rule_is_seen():
    op = rc.custom_op(lambda x: x * 2)
    op.def_shape(like)
    f = rc.compile(rc.grad(lambda x: op(x).sum()))
    for factor in (2, 3):
        op.def_vjp(eval(f"lambda inputs, output, g: g * {factor}"))
        assert f(np.ones(1)) == factor


def made(body, shape=like, vjp=None, vmap=None, **options):
    body.__name__ = "culprit"
    op = rc.custom_op(body, **options)
    op.def_shape(shape), op.def_vjp(vjp), op.def_vmap(vmap)
    return op


def unknown(low, high):
    return lambda x: rc.ArraySpec((rc.unknown_size(low, high),), x.dtype)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (made(lambda x: x[1:] * 2), r"returns float64\[3\], but its shape rule says float64\[4\]"),
        (made(lambda x: x > 0), r"returns bool\[4\]"),
        (made(lambda x: (x + 1, x + 2)), "returns a tuple"),
        (made(lambda x: x + 1, None), "returns a ndarray where its shape rule says None"),
        (made(lambda x: x + 1, unknown(0, 2)), "a size of 4"),
        (made(lambda x: x[None] + 1, unknown(0, 9)), r"returns float64\[1, 4\]"),
        (made(lambda x: x), "returns an argument"),
        (made(lambda x: x[::-1], mutates="x"), "returns an argument"),
        (made(lambda x: np.negative(x, out=x) + 1), "writes to an argument that it does not"),
        (made(lambda x: x + 1, lambda x: x.shape), "gives a int"),
        (made(lambda x: x + 1, lambda x: x.shape[3]), "raised IndexError"),
    ],
)
def test_a_false_declaration_names_the_op_and_the_line(op, message, backend):
    x = numbers(4)
    with pytest.raises(rc.RefcompError, match=f"culprit.*{message}") as caught:
        rc.compile(lambda x: op(x), backend=backend)(x)
    assert "op(x)" in str(caught.value) + "".join(getattr(caught.value, "__notes__", []))
    np.testing.assert_array_equal(x, numbers(4))


def test_rules_read_arrays_and_floats_from_outside(backend):
    weights, scale = np.ones(4), 2.0
    op = made(
        lambda x: x * weights * scale,
        vjp=lambda i, o, g: g * weights * scale,
        vmap=lambda axes, x: (x * weights * scale, 0),
    )
    step = rc.compile(rc.vmap(rc.grad(lambda x: op(x).sum())), backend=backend)
    for scale in (2.0, 3.0):
        weights += 1
        np.testing.assert_array_equal(step(numbers(2, 4)), [weights * scale] * 2)


@rc.custom_op(inline=True)
def rounded(x, levels):
    return {"value": np.round(x * levels) / levels, "is_positive": x > 0}


@rounded.def_vjp
def _(inputs, output, cotangent):
    return cotangent["value"] * output["is_positive"], None


@pytest.mark.parametrize("dynamic", [None, True])
def test_an_inline_op_is_fused_and_has_its_own_gradient(backend, dynamic):
    def loss(x):
        return (rounded(x, 2)["value"] ** 2).sum()

    x = numbers(3, 4) - 2.3
    expected = 2 * np.round(x * 2) / 2 * (x > 0)
    for f in (rc.grad(loss), rc.vmap(rc.grad(loss)), rc.grad(lambda x: rc.vmap(loss)(x).sum())):
        compiled = rc.compile(f, backend=backend, dynamic=dynamic)
        np.testing.assert_array_equal(compiled(x), expected)
        assert "call rounded" not in compiled.explain(x).graphs["simplified"]
    assert rc.jvp(loss, (x,), (np.ones_like(x),)) == (loss(x), expected.sum())


def test_an_inline_op_in_a_rule_keeps_its_own_rule(backend):
    @rc.custom_op(inline=True)
    def flipped(x):
        return np.round(x[::-1] * 2, 3)  # whose own derivative is 0

    flipped.def_vjp(lambda inputs, output, g: flipped(g))
    x, v = numbers(4), np.array([1.0, 2.0, 3.0, 5.0])
    tangent = rc.compile(lambda x, v: rc.jvp(flipped, (x,), (v,))[1], backend=backend)
    assert tangent(x, v).tolist() == [10, 6, 4, 2]
    rows = rc.compile(rc.vmap(tangent, in_axes=(None, 0)), backend=backend)(x, np.stack([v, -v]))
    assert rows.tolist() == [[10, 6, 4, 2], [-10, -6, -4, -2]]
    pullback = rc.vjp(flipped, x)[1]
    assert rc.grad(lambda g: pullback(g)[0] @ v)(x).tolist() == [10, 6, 4, 2]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (made(lambda x: x + 1), "has no rule"),
        (made(lambda x: x + 1, mutates="x", vjp=lambda i, o, g: g), "writes to an argument"),
        (made(lambda x: x + 1, vjp=lambda i, o, g: g[1:]), "raised ValueError"),
        (made(lambda x: x + 1, vjp=lambda i, o, g: (g, g)), "one value for each input"),
    ],
)
def test_a_gradient_that_cannot_be_had_is_refused(op, message):
    with pytest.raises(rc.RefcompError, match=f"culprit.*{message}"):
        rc.grad(lambda x: op(x * 2).sum())(numbers(4))


def test_bad_declarations_and_arguments_are_refused():
    with pytest.raises(rc.RefcompError, match="no parameter 'out'"):
        rc.custom_op(lambda x: None, mutates=("out",))
    with pytest.raises(rc.RefcompError, match="keyword-only"):
        rc.custom_op(lambda *, x: None)
    with pytest.raises(rc.RefcompError, match="cannot be passed to sine"):
        rc.compile(lambda x: sine(x))(threading.Event())


def test_a_change_to_a_list_is_not_lost_in_silence():
    op = made(lambda items: items.append(1), None, mutates="items")
    with pytest.raises(rc.RefcompError, match="culprit changes a list"):
        rc.compile(lambda x: op([x]))(numbers(4))


def test_rules_take_literals_and_sizes():
    op = made(lambda x, k: x * k / len(x), vjp=lambda i, o, g: (g * i[1] / len(g), None))
    f = rc.compile(rc.grad(lambda x: op(x, 3.0).sum()), dynamic=True)
    assert [f(numbers(n))[0] for n in (4, 6)] == [0.75, 0.5]


def test_an_op_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(sine)) is sine


class Failure(Exception):
    pass


@pytest.mark.parametrize("error", [Failure("as it is"), KeyboardInterrupt()])
def test_an_exception_arrives_with_the_writes_before_it(error, backend):
    @rc.custom_op(mutates=("x",))
    def bump(x):
        x[0] += 1
        if x[0] > 3:
            raise error

    def f(x, y):
        while y[0] < 9:
            y += 1
            bump(x)
            x[1] += 1

    x, y = np.zeros(2), np.zeros(2)
    with pytest.raises(type(error)) as caught:
        rc.compile(f, backend=backend)(x, y)
    assert caught.value is error and (list(x), list(y)) == ([4, 3], [4, 4])


def test_an_exception_holds_its_arguments_and_leaks_nothing(backend):
    @rc.custom_op
    def fail(x):
        raise Failure(x)

    f, x = rc.compile(lambda x: fail(x * 2), backend=backend), np.ones(2**17)
    errors = []
    for factor in (1, 5):
        with pytest.raises(Failure) as caught:
            f(given := x * factor)
        errors.append(caught.value)
    assert [error.args[0].mean() for error in errors] == [2, 10]
    held = weakref.ref(given)
    del errors, caught, given
    gc.collect()
    assert held() is None


def test_an_op_may_call_the_function_that_calls_it():
    @rc.custom_op
    def again(x):
        return f(x - 1) if x[0] > 1 else x + 0

    again.def_shape(like)
    f = rc.compile(lambda x: again(x * 1) * (x * 1))
    assert f(np.array([5.0])) == 120


def test_verify_takes_ops():
    agrees(lambda t: (rows(t), sine(t) * 3, unknown_sizes(t)), numbers(3, 4), verify=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_op_passes_what_is_right(dtype):
    x = numbers(3, 4).astype(dtype) + 0.5
    for op, *args in [(sine, x), (mix, x[0], x[1]), (positives, x[0]), (scaled, x, 3.0)]:
        assert rc.check_op(op, *args) is None
    np.testing.assert_array_equal(x, numbers(3, 4) + 0.5)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (made(lambda x: x[1:] + 1), "shape rule"),
        (made(lambda x: np.negative(x, out=x) + 1), "does not declare"),
        (made(lambda x: x + np.random.random()), "called again"),
        (made(lambda x: x**2, vjp=lambda given, _, g: 2.1 * g * given[0]), "gradient rule"),
        (made(lambda x: x.cumsum(), vmap=lambda axes, x: (x.cumsum(0), 0)), "batching rule"),
    ],
)
def test_check_op_finds_what_is_wrong(op, message):
    with pytest.raises(rc.RefcompError, match=f"culprit.*{message}"):
        rc.check_op(op, numbers(4))
