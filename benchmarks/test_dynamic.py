"""Symbolic sizes beside static ones, and loops beside the tools that users have for them."""

import itertools
import subprocess
import sys
import time

import numpy as np
import pytest
from contenders import waiting, with_module
from programs import PROGRAMS, Data

import refcomp as rc

SIZED = [p for p in PROGRAMS if p.name in ("activation_chain", "softmax", "layer_norm")]


@pytest.fixture
def timed(benchmark, record_pair):
    def run(row, contender, call):
        benchmark.group = row
        result = benchmark(call)
        if benchmark.stats:
            record_pair(row, contender, benchmark.stats["median"])
        return result

    return run


@pytest.mark.parametrize("contender", ["refcomp", "static sizes"])
@pytest.mark.parametrize("program", SIZED, ids=lambda program: program.name)
def test_symbolic_sizes(timed, pytestconfig, program, contender):
    device, inputs = pytestconfig.getoption("device"), program.inputs(Data(1))
    compiled = rc.compile(with_module(program.function, np), dynamic=contender == "refcomp")
    if contender == "refcomp":  # the first sizes must not matter
        compiled(*rc.to_device([x[:3, :5].copy() if x.ndim > 1 else x[:5] for x in inputs], device))
    call = waiting(compiled, rc.to_device(inputs, device), device, rc.synchronize)
    result = timed(f"dynamic {program.name}", contender, call)
    np.testing.assert_allclose(rc.to_numpy(result), program.function(np, *inputs), atol=1e-4)
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize("columns", [3, 10, 24, 32, 64, 128, 500])
@pytest.mark.parametrize("program", SIZED, ids=lambda program: program.name)
def test_short_symbolic_rows(record_pair, program, columns):
    """A million elements. The two take turns, since the machine drifts by more than they differ."""
    random = np.random.default_rng(0)
    shapes = [(10**6 // columns, columns)[-x.ndim :] for x in program.inputs(Data(1))]
    inputs = [random.standard_normal(shape, np.float32) for shape in shapes]
    function = with_module(program.function, np)
    compiled = {"refcomp": rc.compile(function, dynamic=True), "static sizes": rc.compile(function)}
    times = {name: [] for name in compiled}
    for _, name in itertools.product(range(100), compiled):
        start = time.perf_counter()
        compiled[name](*inputs)
        times[name].append(time.perf_counter() - start)
    for name, each in compiled.items():
        np.testing.assert_allclose(each(*inputs), function(*inputs), atol=1e-4)
        record_pair(f"dynamic {program.name}, rows of {columns}", name, np.median(times[name]))


def edit_distance(a, b):
    d = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    d[:, 0] = np.arange(len(a) + 1)
    d[0, :] = np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + cost)
    return d[-1, -1]


def forward_substitution(lower, b):
    x = np.zeros(len(b))
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def heat(u):
    u = u.copy()
    for _ in range(1000):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def insertion_sort(x):
    x = x.copy()
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key
    return x


def loop_inputs(function):
    random = np.random.default_rng(0)
    return {
        edit_distance: lambda: list(random.integers(0, 4, (2, 2000))),
        forward_substitution: lambda: [
            random.random((3000, 3000)) + 3000 * np.eye(3000),
            random.random(3000),
        ],
        heat: lambda: [random.random((200, 200))],
        insertion_sort: lambda: [random.random(5000)],
    }[function]()


LOOPS = [edit_distance, forward_substitution, heat, insertion_sort]


@pytest.mark.parametrize(
    ("function", "contender"), list(itertools.product(LOOPS, ["refcomp", "Numba"]))
)
def test_loops(timed, function, contender):
    compiler = rc.compile if contender == "refcomp" else pytest.importorskip("numba").njit
    compiled, inputs = compiler(function), loop_inputs(function)
    np.testing.assert_allclose(compiled(*inputs), function(*inputs), rtol=1e-9)
    timed(function.__name__, contender, lambda: compiled(*inputs))


FIRST_CALL = """
import time, numpy as np, test_dynamic as programs
from {module} import {compiler} as compiler
compiler(lambda x: x + 1)(np.ones(3))
function = programs.{name}
inputs, compiled = programs.loop_inputs(function), compiler(function)
times = []
for _ in range(2):
    start = time.perf_counter()
    compiled(*inputs)
    times.append(time.perf_counter() - start)
print(times[0] - times[1])
"""


@pytest.mark.parametrize(
    ("function", "contender"), list(itertools.product(LOOPS, ["refcomp", "Numba"]))
)
def test_compile_time(record_pair, monkeypatch, tmp_path, request, function, contender):
    """In a new process with an empty cache, after a first compilation has started the compiler."""
    module, compiler = ("refcomp", "compile") if contender == "refcomp" else ("numba", "njit")
    pytest.importorskip(module)
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    script = FIRST_CALL.format(module=module, compiler=compiler, name=function.__name__)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=request.path.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    record_pair(f"compiling {function.__name__}", contender, float(done.stdout))


def recurrence(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def escape_times(xp, while_loop, real, imaginary):
    def is_inside(x, y):
        return x * x + y * y <= 4

    def step(turn, x, y, count):
        inside = is_inside(x, y)
        new = x * x - y * y + real, 2 * x * y + imaginary, count + 1
        return turn + 1, *(xp.where(inside, *pair) for pair in zip(new, (x, y, count)))

    start = 0, xp.zeros_like(real), xp.zeros_like(real), xp.zeros_like(real, dtype="int32")
    return while_loop(lambda turn, x, y, _: (turn < 100) & is_inside(x, y).any(), step, start)[3]


@pytest.mark.parametrize("contender", ["refcomp", "JAX"])
@pytest.mark.parametrize("name", ["associative_scan", "while_loop"])
def test_higher_order_ops(timed, pytestconfig, name, contender):
    def program(xp, ops, while_loop):
        if name == "while_loop":
            return lambda *grid: escape_times(xp, while_loop, *grid)
        return lambda *pair: ops.associative_scan(recurrence, pair, axis=1)[1]

    device, data = pytestconfig.getoption("device"), Data(1)
    inputs = [np.tanh(data.batch(256, 16_384)), data.batch(256, 16_384)]
    if name == "while_loop":
        inputs = np.meshgrid(*[np.linspace(-2, 1, 600, dtype=np.float32)] * 2)
    ours = program(np, rc, rc.while_loop)
    if contender == "refcomp":
        call = waiting(rc.compile(ours), rc.to_device(list(inputs), device), device, rc.synchronize)
        result = rc.to_numpy(timed(name, contender, call))
    else:
        jax = pytest.importorskip("jax")

        def while_loop(test, step, start):
            return jax.lax.while_loop(lambda state: test(*state), lambda state: step(*state), start)

        compiled = jax.jit(program(jax.numpy, jax.lax, while_loop))
        arguments = jax.device_put(list(inputs), jax.devices(device)[0])
        result = timed(name, contender, lambda: compiled(*arguments).block_until_ready())
    # JAX contracts products and sums, which moves a few points across the boundary of the set.
    is_close = np.isclose(np.asarray(result), ours(*inputs), atol=1e-4)
    assert is_close.mean() > (0.99 if (name, contender) == ("while_loop", "JAX") else 1 - 1e-9)
