"""`rc.triton_kernel`: in the interpreter, or on the GPU where there is one."""

import importlib.metadata
from pathlib import Path

import numpy as np
import pytest
from comparing import numbers

import refcomp as rc
from emitters.triton import machines

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

if any(importlib.metadata.distributions(name="triton-xpu")):  # whose `autotune` needs a GPU
    pytest.skip("needs the cuda extra's Triton", allow_module_level=True)
DEVICE = "cuda" if machines.name_for([]) == "cuda" else "cpu"


@triton.jit
def doubled(x):
    return 2 * x


@triton.jit
def axpy_jit(x, y, out, alpha, n, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = alpha * tl.load(x + at, mask=at < n)
    if y is not None:
        total += tl.load(y + at, mask=at < n)
    tl.store(out + at, total, mask=at < n)


@triton.jit
def strided_jit(x, out, down, across, out_down, out_across, f: tl.constexpr, kind: tl.constexpr):
    i, j = tl.program_id(0), tl.program_id(1)
    tl.store(out + i * out_down + j * out_across, f(tl.load(x + i * down + j * across).to(kind)))


@triton.heuristics({"IS_EVEN": lambda meta: meta["n"] % 64 == 0})
@triton.autotune(
    [triton.Config({"BLOCK": size}, num_warps=warps) for size, warps in [(16, 1), (64, 2)]], ["n"]
)
@triton.jit
def add_to_jit(x, out, n, IS_EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if IS_EVEN:
        tl.atomic_add(out + at, tl.load(x + at))
    else:
        tl.atomic_add(out + at, tl.load(x + at, mask=at < n), mask=at < n)


axpy = rc.triton_kernel(axpy_jit, mutates=("out",))
strided = rc.triton_kernel(strided_jit, mutates="out")
add_to = rc.triton_kernel(add_to_jit, mutates="out")


def blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def scaled(x, alpha, y=None):
    out = np.empty_like(x)
    axpy[blocks](x, y, out, alpha, x.size)
    return out


def assert_equal(found, expected):
    np.testing.assert_array_equal(rc.to_numpy(found), expected)


def compiled(function, **options):
    return rc.compile(function, backend="triton", **options)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_kernel_between_others(backend, dynamic):
    def f(x, alpha):
        return scaled(x + 1, alpha * 2, scaled(x, x[0])) - 1

    f = rc.compile(f, backend=backend, dynamic=dynamic)
    for n, alpha in [(40, 0.5), (40, 1.5), (64, 2.0), (7, -1.0)]:
        x = numbers(n, dtype=np.float32)
        assert_equal(f(x, alpha), (x + 1) * alpha * 2 + x * x[0] - 1)
    assert f.stats.compiles == (1 if dynamic else 2)


def test_it_works_outside_a_compiled_function():
    x, out = rc.to_device((numbers(50), np.zeros(50)), DEVICE)
    axpy[(2,)](x, x, out, 2.0, 50, BLOCK=32, num_warps=2)
    assert_equal(out, numbers(50) * 3)


def test_it_is_launched_with_no_copy_and_no_call_of_python():
    def f(x):
        return scaled(x, 2.0), scaled(x, 3.0)

    report = compiled(f).explain(x := numbers(100, dtype=np.float32))
    assert not report.kernels and not report.peak_bytes
    assert "one CUDA graph of 2 kernels" in report.graphs["launches"]
    assert_equal(compiled(f)(x), [2 * x, 3 * x])


def through(x, out):
    steps = [n // x.itemsize for n in (*x.strides, *out.strides)]
    strided[x.shape](x, out, *steps, doubled, tl.float32)


def views(t):
    through(t[:3, ::2], t[3:, ::-2])
    u = (t + 1).T
    through(u[1::2, :3], u[::2, 3:])
    out = np.zeros((3, 4), np.float32, order="F")
    through(np.broadcast_to(t[0, :4] * 3, (3, 4)), out)
    return u, out


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray, lambda t: t.repeat(2, 1)[:, ::2]])
def test_arguments_have_numpys_strides_and_share_its_memory(backend, layout, dynamic):
    t, expected = layout(numbers(6, 8, dtype=np.float32)), numbers(6, 8, dtype=np.float32)
    u, out = rc.compile(views, backend=backend, dynamic=dynamic)(t)
    expected[3:, ::-2] = 2 * expected[:3, ::2]
    assert_equal(t, expected)
    assert_equal(out, [expected[0, :4] * 6] * 3)
    expected = (expected + 1).T
    expected[::2, 3:] = 2 * expected[1::2, :3]
    assert_equal(u, expected)


@pytest.mark.parametrize("cuda_graphs", [None, False])
def test_autotuning_runs_the_kernel_once_as_far_as_can_be_seen(cuda_graphs):
    def f(x, total):
        add_to[blocks](x * 2, total, len(x))
        return total + 1

    f = compiled(f, cuda_graphs=cuda_graphs)
    for n in (128, 100, 192):
        x, total = rc.to_device((numbers(n), np.zeros(n)), DEVICE)
        for turn in (1, 2, 3):
            assert_equal(f(x, total), 2 * turn * numbers(n) + 1)
    assert len(add_to.definition.verdicts) == (3 if DEVICE == "cuda" else 0)


def test_loops_branches_and_vmap():
    def f(x):
        while x.sum() < 100:
            x = scaled(x, 2.0) if x[0] > 2 else scaled(x, 1.0, x * 2)
        x = x.copy()
        for i in range(1, 40):
            axpy[(1,)](x, None, x[i % 2 :], 1.0 + i % 2, i % 2)
        return rc.vmap(lambda row: scaled(row, 2.0))(x.reshape(2, 2))

    assert_equal(compiled(f)(rc.to_device(np.ones(4), DEVICE)), [[96, 192], [96, 96]])


def test_a_loop_of_kernels_stays_on_the_device():
    def f(x, alpha):
        while x.sum() < 100:
            x = scaled(x, alpha)
        return x

    f, x = compiled(f), rc.to_device(np.ones(4), DEVICE)
    assert [rc.to_numpy(f(x, alpha))[0] for alpha in (2.0, 3.0, 2.0)] == [32, 27, 32]
    assert "1 loop" in f.explain(x, 2.0).graphs["launches"]


@rc.custom_op(inline=True)
def triple(x):
    return scaled(x, 3.0)


@triple.def_vjp
def _(inputs, output, cotangent):
    return scaled(cotangent * (1 / (1 + np.exp(-output))), 1.0)


def test_a_sigmoid_that_only_the_backward_needs_goes_there():
    x = numbers(64, dtype=np.float32)
    f = compiled(triple)
    out, pullback = rc.vjp(f, rc.to_device(x, DEVICE))
    assert_equal(out, 3 * x)
    (g,) = rc.to_numpy(pullback(rc.to_device(x, DEVICE)))
    np.testing.assert_allclose(g, x / (1 + np.exp(-3 * x)), rtol=1e-6)
    graphs = compiled(lambda x: rc.vjp(triple, x)).explain(x).graphs
    assert "call axpy_jit" in graphs["simplified"] and "exp" not in graphs["simplified"]
    assert "recompute  exp" in graphs["partition"]


@pytest.mark.gpu
def test_it_is_a_node_of_a_replayed_graph(monkeypatch):
    from refcomp.runtime.cuda.kernels import Kernel

    f = rc.compile(lambda x, alpha: scaled(scaled(x + 1, alpha), 2.0), dynamic=True)
    for _ in range(2):
        f(rc.to_device(numbers(64), "cuda"), 1.0)
    monkeypatch.setattr(Kernel, "on_axes", None)
    for n, alpha in [(64, 2.0), (1001, 3.0), (48, 0.5)]:
        assert_equal(f(rc.to_device(numbers(n), "cuda"), alpha), (numbers(n) + 1) * alpha * 2)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: axpy[(1,)](x, x, x, 1.0), "is not given its n"),
        (lambda x: axpy[(1,)](x, x, x, 1.0, 4, SIZE=3), "no parameter SIZE"),
        (lambda x: axpy[()](x, x, x, 1.0, 4), "needs a grid"),
        (lambda x: axpy[(-1,)](x, x, x, 1.0, 4), "grid"),
        (lambda x: axpy[(1,)](x, "y", x, 1.0, 4), "cannot take a str"),
        (rc.grad(lambda x: scaled(x, 2.0).sum()), "has no gradient"),
    ],
)
def test_a_bad_launch_names_the_kernel(function, cause):
    with pytest.raises(rc.RefcompError, match=f"axpy_jit.*{cause}"):
        compiled(function)(numbers(4))


def test_a_write_that_is_not_declared_is_an_error():
    wrong, x = rc.triton_kernel(axpy_jit, mutates="y"), numbers(4)
    with pytest.raises(rc.RefcompError, match="axpy_jit writes outside"):
        wrong[(1,)](x, np.zeros(4), out := np.zeros(4), 1.0, 4)
    assert not out.any()
    for kernel, mutates, cause in [
        (axpy_jit, (), "no result"),
        (axpy_jit, "z", "'z'"),
        (len, "x", "take"),
    ]:
        with pytest.raises(rc.RefcompError, match=cause):
            rc.triton_kernel(kernel, mutates=mutates)


def test_it_builds_for_a_gpu_without_one_and_without_torch(run_python):
    script = f"""
import sys
sys.modules["torch"] = None
sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parents[2])]!r}
import numpy as np, refcomp as rc
from emitters.triton.users import Bound, Parameter
from emitters.triton.users_on_cuda import compiled_by_triton
from test_users_kernels import axpy

def build(is_read_only):
    x, out = Parameter("*fp32", True, True), Parameter("*fp32", True, is_read_only)
    block = Parameter("constexpr", value=64)
    bound = Bound((x, x, out, Parameter("fp32"), Parameter("i32"), block), (), (), ())
    return compiled_by_triton(axpy.definition, bound, 90)

print(build(False).metadata.name)
try:
    build(True)
except rc.RefcompError as error:
    print(error.cause)
"""
    lines = run_python(script, TRITON_INTERPRET="0").splitlines()
    assert lines == [
        "axpy_jit",
        "The kernel axpy_jit writes outside the arguments that it declares.",
    ]
