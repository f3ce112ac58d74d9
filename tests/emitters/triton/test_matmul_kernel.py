import ml_dtypes
import numpy as np
import pytest

from emitters.triton import matmul, matmul_plan
from emitters.triton.compiler import build_all
from emitters.triton.matmul import Problem, matmul_kernel

pytest.importorskip("triton")

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
UNTOUCHED = 99


def dense(shape, dtype):
    return np.empty(shape, dtype)


def transposed(shape, dtype):
    return np.empty((*shape[:-2], shape[-1], shape[-2]), dtype).swapaxes(-1, -2)


def reversed_with_gaps(shape, dtype):
    return np.empty((*shape[:-1], 2 * shape[-1] + 1), dtype)[..., ::-1, -2::-2]


def padded(shape, dtype):
    return np.empty((shape[0] + 3, shape[1] + 8), dtype)[: shape[0], : shape[1]]


def describe(a, b, c, aligned=True, allow_tf32=False, interpreted=False):
    """The kernel for c = a @ b, with the arrays' strides."""
    a, b = (np.broadcast_to(x, (*c.shape[:-2], *x.shape[-2:])) for x in (a, b))
    strides = [tuple(stride // x.itemsize for stride in x.strides) for x in (a, b, c)]
    problem = Problem(
        m=c.shape[-2],
        n=c.shape[-1],
        k=a.shape[-1],
        batch=tuple(zip(c.shape[:-2], *strides)),
        strides=tuple(each[-2:] for each in strides),
        dtype=a.dtype,
        result_dtype=c.dtype,
        allow_tf32=allow_tf32,
    )
    return matmul_kernel(problem, "product", aligned, interpreted)[:2]


def multiply(machine, a, b, c, **options):
    owners = [x if x.base is None else x.base for x in (a, b, c)]
    blocks = [machine.allocate(owner.nbytes) for owner in owners]
    pointers = []
    for x, owner, block in zip((a, b, c), owners, blocks):
        machine.copy_in(block.pointer, owner.ctypes.data, owner.nbytes)
        pointers.append(block.pointer + x.ctypes.data - owner.ctypes.data)
    aligned = all(pointer % 16 == 0 for pointer in pointers)
    options = {"aligned": aligned, "interpreted": machine.interpreted, **options}
    source, programs = describe(a, b, c, **options)
    machine.load([source])[0](programs, *pointers)
    machine.copy_out(owners[2].ctypes.data, blocks[2].pointer, owners[2].nbytes)
    return source


def check(machine, a, b, c, **options):
    """Small integers sum exactly in any order, so the result is NumPy's to the bit."""
    rng = np.random.default_rng(0)
    for x, outside in ((a, np.nan), (b, np.nan), (c, UNTOUCHED)):
        (x if x.base is None else x.base)[...] = outside
    a[...], b[...] = rng.integers(-8, 9, a.shape), rng.integers(-8, 9, b.shape)
    source = multiply(machine, a, b, c, **options)
    expected = (a.astype(F64) @ b.astype(F64)).astype(c.dtype)
    np.testing.assert_array_equal(c.astype(F64), expected.astype(F64))
    c[...] = UNTOUCHED
    assert c.base is None or (c.base == UNTOUCHED).all()
    return source


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (128, 128, 256), (131, 5, 259)])
def test_products_are_exact(machine, dtype, m, n, k):
    check(machine, dense((m, k), dtype), dense((k, n), dtype), dense((m, n), dtype))


@pytest.mark.parametrize(("dtype", "result"), [(BF16, F32), (F16, BF16), (F32, F16)], ids=str)
def test_the_accumulator_is_cast_once(machine, dtype, result):
    check(machine, dense((40, 300), dtype), dense((300, 24), dtype), dense((40, 24), result))


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
@pytest.mark.parametrize("layout", [transposed, reversed_with_gaps, padded])
def test_any_strides_serve(machine, layout, dtype):
    check(machine, layout((70, 150), dtype), layout((150, 33), dtype), layout((70, 33), dtype))


def test_batches_broadcast(machine):
    a, b = dense((2, 1, 1, 130, 9), F32), reversed_with_gaps((3, 9, 20), F32)
    check(machine, a, b, transposed((2, 1, 3, 130, 20), F32))


def test_a_short_last_group_of_tiles_is_covered(machine):
    check(machine, dense((1300, 8), F16), dense((8, 260), F16), dense((1300, 260), F16))


@pytest.mark.parametrize("layouts", [(padded, padded), (dense, transposed), (transposed, dense)])
def test_large_half_precision_products_use_descriptors(machine, monkeypatch, layouts):
    m, n, k = (2312, 2056, 3640)
    if machine.interpreted:
        m, n, k = (264, 136, 200)
        monkeypatch.setattr(matmul_plan, "_DESCRIPTOR_LEAST_WORK", 0)
        for module in (matmul, matmul_plan):
            monkeypatch.setattr(module, "MULTIPROCESSORS", 4)
    a, b = layouts[0]((m, k), BF16), layouts[1]((k, n), BF16)
    assert "descriptor" in check(machine, a, b, padded((m, n), BF16)).text


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_operands_keep_all_their_bits(machine, dtype):
    a = np.random.default_rng(1).normal(size=(64, 64)).astype(dtype)
    c = dense((64, 64), dtype)
    multiply(machine, a, np.eye(64, dtype=dtype), c)
    assert c.tolist() == a.tolist()


def test_tf32_is_used_when_allowed(machine):
    arrays = dense((70, 90), F32), dense((90, 50), F32), dense((70, 50), F32)
    assert "tf32" in check(machine, *arrays, allow_tf32=True).text


def sketch(size, dtype, **options):
    """A square product's kernel, without the memory."""
    x = np.lib.stride_tricks.as_strided(
        np.empty(1, dtype), (size, size), (size * dtype.itemsize, dtype.itemsize)
    )
    return describe(x, x, x, **options)[0]


def test_masks_and_wide_offsets_appear_only_where_needed():
    assert "mask" not in sketch(1024, F32).text and "int64" not in sketch(1024, F32).text
    assert "mask" in sketch(1000, F32).text
    assert "int64" in sketch(50_000, F32).text


@pytest.mark.gpu
@pytest.mark.parametrize("machine", ["cuda"], indirect=True)
def test_offsets_beyond_32_bits_reach_their_rows(machine):
    pitch, a = 2**30 + 16, np.arange(48, dtype=F16).reshape(3, 16)
    b, c = np.eye(16, dtype=F16), dense((3, 16), F16)
    far = np.lib.stride_tricks.as_strided(a, a.shape, (2 * pitch, 2))
    blocks = [machine.allocate(nbytes) for nbytes in (6 * pitch, b.nbytes, c.nbytes)]
    for index, row in enumerate(a):
        machine.copy_in(blocks[0].pointer + index * 2 * pitch, row.ctypes.data, row.nbytes)
    machine.copy_in(blocks[1].pointer, b.ctypes.data, b.nbytes)
    source, programs = describe(far, b, c)
    machine.load([source])[0](programs, *(block.pointer for block in blocks))
    machine.copy_out(c.ctypes.data, blocks[2].pointer, c.nbytes)
    assert c.tolist() == a.tolist()


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_build_without_a_gpu(capability):
    kernels = [sketch(8192, BF16), sketch(100, F16), sketch(10, F32), sketch(100, F64)]
    assert all(binary.cubin for binary in build_all(kernels, capability))
