"""Functions from a REPL, a notebook or a file that has since been edited."""

import importlib.util
import linecache
import subprocess
import sys

import numpy as np
import pytest
from comparing import numbers, refusal, same

import refcomp as rc
from refcomp.capture.syntax import find_definition

X = numbers(6)


def typed(text):
    """The names that `text` defines, with no source to be found, as in a plain REPL."""
    names = {"np": np}
    exec(compile(text, "<stdin>", "exec"), names)
    return names


PROGRAM = """
from numpy import zeros
SCALE = 2.0
def pad(x, width=1):
    import numpy as xp
    out = zeros(len(x) + 2 * width, dtype=xp.float32)
    out[width:-width] = x
    return out
def make(offset):
    def f(x, extra=None):
        with np.errstate(all="ignore"):
            for i in range(2):
                x[i] += i + offset
        if extra is None and isinstance(x, np.ndarray) and x.dtype == np.float64:
            return [pad(x * SCALE).astype(np.int32) * k for k in (1, 2)], np.float32(x[0])
        raise ValueError
    return f
f = make(0.5)
"""


def test_a_function_without_source_works(backend):
    same(typed(PROGRAM)["f"], (X,), (X + 1,), (X, 1), backend=backend)


def test_a_function_without_source_is_guarded():
    names = typed(PROGRAM)
    compiled = rc.compile(names["f"], backend="numpy")
    compiled(X.copy())
    names.update(SCALE=8, pad=lambda x: x)
    np.testing.assert_array_equal(compiled(X.copy())[0], names["f"](X.copy())[0])


@pytest.mark.parametrize(
    "line",
    [
        "global count; count = 1",
        "x += 1 if x[0] > 0 else 2",
        "input(x)",
        "x += x.dtype.type is np.float64",
    ],
)
def test_without_source_a_refusal_still_comes_before_any_change(line):
    names = typed(f"log = []\ndef f(x):\n    x += 1\n    log.append(x)\n    {line}\n")
    assert refusal(names["f"], X.copy()).location.file == "<stdin>"
    assert names["log"] == [] and "count" not in names


@pytest.mark.parametrize("how", ["-c", "-"])
def test_python_dash_c_and_standard_input(how):
    text = "import numpy as np, refcomp as rc\n"
    text += "print(rc.compile(lambda x: x + np.arange(3), backend='numpy')(np.ones(3)))"
    command = [sys.executable, how, *([text] if how == "-c" else [])]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.stdout == "[1. 2. 3.]\n", done.stderr


def test_an_edited_file_does_not_change_the_running_function(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f(x):\n    return x + 1\n")
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("m", path)
    )
    spec.loader.exec_module(module)
    assert find_definition(module.f)
    path.write_text("def f(x):\n    return x - 1000\n")
    linecache.checkcache()
    assert find_definition(module.f) is None
    same(module.f, (X,))


def test_the_source_of_a_function_whose_asserts_pytest_rewrote_is_found():
    def function(x):
        assert x.ndim == 1, "one axis"
        return np.abs(x)

    assert find_definition(function)
    same(function, (X,), (X.reshape(2, 3),))


def test_a_notebooks_cells_are_read_as_source(run_python):
    pytest.importorskip("IPython")
    cell = "import numpy as np, refcomp as rc\n%time 1\n@rc.compile(backend='numpy')\ndef f(x):\n"
    cell += "    try:\n        return np.abs(x) + {}\n    finally:\n        pass\n"
    output = run_python(
        "from IPython.core.interactiveshell import InteractiveShell\n"
        "shell = InteractiveShell.instance()\n"
        "for number in (1, 2):\n"
        f"    shell.run_cell({cell!r}.format(number), store_history=True).raise_error()\n"
        "    shell.run_cell('print(f(-np.ones(2)))').raise_error()\n",
        IPYTHONDIR=str(rc.runtime.cache.folder() / "ipython"),
    )
    assert "[2. 2.]" in output and "[3. 3.]" in output
