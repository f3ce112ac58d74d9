"""grad, vjp and jvp against finite differences."""

import collections
import pickle
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from comparing import refusal
from differences import assert_close, check_derivatives, inner, like, slope, smooth
from differentiable import PROGRAMS, as_loss, one_element_a_step

import refcomp as rc

each_program = pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__name__)
UNARY = """sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp exp2 expm1 log log2
    log10 log1p sqrt cbrt square reciprocal absolute fabs negative positive deg2rad rad2deg sign"""


@each_program
def test_both_directions(function, backend):
    for seed in (0,) if backend == "triton" else (0, 1):
        check_derivatives(function, smooth(4, 3, seed=seed), smooth(3, seed=seed), backend=backend)


@each_program
def test_with_symbolic_sizes(function):
    for rows, columns in ((4, 3), (6, 5)):
        check_derivatives(function, smooth(rows, columns), smooth(columns), dynamic=True)


@each_program
def test_second_derivatives(function):
    gradient = rc.compile(rc.grad(as_loss(function), (0, 1)), backend="numpy")
    check_derivatives(gradient, smooth(4, 3), smooth(3))


@pytest.mark.parametrize("name", UNARY.split())
def test_each_function(name):
    check_derivatives(getattr(np, name), abs(smooth(5)))
    check_derivatives(lambda x: np.arccosh(x + 2) + np.frexp(x)[0], smooth(3))


def test_any_depth():
    third = rc.grad(rc.grad(rc.grad(lambda x: np.sin(x) * x)))
    assert_close(third(0.7), -3 * np.sin(0.7) - 0.7 * np.cos(0.7), 1e-12)
    inner_only = rc.grad(lambda x: x * rc.grad(lambda y: x * y * y)(1.0))
    assert inner_only(3.0) == 12


def test_ties_share_the_gradient_and_zeros_in_a_product_are_exact():
    assert rc.grad(np.max)(np.array([1.0, 2, 2])).tolist() == [0, 0.5, 0.5]
    assert rc.grad(np.prod)(np.array([3.0, 0, 2])).tolist() == [0, 6, 0]
    assert rc.grad(lambda x: x.cumprod().sum())(np.array([3.0, 0, 2])).tolist() == [1, 9, 0]
    assert rc.grad(lambda x: (x**0 + x**1 + x**2).sum())(np.zeros(1)).tolist() == [1]


@dataclass
class Layer:
    weights: np.ndarray
    bias: float


Pair = collections.namedtuple("Pair", "used unused")


def test_gradients_have_the_arguments_tree():
    def loss(model, x, scale=1.0):
        layer = model["layers"][0]
        return (x @ layer.weights + layer.bias).sum() * scale * model["pair"].used, {"n": len(x)}

    model = {
        "layers": [Layer(smooth(3, 2), 0.5)],
        "pair": Pair(np.float32(2), smooth(4)),
        "no": None,
    }
    (value, aux), found = rc.value_and_grad(loss, has_aux=True)(model, np.ones((5, 3)), scale=3.0)
    assert_close(value, loss(model, np.ones((5, 3)), 3.0)[0])
    assert aux == {"n": 5} and found["no"] is None and type(found["pair"]) is Pair
    assert_close(found["layers"][0], Layer(np.full((3, 2), 30.0), 60.0))
    assert type(found["pair"].used) is np.float32 and not found["pair"].unused.any()


def test_the_same_array_twice_has_two_gradients():
    x = smooth(3)
    assert_close(rc.grad(lambda a, b: (a * b * b * x).sum(), (0, 1))(x, x), (x**3, 2 * x**3))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_a_gradient_has_its_arguments_dtype(dtype, backend):
    x = np.ones((300, 2), dtype)
    loss = rc.compile(lambda w: (x @ w * np.float32(2) + w[0]).sum(), backend=backend)
    found = rc.grad(loss)(np.ones((2, 2), dtype))
    assert found.dtype == dtype
    assert_close(found.astype(float), np.array([[900.0, 900], [600, 600]]), 0.005)


def test_writes_happen_once():
    seen = np.zeros(3)

    def loss(x):
        seen[:] += x
        x *= 2
        return (x * x).sum()

    x = np.ones(3)
    assert rc.grad(loss)(x).tolist() == [8] * 3
    assert x.tolist() == [2] * 3 and seen.tolist() == [1] * 3


def test_errors_of_the_function_are_raised():
    gradient = rc.grad(lambda x, i: x[i].sum())
    with pytest.raises(IndexError):
        gradient(smooth(3), np.array([5]))
    with pytest.raises(ValueError, match="broadcast"):
        rc.grad(lambda x: (x + x[1:]).sum())(smooth(3))


def test_stop_gradient_holds_at_every_level():
    function = rc.grad(lambda x: x * x * rc.stop_gradient(x))
    assert function(3.0) == 18 and rc.grad(function)(3.0) == 6
    assert rc.jvp(rc.stop_gradient, (smooth(2),), (smooth(2),))[1].tolist() == [0, 0]


def test_a_hook_replaces_or_sees_the_gradient(backend):
    seen, calls = np.zeros(3), np.zeros(1)

    def watch(g):
        seen[:] = g
        calls[0] += 1

    def loss(x, limit):
        y = rc.on_grad(x * x, lambda g: np.clip(g, -limit, limit) * np.sign(x))
        return (rc.on_grad(y, watch) * np.array([1.0, 5, -9])).sum()

    x, compiled = np.array([1.0, -2, 3]), rc.compile(loss, backend=backend)
    assert compiled(x, 2.0) == loss(x, 2.0) and not calls[0]
    assert rc.grad(compiled)(x, 2.0).tolist() == [2, 8, -12]
    assert seen.tolist() == [1, 5, -9] and calls[0] == 1
    _, pullback = rc.vjp(compiled, x, 2.0)
    assert calls[0] == 1
    assert pullback(2.0)[0].tolist() == [4, 8, -12]
    assert seen.tolist() == [2, 10, -18] and calls[0] == 2


def test_a_hook_in_a_loop_runs_in_each_turn():
    log = np.zeros(4)

    def loss(x):
        def body(i, x):
            return (rc.on_grad(x, lambda g: log.__setitem__(i, g)) * 2,)

        return rc.fori_loop(0, 4, body, (x,))[0]

    assert rc.grad(loss)(np.float64(1)) == 16 and log.tolist() == [16, 8, 4, 2]


def test_a_loop_that_writes_one_element_saves_little():
    def function(x):
        y = np.zeros(len(x))
        for i in range(1, len(x)):
            y[i] = np.tanh(y[i - 1] + x[i] + (y * y).mean())
        return y

    x = smooth(2000)
    assert rc.vjp(function, x)[1].saved_bytes <= 5 * x.nbytes
    explained = rc.compile(rc.grad(lambda x: function(x).sum())).explain(x)
    assert explained.peak_bytes <= 6 * x.nbytes


def test_a_scans_gradient_takes_linear_memory():
    def loss(a, b):
        return rc.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b))[1].sum()

    explained = rc.compile(rc.grad(loss, (0, 1))).explain(smooth(5000), smooth(5000))
    assert explained.peak_bytes <= 6 * 5000 * 8 and "loop(" not in explained.graphs["simplified"]


def test_a_pullback_takes_any_layout_and_copies_none():
    def function(x):
        return np.tanh(x) * 2

    x = smooth(2, 5, 6, 3).transpose(0, 3, 1, 2)
    result, pullback = rc.vjp(rc.compile(function), x)
    assert result.strides == x.strides
    for cotangent in (result * 1, result.copy("C"), result[::-1], np.broadcast_to(0.5, x.shape)):
        assert_close(pullback(cotangent), (cotangent * 2 / np.cosh(x) ** 2,))
    explained = pullback.program.compiled.explain(pullback, result * 1)
    assert len(explained.kernels) == 1 and explained.peak_bytes == 0
    assert pullback(result)[0].strides == x.strides


def test_changing_the_result_leaves_the_pullback_right():
    result, pullback = rc.vjp(np.exp, np.zeros(2))
    result += 5
    assert pullback(np.ones(2))[0].tolist() == [1, 1]


@pytest.mark.parametrize("dynamic", [None, True])
def test_vjp_reuses_the_compiled_programs(dynamic):
    compiled = rc.compile(lambda x: np.sin(x[x > 0]).cumsum(), dynamic=dynamic)
    for seed in range(4):
        x = smooth(9 + seed * bool(dynamic), seed=seed)
        result, pullback = rc.vjp(compiled, x)
        tangent = like(x, 5)
        assert_close(
            inner(pullback(result), tangent),
            inner(result, slope(compiled.__wrapped__, (x,), (tangent,))),
        )
    assert compiled.stats.compiles == 2


def test_a_new_closure_over_the_same_code_compiles_nothing():
    def gradient_for(scale):
        return rc.grad(lambda x: (x * scale).sum())

    assert [gradient_for(k / 2)(np.ones(1))[0] for k in range(4)] == [0, 0.5, 1, 1.5]
    assert gradient_for(0.0).stats.compiles == 1


def test_they_compose_with_compile_in_any_order():
    x, w = smooth(4, 3), smooth(3)
    loss = as_loss(one_element_a_step)
    wanted = rc.grad(loss)(x, w)
    assert_close(rc.compile(rc.grad(loss))(x, w), wanted)
    assert_close(rc.compile(rc.grad(rc.compile(loss)))(x, w), wanted)
    assert_close(rc.compile(lambda: rc.vjp(loss, x, w)[1](1.0)[0])(), wanted)
    assert_close(rc.compile(lambda: rc.vjp(loss, x, w)[1])()(1.0)[0], wanted)
    assert_close(rc.compile(lambda pullback: pullback(1.0)[0])(rc.vjp(loss, x, w)[1]), wanted)
    assert pickle.loads(pickle.dumps(rc.grad(np.sin)))(0.0) == 1


def test_a_method_can_be_decorated():
    class Model:
        scale = 3.0

        def loss(self, x):
            return (x * self.scale).sum()

        slope = rc.grad(loss, 1)

    assert Model().slope(np.ones(1)) == rc.grad(Model().loss)(np.ones(1)) == 3
    assert rc.compile(lambda model, x: model.slope(x))(Model(), np.ones(1)) == 3


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: rc.grad(lambda y: y * 2)(x), ["scalar", "float64[3]"]),
        (lambda x: rc.grad(lambda y: y.argmax())(x), ["scalar", "int64"]),
        (lambda x: rc.grad(lambda y: (y[0], y[1]))(x), ["scalar", "tuple"]),
        (lambda x: rc.grad(np.sum)(x.astype(int)), ["int64", "floats"]),
        (lambda x: rc.grad(np.sin)(3), ["int64"]),
        (lambda x: rc.grad(np.sum, 1)(x), ["argnums=1"]),
        (lambda x: rc.grad(np.sum, has_aux=True)(x), ["pair"]),
        (lambda x: rc.grad(lambda y: np.nextafter(y, 1).sum())(x), ["nextafter", "no derivative"]),
        (lambda x: rc.vjp(np.sin, x)[1](x[1:]), ["(2,)", "(3,)"]),
        (lambda x: rc.vjp(lambda y: (y, y), x)[1](x), ["structure"]),
        (lambda x: rc.jvp(np.sin, (x,), (x[1:],)), ["tangent", "(2,)"]),
        (lambda x: rc.jvp(np.sin, x, x), ["tuple"]),
    ],
)
def test_bad_input_gets_a_clear_error(function, words):
    error = refusal(function, smooth(3))
    assert error.location.file == __file__
    assert all(word in error.cause for word in words), error.cause
    with pytest.raises(rc.RefcompError):
        function(smooth(3))
