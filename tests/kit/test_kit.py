"""What the kit does for a back end, through the tutorial's with other declarations."""

import ctypes
import dataclasses
import re
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import refcomp_scalar_c as example
from comparing import numbers, refusal, same

import refcomp as rc
from conformance.dtypes import edge_values, wider
from conformance.tolerance import Tolerance, first_difference
from refcomp import kit
from refcomp.errors import UnsupportedError
from refcomp.kit.code import OPERATORS
from refcomp.kit.rules import RULES
from refcomp.passes.decompose import CORE
from refcomp.runtime.executor import HostMemory

ROOT = Path(__file__).parents[2]
BASIC = [np.sqrt, np.exp, np.log, np.power, np.sin, np.cos, np.arctan]
EXACT = [np.negative, np.absolute, np.copysign, np.maximum, np.minimum, np.fmod]
EXACT += [np.rint, np.floor, np.ceil, np.trunc]
ROUNDED = sorted(CORE["f"] - {*OPERATORS, *BASIC, *EXACT, np.ldexp}, key=str)


@pytest.fixture
def declare(install, monkeypatch):
    """Install the tutorial's back end with some arguments changed, and give its name."""

    def declared(**changes):
        given = {"dtypes": example.TYPES, "functions": BASIC, "preamble": example.PREAMBLE}
        emitter = kit.Backend(**given | {"write": example.write, "load": example.load} | changes)
        monkeypatch.setitem(sys.modules, "declared", types.SimpleNamespace(EMITTER=emitter))
        return install("from declared import EMITTER", ":EMITTER")

    return declared


def without(*names):
    return [dtype for dtype in example.TYPES if dtype.name not in names]


def samples(dtype, count):
    """Every edge against every other, and values near 1, near 0 and of any size."""
    random = np.random.default_rng(0)
    reach = random.choice([1, 3, 10, np.finfo(dtype).maxexp + 30], (2, 30_000))
    drawn = random.choice([-1, 1], reach.shape) * 2.0 ** (
        reach * random.uniform(-1, 1, reach.shape)
    )
    drawn[:, :3000] = 1 + drawn[:, :3000] / 1000
    edges = np.reshape(np.meshgrid(edge_values(dtype), edge_values(dtype)), (2, -1))
    return list(np.hstack([edges, drawn.astype(dtype)])[:count])


def test_every_core_function_has_a_rule_or_is_basic():
    assert set().union(*CORE.values()) - {*OPERATORS, *RULES} == set(BASIC) - {np.power}


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
@pytest.mark.parametrize(("ufuncs", "functions", "ulps"), [(EXACT, [], 0), (ROUNDED, BASIC, 4)])
def test_a_rule_is_as_close_as_it_says(declare, ufuncs, functions, ulps, dtype):
    def each(*operands):
        return [ufunc(*operands[: ufunc.nin]) for ufunc in ufuncs]

    with np.errstate(all="ignore"):
        operands = samples(dtype, 2)
        results = rc.compile(each, backend=declare(functions=functions))(*operands)
        expected, precise = each(*operands), each(*(x.astype(wider(dtype)) for x in operands))
    for ufunc, wanted, found, truth in zip(ufuncs, expected, results, precise, strict=True):
        tolerance = Tolerance(ulps, signed_zeros=ufunc not in (np.maximum, np.minimum))
        assert first_difference(wanted, found, tolerance, truth) is None, ufunc


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
def test_powers_of_two_are_exact(declare, dtype):
    def function(x, n, whole):
        return np.ldexp(x[:, None], n), np.exp2(whole), np.log2(np.exp2(whole))

    n = np.arange(-2200, 2200, dtype=np.int32)
    with np.errstate(all="ignore"):
        x = samples(dtype, 1)[0][::300]
        powers = np.ldexp(dtype.type(1), n)  # NumPy's own exp2 is not exact on every CPU
        exponents = np.where(np.isin(powers, [0, np.inf]), np.log2(powers), n)
        expected = np.ldexp(x[:, None], n), powers, exponents
    found = rc.compile(function, backend=declare())(x, n, n.astype(dtype))
    for ours, right in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, right)


def test_euclid_is_given_enough_steps(declare):
    fibonacci = [1, 1]
    while sum(fibonacci[-2:]) < 2**64:
        fibonacci.append(sum(fibonacci[-2:]))
    arrays = [np.array([n for n in fibonacci if n < 256**w], f"u{w}") for w in (1, 2, 4, 8)]
    same(lambda *xs: [np.gcd(x[:-1], x[1:]) for x in xs], arrays, backend=declare())


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_and_every_tie_between_two_is_converted(declare, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        ties = (every[:-1].astype(np.float64) / 2 + every[1:].astype(np.float64) / 2).astype("f4")
        near = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), ties * 9e4])
    same(lambda x, y: (x.astype(np.float32), y.astype(half)), (every, near), backend=declare())


def test_what_is_declared_is_called_and_not_rewritten(declare, monkeypatch):
    monkeypatch.setitem(example.FUNCTIONS, "floor", "floor")
    monkeypatch.setitem(example.TYPES, np.dtype("float16"), "_Float16")
    compiled = rc.compile(lambda x: np.floor(x), backend=declare(functions=[np.floor]))
    source = compiled.explain(numbers(9, dtype=np.float16)).kernels[0].source
    assert "floorf(" in source and "_Float16 *" in source and "BITCAST" not in source


def squashes(x):
    y = x + x
    return np.tanh(y)  # here


def widens(x):
    return x.astype(np.float64) * 3  # here


@pytest.mark.parametrize(
    ("function", "dtype", "declaration", "lack"),
    [
        (squashes, "float32", {"functions": []}, "np.exp, which np.tanh is made from"),
        (widens, "float32", {"dtypes": without("float64")}, "float64"),
        (widens, "int8", {"dtypes": without("int8")}, "int8"),
        (widens, "float16", {"dtypes": without("uint16")}, "float16"),
    ],
)
def test_what_cannot_be_made_is_unsupported(declare, function, dtype, declaration, lack):
    name = declare(**declaration)
    error = refusal(function, numbers(9, dtype=dtype), backend=name)
    assert isinstance(error, UnsupportedError)
    assert error.cause == f"The {name} back end cannot run this. It lacks {lack}."
    assert error.location.text.endswith("# here")


def test_float32_programs_need_no_float64(declare):
    def step(x, rate, small):
        return (x - rate * x + small).sum(0), x.mean(1), x.var(1)

    calls = [(numbers(n, 8, dtype=np.float32), n / 4, np.float16(n)) for n in (2, 3, 4)]
    same(step, *calls, backend=declare(dtypes=without("float64")))


def test_products_go_to_a_declared_routine(declare):
    seen = []

    def matmul(a, b, c, m, n, k):
        def matrix(address, *shape):
            memory = (ctypes.c_float * (shape[0] * shape[1])).from_address(address)
            return np.frombuffer(memory, np.float32).reshape(shape)

        seen.append((m, n, k))
        np.matmul(matrix(a, m, k), matrix(b, k, n), out=matrix(c, m, n))

    def function(x, y):
        return x @ y.mT, x[0, 0, 1:, ::2] @ y[0, :, ::2].T, x[0, 0].astype(float) @ y[0].T

    calls = [(numbers(2, 1, n, 6, dtype="f4"), numbers(3, 7, 6, dtype="f4")) for n in (4, 5, 9)]
    same(function, *calls, backend=declare(matmul={np.float32: matmul}))
    assert seen == [each for n in (4, 5, 9) for each in [*[(n, 7, 6)] * 6, (n - 1, 7, 3)]]


def test_a_machine_of_its_own_is_given_copies(declare):
    class Apart:
        def __init__(self):
            self.memory, self.copied = HostMemory(), 0
            self.allocate, self.copy_out = self.memory.allocate, self.memory.copy_out

        def copy_in(self, pointer, host_address, nbytes):
            self.copied += nbytes
            self.memory.copy_in(pointer, host_address, nbytes)

    same(
        lambda x: np.add(x, x[::-1], out=x), (numbers(9),), backend=declare(machine=(m := Apart()))
    )
    assert m.copied == 72


def test_parallel_loops_may_run_backwards(declare):
    def write(function):
        return example.write(dataclasses.replace(function, body=backwards(function.body)))

    def backwards(body):
        return tuple(flipped(x) if isinstance(x, kit.For) else x for x in body)

    def flipped(loop):
        if not loop.is_parallel:
            return dataclasses.replace(loop, body=backwards(loop.body))
        turn = kit.Variable(f"{loop.index.name}_turn", int64 := loop.index.dtype)
        last = kit.Call("subtract", (loop.count, kit.Number(1, int64)), int64)
        index = kit.Let(loop.index, kit.Call("subtract", (last, turn), int64))
        return kit.For(turn, loop.count, (index, *backwards(loop.body)))

    def function(x, rows):
        x[rows] = x[:3] * 2
        x[1:] += x[:-1]
        return x.cumsum(0), x.cumsum(1), x.argmax(1)

    arguments = numbers(6, 7), np.array([1, 4, 1])
    compiled = same(function, arguments, backend=declare(write=write))
    assert "_turn" in compiled.explain(*arguments).source


def test_sizes_loops_branches_and_gradients_come_free(declare):
    def function(x):
        while x.max() > 1:
            x = x / 2
        if x.sum() > 0:
            x = rc.associative_scan(lambda a, b: (a[0] + b[0], a[0] + b[1]), (x, x))[0]
        return x[x > 0][::2] * 1, rc.grad(lambda y: (y * y[::-1]).sum())(x)

    calls = [(numbers(n) + shift,) for n, shift in [(5, 2), (9, -2), (40, 1)]]
    assert same(function, *calls, backend=declare(), dynamic=True).stats.compiles == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_sum_does_not_drift(declare, dynamic):
    x = np.broadcast_to(np.float32(0.1), 40_000_000)
    total = rc.compile(lambda x: x.sum(), backend=declare(), dynamic=dynamic)(x)
    assert abs(total - x.sum(dtype=np.float64)) <= np.spacing(total)


def test_the_users_names_and_lines_stay_text(declare):
    def function(int, M_PI, é):
        double = int * M_PI  # */ #error \
        return double + é

    compiled = same(function, [numbers(3)] * 3, backend=declare())
    assert "double = int * M_PI" in compiled.explain(*[numbers(3)] * 3).source


def test_the_example_says_when_there_is_no_compiler(declare, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "no-such-compiler" in refusal(lambda x: x + 1, numbers(3), backend=declare()).cause


def test_the_tutorial_quotes_the_whole_example():
    page, folder = (ROOT / "docs/emitters.md").read_text(), ROOT / "examples/scalar_c"
    tutorial = page[page.index("## Tutorial") : page.index("## Reference")]

    def quoted(language):
        return "".join(re.findall(f"```{language}\n(.*?)```", tutorial, re.DOTALL))

    for language, file in ("python", "refcomp_scalar_c.py"), ("toml", "pyproject.toml"):
        lines = (folder / file).read_text().splitlines()
        assert [*filter(None, quoted(language).splitlines())] == [*filter(None, lines)]


def test_the_example_uses_only_the_kit_and_the_kit_is_documented():
    source, page = Path(example.__file__).read_text(), (ROOT / "docs/emitters.md").read_text()
    assert re.findall(r"^(?:from|import) (?:refcomp|emitters).*", source, re.M) == [
        "from refcomp import kit"
    ]
    assert set(re.findall(r"\bkit\.(\w+)", source)) <= set(kit.__all__)
    assert [name for name in kit.__all__ if f"`{name}" not in page.split("## Reference")[1]] == []
