"""Classes that wrap arrays: registered as trees, or overloading NumPy's functions."""

import sys

import numpy as np
import pytest
from comparing import numbers

import refcomp as rc
from refcomp.trees import tree_leaves, tree_map

HANDLED = {}


class Pair(np.lib.mixins.NDArrayOperatorsMixin):
    """Does everything to two arrays, or to two other wrappers."""

    def __init__(self, a, b, label="pair"):
        self.a, self.b, self.label = a, b, label

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        parts = (getattr(ufunc, method)(*side(inputs, n), **side(kwargs, n)) for n in "ab")
        return Pair(*parts, self.label)

    def __array_function__(self, function, types, args, kwargs):
        if function in HANDLED:
            return HANDLED[function](*args, **kwargs)
        if function is np.ravel or not all(issubclass(t, Pair | np.ndarray) for t in types):
            return NotImplemented
        return Pair(*(function(*side(args, n), **side(kwargs, n)) for n in "ab"), self.label)


def side(x, name):
    if isinstance(x, dict):
        return {key: side(item, name) for key, item in x.items()}
    if isinstance(x, tuple | list):
        return type(x)(side(item, name) for item in x)
    return getattr(x, name) if isinstance(x, Pair) else x


HANDLED[np.sum] = lambda x: np.sum(x.a) + np.sum(x.b)


class Masked:
    __slots__ = ("data", "mask")

    def __init__(self, data, mask):
        self.data, self.mask = data, mask

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        plain = [x.data if isinstance(x, Masked) else x for x in inputs]
        if method == "reduce":
            return ufunc.reduce(self.data * self.mask, axis=kwargs["axis"])
        return Masked(ufunc(*plain), self.mask)

    def __array__(self, dtype=None, copy=None):
        return self.data * self.mask


class Boxed:
    def __init__(self, value, unit):
        self.value, self.unit = value, unit


def flatten(x):
    return [x.value], x.unit


rc.register_pytree(Boxed, flatten, lambda unit, children: Boxed(*children, unit))


def pair(seed=0, order="C"):
    return Pair(numbers(3, 4, seed=seed), np.asarray(numbers(3, 4, seed=seed + 1), order=order))


def nested():
    return Pair(pair(), pair(2, "F"), "outer")


def masked():
    return Masked(numbers(3, 4), numbers(3, 4, seed=1) > 0)


def assert_same(found, expected, **tolerance):
    def compare(x, y):
        assert type(x) is type(y)
        np.testing.assert_allclose(x, y, **{"rtol": 0, **tolerance})

    assert type(found) is type(expected)
    assert getattr(found, "label", None) == getattr(expected, "label", None)
    tree_map(compare, found, expected)


def arithmetic(w, x):
    y = np.float64(2) * (x - w) * 0.5 + abs(-w)
    y += x
    np.multiply(y, w, y)
    return np.concatenate([y, w], axis=1), np.sum(w), np.maximum.reduce(y, 1), x < w, w @ x.T


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("make", [pair, nested])
def test_overloads_run_as_in_numpy(make, backend, dynamic):
    compiled, x = rc.compile(arithmetic, backend=backend, dynamic=dynamic), numbers(3, 4, seed=7)
    for _ in range(2):
        assert_same(compiled(make(), x), arithmetic(make(), x))
    assert compiled.stats.compiles == 1


def test_reductions_and_conversions(backend):
    def f(w, x):
        return np.sum(np.square(w)), np.asarray(w) + x, x * w, np.float32(2) * w

    x = numbers(3, 4, seed=5)
    assert_same(rc.compile(f, backend=backend)(masked(), x), f(masked(), x))


def test_a_subclass_is_asked_first_and_a_priority_is_respected():
    class Child(Pair):
        def __array_ufunc__(self, *args, **kwargs):
            return "child"

    class Old:
        __array_priority__ = 10

        def __radd__(self, other):
            return "old"

    compiled = rc.compile(lambda a, b: a + b, backend="numpy")
    assert (compiled(pair(), Child(1, 2)), compiled(np.ones(2), Old())) == ("child", "old")


def test_what_no_overload_takes_is_a_type_error():
    with pytest.raises(TypeError, match="ravel"):
        rc.compile(np.ravel, backend="numpy")(pair())


def test_gradients_are_wrappers_with_the_layouts_of_the_primals(backend):
    def loss(w):
        return np.sum(np.square(w.value.a) * 3) + np.sum(np.transpose(w.value.b))

    w = Boxed(nested(), "m")
    g = rc.grad(rc.compile(loss, backend=backend))(w)
    assert (g.unit, g.value.label) == ("m", "outer")
    assert_same(g.value, Pair(w.value.a * 6, w.value.b * 0 + 1, "outer"))
    assert [x.strides for x in tree_leaves(g)] == [x.strides for x in tree_leaves(w)]
    assert g.value.b.b.flags.f_contiguous and g.value.b.a.flags.c_contiguous


def test_cotangents_and_tangents_are_wrappers_of_any_layout():
    w, other = nested(), Pair(pair(4, "F"), pair(6), "outer")
    out, pullback = rc.vjp(np.square, w)
    assert_same(out, w * w)
    assert_same(g := pullback(other)[0], 2 * w * other)
    assert [x.strides for x in tree_leaves(g)] == [x.strides for x in tree_leaves(w)]
    assert_same(rc.jvp(np.square, (w,), (other,))[1], 2 * w * other)


def test_a_gradient_keeps_the_arrays_that_are_not_floats():
    w = masked()
    g = rc.grad(lambda w: np.sum(np.square(w)))(w)
    assert g.mask is w.mask
    np.testing.assert_array_equal(g.data, 2 * w.data * w.mask)
    assert rc.jvp(np.sum, (w,), (w,))[1] == np.sum(w)


def test_wrappers_are_mapped_carried_and_scanned(backend):
    def f(w, m):
        while np.sum(abs(w)) < 1000:
            w = w * 2
        return w, rc.scan(lambda total, row: (total + np.sum(row), row * 2), 0.0, w)

    compiled = rc.compile(lambda w, m: (f(w, m), rc.vmap(np.sum)(m)), backend=backend)
    found, sums = compiled(nested(), m := masked())
    assert_same(found, f(nested(), m))
    np.testing.assert_array_equal(sums, (m.data * m.mask).sum(1))


def test_a_call_flattens_nothing():
    step, seen = rc.compile(rc.grad(lambda w: np.sum(w.value)), backend="numpy"), []
    step(Boxed(pair(), "m"))
    w = Boxed(pair(3), "m")
    sys.setprofile(lambda frame, *_: seen.append(frame.f_code.co_filename))
    step(w)
    sys.setprofile(None)
    assert seen and seen.count(__file__) == 1  # the call that ends the profile


def test_ops_take_and_give_any_tree(backend):
    @rc.custom_op
    def scaled(w):
        assert type(w) is Pair and w.label == "pair"
        return Boxed(Pair(w.a * 2, w.b * 3), "m")

    @scaled.def_shape
    def _(w):
        return Boxed(Pair(*(rc.ArraySpec(x.shape, x.dtype) for x in (w.a, w.b))), "m")

    @scaled.def_vjp
    def _(inputs, output, g):
        return Pair(g.value.a * 2, g.value.b * 3)

    rc.check_op(scaled, w := pair())
    assert_same(rc.compile(scaled, backend=backend)(w).value, scaled(w).value)
    g = rc.grad(rc.compile(lambda w: np.sum(scaled(w).value), backend=backend))(w)
    assert_same(g, Pair(w.a * 0 + 2, w.b * 0 + 3))


def test_an_op_is_held_to_the_rest_of_its_declared_tree():
    op = rc.custom_op(lambda w: Pair(w.a * 2, w.b * 2, "other"))
    op.def_shape(lambda w: w)
    with pytest.raises(rc.RefcompError, match="'other'.* its shape rule says .*'pair'"):
        rc.compile(op, backend="numpy")(pair())


class Derived:
    def __init__(self, a):
        self.a, self.twice = a, a * 2


class Scaled(Derived):
    pass


rc.register_pytree(Derived, lambda x: ((x.a,), None), lambda _, parts: Derived(*parts))
rc.register_pytree(Scaled, lambda x: ((x.a * 1,), None), lambda _, parts: Scaled(*parts))


def test_a_registered_class_may_compute_as_it_is_made():
    x = np.arange(3.0)
    assert rc.grad(lambda w: w.twice.sum())(Derived(x)).a.tolist() == [2, 2, 2]
    assert rc.vmap(lambda w: w.twice + 1)(Derived(x)).tolist() == [1, 3, 5]
    assert rc.jvp(lambda w: w.twice.sum(), (Derived(x),), (Derived(x),))[1] == 6
    with pytest.raises(rc.RefcompError, match="flatten function computes"):
        rc.vjp(Scaled, x)


class Convertible:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class Preferred(Convertible):
    __array_priority__ = 10

    def __radd__(self, other):
        return other - 1


def add_in_place(x, y):
    x += y
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.concatenate([Convertible(x), x]),
        lambda x: np.sum(a=Convertible(x)),
        lambda x: add_in_place(np.array(Convertible(x)), 1),
        lambda x: add_in_place(x, Preferred(x)),
    ],
)
def test_classes_that_only_convert(function):
    ours, theirs = np.arange(3.0), np.arange(3.0)
    assert np.array_equal(rc.compile(function, backend="numpy")(ours), function(theirs))
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.copyto(Convertible(x), 1.0),
        lambda x: np.add(x, 1, Convertible(x)),
        lambda x: np.full_like(x, Pair(x[0], x[1])),
        lambda x: np.isscalar(Convertible(x)),
    ],
)
def test_an_object_has_no_say_where_numpy_gives_it_none(function):
    with pytest.raises(rc.RefcompError, match="not an array"):
        rc.compile(function, backend="numpy")(np.arange(3.0))
