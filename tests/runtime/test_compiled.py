"""The compiled function as a Python object: options, statistics, explain, pickling, threads."""

import concurrent.futures
import html
import inspect
import pickle
import traceback

import numpy as np
import pytest
from comparing import numbers, refusal

import refcomp as rc

X = numbers(6)


@rc.compile(backend="numpy")
def scaled(x: np.ndarray, by: float = 2.0) -> np.ndarray:
    """Scale."""
    return x * by


class Holder:
    weight = 3.0

    @rc.compile(backend="numpy")
    def apply(self, x):
        return scaled(x, self.weight)


def test_name_signature_and_docstring_are_kept():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Scale.")
    assert list(inspect.signature(scaled).parameters) == ["x", "by"]


def test_methods_nest_and_explain():
    holder = Holder()
    np.testing.assert_array_equal(holder.apply(X), X * 3)
    assert "multiply" in holder.apply.explain(X).graphs["simplified"]
    outer = rc.compile(lambda x: holder.apply(x) + Holder().apply(x), backend="numpy")
    np.testing.assert_array_equal(outer(X), X * 6)


@pytest.mark.parametrize(
    "function", [scaled, Holder().apply, rc.compile(np.square, backend="numpy")]
)
def test_pickles(function):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(function))(X), function(X))


def test_explain_compiles_without_running(backend, tmp_path):
    def function(x, table):
        x += table["</pre>*/\n\\"]

    x, compiled = X.copy(), rc.compile(function, backend=backend)
    found = compiled.explain(x, {"</pre>*/\n\\": X})
    np.testing.assert_array_equal(x, X)
    assert list(found.graphs)[:3] == ["captured", "functional", "simplified"]
    assert "x.shape == (6,)" in found.guards and compiled.stats.compiles == 0
    assert all(k.name in k.source and k.source in found.source for k in found.kernels)
    assert found.source in str(found)
    found.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert html.escape(found.source) in page and page.count("</pre>") == page.count("<pre>")


def test_users_names_and_lines_stay_text(backend):
    def função(int, f32, lane, tl, i):  # */ ??/ """ \
        double = int * f32  # \
        exp_f64x4 = double + lane["*/ \n#error"] + tl + i
        return exp_f64x4.sum()

    arguments = X, X, {"*/ \n#error": X}, X, 2.0
    assert rc.compile(função, backend=backend)(*arguments) == função(*arguments)


def test_a_refusal_shows_few_of_the_compilers_frames():
    error = refusal(lambda x: np.array2string(x), X)
    assert len(traceback.extract_tb(error.__traceback__)) <= 6
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(rc.RefcompError, match="fortran"):
        rc.compile(backend="fortran")


def test_autotune_leaves_the_c_as_it_is():
    plain, tuned = (rc.compile(lambda x: x * 2, autotune=flag) for flag in (False, True))
    assert tuned.explain(np.ones(3)).source == plain.explain(np.ones(3)).source


def test_disable_runs_the_plain_function(monkeypatch):
    monkeypatch.setenv("REFCOMP_DISABLE", "1")
    np.testing.assert_array_equal(rc.compile(np.sort)(X), np.sort(X))


def test_threads_that_start_together_compile_once(backend):
    compiled = rc.compile(lambda x: (x - x.max())[::-1] + x.sum(), backend=backend)
    inputs = [numbers(3000, seed=seed) for seed in range(16)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(compiled, inputs)):
            np.testing.assert_array_equal(result, compiled.__wrapped__(x))
    assert compiled.stats.compiles == 1


def test_importing_loads_no_heavy_dependency(run_python):
    heavy = (
        "{'sympy', 'triton', 'cuda', 'cffi', '_cffi_backend', 'torch', 'scipy', 'emitters.triton'}"
    )
    assert run_python(f"import sys, refcomp; print(set(sys.modules) & {heavy})") == "set()\n"


def test_a_users_module_called_emitters_gets_a_clear_error(run_python, tmp_path):
    (tmp_path / "emitters.py").write_text("")
    script = (
        "import refcomp as rc\ntry: rc.compile(abs)(1.0)\nexcept rc.RefcompError as e: print(e)"
    )
    assert "Rename that module" in run_python(script)
