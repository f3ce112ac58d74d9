"""On a GPU: large programs against the card's limits, solver loops, and the time to a first result.

The contenders take turns, and each sample is of calls back to back, with one wait at the end.
"""

import functools
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import pytest
from gpu_programs import BF16, F32, LARGE

import refcomp as rc

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

ROUNDS, SAMPLE_SECONDS, TURNS = 5, 0.01, 1000
# On the norm of the difference, over that of the result.
TOLERANCES = {F32: 2e-5, BF16: 1e-2}


@pytest.fixture(autouse=True)
def on_a_gpu(pytestconfig):
    if pytestconfig.getoption("device") != "cuda":
        pytest.skip("needs --device cuda")
    set_up()


def set_up():
    torch.compiler.reset()
    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_default_matmul_precision", "highest")


def seconds(run, calls):
    start = time.perf_counter()
    for _ in range(calls):
        result = run()
    jax.block_until_ready(result)
    torch.cuda.synchronize()  # the whole context, so refcomp's stream too
    return (time.perf_counter() - start) / calls


def medians(runs):
    calls = {
        name: min(int(SAMPLE_SECONDS / seconds(run, 3)) + 2, 500) for name, run in runs.items()
    }
    samples = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(0.02)  # so that none inherits another's throttling
            seconds(run, 1)
            samples[name].append(seconds(run, calls[name]))
    return {name: statistics.median(each) for name, each in samples.items()}


def random(shape, dtype):
    return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype.name))


def checked_runs(functions, tensors, wanted, tolerance):
    """Each contender's call on the same memory, once it is seen to give what is wanted."""
    arguments = {
        "refcomp": rc.to_device(tensors, "cuda"),
        "torch.compile": tensors,
        "jax.jit": [jax.numpy.from_dlpack(x) for x in tensors],
    }
    runs = {name: functools.partial(f, *arguments[name]) for name, f in functions.items()}
    for name, run in runs.items():
        for _ in range(3):
            found = torch.from_dlpack(run())
        assert (found.shape, found.dtype) == (wanted.shape, tensors[0].dtype), name
        assert (found.float() - wanted).norm() <= tolerance * wanted.norm(), name
    return runs


@functools.cache
def limits():
    """Bytes a second in a large copy, and multiplications a second in cuBLAS's large products."""
    x, y = torch.empty(2**28, device="cuda"), random(2**28, F32)
    rates = {"memory": 2 * x.nbytes / medians({"": lambda: x.copy_(y)})[""]}
    for dtype, size in ((BF16, 8192), (F32, 4096)):
        a, b = (random((size, size), dtype) for _ in range(2))
        rates[dtype] = size**3 / medians({"": functools.partial(torch.mm, a, b)})[""]
    return rates


def large_runs(program):
    tensors = [random(shape, program.dtype) for shape in program.shapes]
    functions = {
        "refcomp": rc.compile(functools.partial(program.function, np)),
        "torch.compile": torch.compile(
            lambda *x: program.function(torch, *x), fullgraph=True, dynamic=False
        ),
        "jax.jit": jax.jit(functools.partial(program.function, jax.numpy)),
    }
    wanted = program.function(torch, *(x.float() for x in tensors))
    nbytes = sum(x.numel() for x in (*tensors, wanted)) * program.dtype.itemsize
    return checked_runs(functions, tensors, wanted, TOLERANCES[program.dtype]), nbytes


@pytest.mark.parametrize("name", LARGE)
def test_large(record_pair, name):
    program = LARGE[name]
    runs, nbytes = large_runs(program)
    least = max(nbytes / limits()["memory"], program.multiplications / limits()[program.dtype])
    for contender, each in {**medians(runs), "the limit": least}.items():
        record_pair(name, contender, each)


# Each solver gives a loop's test and body, and its first carries, of which the first counts turns.
# None converges within its turns.


def jacobi(xp, a, b):
    def body(k, x, error):
        residual = b - a @ x
        return k + 1, x + 0.002 * residual, xp.amax(abs(residual))

    return lambda k, x, error: (k < TURNS) & (error > 1e-6), body, (b * 0, xp.amax(abs(b)))


def counted(xp, a, b):
    return lambda k, x: k < TURNS, lambda k, x: (k + 1, x + 0.002 * (b - a @ x)), (b * 0,)


def newton(xp, a, b):
    def body(k, x):
        return k + 1, x - 0.002 * (x * x * x - b * b) / (3 * x * x)

    return lambda k, x: (k < TURNS) & (xp.amax(abs(x * x * x - b * b)) > 1e-6), body, (b * b + 1,)


SOLVERS = {"Jacobi, with a tolerance": jacobi, "Jacobi, counted": counted, "Newton": newton}


def solver_runs(solver):
    def solving(xp, loop, zero):
        def solve(a, b):
            test, body, carries = solver(xp, a, b)
            return loop(test, body, (zero(), *carries))[1]

        return solve

    def jax_loop(test, body, carries):
        return jax.lax.while_loop(lambda x: test(*x), lambda x: body(*x), carries)

    a, b = random((256, 256), F32) / 64 + torch.eye(256, device="cuda"), random(256, F32)
    in_numpy = solving(np, rc.while_loop, lambda: 0)
    in_torch = solving(
        torch, torch.while_loop, lambda: torch.zeros((), dtype=torch.int64, device="cuda")
    )
    functions = {
        "refcomp": rc.compile(in_numpy),
        "torch.compile": torch.compile(in_torch, fullgraph=True, dynamic=False),
        "jax.jit": jax.jit(solving(jax.numpy, jax_loop, lambda: 0)),
    }
    wanted = torch.from_numpy(in_numpy(*rc.to_numpy([a, b]))).cuda()
    return checked_runs(functions, [a, b], wanted, TOLERANCES[F32])


@pytest.mark.parametrize("name", SOLVERS)
def test_solver(record_pair, name):
    for contender, each in medians(solver_runs(SOLVERS[name])).items():
        record_pair(name, contender, each)


STARTS = {
    "refcomp": ("import numpy as xp, refcomp as rc", "rc.compile", "rc.to_device(x, 'cuda')"),
    "torch.compile": ("import torch, torch as xp", "torch.compile", "torch.from_numpy(x).cuda()"),
    "jax.jit": ("import jax, jax.numpy as xp", "jax.jit", "jax.device_put(x)"),
}
SCRIPT = """
import numpy, time
{}
def function(x):
    e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return xp.sum(e / xp.sum(e, axis=-1, keepdims=True))
x = numpy.ones((1024, 1024), numpy.float32)
print(float({}(function)({})), time.time())
"""


@pytest.mark.parametrize("contender", STARTS)
def test_start(record_pair, tmp_path, contender):
    """From the start of a process to its first result, with empty caches and then full ones."""
    (script := tmp_path / "start.py").write_text(SCRIPT.format(*STARTS[contender]))
    folders = ["REFCOMP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
    variables = {name: str(tmp_path / name) for name in folders}
    for caches in ("empty", "full"):
        start = time.time()
        output = subprocess.check_output([sys.executable, script], env=os.environ | variables)
        result, end = map(float, output.split())
        assert result == pytest.approx(1024)
        record_pair(f"first result, {caches} caches", contender, end - start)
