"""A compiled function among other libraries: their arrays, their functions, and their callers."""

import decimal
import functools
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from comparing import numbers, refusal

import refcomp as rc


def centred(x):
    x = np.asarray(x)
    return x - x.mean(0)


def read_only(x, folder):
    x.flags.writeable = False
    return x


def mapped(x, folder, mode="r"):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mode)


def library(name):
    return pytest.importorskip(name)


KINDS = {
    "lists": lambda x, _: x.tolist(),
    "NumPy scalars": lambda x, _: [list(row) for row in x],
    "a memory map": mapped,
    "read-only": read_only,
    "Fortran": lambda x, _: np.asfortranarray(x),
    "a column": lambda x, _: library("pandas").DataFrame(x)[1],
    "a frame": lambda x, _: library("pandas").DataFrame(x),
    "torch": lambda x, _: library("torch").from_numpy(x).T,
    "JAX": lambda x, _: library("jax").numpy.asarray(x.astype(np.float32)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_arguments(kind, backend, tmp_path):
    compiled = rc.compile(centred, backend=backend)
    for seed in range(2):
        given = KINDS[kind](numbers(4, 2, seed=seed), tmp_path)
        np.testing.assert_array_equal(compiled(given), centred(given), strict=True)
    assert compiled.stats.compiles == 1


def test_writes_reach_a_file_and_a_tensor(tmp_path):
    @rc.compile(backend="numpy")
    def double(x):
        x *= 2

    double(mapped(np.arange(3.0), tmp_path, "r+"))
    assert np.load(tmp_path / "x.npy").tolist() == [0, 2, 4]
    with pytest.raises(ValueError, match="read-only"):
        double(mapped(np.arange(3.0), tmp_path))
    double(tensor := library("torch").arange(3.0))
    assert tensor.tolist() == [0, 2, 4]
    with pytest.raises(rc.RefcompError, match="x is a Tensor that NumPy cannot read.*detach"):
        double(tensor.requires_grad_())


def test_the_columns_of_a_frame():
    def f(table):
        return table["a"].to_numpy() * table.b.values + table["b"].to_numpy(np.float32)

    compiled = rc.compile(f, backend="numpy")
    for n in (2, 3, 4):
        table = library("pandas").DataFrame({"a": np.arange(n), "b": numbers(n)})
        np.testing.assert_array_equal(compiled(table), f(table), strict=True)


@pytest.mark.parametrize("function", [np.sum, lambda x: x.mean(), lambda x: 2 * x, lambda x: x[0]])
def test_what_pandas_would_do_its_own_way_is_refused(function):
    column = library("pandas").Series([1.0, np.nan], [1, 0])
    assert "x is a pandas Series" in str(refusal(lambda x: function(x), column))


def test_the_other_byte_order_is_named():
    assert "native byte order" in str(refusal(centred, np.ones(3, ">f8")))


def rosenbrock(x):
    return np.sum(100 * np.diff(x) ** 2 + (1 - x[:-1]) ** 2)


def test_as_an_objective_of_scipy():
    minimize, f = library("scipy.optimize").minimize, rc.compile(rosenbrock)
    found = minimize(f, np.zeros(5), jac=rc.grad(f))
    assert found.success and f.stats.compiles <= 2
    np.testing.assert_allclose(found.x, 1, atol=1e-5)
    found = minimize(rc.value_and_grad(f), np.zeros(5), jac=True, method="L-BFGS-B")
    np.testing.assert_allclose(found.x, 1, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_under_multiprocessing(method, run_python, tmp_path):
    pytest.importorskip("cffi")
    (script := tmp_path / "pooled.py").write_text(f"""
import multiprocessing, numpy as np, refcomp as rc

@rc.compile
def energy(x):
    return (x * x).sum()

if __name__ == "__main__":
    energy(np.ones(10**6))  # so that the parent has threads
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(*pool.map(energy, [np.full(10**6, k + 0.0) for k in range(3)]))
        print(*pool.map(rc.grad(energy), [np.ones(1)]))
""")
    code = f"import subprocess, sys; subprocess.run([sys.executable, {str(script)!r}], check=True)"
    assert run_python(code) == "0.0 1000000.0 4000000.0\n[2.]\n"


@pytest.mark.parametrize("module", ["einops", "einops.array_api"])
def test_einops(module, backend):
    einops = library(module)

    def f(x):
        heads = einops.rearrange(x, "b n (h d) -> b h n d", h=2)
        peaks = einops.reduce(heads, "b h ... -> h b", "max")
        packed, shapes = einops.pack([x, x[:, 0]], "b * d")
        return einops.repeat(peaks, "h b -> (h 2) b"), einops.unpack(packed * 2, shapes, "b * d")[1]

    compiled = rc.compile(f, backend=backend)
    for n in (3, 3, 5, 6):
        for found, wanted in zip(compiled(x := numbers(2, n, 8)), f(x), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
    assert compiled.stats.compiles <= 4


def test_code_for_the_array_api(backend):
    def f(x):
        xp = x.__array_namespace__(api_version="2023.12")
        weights = xp.astype(xp.arange(x.shape[-1], device=x.device), x.dtype)
        y = (
            xp.where(xp.isfinite(x), x, xp.finfo(x.dtype).eps)
            if xp.isdtype(x.dtype, "real floating")
            else x
        )
        both = xp.concat([y, xp.permute_dims(y.mT, (1, 0))], axis=0)
        return xp.linalg.vecdot(xp.cumulative_sum(both, axis=1), weights)

    x = numbers(3, 4)
    np.testing.assert_array_equal(rc.compile(f, backend=backend)(x), f(x), strict=True)


def test_decimals_and_fractions():
    def f(x, length):
        n = int(Decimal(length).quantize(Decimal("1"), rounding=decimal.ROUND_HALF_UP))
        return x[:n] * float(Fraction(n, 4) + 1) + float(Decimal(1) / 3)

    compiled, x = rc.compile(f, backend="numpy"), numbers(9)
    for length, digits in [(2.5, 9), (3.5, 9), (3.5, 2)]:
        with decimal.localcontext(prec=digits):
            np.testing.assert_array_equal(compiled(x, length), f(x, length))
    assert "Fraction" in str(refusal(lambda x: Fraction(1, 2) * x, x))


@pytest.mark.parametrize("change", [lambda w, state: w.fill(2), lambda w, state: state.update(k=2)])
def test_a_cached_function_is_not_given_stale_state(change):
    w, state = np.ones(3), {"k": 1}

    @functools.cache
    def total():
        return w.sum() * state["k"]

    def f(x):
        change(w, state)
        return total() * x

    assert "total is cached" in str(refusal(f, numbers(3)))
    assert total.cache_info().currsize == 0
