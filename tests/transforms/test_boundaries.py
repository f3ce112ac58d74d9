"""What crosses into and out of a transformed function: writes, views, objects and errors."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from differences import assert_close, check_derivatives

import refcomp as rc

X = np.array([1.0, 2.0, 3.0])


def by_grad(f, x):
    return rc.grad(f)(x)


def by_pullback(f, x):
    return rc.vjp(f, x)[1](1.0)[0]


def by_compiled_pullback(f, x):
    return rc.compile(by_pullback)(f, x)


each_way = pytest.mark.parametrize("gradient", [by_grad, by_pullback, by_compiled_pullback])


@each_way
def test_the_function_overwrites_what_it_closes_over(gradient):
    scale = np.ones(3)

    def f(x):
        y = (x * scale).sum()
        scale[:] = 7
        return y

    assert_close((gradient(f, X), scale), (np.ones(3), np.full(3, 7)))


@each_way
def test_a_hook_overwrites_what_the_forward_pass_read(gradient):
    w = np.ones(3)

    def step(g):
        w[:] -= g

    found = gradient(lambda x: (rc.on_grad(x * w, step) * 2).sum(), X)
    assert_close((found, w), (np.full(3, 2), np.full(3, -1)))


@each_way
def test_a_hook_overwrites_the_primal(gradient):
    w = X.copy()

    def clear(g):
        w[:] = 0

    assert_close((gradient(lambda x: rc.on_grad(x * x, clear).sum(), w), w), (2 * X, 0 * X))


def doubled(a):
    a *= 2
    return a


def returns_its_argument(w):
    y = w * w
    v = rc.checkpoint(doubled)(y)
    v += w
    return y.sum()


def returns_a_view_of_its_argument(w):
    y = w * w
    v = rc.checkpoint(lambda a: a[:2])(y)
    v *= 10
    return y.sum()


def returns_two_views(w):
    def both(a):
        b = np.sin(a)
        return b[1:], b[:2]

    u, v = rc.checkpoint(both)(w)
    u *= w[:2]
    return v.sum()


def returns_gaps(w):
    y = rc.checkpoint(lambda a: (a[:, None] * a)[:, :2])(w)
    y.ravel()[:] = 0  # a copy
    return y.sum()


def returns_a_row_that_the_data_chose(w):
    def largest(a):
        return (a[:, None] * a)[int(a.argmax())], int(a.argmin())

    row, k = rc.checkpoint(largest)(w)
    return row[k]


def writes_and_raises(w):
    def square(a):
        a *= a
        raise KeyError

    y = w * 1
    try:
        rc.checkpoint(square)(y)
    except KeyError:
        pass
    return y.sum()


def leaves_values_behind(w):
    extra, kept = 0.0, SimpleNamespace()

    def layer(a):
        nonlocal extra
        extra += (a * a).sum()
        kept.h = np.sin(a)
        return SimpleNamespace(out=np.cos(a))

    return rc.checkpoint(layer)(w).out.sum() + extra * kept.h.sum()


@pytest.mark.parametrize(
    "function",
    [
        returns_its_argument,
        returns_a_view_of_its_argument,
        returns_two_views,
        returns_gaps,
        returns_a_row_that_the_data_chose,
        writes_and_raises,
        leaves_values_behind,
    ],
)
def test_a_checkpoint_changes_nothing(function):
    check_derivatives(function, X)


def test_values_leave_a_gradient_in_objects_and_closures():
    aux = rc.grad(lambda x: (x.sum(), SimpleNamespace(a=x * 2)), has_aux=True)(X)[1]
    assert_close(aux.a, 2 * X)

    def outer(x):
        log = []

        def f(v):
            log.append(y := v * v)
            return y.sum(), (lambda: y + 1, rc.vjp(np.sin, v)[1])

        _, (later, pullback) = rc.grad(f, has_aux=True)(x)
        return log[0], later(), pullback(x)[0]

    assert_close(rc.compile(outer)(X), (X * X, X * X + 1, X * np.cos(X)))


def leaks_from_vmap(x):
    log = []
    rc.vmap(lambda v: log.append(v * 2))(x)
    return log


def changes_its_dict(p):
    p["w"] = p["w"] * 2
    return p["w"].sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rc.grad(lambda w: rc.stop_gradient(SimpleNamespace(w=w)).w[0])(X), "not a tree"),
        (lambda: rc.vjp(lambda w: SimpleNamespace(w=w), X), "not a tree"),
        (lambda: rc.vmap(lambda w: SimpleNamespace(w=w))(X), "not a tree"),
        (lambda: rc.compile(leaks_from_vmap)(X), "a transform that has ended"),
        (lambda: rc.grad(changes_its_dict)({"w": X}), "changes a list, a dict"),
        (lambda: rc.vmap(changes_its_dict)({"w": X}), "changes a list, a dict"),
        (lambda: rc.vmap(lambda x: x, in_axes=0.5)(X), "in_axes"),
        (lambda: rc.vmap(lambda x: x, out_axes=0.0)(X), "out_axes"),
        (lambda: rc.grad(lambda p: p["w"][0])({"w": X, "step": 3}), r"Argument 0\['step'\]"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(rc.RefcompError, match=message) as caught:
        call()
    assert __file__ in str(caught.value)


@pytest.mark.parametrize("transform", [rc.grad, rc.vmap, lambda f: rc.grad(rc.checkpoint(f))])
def test_a_function_that_raises_either_way(transform):
    def f(x):
        if x.sum() > 0:
            raise KeyError("positive")
        raise IndexError("negative")

    with pytest.raises(KeyError):
        transform(f)(X)
    with pytest.raises(IndexError):
        transform(f)(-X)


@pytest.mark.parametrize(("transform", "first"), [(rc.grad, [9, 9]), (rc.vmap, [9, 0])])
def test_writes_before_an_error_stand(transform, first):
    def f(x):
        x[0] = 9
        raise KeyError

    with pytest.raises(KeyError):
        transform(f)(x := np.zeros((2, 2)))
    assert x.tolist() == [first, [0, 0]]


@dataclass
class Scaled:
    w: np.ndarray
    scale = 1.0  # not a field


@each_way
def test_a_dataclass_keeps_its_other_attributes(gradient):
    model = Scaled(X)
    for model.scale in (5, 6, 2.5):
        found = gradient(lambda m: (m.w * m.scale).sum(), model)
        assert_close((found.w, found.scale), (np.full(3, model.scale), model.scale))
    chosen = rc.compile(lambda a, b: (a if a.w[0] > 0 else b).scale * 1)
    (other := Scaled(X)).scale = 4.0
    assert chosen(model, other) == 2.5


class Layer:
    def __init__(self, activation, w, b):
        self.activation, self.w, self.b = activation, w, b


rc.register_pytree(Layer, lambda p: ([p.b, p.w], p.activation), lambda f, c: Layer(f, c[1], c[0]))


@each_way
def test_a_registered_class_keeps_its_static_part(gradient):
    for activation in (lambda x: x * x, np.square):
        found = gradient(lambda p: p.activation(p.w + p.b).sum(), Layer(activation, X, X))
        assert found.activation is activation
        assert_close(found.w, 4 * X)


def test_axes_in_a_registered_class():
    mapped = rc.vmap(lambda p: p.w + p.b, (Layer(None, 0, None),))
    assert_close(mapped(Layer(None, np.eye(3), X)), np.eye(3) + X)


def nested_tests(x):
    y = x.copy()
    for i in range(1, len(x)):
        if y[i] > 0.1:
            if y[i] > 0.5:
                y[i] *= y[i - 1]
        elif y[i - 1] > 2:
            break
        elif y[i - 1] > 0.5:
            y[i] += y[i - 1] ** 2
    return y.sum()


def test_nested_branches_do_not_tape_the_whole_array():
    x = np.random.default_rng(0).random(400)
    assert rc.vjp(check_derivatives(nested_tests, x), x)[1].saved_bytes < 20 * x.nbytes


def test_an_inner_function_keeps_its_budget():
    def f(w):
        return np.tanh(np.tanh(w @ w) @ w).sum()

    saved = rc.compile(lambda inner, w: rc.vjp(inner, w)[1].saved_bytes)
    assert saved(rc.compile(f), np.eye(8)) > 0
    assert saved(rc.compile(f, activation_memory_budget=0), np.eye(8)) == 0
