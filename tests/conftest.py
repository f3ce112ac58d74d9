"""A private cache for the run, the `gpu` and `xpu` markers, and the `backend` fixture."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

DEPENDENCIES = {"numpy": "numpy", "c": "cffi", "triton": "triton"}
# The tests whose `machine` may be an XPU. The others expect CUDA's arrays, kernels or target.
FOR_AN_XPU = re.compile(
    r"test_(calls|host_program|kernels|symbolic)\.py::"
    r"(?!.*(descriptors|keeps_its_error|a_series|keeps_its_order))"
)


@functools.cache
def has_gpu():
    if importlib.util.find_spec("cuda") is None:
        return False
    # In a child, so that tests which fork do not inherit a started driver. It asks the driver and
    # not refcomp, so that a fault of ours fails the GPU tests and does not skip them.
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


@functools.cache
def has_xpu():
    """By the packages alone, since the extra brings a device with it."""
    return any(importlib.metadata.distributions(name="triton-xpu"))


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")
    config.addinivalue_line("markers", "xpu: needs the xpu extra, and is skipped without it")
    if not os.environ.get("REFCOMP_CACHE_DIR"):
        folder = os.environ["REFCOMP_CACHE_DIR"] = tempfile.mkdtemp(prefix="refcomp-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if not has_gpu() and not has_xpu():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    elif has_gpu() and importlib.util.find_spec("triton"):
        # Imported first under TRITON_INTERPRET, its library could not compile a user's kernel.
        importlib.import_module("triton.language")
    # JAX would otherwise take three quarters of the GPU's memory when it starts.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("xpu") and not has_xpu():
        pytest.skip("needs the xpu extra")


@pytest.fixture
def without_gpu():
    if has_gpu():
        pytest.skip("there is a GPU")


class Patch(pytest.MonkeyPatch):
    """The key of a program covers the compiler's files. It cannot know what a test has replaced."""

    def setattr(self, *args, **kwargs):
        self.setenv("REFCOMP_CACHE_OFF", "programs")
        super().setattr(*args, **kwargs)

    def setitem(self, table, name, value):
        if table is not os.environ:
            self.setenv("REFCOMP_CACHE_OFF", "programs")
        super().setitem(table, name, value)


@pytest.fixture
def monkeypatch(request):
    with (pytest.MonkeyPatch if request.path.parent.name == "cache" else Patch).context() as patch:
        yield patch


@pytest.fixture(params=list(DEPENDENCIES))
def backend(request):
    """The name of each backend whose dependency is installed."""
    dependency = DEPENDENCIES[request.param]
    if importlib.util.find_spec(dependency) is None:
        pytest.skip(f"needs {dependency}")
    return request.param


@pytest.fixture(
    params=[
        "interpreter",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("xpu", marks=pytest.mark.xpu),
    ]
)
def machine(request, monkeypatch):
    """Each machine that can run Triton kernels here."""
    pytest.importorskip("triton")
    if has_xpu() and request.param != "xpu":
        pytest.skip("needs the cuda extra's Triton")
    if request.param == "xpu" and not FOR_AN_XPU.search(request.node.nodeid):
        pytest.skip("is about CUDA")
    from emitters.triton import machines

    monkeypatch.setenv("TRITON_INTERPRET", "1" if request.param == "interpreter" else "0")
    return machines.current()


@pytest.fixture
def run_python(tmp_path):
    """Run a script in a fresh process, with more environment variables, and give its output."""

    def run(script, **environment):
        path = tmp_path / "script.py"
        path.write_text(script)
        search = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search))}
        done = subprocess.run(
            [sys.executable, path], env=variables | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "Exception ignored" not in done.stderr, done.stderr
        return done.stdout

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make a module's source a package with an emitter, and give the emitter's name.

    The module can import the tutorial's, `refcomp_scalar_c`.
    """

    def installed(source, attribute="", name=None):
        module = f"emitter_{uuid.uuid4().hex}"
        (metadata := tmp_path / module / f"{module}-1.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        entry = f"[refcomp.emitters]\n{name or module} = {module}{attribute}\n"
        (metadata / "entry_points.txt").write_text(entry)
        (metadata.parent / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(metadata.parent)
        return name or module

    return installed
