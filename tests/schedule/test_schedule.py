"""What is fused, what is stored, and that large arrays take the split paths to the same result."""

import ml_dtypes
import numpy as np
import pytest
from comparing import numbers, same

import refcomp as rc


@pytest.fixture(params=["c", "triton"])
def emitter(request):
    pytest.importorskip({"c": "cffi", "triton": "triton"}[request.param])
    return request.param


def explain(function, emitter, *shapes):
    return rc.compile(function, backend=emitter).explain(*(np.zeros(s, np.float32) for s in shapes))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, gain):
    mean, variance = x.mean(axis=-1, keepdims=True), x.var(axis=-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gain + 1


@pytest.mark.parametrize(
    "shape", [(10,), (7, 3), (999, 6), (1000, 10), (64, 1000), (8, 12, 100, 100)]
)
def test_softmax_and_layer_norm_are_one_kernel_each(shape, emitter):
    for found in (explain(softmax, emitter, shape), explain(layer_norm, emitter, shape, shape[-1])):
        assert (len(found.kernels), found.peak_bytes) == (1, 0)


@pytest.mark.parametrize("features", [2, 16, 100])
def test_nearest_centre_never_stores_the_broadcast_array(features, emitter):
    def nearest(x, c):
        return ((x[:, None] - c) ** 2).sum(-1).argmin(1)

    found = explain(nearest, emitter, (5000, features), (40, features))
    assert (len(found.kernels), found.peak_bytes) == (1, 0)


def test_updates_of_several_arrays_are_one_kernel_without_temporaries(emitter):
    def step(p, g, m):
        m *= 0.9
        m += g
        p -= m / np.sqrt(g * g + 1)

    found = explain(step, emitter, *[10**5] * 3)
    assert (len(found.kernels), found.peak_bytes) == (1, 0)


def test_writing_a_few_elements_copies_nothing(emitter):
    def swap(x):
        for i in range(5):
            x[i], x[-1 - i] = x[-1 - i], x[i]

    assert explain(swap, emitter, 10**6).peak_bytes < 1000


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("start", [np.copy, np.zeros_like], ids=["copy", "zeros"])
def test_what_is_about_to_be_overwritten_is_not_filled_first(start, order, emitter):
    def function(u):
        new = start(u)
        new[2:-1, :-3] = u[1:-2, 3:] + u[3:, :-3]
        return new

    u = np.arange(90.0 * 80).reshape(90, 80).copy(order)
    compiled = rc.compile(function, backend=emitter)
    np.testing.assert_array_equal(compiled(u), function(u))
    assert str(u.size) not in compiled.explain(u).graphs["scheduled"]


def test_the_turns_of_a_loop_share_their_kernel(emitter):
    def recur(x):
        for i in range(1, len(x)):
            x[i] += x[i - 1][::-1]

    assert len(explain(recur, emitter, (50, 2000)).kernels) == 1


def test_buffers_are_reused_by_lifetime(emitter):
    def chain(x, w):
        for _ in range(10):
            x = np.tanh(x @ w)
        return x

    assert explain(chain, emitter, (256, 64), (64, 64)).peak_bytes <= 2 * 256 * 64 * 4


def test_explain_says_why_a_value_is_stored(emitter):
    found = explain(lambda x, w: x * np.exp(w), emitter, (1000, 500), 500)
    assert "computed 1000 times" in found.graphs["scheduled"]


def test_a_long_chain_is_cut_into_kernels(emitter):
    def chain(x):
        for i in range(400):
            x = np.abs(x - i % 7)
        return x

    same(chain, (numbers(20),), backend=emitter)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_stencils_alternate_buffers(steps, emitter):
    def relax(u):
        v = u.copy()
        for _ in range(steps):
            u[1:-1, 2:] = u[:-2, 2:] + u[2:, :-2]
            v[0] += 1
            v[1:] = v[:-1] * 2
            v[:, :-1] -= v[:, 1:]
        return v

    same(relax, (numbers(70, 80),), (np.asfortranarray(numbers(70, 80)),), backend=emitter)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((200_001,), None),
        ((3, 80_003), 1),
        ((1030, 130), 0),
        ((3, 300, 101), (0, 1)),
        ((5, 7, 3001), None),
    ],
)
def test_long_reductions_are_split(shape, axis, emitter):
    x = numbers(*shape)
    flat = axis if not isinstance(axis, tuple) else 1

    def reduce(x):
        return x.sum(axis), x.min(axis), (x > 2).any(axis), x.argmax(flat), x.argmin(flat)

    with_nan = x.copy()
    with_nan.flat[[x.size // 2, -1]] = np.nan
    same(reduce, (x,), (with_nan,), backend=emitter)
    variance = rc.compile(lambda x: x.var(axis), backend=emitter)
    assert "pieces of a long reduction" in variance.explain(x).graphs["scheduled"]
    offset = (x / 16 + 10_000).astype(np.float32)
    np.testing.assert_allclose(variance(offset), offset.astype(np.float64).var(axis), rtol=1e-6)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_casts_to_halves_round_as_numpy_does_next_to_a_tie(half, emitter):
    ties = 1 + np.arange(1, 64, 2) * float(ml_dtypes.finfo(half).eps) / 2
    floats = np.concatenate([ties - 2.0**-40, ties, ties + 2.0**-40])
    integers = (ties * 2**60).astype(np.int64)[:, None] + [-1, 0, 1]
    same(
        lambda *xs: [x.astype(half) for x in xs],
        (floats, -floats, integers, -integers),
        backend=emitter,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize("n", [4, 8, 16])
def test_small_transposes_that_fill_whole_vectors(n, dtype, emitter):
    def function(a):
        a += a.T
        return (a * a.T)[::-1].copy()

    same(function, (numbers(n, n, dtype=dtype),), backend=emitter)


def test_a_float_product_overflows_only_where_numpys_does(emitter):
    rising = np.arange(300, dtype=np.float32)
    swinging = np.tile(np.float32([2.0**40, 2.0**-40]), (3, 50))[:, :-2]
    same(lambda x: (x.prod(), x.cumprod(), x.prod(-1)), (rising,), (swinging,), backend=emitter)


def test_a_long_variance_that_overflows_is_infinite(emitter):
    x = numbers(200_001, dtype=np.float32)
    x[1000:1100] = 1e37
    same(lambda x: x.var(), (x,), backend=emitter)


def test_many_reshapes_of_transposes_stay_cheap(emitter):
    def shuffle(x):
        y = x
        for _ in range(40):
            x, y = x.reshape(3, 7).T.reshape(-1) * 2, y.reshape(3, 7).T.reshape(-1)
        return x, y

    same(shuffle, (numbers(21),), backend=emitter)


def test_a_long_matrix_product_is_about_as_accurate_as_numpys(emitter):
    a = np.random.default_rng(0).random((40_000, 40), np.float32)
    product = rc.compile(lambda a: a.T @ a, backend=emitter)(a)
    np.testing.assert_allclose(product, a.T.astype(float) @ a.astype(float), rtol=1.5e-6)


@pytest.mark.parametrize("ufunc", [np.multiply, np.maximum, np.minimum])
def test_updates_of_one_crowded_element(ufunc, emitter):
    values = np.tile([2.0**-600, 2.0**600, 2.0**600, 2.0**-600], 30)
    same(
        lambda a, i, v: ufunc.at(a, i, v), (np.ones(2), np.zeros(120, int), values), backend=emitter
    )


@pytest.mark.parametrize("dtype", [bool, np.float16])
def test_a_copy_outlives_a_scatter_that_is_done_in_a_wider_dtype(dtype, emitter):
    def function(a, i):
        saved = a.copy()
        np.add.at(a, i, np.ones(2, dtype))
        return saved, a[i]

    same(function, (np.zeros(5, dtype), np.array([1, 1])), backend=emitter)


def test_a_small_temporary_does_not_split_the_room_of_large_ones(emitter):
    def widening(x, a, b, c, d):
        return x @ a @ b @ c @ d

    found = explain(widening, emitter, (256, 8), (8, 32), (32, 16), (16, 64), (64, 8))
    assert found.peak_bytes == 256 * (16 + 64) * 4


@pytest.mark.parametrize("rows", [512, 1024])
def test_a_share_of_the_rows_may_be_as_long_as_a_row(rows):
    same(np.matmul, (numbers(rows, 256), numbers(256)), backend="c")


def test_a_product_is_not_repeated_inside_a_norm_of_it(emitter):
    def centred(w, x):
        y = w @ x
        return y - y.mean()

    scheduled = explain(centred, emitter, (768, 3072), (3072,)).graphs["scheduled"]
    assert scheduled.count("in range(3072)") == 1 and "for all" in scheduled


def test_a_kernel_gets_no_pointer_outside_its_array(emitter):
    """The tail of a flattened view is indexed from its end, which lies before a reversed array."""
    compiled = rc.compile(lambda x: x.flatten()[-5:] + 1, backend=emitter, dynamic=True)
    x = np.arange(60.0).reshape(4, 5, 3)[::-1]
    assert compiled(x).tolist() == [11, 12, 13, 14, 15]
    launches = str(compiled.explain(x)).split("== scheduled ==")[1].split("\n==")[0]
    assert "(x, " in launches and "(x + " not in launches
